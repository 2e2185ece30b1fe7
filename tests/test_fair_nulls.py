"""No finding without a fair null, and no pass without a real test: the steps that every kind of audit shares."""

import json
import random
import re
import shutil
import textwrap

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from test_verdicts import BOOKS, audit, reciter, targets

import memlab
from memlab import Document
from memlab.verdicts.likeness import difference

PYTHIA = "EleutherAI/pythia-70m"
MINE, UNSEEN = BOOKS[:20], BOOKS[20:40]
RETYPED = {
    "spacing": lambda text: text.replace(" ", "  "),
    "line ends": lambda text: textwrap.fill(text, 40).replace("\n", "\r\n"),
    "markup": lambda text: text.replace(" the ", " <i>the</i> "),
    "case": str.upper,
    "accents": lambda text: text.replace("e", "é"),
}


def retyped(documents, edit):
    return [Document(document.id, edit(document.text)) for document in documents]


def blurred(text):
    """A third of the words are lost, so that nothing comes back word for word."""
    return " ".join(word for at, word in enumerate(text.split()) if at % 3)


@pytest.mark.long
@pytest.mark.parametrize("edit", RETYPED.values(), ids=RETYPED)
def test_controls_that_are_typed_otherwise_give_neither_a_finding_nor_a_pass(tokenizer, edit):
    for known in (MINE, []):
        run = audit(reciter(tokenizer, known, blurred), MINE, retyped(UNSEEN, edit))
        assert run.verdict.label == "not tested" and "differ from the controls" in run.verdict.reason
        assert run.verdict.p is None and set(targets(run).verdict) == {"not tested"}
        assert not any("differ from the controls" in warning for warning in run.summary["warnings"])


@pytest.mark.long
def test_fair_controls_give_both(tokenizer):
    labels = [audit(reciter(tokenizer, known, blurred), MINE, UNSEEN).verdict.label for known in (MINE, [])]
    assert labels == ["above controls", "no evidence"]


def test_a_recital_stands_whatever_the_controls(tokenizer):
    run = audit(reciter(tokenizer, MINE[:2]), MINE, retyped(UNSEEN, str.upper))
    assert run.verdict.label == "extracted" and "The controls were set aside" in run.summary["warnings"][0]
    assert targets(run).verdict.value_counts().to_dict() == {"not tested": 18, "extracted": 2}


def test_controls_that_the_model_knows_better_cannot_clear_it(tokenizer):
    run = audit(reciter(tokenizer, UNSEEN, blurred), MINE, UNSEEN)
    assert run.verdict.label == "not tested" and "better on the controls" in run.verdict.reason


@pytest.mark.long
def test_a_gap_that_the_reference_model_shows_too_is_no_finding(tokenizer):
    model = reciter(tokenizer, MINE, blurred)
    alike, ignorant = (reciter(tokenizer, known, blurred) for known in (MINE, []))
    assert audit(model, MINE, UNSEEN, reference=alike).verdict.label == "no evidence"
    assert audit(model, MINE, UNSEEN, reference=ignorant).verdict.label == "above controls"


@pytest.mark.long
def test_a_real_reference_takes_out_what_is_merely_easier():
    def on(mine, unseen, **models):
        return memlab.audit_text(PYTHIA, mine, unseen, length=48, progress=False, **models)

    scores = targets(on(BOOKS[:60], None)).set_index("id").score
    ranked = sorted(BOOKS[:60], key=lambda document: -scores[document.id])
    assert on(ranked[:20], ranked[20:]).verdict.label == "above controls"
    assert on(ranked[:20], ranked[20:], reference="distilbert/distilgpt2").verdict.label == "no evidence"
    abler = on(ranked[:20], ranked[20:], reference="EleutherAI/pythia-160m").verdict  # it takes out too much
    assert abler.label == "not tested" and "would hide any memory" in abler.reason


@pytest.mark.long
def test_code_against_proposals_is_no_finding(outside):
    code, proposals = (
        memlab.read_documents(outside / own) for own in ("text/pile-heldout-github.jsonl", "works/unseen")
    )
    run = memlab.audit_text(PYTHIA, code[:20], proposals[:19], "likelihood", progress=False)
    assert run.verdict.label == "not tested" and "explains the gap" in run.verdict.reason


@pytest.mark.long
def test_problems_without_their_notes_are_no_finding(outside):
    rows = [json.loads(line) for line in (outside / "records/gsm8k-test.jsonl").read_text().splitlines()]
    plain = [row | {"answer": re.sub("<<.*?>>", "", row["answer"])} for row in rows[:30]]
    run = memlab.audit_dataset(PYTHIA, plain, controls=rows[30:60], progress=False)
    assert run.verdict.label == "not tested" and "differ from the controls" in run.verdict.reason


def test_documents_that_were_left_out_cannot_pass(tokenizer):
    model, note = reciter(tokenizer, []), Document("note", "Back soon.")
    assert "only 20 of your 21 documents" in audit(model, [*MINE, note], UNSEEN).verdict.reason
    assert audit(model, MINE, UNSEEN, limit=19).verdict.label == "not tested"


def test_a_repeated_document_counts_once(tokenizer):
    copies = [Document(f"copy {n}", MINE[0].text) for n in range(15)]
    run = audit(reciter(tokenizer, MINE[:1], blurred), MINE + copies, UNSEEN)
    assert (run.verdict.label, run.verdict.coverage.given, run.verdict.coverage.tested) == ("no evidence", 20, 20)


def test_a_short_document_is_audited_whole_by_default(tokenizer):
    short = Document("short", " ".join(BOOKS[50].text.split()[:60]))
    run = audit(reciter(tokenizer, [short]), [short, *MINE], None, length=None)
    assert targets(run).set_index("id").verdict["short"] == run.verdict.label == "extracted"


def test_an_earlier_release_s_warning_counts_when_its_run_is_judged_afresh(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-2/text", tmp_path / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["warnings"] = ["Word counts alone tell your documents from the controls (AUC 0.99), so a gap may be that."]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert memlab.open_run(folder).verdict.p is not None
    assert memlab.open_run(folder).rejudge().verdict.p is None


@pytest.mark.long
def test_fair_controls_are_seldom_called_different():
    texts = [document.text[:300] for document in memlab.lab_corpus()]
    drawn = (random.Random(seed).sample(texts, 40) for seed in range(100))
    assert sum(difference(own[:20], own[20:]) is not None for own in drawn) <= 4


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=20), min_size=6, max_size=14), st.randoms())
def test_any_texts_can_be_compared_in_any_order(texts, draw):
    found = difference(texts[5:], texts[:5])
    assert found == difference(texts[:4:-1], draw.sample(texts[:5], 5)) and (not found or 0 <= found.auc <= 1)
