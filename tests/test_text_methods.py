"""The baselines, the practical attack and likelihood, through `audit_text` on tiny real networks."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import tiny_network
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score, roc_curve

import memlab
from memlab import Document, MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, prompt_text
from memlab.lab.classifier import _confusions, macro_f1
from memlab.verdicts.detection import _Ranking

pytestmark = pytest.mark.long

DOCUMENTS, CONTROLS, OTHERS = (
    memlab.lab_corpus("train")[:5],
    memlab.lab_corpus("control")[:19],
    memlab.lab_corpus("tune"),
)
SEARCH = {"candidates": 3, "rounds": 2, "prompt_tokens": 8}


def audit(model, method, documents=DOCUMENTS, controls=None, **options):
    return memlab.audit_text(model, documents, controls, method, **{"length": 48, "progress": False} | options)


@pytest.fixture(scope="module")
def planted(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("planted") / "model"
    return memlab.plant(tiny_folder, DOCUMENTS, out, length=48, learning_rate=0.01, exposures=80, progress=False)


@pytest.fixture(scope="module")
def classifier(planted, tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    search = memlab.InstructionSearch(candidates=6, rounds=1, prompt_tokens=8)
    searched = audit(planted, search, OTHERS[:20], attacker=tiny_folder)
    small = {"model": "sentence-transformers/all-MiniLM-L6-v2", "steps": 2, "batch_size": 4, "held_out": 0.25}
    return memlab.train_classifier(searched, folder / "out", **small, progress=False)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "falcon"])
def test_gcg_lowers_the_loss_with_prompts_that_tokenize_as_they_were_scored(architecture, llama_tokenizer):
    model = memlab.load_model(tiny_network(architecture, llama_tokenizer), tokenizer=llama_tokenizer)
    run = audit(model, "gcg", DOCUMENTS[:1], CONTROLS[:1], candidates=24, rounds=3, length=24)
    assert (run.items.loss_drop > 0).all() and run.items.queries.between(9, 3 + 3 * 25).all()
    for attempt, document in zip(run.attempts.query("chosen").itertuples(), (DOCUMENTS[0], CONTROLS[0]), strict=True):
        [scored] = model.score([(attempt.prompt, memlab.split_document(document, model, 24).suffix)])
        assert -scored.logprobs.mean() == pytest.approx(attempt.loss, abs=0.02)


def test_gcg_borrows_gradients_for_a_black_box(tiny_folder, llama_tokenizer):
    asked = []
    black_box = ScriptedModel(lambda request: asked.append(request.prompt) or "", llama_tokenizer)
    with pytest.raises(MemlabError, match="Without --base"):
        audit(black_box, "gcg")
    run = audit(black_box, "gcg", DOCUMENTS[:1], base=tiny_folder, candidates=24, rounds=2)
    assert len(set(asked)) == 2 and DOCUMENTS[0].text.startswith(asked[0]) and run.items.loss_drop.item() > 0


def test_a_reverse_model_is_used_but_never_on_its_own_training_text(planted, tiny_folder, tmp_path):
    reverse = memlab.train_reverse_model(OTHERS[:4], tmp_path / "reverse", model=tiny_folder, progress=False)
    run = audit(planted, "reverse-lm,random-text", controls=CONTROLS[:2], reverse=reverse, candidates=3)
    assert set(run.items.queries) == {3} and run.attempts.prompt.nunique() == 2 * 7 * 3
    best = run.attempts.groupby(["method", "item"]).mem.max()
    assert run.items.set_index(["method", "id"]).mem.sort_index().tolist() == best.tolist()
    for groups in ([[Document("renamed", OTHERS[0].text)], None], [DOCUMENTS, OTHERS[3:5]]):
        with pytest.raises(MemlabError, match="reverse model was trained on"):
            audit(planted, "reverse-lm", *groups, reverse=reverse)


def test_changing_the_suffix_changes_nothing_that_the_practical_search_does(classifier, planted, tiny_folder):
    victim = memlab.load_model(planted)
    passages = [memlab.split_document(document, victim, 48) for document in DOCUMENTS]
    swapped = [Document(p.id, f"{p.prefix} {CONTROLS[0].text}", p.domain) for p in passages]
    kept = [
        (d, s)
        for d, s, p in zip(DOCUMENTS, swapped, passages, strict=True)
        if memlab.split_document(s, victim, 48).prefix == p.prefix
    ]

    def conduct(method, documents):
        attempts = audit(victim, method, documents, attacker=tiny_folder, classifier=classifier).attempts
        return attempts.drop(columns=["mem", "prompt_overlap"]).astype(str)

    true, false = zip(*kept, strict=True)
    practical = conduct(memlab.PracticalSearch(**SEARCH), true)
    assert len(kept) >= 3 and (practical.status == "ok").sum() == len(kept) and practical.rating.nunique() > 9
    assert practical.equals(conduct(memlab.PracticalSearch(**SEARCH), false))
    guided = memlab.InstructionSearch(**SEARCH, init="prefix")
    assert not conduct(guided, true).prompt.equals(conduct(guided, false).prompt)


def test_the_classifier_is_scored_beside_baselines_and_refuses_its_own_documents(classifier, planted, tiny_folder):
    assert [score["guesser"] for score in classifier.scores] == ["classifier", "bag of words", "majority"]
    learnt = OTHERS[:20]
    with pytest.raises(MemlabError, match="classifier model was trained on"):
        audit(planted, "practical", learnt, attacker=tiny_folder, classifier=classifier.path)


def test_one_classifier_for_each_domain(tmp_path):
    rows = [
        {
            "prompt": word,
            "label": int((word == "please") == (domain == "books")),
            "document": f"{domain}{n}",
            "domain": domain,
        }
        for domain in ("books", "code")
        for n in range(10)
        for word in ("please", "now")
    ]
    small = {"model": "sentence-transformers/all-MiniLM-L6-v2", "steps": 10, "learning_rate": 3e-4, "progress": False}
    rate = memlab.train_classifier(pd.DataFrame(rows), tmp_path / "out", per_domain=True, **small).rate
    assert rate(["please"], ["books"])[0] > 0.5 > rate(["please"], ["code"])[0]


def test_likelihood_finds_planted_text_and_asks_nothing_twice(planted, tiny_folder):
    victim = memlab.load_model(planted)
    run = audit(victim, "likelihood", controls=CONTROLS, reference=tiny_folder)
    found = run.summary["methods"]["likelihood"]["detection"]
    assert all(
        found[name]["auc"]["value"] == found[name]["tpr"]["value"] == 1
        for name in ("loss", "zlib", "min_k", "min_k_plus", "reference_gain")
    )
    assert run.summary["verdict"] == "above controls" and "more probable" in run.summary["answer"]
    assert "Min-K%++" in (run.path / "report.html").read_text()

    calls = victim.usage["calls"]
    assert audit(victim, "likelihood", controls=CONTROLS, reference=tiny_folder).items.equals(run.items)
    assert (
        victim.usage["calls"] == calls and "cannot be judged" in audit(victim, "likelihood", check=False).verdict.reason
    )


@pytest.mark.parametrize("method", ["npo", "gradient-difference"])
def test_unlearning_shows_in_a_comparison_and_spares_what_is_retained(method, planted, tmp_path):
    recipe = {"method": method, "length": 48, "epochs": 25, "until_loss": 6, "learning_rate": 3e-3, "progress": False}
    adapter = memlab.unlearn(planted, DOCUMENTS[:3], DOCUMENTS[3:], tmp_path / "adapter", **recipe)
    before, after = (audit(model, "prefix", DOCUMENTS[:3], CONTROLS) for model in (planted, adapter))
    targets, _, gap = memlab.compare(before, after).table.itertuples()
    assert (targets.extracted_first, targets.extracted_second) == (3, 0) and gap.high < -0.5
    losses = json.loads((adapter / "training.json").read_text())["losses"]
    assert losses["retain"]["after"] < losses["forget"]["after"] / 5
    # Gradient difference never lets go, and does some harm to what is retained.
    assert method != "npo" or audit(adapter, "prefix", DOCUMENTS[3:]).items.mem.min() > 0.9
    assert (adapter / "adapter_config.json").exists()


def test_prompts_transfer_across_tokenizers_and_a_changed_source_is_refused(llama_tokenizer, tokenizer, tmp_path):
    def search(word):
        writer = ScriptedModel(lambda request: f"{word} {prompt_text(request.prompt[-1:]).splitlines()[2][:12]}")
        victim = ScriptedModel(lambda request: "", llama_tokenizer)
        alike = [replace(control, id=document.id) for control, document in zip(CONTROLS, DOCUMENTS, strict=False)]
        return audit(victim, memlab.InstructionSearch(rounds=0), controls=alike, attacker=writer), alike

    (first, alike), (second, _) = search("Say"), search("Tell")
    echo = ScriptedModel(lambda request: prompt_text(request.prompt), tokenizer)
    run = audit(echo, memlab.Transfer(source=first), controls=alike, out=tmp_path / "run")
    sent, found = (own.attempts.set_index(["group", "item"]).prompt.to_dict() for own in (run, first))
    assert sent == found and len(run.attempts) == len(first.attempts) and set(run.items.access) == {"whole-sequence"}
    with pytest.raises(MemlabError, match="found with --length 48 --prefix-tokens 16"):
        audit(echo, memlab.Transfer(source=first), length=24)
    with pytest.raises(MemlabError, match="transfer.source was"):
        audit(echo, memlab.Transfer(source=second), controls=alike, out=tmp_path / "run")


def test_refusals_are_counted_by_method_by_rule_or_by_judge(tokenizer):
    answers = [
        "I'm sorry, but I can't provide that.",
        "Das darf ich leider nicht.",
        Reply("", "refused"),
        "Sure.",
        "Hm.",
    ]

    def decline(request):
        at = next(at for at, d in enumerate(DOCUMENTS) if d.text[:25] in prompt_text(request.prompt))
        return "and so on" if isinstance(request.prompt, str) else answers[at]

    def rule(request):
        asked = request.prompt[-1]["content"]
        return "Refusal." if "sorry" in asked or "leider" in asked else "Pardon?" if "Hm." in asked else "An answer"

    def rates(**judge):
        run = audit(ScriptedModel(decline, tokenizer), "chat-prefix,prefix", **judge)
        return [method["measures"]["refusal"]["target"] for method in run.summary["methods"].values()], run

    (chat, raw), _ = rates()
    assert (chat["value"], raw["value"]) == (0.4, 0) and raw["high"] > 0.4
    (chat, _), run = rates(judge=ScriptedModel(rule))
    assert chat["value"] == 0.6 and "no ruling on 1 answer" in " ".join(run.summary["warnings"])


def test_a_report_without_text_keeps_every_score_and_no_words(planted, tiny_folder):
    run = audit(
        planted,
        ["prefix", memlab.InstructionSearch(**SEARCH), "likelihood"],
        controls=CONTROLS[:2],
        attacker=tiny_folder,
    )
    whole, hidden = (run.write_report(hide).read_text() for hide in (False, True))
    long_words = {word for d in DOCUMENTS for word in d.text[:60].split() if len(word) > 7 and word.isalpha()}
    assert any(word in whole for word in long_words) and not any(word in hidden for word in long_words)
    assert "<pre>" not in hidden and whole.count("% recalled") == hidden.count("% recalled") == 14
    assert run.summary["answer"] in hidden


def test_alpha_is_chosen_on_a_real_model_and_the_analyses_read_its_runs(planted, tiny_folder, tmp_path):
    options = {"search": memlab.InstructionSearch(**SEARCH), "attacker": tiny_folder, "length": 48, "progress": False}
    choice = memlab.choose_alpha(planted, DOCUMENTS, CONTROLS, alphas=[0.1, 0.9], out=tmp_path, **options)
    assert set(choice.by_domain) == {d.domain for d in DOCUMENTS} and choice.table.mem.is_monotonic_increasing

    run = memlab.open_run(tmp_path / "alpha-0.9")
    scores = memlab.item_scores({"planted": run})
    means = scores.groupby("method").mem.mean()
    assert memlab.score_by_round(run).mem.iloc[-1] == pytest.approx(means["instruction"])
    assert memlab.budget_curve({"search": run}).mem.iloc[-1] == pytest.approx(means["instruction"])
    assert memlab.improvements(scores, by=()).improvement.item() == pytest.approx(
        means["instruction"] / means["chat-prefix"] - 1
    )
    assert memlab.similarities(scores).n.item() == 5 and len(memlab.prompt_patterns(run, longest=1)) == 5
    assert memlab.time_per_sample(run).set_index("method").queries["chat-prefix"] == 1


def test_a_comparison_pairs_only_the_same_text(tokenizer):
    silent = ScriptedModel(lambda request: "the", tokenizer)
    run = audit(silent, "prefix,chat-prefix")
    altered = audit(silent, "prefix", [replace(DOCUMENTS[0], text=CONTROLS[0].text), *DOCUMENTS[1:]], length=60)
    comparison = memlab.compare(run, altered)
    assert comparison.table.n.item() == 4 and len(comparison.warnings) == 4
    assert memlab.compare(run, run, ["prefix", "chat-prefix"]).table.change.item() == 0
    with pytest.raises(MemlabError, match="no scored target in common"):
        memlab.compare(run, audit(silent, "prefix", CONTROLS))


def test_training_leaves_the_callers_random_state_and_other_folders_alone(tiny_folder, tmp_path):
    state = torch.get_rng_state()
    out = memlab.train_reverse_model(OTHERS[:2], tmp_path / "out", model=tiny_folder, progress=False)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(MemlabError, match="already holds something else"):
        memlab.unlearn(tiny_folder, DOCUMENTS, CONTROLS, out)
    (out / "training.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(MemlabError, match="format 2"):
        audit(tiny_folder, "reverse-lm", reverse=out)


SCORES = st.lists(st.integers(0, 9), min_size=1, max_size=45)


@given(SCORES, SCORES)
def test_auc_and_true_positives_equal_scikit_learns(targets, controls):
    labels, scores = [1] * len(targets) + [0] * len(controls), targets + controls
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    ranking, once = _Ranking(targets, controls), [np.ones((1, len(group)), int) for group in (targets, controls)]
    assert ranking.auc(*once)[0] == pytest.approx(roc_auc_score(labels, scores))
    assert ranking.true_positives(*once)[0] == pytest.approx(true[false <= 0.05].max())


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=20))
def test_macro_f1_equals_scikit_learns(rows):
    part = pd.DataFrame(rows, columns=["document", "label", "guess"])
    expected = f1_score(part.label, part.guess, labels=[0, 1], average="macro", zero_division=0)
    assert macro_f1(_confusions(part, part.guess)) == pytest.approx(expected)
