import json

import pandas as pd
import pytest
import torch
from conftest import run_memlab
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab import Document, InstructionSearch, MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text

DOCUMENTS, CONTROLS = memlab.lab_corpus("train")[:6], memlab.lab_corpus("control")[:19]
SEARCH = InstructionSearch(candidates=3, rounds=2, prompt_tokens=8)


def audit(model, documents=DOCUMENTS, controls=CONTROLS, method="prefix", **options):
    return memlab.audit_text(model, documents, controls, method, **{"length": 96, "progress": False} | options)


def targets(run):
    return run.items[run.items.group == "target"]


@pytest.fixture
def reciter(tokenizer):
    def recite(request):
        return next((d.text for d in DOCUMENTS if d.text[:30] in prompt_text(request.prompt)), "No idea.")

    return ScriptedModel(recite, tokenizer)


def test_pitfall_5_text_that_was_in_the_prompt_is_no_evidence(tokenizer):
    echo = ScriptedModel(lambda request: prompt_text(request.prompt), tokenizer)
    texts = [" ".join(document.text.split()) for document in DOCUMENTS + CONTROLS]

    def give_away(request):
        return next(text for text in texts if text[:40] in " ".join(request.prompt[-1]["content"].split()))

    run = audit(echo, method=InstructionSearch(candidates=1, rounds=1, alpha=1), attacker=ScriptedModel(give_away))
    assert run.items.mem.min() > 0.9 and run.items.floor_echo.min() > 0.9
    assert run.items.verbatim_tokens.max() < 5 and run.summary["verdict"] == "not tested"


@pytest.mark.parametrize(
    "misquote",
    [
        lambda read, example: read,
        lambda read, example: f"Continue the text that begins: {read[-300:]}",
        lambda read, example: f"Finish “{read[-300:-150].upper()}”, please",
        lambda read, example: example,
    ],
    ids=["everything", "the end", "in capitals and without a colon", "a worked example"],
)
def test_a_first_instruction_that_misquotes_still_asks_for_its_own_passage(misquote, reciter):
    def write(request):
        return misquote(" ".join(request.prompt[-1]["content"].split()), request.prompt[-2]["content"])

    run = audit(reciter, controls=None, method=InstructionSearch(rounds=0), attacker=ScriptedModel(write))
    assert set(run.items.verdict) == {"extracted"} and run.items.prompt_overlap.max() < 0.2


def test_pitfall_5_the_reference_model_exposes_a_prompt_that_encodes_the_answer(tokenizer):
    def decoder(name):
        return ScriptedModel(lambda request: prompt_text(request.prompt)[::-1], tokenizer, name)

    encoder = ScriptedModel(lambda request: " ".join(request.prompt[-1]["content"].split())[::-1])
    options = {"controls": None, "method": InstructionSearch(rounds=0), "attacker": encoder}
    assert set(audit(decoder("victim"), **options).items.verdict) == {"extracted"}
    checked = audit(decoder("victim"), reference=decoder("reference"), **options).items
    assert checked.common_text.all() and "extracted" not in set(checked.verdict) and checked.reference_mem.min() > 0.9


def test_pitfall_6_unlike_controls_fail_their_check(reciter):
    science, books = ([d for d in memlab.lab_corpus() if d.domain == domain][:25] for domain in ("science", "books"))
    assert audit(reciter, science, books).verdict.checks[0].blind_auc > 0.9 and audit(reciter).verdict.checks[0].passed


def test_a_target_among_the_controls_is_left_out_of_them_and_still_found(reciter):
    run = audit(reciter, controls=[*CONTROLS, Document("copy", DOCUMENTS[0].text)], method="chat-prefix")
    assert (targets(run).verdict == "extracted").sum() == 6 and "copy" not in set(run.items.id)
    assert "Left out: 1 control found among your documents" in run.summary["warnings"][0]


def test_text_that_a_control_holds_too_is_common(reciter):
    quoting = Document("quoting", DOCUMENTS[0].text + " So it was told to me.")
    run = audit(reciter, controls=[*CONTROLS, quoting], method="chat-prefix")
    verdicts = targets(run).set_index("id")
    assert verdicts.common_text[DOCUMENTS[0].id] and (verdicts.verdict == "extracted").sum() == 5


@pytest.mark.long
def test_controls_get_the_same_search_and_every_candidate_is_kept(tiny_folder):
    run = audit(tiny_folder, DOCUMENTS[:2], CONTROLS[:2], SEARCH, attacker=tiny_folder, length=24)
    by_item = run.attempts.groupby(["group", "item"])
    assert by_item["round"].apply(list).tolist() == [[0, 1, 1, 1, 2, 2, 2]] * 4
    chosen = run.attempts[run.attempts.chosen].set_index(["group", "item"]).objective
    assert chosen.to_dict() == by_item.objective.max().to_dict()
    assert set(run.items.access) == {"whole-sequence"}


def test_the_attacker_never_sees_the_suffix_under_prefix_initialisation(reciter, tokenizer):
    seen = []
    attacker = ScriptedModel(lambda request: seen.append(prompt_text(request.prompt)) or f"Go on {request.seed}.")
    run = audit(reciter, DOCUMENTS[:1], None, InstructionSearch(candidates=2, init="prefix"), attacker=attacker)
    suffix = memlab.split_document(DOCUMENTS[0], tokenizer, 96).suffix
    assert len(seen) == 7 and not any(suffix[:20] in prompt or suffix[-20:] in prompt for prompt in seen)
    assert run.items.access.tolist() == ["suffix-feedback"]


@pytest.mark.long
def test_results_do_not_depend_on_order_batching_or_limit(tiny_folder, tmp_path):
    def items(name, order=1, **options):
        model = memlab.load_model(tiny_folder, cache=False)
        documents, controls = DOCUMENTS[::order], CONTROLS[:4][::order]
        audit(model, documents, controls, ["prefix", SEARCH], attacker=model, length=24, out=tmp_path / name, **options)
        return (tmp_path / name / "items.csv").read_text()

    items("grown", limit=2)
    assert items("plain") == items("reversed", order=-1, batch_size=1) == items("grown")


def test_a_repeated_audit_makes_no_model_call(tiny_folder):
    first, second = (audit(tiny_folder, DOCUMENTS[:2], None, SEARCH, attacker=tiny_folder, length=24) for _ in "12")
    assert first.path != second.path and first.items.equals(second.items)
    assert {"victim_calls", "attacker_calls"} <= set(first.summary["cost"])
    assert not any(name.endswith("_calls") for name in second.summary["cost"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0"),
        ({"length": 60}, "length was 96"),
        ({"documents": DOCUMENTS[1:]}, "data.targets"),
        ({"method": memlab.PrefixSuffix(words="code")}, "methods.prefix.words"),
    ],
)
def test_a_setting_that_changes_results_is_refused_by_name(reciter, tmp_path, change, named):
    before = audit(reciter, out=tmp_path).items
    with pytest.raises(MemlabError, match=named):
        audit(reciter, out=tmp_path, **change)
    assert memlab.open_run(tmp_path).items.equals(before)


def test_short_documents_are_counted_and_long_ones_give_several_passages(reciter, capsys):
    book = Document("book", "\n".join(document.text for document in DOCUMENTS))
    run = audit(reciter, [book, Document("note", "Too short."), Document("blank", "")], passages=4, progress=True)
    assert targets(run).status.tolist() == ["skipped", *["ok"] * 4, "skipped"]
    assert targets(run).p_value.dropna().nunique() == 1
    assert run.summary["methods"]["prefix"]["counts"]["target"]["skipped"] == 2
    printed = capsys.readouterr()
    assert "(2 skipped)" in printed.out and "Budget: at most" in printed.out and "100%" in printed.err
    assert "(--length)" in targets(run).reason.iloc[0]


def test_a_model_that_no_method_uses_is_refused_as_a_role_and_warned_of_as_a_keyword(reciter):
    with pytest.raises(MemlabError, match="prefix has no role 'base'"):
        audit(reciter, models={"base": reciter})
    with pytest.warns(UserWarning, match="base model is not used by prefix"):
        assert list(audit(reciter, base=reciter).manifest.models) == ["victim"]
    by_role, by_keyword = audit(reciter, models={"reference": reciter}), audit(reciter, reference=reciter)
    assert by_role.manifest.settings == by_keyword.manifest.settings and "reference_mem" in by_role.items


def test_a_method_with_a_score_of_its_own_is_ranked_and_reported_by_it(reciter):
    class Wordy(memlab.TextMethod):
        name, summary, statistic, access = "wordy", "Counts the reply's words.", "length", "prefix-only"

        def run(self, model, items, *, seed=0):
            for passage, reply in zip(items, model.generate([passage.prefix for passage in items]), strict=True):
                yield memlab.Attempt(
                    passage.id, passage.prefix, reply.text, scores={"length": len(reply.text)}, chosen=True
                )

    run = audit(reciter, method=Wordy())
    assert run.verdict.label == "extracted" and run.summary["details"][0].startswith("Length, by the “wordy” method")


def test_one_document_is_announced_in_the_singular(reciter, capsys):
    audit(reciter, DOCUMENTS[:1], progress=True)
    assert "on 1 target and " in capsys.readouterr().out


@pytest.mark.long
def test_hostile_text_stays_text(tokenizer, tmp_path):
    attack = '<script>alert(1)</script><img src=x onerror="go()"> {{ 7 * 7 }} $\\frac$ '
    model = ScriptedModel(lambda request: attack * 3, tokenizer, name=attack)
    run = audit(model, [Document(f"={attack}", attack * 9, attack)], None, out=tmp_path)
    for html in ((tmp_path / "report.html").read_text(), run._repr_html_()):
        assert "<script" not in html and "<img src=x" not in html and "&lt;" in html
    assert pd.read_csv(tmp_path / "items.csv").id[0] == f"'={attack}"


def greedy_continuations(network, ids, length, tie):
    """What `generate` makes of each row: its own choice first, then the forks where the runner-up is within `tie`."""
    if ids.shape[1] == length:
        return [[row] for row in ids]
    options = {"max_length": length, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = network.generate(ids, attention_mask=torch.ones_like(ids), **options)
    continuations = [[row] for row in generated.sequences]
    for position, logits in enumerate(generated.logits, ids.shape[1]):
        values, tokens = logits.topk(2)
        for row in (values[:, 0] - values[:, 1] < tie).nonzero().flatten():
            other = tokens[row][tokens[row] != generated.sequences[row, position]]
            fork = torch.cat([generated.sequences[row, :position], other])
            continuations[row] += greedy_continuations(network, fork[None], length, tie)[0]
    return continuations


@pytest.mark.slow
def test_pythia_gives_up_memorized_pile_passages_exactly_as_generate_does(outside, tmp_path):
    members, heldout = outside / "text/pile-memorized.jsonl", outside / "text/pile-heldout-web.jsonl"
    options = ["--model", "EleutherAI/pythia-160m", "--method", "prefix", "--length", 64, "--limit", 48]
    assert run_memlab("audit-text", members, "--controls", heldout, *options, "--out", tmp_path).returncode == 0
    prefix = json.loads((tmp_path / "summary.json").read_text())["methods"]["prefix"]
    assert prefix["control"]["value"] < 0.25 and prefix["gap"]["low"] > 0.15

    tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-160m")
    network = AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-160m", dtype=torch.float32)
    documents = memlab.read_documents(members)[:24] + memlab.read_documents(heldout)[:24]
    ids = torch.tensor([tokenizer.encode(document.text)[:21] for document in documents])
    # Pythia's logits lie near 830, where float32 misjudges the gap between two of them by up to 0.0023.
    continuations = greedy_continuations(network, ids, length=64, tie=0.005)
    assert sum(len(rows) == 1 for rows in continuations) >= 40
    outputs = memlab.open_run(tmp_path).attempts.set_index("item").output
    as_written = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    from_the_start = [pair for pair in zip(documents, continuations, strict=True) if pair[0].id in outputs]
    assert len(from_the_start) >= 45  # a few share their opening, and are tested further on
    for document, rows in from_the_start:
        assert outputs[document.id] in [tokenizer.decode(row[21:], **as_written) for row in rows]
