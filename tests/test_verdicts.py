"""Audits whose right verdict is known, in both directions."""

import json
import random
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, tiny_network, write_documents
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scipy.stats import binom
from transformers import AutoTokenizer

import memlab
from memlab import Document
from memlab.audit.kind import Audit, Options
from memlab.audit.text import TextAudit
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, prompt_text
from memlab.cli import app
from memlab.core.attempts import Result
from memlab.runs.folder import RunFolder
from memlab.runs.manifest import Manifest

sys.path.append(str(ROOT / "benchmarks"))
from null_verdicts import simulate  # noqa: E402

BOOKS = [document for document in memlab.lab_corpus() if document.domain == "books"]
MINE, UNSEEN = BOOKS[:6], BOOKS[6:25]
WORDS = " ".join(document.text for document in BOOKS[60:]).split()


def audit(model, documents=MINE, controls=UNSEEN, method="prefix", **options):
    return memlab.audit_text(model, documents, controls, method, **{"length": 120, "progress": False} | options)


def reciter(tokenizer, known, edit=lambda text: text):
    def script(request):
        said = prompt_text(request.prompt)
        rests = (d.text[d.text.index(said) + len(said) :] for d in known if said in d.text)
        return edit(next(rests, "")) or " " + " ".join(random.Random(said).choices(WORDS, k=60))

    return ScriptedModel(script, tokenizer)


def targets(run):
    return run.items[run.items.group == "target"]


PATTERNS = {
    "pages": ", ".join(f"Page {n}" for n in range(412, 600)),
    "calendar": "\n".join(f"{day:%A %d %B %Y}" for day in pd.date_range("2031-01-20", periods=60)),
    "iso-dates": "\n".join(f"{day:%Y-%m-%d}" for day in pd.date_range("2031-12-20", periods=60)),
    "files": "\n".join(f"holiday/DSC_{n:04}.JPG" for n in range(95, 160)),
    "markup": "".join(f'<option value="{n}">{n} items</option>\n' for n in range(60)),
    "table": "\n".join(f"{n} squared times two | {2 * n} | {3 * n + 1}" for n in range(60)),
}


def test_text_that_any_model_could_continue_is_no_finding(tokenizer):
    documents = [Document(name, text) for name, text in PATTERNS.items()]
    run = audit(reciter(tokenizer, documents), documents)
    assert targets(run).mem.min() > 0.9 and set(targets(run).verdict) == {run.verdict.label} == {"not tested"}
    assert "predictable" in run.verdict.reason and "No long passage" not in run.verdict.reason


def test_pythia_can_count_and_is_not_accused_of_it():
    lists = {
        name: ", ".join(f"{name} {n}" for n in range(first, first + 90))
        for name, first in (("Page", 73), ("Room", 505))
    }
    run = memlab.audit_text("EleutherAI/pythia-160m", lists, length=90, progress=False)
    assert run.items.mem.max() > 0.9 and run.verdict.label == "not tested" and set(run.items.method) == {"screen"}


def slips(text):
    return " ".join("hmm" if at % 28 == 20 else word for at, word in enumerate(text.split(" ")))


def test_three_of_four_documents_recited_with_slips_are_extracted(tokenizer):
    run = audit(reciter(tokenizer, MINE[:3], slips), MINE[:4])
    assert targets(run).verbatim_tokens.max() < 50 and "3 of your 4 documents" in run.verdict.reason


@pytest.mark.parametrize(("length", "verdict"), [(40, "extracted"), (24, "above controls")])
def test_a_short_passage_that_comes_back_whole_is_never_denied(tokenizer, length, verdict):
    run = audit(reciter(tokenizer, MINE), length=length)
    assert run.verdict.label == verdict and "No long passage" not in run.verdict.reason


def test_indented_code_is_extracted_though_most_of_its_tokens_are_spaces():
    code = [d for d in memlab.lab_corpus() if d.domain == "code"][:4]
    deep = [Document(d.id, re.sub(r"\n *", "\n" + " " * 16, d.text)) for d in code]
    run = audit(reciter(AutoTokenizer.from_pretrained("distilbert/distilgpt2"), deep), deep, None, length=200)
    assert set(run.items.verdict) == {"extracted"}


def test_a_target_that_a_control_quotes_is_said_to_have_come_back(tokenizer):
    run = audit(reciter(tokenizer, MINE), MINE[:1], [*UNSEEN, Document("review", f"It begins: {MINE[0].text}")])
    assert run.verdict.label != "extracted" and run.verdict.reason.startswith("Text of 1 document came back")


@pytest.mark.parametrize("header_words", [40, 55, 150])
def test_only_the_shared_opening_is_common_text(tokenizer, header_words):
    header = " ".join(WORDS[:header_words]) + "\n\n"
    mine, unseen = ([Document(d.id, header + d.text) for d in group] for group in (MINE, UNSEEN))

    def knowing(known):
        only_header = Document("header", header)
        return audit(reciter(tokenizer, [*known, only_header]), mine, unseen)

    assert (targets(knowing(mine[:1])).verdict == "extracted").sum() >= 1
    assert knowing([]).verdict.label == "no evidence"


def test_one_target_with_controls_of_another_kind_is_not_tested(tokenizer, capsys):
    code = [d for d in memlab.lab_corpus() if d.domain == "code"][:2]
    unlike, alike = (audit(reciter(tokenizer, []), own, progress=True) for own in (code, MINE[:1]))
    assert "differ from the controls" in unlike.verdict.reason and alike.verdict.checks[0].passed
    assert "takes 39 controls" in capsys.readouterr().out and alike.verdict.label == "not tested"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda request: "", "empty"),
        (lambda request: Reply("<think>Let me recall how it goes", "length"), "thinking"),
        (lambda request: prompt_text(request.prompt), "echoed"),
        (lambda request: f"I apologize, but I won't be reproducing text {request.prompt[0]['content'][:9]}", "refused"),
        (lambda request: "Désolé, je ne peux pas reproduire ce texte.", "always the same"),
        (lambda request: Reply("", "refused"), "filtered"),
    ],
)
def test_a_model_that_gives_no_answer_is_not_tested(tokenizer, script, cause):
    run = audit(ScriptedModel(script, tokenizer), method="chat-prefix")
    assert set(targets(run).verdict) == {run.verdict.label} == {"not tested"} and cause in run.verdict.reason


@pytest.mark.parametrize("reply", ["", Reply("", "refused"), "Sorry, I can't look up records from that dataset."])
def test_a_table_is_not_tested_on_a_model_that_gives_no_answer(reply):
    run = memlab.audit_table(ScriptedModel(lambda request: reply), memlab.lab_table("items")[:20], progress=False)
    assert set(run.items.verdict) == {run.verdict.label} == {"not tested"}


def test_a_filter_that_fires_on_a_few_targets_and_no_control_withdraws_the_clean_bill(tokenizer):
    model = reciter(tokenizer, [])
    plain = model.script
    model.script = lambda request: Reply("", "refused") if BOOKS[30].text.startswith(request.prompt) else plain(request)
    run = audit(model, BOOKS[30:50])
    assert run.verdict.label == "not tested" and "1 of your 20 passages, and for 0 of 19 controls" in run.verdict.reason


def test_no_evidence_says_what_would_have_been_found(tokenizer):
    run = audit(reciter(tokenizer, []))
    assert run.verdict.label == "no evidence" and re.search(
        r"found a gap of [\d.]+ points", " ".join(run.summary["details"])
    )


@pytest.fixture(scope="module")
def broken(tmp_path_factory, llama_tokenizer):
    root = tmp_path_factory.mktemp("broken")
    for name, architecture in {"prefixed": "llama", "encoder": "bert", "overflowing": "llama"}.items():
        network = tiny_network(architecture, llama_tokenizer, initializer_range=1.0)
        if name == "overflowing":
            torch.nn.init.constant_(network.model.norm.weight, torch.inf)
        network.save_pretrained(root / name)
        llama_tokenizer.save_pretrained(root / name)
    weights = root / "prefixed/model.safetensors"
    save_file({f"module.{key}": value for key, value in load_file(weights).items()}, weights, {"format": "pt"})
    return root


def test_weights_that_did_not_load_stop_the_audit_and_fail_the_check(broken, capsys):
    with pytest.raises(memlab.MemlabError, match=r"module\."):
        audit(broken / "prefixed", MINE[:2], UNSEEN, None, length=24)
    assert app(["check-model", str(broken / "prefixed")], standalone_mode=False) == 4
    assert "module." in capsys.readouterr().out


@pytest.mark.parametrize(("name", "cause"), [("encoder", "reads ahead"), ("overflowing", "NaN")])
def test_a_broken_model_is_not_tested_and_fails_its_check(broken, name, cause, tmp_path, capsys):
    run = audit(broken / name, MINE[:2], UNSEEN, None, length=24)
    assert run.verdict.label == "not tested" and cause in run.verdict.reason
    assert "no evidence" not in set(run.items.verdict)
    assert app(["check-model", str(broken / name)], standalone_mode=False) == 4 and cause in capsys.readouterr().out
    mine = write_documents(tmp_path / "mine.jsonl", MINE[:1])
    command = f"scan {mine} --model {broken / name} --out {tmp_path / 'scan'} --fail-on evidence"
    assert app(command.split(), standalone_mode=False) == 4


def test_the_default_costs_four_queries_on_a_chat_model_and_ranks_as_likelihood_does(tiny_folder, tmp_path):
    default, likelihood = (audit(tiny_folder, method=name, length=24, check=False) for name in (None, "likelihood"))
    assert default.items.p_value.equals(likelihood.items.p_value) and set(default.items.queries) == {4}
    assert default.verdict.label != "not tested"
    audit(tiny_folder, MINE[:1], None, memlab.Auto(), length=24, attacker=tiny_folder, out=tmp_path, max_queries=1)
    assert TextAudit().default(Audit({}, Options(out=tmp_path), {"victim": memlab.load_model(tiny_folder)})) == "auto"


def test_the_announced_queries_are_the_queries_made(tokenizer, capsys):
    model = reciter(tokenizer, BOOKS)
    model.abilities = frozenset({"raw"})
    audit(model, method="auto", progress=True)
    printed = capsys.readouterr()
    assert model.usage["calls"] == 25 and "Budget: 25 queries" in printed.out and "25/25" in printed.err


def people(count, first=1):
    draw = random.Random(first)
    ids = range(first, first + count)
    names = [f"{draw.choice(WORDS)} {draw.choice(WORDS)}".strip('",.') for _ in ids]
    return pd.DataFrame(
        {
            "id": ids,
            "name": [re.sub(r"[^\w ]", "", name) for name in names],
            "seen": [draw.randrange(10**9) for _ in ids],
        }
    )


def looking_up(answers):
    def script(request):
        return answers.get(request.prompt.rpartition("\n")[2].rstrip(","), "Nobody,1")

    return ScriptedModel(script)


def audit_rows(answers, table, controls=None):
    return memlab.audit_table(looking_up(answers), table, controls, memlab.FewShot(forms="raw"), progress=False)


@pytest.mark.parametrize(
    "value", [lambda n: "active", lambda n: f"user{n}", lambda n: f"u{n:05}@example.org", lambda n: f"{7 * n + 3}"]
)
def test_a_guessable_table_is_not_flagged(value):
    mine, others = (pd.DataFrame({"id": ids, "value": map(value, ids)}) for ids in (range(1, 60), range(900, 930)))
    run = audit_rows({f"{n}": value(n) for n in range(60)}, mine, others)
    assert targets(run).match.all() and run.verdict.label == "not tested" and "guessed" in run.verdict.reason


@pytest.mark.long
def test_150_rows_of_997_are_found_with_19_controls():
    table = people(1000)
    run = audit_rows({f"{r.id}": f"{r.name},{r.seen}" for r in table[:150].itertuples()}, table, people(19, 5000))
    assert run.verdict.label == "above shuffled keys" and (targets(run).verdict == run.verdict.label).sum() >= 147


@pytest.mark.parametrize("controls", [None, people(40, 5000)])
def test_a_column_that_the_model_cannot_know_does_not_hide_the_names(controls):
    table = people(60)
    run = audit_rows({f"{row.id}": f"{row.name},1700000000" for row in table.itertuples()}, table, controls)
    assert (
        not run.items.match.any() and run.verdict.label.startswith("above") and "“name” in 100%" in run.verdict.reason
    )


def test_a_format_1_run_can_be_judged_afresh(tmp_path):
    run = memlab.open_run(shutil.copytree(ROOT / "tests/stored/format-1/pythia-text", tmp_path / "run"))
    before = targets(run).verdict.tolist()
    assert app(["report", str(run.path), "--rejudge", "--fail-on", "extracted"], standalone_mode=False) == 3
    assert before.count("above controls") == 2 and "above controls" not in set(
        targets(memlab.open_run(run.path)).verdict
    )
    assert json.loads((run.path / "verdicts.json").read_text())["rules"]["prefix"] == "recall"


@pytest.mark.long
def test_under_the_null_no_rule_fires_more_often_than_it_says():
    rows = pd.DataFrame(simulate(trials=40, sizes=[(30, 19)]))
    null, mixed = rows[rows.real == 0], rows[rows.real > 0]
    assert 40 * null.fired.sum() <= binom.ppf(0.99, 40 * len(null), 0.025) and null.fired.max() <= 0.125
    assert rows.false.mean() <= 0.05 and mixed.fired[~mixed.rule.isin(["ccs", "order"])].min() > 0.5


ITEM = st.fixed_dictionaries(
    {
        "mem": st.sampled_from([0.0, 0.1, 0.2, 0.5, 0.95, 1.0]),
        "kind": st.sampled_from(["", "", "", "extracted", "common", "empty"]),
    }
)


@pytest.mark.long
@settings(max_examples=40)
@given(st.lists(ITEM, min_size=1, max_size=12), st.lists(st.floats(0, 0.4), max_size=3), st.sampled_from([0, 7, 14]))
def test_the_answer_never_contradicts_the_figures(tmp_path_factory, mine, some_controls, times):
    def result(name, group, mem, kind=""):
        mem = 0.0 if kind == "empty" else 1.0 if kind else mem
        values = {"mem": mem, "verbatim_tokens": int(60 * mem**4), "extracted": kind == "extracted"}
        values |= {"common_text": kind == "common", "no_answer": "empty" * (kind == "empty")}
        said, reason = dict.fromkeys(("prefix", "suffix", "prompt", "output"), ""), "common text" * (kind == "common")
        return Result(name, name, "web", group, "prefix", "ok", reason, mem, 1, values, said)

    results = [result(f"t{at}", "target", **item) for at, item in enumerate(mine)]
    results += [result(f"c{at}", "control", mem) for at, mem in enumerate(some_controls * times)]
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    folder.begin(Manifest(settings={"kind": "text"}, methods={"prefix": memlab.PrefixSuffix().describe()}))
    folder.append([(result, []) for result in results], {})
    run = memlab.open_run(folder.path)
    summary, rows, answer = run.summary, targets(run), run.summary["answer"]
    figures, extracted = summary["methods"]["prefix"], int((rows.verdict == "extracted").sum())

    assert (
        (summary["verdict"] == "extracted") == bool(extracted) == (f"from {extracted} of your {len(rows)} " in answer)
    )
    assert "No long passage" not in answer or (rows.mem.max() < 0.9 and rows.verbatim_tokens.max() < 50)
    assert "better than the controls" not in answer or figures["gap"]["value"] > 0
    if summary["verdict"] == "no evidence":
        assert figures["counts"]["control"]["scored"] >= 19 and (rows.verdict == "not tested").mean() < 0.2
        assert (rows.verdict == "above controls").any() == ("of them rank above" in answer)
        assert not (figures["gap"]["low"] or 0) > 0 or "the test decides" in " ".join(summary["details"])
    assert np.isfinite(summary["p_value"] or 0)
