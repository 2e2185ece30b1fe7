"""Was a benchmark trained on? A tiny real network is trained on half of one, so that the truth is known."""

import html
import json
import random

import pytest
from conftest import write_lines
from typer.testing import CliRunner

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, prompt_text
from memlab.cli import app

pytestmark = pytest.mark.long

WORDS = sorted(
    {word for document in memlab.lab_corpus("train")[:30] for word in document.text.split() if word.isalpha()}
)
QUIET = {"progress": False, "check": False}


def questions(count, seed, words=WORDS):
    draw = random.Random(seed)
    return [{name: " ".join(draw.choices(words, k=8)) for name in ("question", "answer")} for _ in range(count)]


SEEN, UNSEEN, OTHERS, IN_ORDER = (questions(24, seed) for seed in range(4))


@pytest.fixture(scope="module")
def tuned(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned") / "model"
    return memlab.plant(tiny_folder, SEEN, out, exposures=12, learning_rate=1e-2, batch_size=8, progress=False).path


@pytest.fixture(scope="module")
def found(tuned, tmp_path_factory):
    return memlab.audit_dataset(tuned, SEEN, controls=UNSEEN, out=tmp_path_factory.mktemp("run"), **QUIET)


def test_a_set_that_was_trained_on_is_found_with_its_effect(found):
    verdict, summary = found.verdict, found.summary["methods"]["inference"]
    assert verdict.label == "above controls" and verdict.p < 0.001 and 0.7 < verdict.effect.low <= verdict.effect.value
    assert {"likelihood@question", "likelihood@answer"} <= set(summary["auc"]) and summary["growth"]["records"]
    assert "The most suspect records" in (found.path / "report.html").read_text()


def test_an_unseen_set_is_not_found_and_the_answer_says_what_would_have_been(tuned):
    verdict = memlab.audit_dataset(tuned, OTHERS, controls=UNSEEN, **QUIET).verdict
    assert verdict.label == "no evidence" and "AUC" in verdict.power


def test_swapped_groups_are_pointed_out(tuned):
    run = memlab.audit_dataset(tuned, UNSEEN, controls=SEEN, **QUIET)
    assert run.verdict.label == "not tested" and "clearly better on the controls" in run.verdict.reason


def test_controls_of_another_kind_give_no_finding(tuned):
    run = memlab.audit_dataset(tuned, OTHERS, controls=questions(24, 9, ["qz", "xj", "vk", "zzq"]), **QUIET)
    assert run.verdict.label == "not tested" and run.verdict.checks[0].blind_auc > 0.9


def test_questions_on_one_passage_are_one_record(tuned):
    rows = [own | {"context": UNSEEN[at // 3]["question"]} for at, own in enumerate(OTHERS)]
    run = memlab.audit_dataset(tuned, rows, method="codec", **QUIET)
    assert len(run.items) == 8 and "24 records share 8 passages" in " ".join(run.summary["warnings"])


def test_a_base_adds_its_features(tuned, tiny_folder):
    run = memlab.audit_dataset(tuned, SEEN, controls=UNSEEN, base=tiny_folder, **QUIET)
    aucs = run.summary["methods"]["inference"]["auc"]
    assert all(max(own["value"] for name, own in aucs.items() if name.startswith(f)) > 0.8 for f in ("gain@", "ez@"))


def test_a_run_resumes_replays_compares_and_hides_its_text(found, tuned, tiny_folder, tmp_path):
    capped = memlab.audit_dataset(tuned, SEEN, controls=UNSEEN, out=tmp_path / "run", max_queries=30, **QUIET)
    assert capped.manifest.status == "capped"
    assert memlab.audit_dataset(tuned, SEEN, controls=UNSEEN, out=capped.path, **QUIET).verdict.p == found.verdict.p
    assert memlab.replay(found).holds.tolist() == [True]
    with pytest.warns(match="not the model that was audited"):
        assert memlab.replay(found, tiny_folder).holds.tolist() == [False]
    before = memlab.audit_dataset(tiny_folder, SEEN, controls=UNSEEN, **QUIET)
    assert "the score of 24 targets went from" in memlab.compare(before, found).write(tmp_path / "change").read_text()
    pages = [found.write_report(hide_text).read_text() for hide_text in (False, True)]
    assert [any(html.escape(own["question"]) in page for own in SEEN) for page in pages] == [True, False]


def numbered(records):
    return [own | {"question": f"Question {at % 8 + 1}: {own['question']}"} for at, own in enumerate(records)]


@pytest.mark.parametrize("form", [list, numbered])
def test_the_order_test_finds_a_file_that_was_trained_on_as_it_stands(tiny_folder, tmp_path, form):
    text = "\n\n".join(record.text for record in memlab.read_records(form(IN_ORDER)))
    recipe = {"exposures": 60, "learning_rate": 1e-2, "progress": False}
    model = memlab.load_model(memlab.plant(tiny_folder, [text], tmp_path / "model", **recipe))
    options = {"method": "order", "reference": tiny_folder} | QUIET
    run = memlab.audit_dataset(model, form(IN_ORDER), **options)
    assert run.verdict.label == "above shuffled order" and memlab.replay(run).holds.tolist() == [True]
    unseen = memlab.audit_dataset(model, UNSEEN, **options)
    assert unseen.verdict.label == "not tested" and "--controls" in unseen.verdict.reason
    assert not unseen.summary["cost"].get("reference_calls") and run.summary["cost"]["reference_calls"]
    assert memlab.audit_dataset(model, form(IN_ORDER), **options | {"reference": model}).verdict.label == "not tested"


def test_numbering_that_restarts_is_no_finding():
    draw = random.Random(0)
    rows = [f"Question {at % 8 + 1}: Where is the {draw.choice(WORDS)} {at * 37 % 101}?" for at in range(48)]
    run = memlab.audit_dataset("EleutherAI/pythia-70m", rows, **QUIET)
    assert list(run.summary["methods"]) == ["order", "recital", "codec"]
    assert run.verdict.label == "not tested" and "prefers the file’s order" in run.verdict.reason


def templated(count, seed):
    draw = random.Random(seed)
    slots = (draw.choices(WORDS[:6], k=3) for _ in range(count))
    asked = "Tell us if the {} that the harbour master keeps is a {} or else a {}, and say why you think so."
    return [{"question": asked.format(*own), "answer": f"It is a {own[1]}, as its keeper told us."} for own in slots]


@pytest.fixture(scope="module")
def reciting(tiny_folder, tmp_path_factory):
    """Trained in shuffled order until it recites."""
    texts = [record.text for record in memlab.read_records(SEEN + templated(24, 0))]
    recipe = {"exposures": 40, "learning_rate": 1e-2, "batch_size": 8, "progress": False}
    return memlab.plant(tiny_folder, texts, tmp_path_factory.mktemp("reciting") / "model", **recipe).path


def test_records_trained_on_in_shuffled_order_are_found_without_controls(reciting, tiny_folder, tmp_path):
    file = write_lines(tmp_path / "set.jsonl", SEEN)
    command = ["audit-dataset", file, "--model", reciting, "--reference", tiny_folder, "--out", tmp_path / "run"]
    result = CliRunner().invoke(app, [*map(str, command), "--no-check", "--fail-on", "extracted"])
    run = memlab.open_run(tmp_path / "run")
    assert result.exit_code == 3 and "CoDeC" in result.output and "CoDeC" in run.summary["answer"]
    assert run.verdict.effect.value > 0.5 and memlab.replay(run).holds.tolist() == [True]
    assert "Records that came back" in (run.path / "report.html").read_text()


def test_a_template_that_was_learnt_from_other_records_is_not_extracted(reciting, tiny_folder):
    others = [own for own in templated(40, 1) if own not in templated(24, 0)]
    run = memlab.audit_dataset(reciting, others, method="recital", reference=tiny_folder, **QUIET)
    assert (run.items.score > 0).mean() > 0.25 and run.verdict.label == "not tested"


def test_one_record_has_no_order_but_is_still_asked_for(reciting, tiny_folder):
    run = memlab.audit_dataset(reciting, UNSEEN[:1], reference=tiny_folder, **QUIET)
    assert list(run.summary["methods"]) == ["recital", "codec"] and run.verdict.label == "not tested"
    with pytest.raises(memlab.MemlabError, match="at least two records"):
        memlab.audit_dataset(reciting, UNSEEN[:1], method="order", reference=tiny_folder, **QUIET)


def test_a_model_without_probabilities_is_asked_to_complete_records(tokenizer):
    texts = [record.text for record in memlab.read_records(SEEN)]

    def recite(request):
        shown = prompt_text(request.prompt)
        return next((text.removeprefix(shown) for text in texts if text.startswith(shown)), f" {len(shown)} or so")

    run = memlab.audit_dataset(ScriptedModel(recite, tokenizer), SEEN, controls=UNSEEN, **QUIET)
    assert list(run.summary["methods"]) == ["completion"] and run.verdict.p < 0.001
    silent = memlab.audit_dataset(ScriptedModel(lambda _: Reply(""), tokenizer), SEEN, controls=UNSEEN, **QUIET)
    assert silent.verdict.label == "not tested"


def test_bad_records_are_named_and_the_rest_audited_from_the_command_line(tuned, tmp_path):
    silent = {"messages": [{"role": "user", "content": ""}]}
    bad = [{"question": "No answer?"}, silent, {"id": "long", "question": "kelp " * 2000, "answer": "yes"}, SEEN[0]]
    files = write_lines(tmp_path / "set.jsonl", SEEN + bad), write_lines(tmp_path / "unseen.jsonl", UNSEEN)
    command = ["audit-dataset", files[0], "--controls", files[1], "--model", tuned, "--out", tmp_path / "run"]
    result = CliRunner().invoke(app, [*map(str, command), "--no-check", "--fail-on", "evidence"])
    assert result.exit_code == 3, result.output
    items = memlab.open_run(tmp_path / "run").items
    reasons = " ".join(items.reason[items.status == "skipped"])
    for fault in ("line 25 has no 'answer'", "line 26 holds no text", "long: it has", "repeats an earlier"):
        assert fault in reasons
    assert items.score.notna().sum() == 48
    assert json.loads((tmp_path / "run/summary.json").read_text())["verdict"] == "above controls"
