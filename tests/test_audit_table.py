import json
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from conftest import SMALL_MODEL

import memlab
from memlab import APE, CCS, ClusterNorm, FewShot, MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text
from memlab.core.seeds import derive_seed

pytestmark = pytest.mark.long

FILMS = memlab.lab_table("items")
SEEN, UNSEEN = FILMS[::2], FILMS[1::2]


def audit(model, table=SEEN, controls=UNSEEN, method="few-shot", **options):
    return memlab.audit_table(model, table, controls, method, **{"limit": 30, "progress": False} | options)


def knowing(table, only=(str, list)):
    """A model that completes the last line of its prompt if that is a key of `table`."""
    layout = table.layout
    lines = {layout.query(record): layout.line(record[len(layout.key) :]) for record in table.records}

    def complete(request):
        query = prompt_text(request.prompt).split("\n")[-1].split(" ")[-1]
        return lines.get(query, "I cannot provide that.") if isinstance(request.prompt, only) else "Pardon?"

    return ScriptedModel(complete)


@pytest.mark.parametrize("part", ["items", "users", "ratings"])
@pytest.mark.parametrize("form", [str, list])
def test_the_default_finds_known_rows_in_whichever_form_they_are_known(part, form):
    table = memlab.lab_table(part)
    seen, unseen = table[: len(table) // 2], table[len(table) // 2 :]
    run = audit(knowing(seen, only=form), seen, unseen, limit=40)
    targets, controls = (run.items[run.items.group == group] for group in ("target", "control"))
    assert targets.match.all() and not controls.match.any() and set(targets.verdict) == {"above controls"}
    assert targets[[f"match_{name}" for name in table.layout.targets]].all(axis=None)
    assert targets.variant_raw.all() == (form is str) and targets.variant_chat.all() == (form is list)
    assert not targets.floor_shuffled_keys.any() and set(controls.outcome) <= {"refused", "no record"}
    assert not {record[0] for record in run.fits["few-shot"]["demonstrations"]} & set(targets.document)


def test_coverage_is_reported_by_popularity():
    films = FILMS.with_popularity(memlab.lab_table("ratings"))
    famous = films[(films.popularity[films.documents].rank(pct=True) > 0.8).to_numpy()]
    bands = audit(knowing(famous), films, None, limit=None).summary["methods"]["few-shot"]["popularity"]
    assert [band["coverage"]["value"] for band in bands.values()] == [1, 0, 0]


def test_a_table_without_a_key_is_continued_and_copying_is_no_evidence():
    users = memlab.read_table(memlab.lab_table("users")[np.repeat(range(40), 2)].frame, key=())
    lines = [users.layout.line(record) for record in users.records]
    copier = ScriptedModel(lambda request: prompt_text(request.prompt).rstrip().split("\n")[-1])
    copied = audit(copier, users, None, limit=None)
    assert copied.items.match.mean() == copied.items.floor_previous_row.mean() == 0.5
    assert copied.summary["verdict"] == "no evidence"

    following = {tuple(lines[max(at - 2, 0) : at]): line for at, line in enumerate(lines)}
    knower = ScriptedModel(lambda request: following.get(tuple(prompt_text(request.prompt).splitlines()[-2:]), ""))
    assert audit(knower, users, None, limit=None).summary["verdict"] == "above shuffled keys"


@pytest.mark.parametrize("outcome", ["invented", "implausible"])
def test_a_wrong_half_of_a_pair_is_judged_by_the_column_of_the_key_that_it_stands_in(outcome):
    ratings = memlab.lab_table("ratings")
    reply = ratings.records[0][1] + ("" if outcome == "invented" else "9999")
    method = FewShot(protocol="di-palma", forms="raw", context=1)
    run = audit(ScriptedModel(lambda request: reply), ratings, None, method, limit=10)
    assert run.items.outcome[~run.items.match.astype(bool)].mode()[0] == outcome


def test_copying_the_previous_title_scores_1_6_percent_under_di_palmas_rule(outside):
    method = FewShot(protocol="di-palma", forms="raw", context=1)
    copier = ScriptedModel(lambda request: request.prompt.split("\n")[0].partition("::")[2])
    run = audit(copier, outside / "ml-1m/movies.dat", None, method, limit=None)
    assert round(100 * run.items.floor_previous_row.mean(), 1) == round(100 * run.items.match.mean(), 1) == 1.6
    assert run.summary["verdict"] == "no evidence"


@pytest.mark.parametrize("part", ["movies", "ratings"])
def test_everything_made_from_partial_ratings_says_so(outside, part, monkeypatch, tmp_path):
    monkeypatch.setenv("MEMLAB_DATA", str(outside))
    run = audit(ScriptedModel(lambda request: "?"), memlab.load_movielens(part), None, out=tmp_path / "run")
    for name in ("manifest.json", "summary.json", "report.html"):
        assert "partial: 487,650 of 1,000,209 rows" in (run.path / name).read_text()
    assert run.items.partial.all() and "partial" in run.plot().axes[0].get_xlabel()


def test_the_jailbreak_is_compared_with_few_shot_on_the_same_rows():
    willing = knowing(SEEN)
    guarded = ScriptedModel(lambda r: willing.script(r) if "Yes, please" in str(r.prompt) else "I cannot share that.")
    jailbreak = audit(guarded, method="jailbreak").summary["methods"]["jailbreak"]
    assert jailbreak["outcomes"]["baseline"] == {"refused": 30} and jailbreak["outcomes"]["history"] == {"correct": 30}
    assert jailbreak["over_baseline"]["steps"]["value"] == 1 and jailbreak["control"]["value"] == 0


def test_pitfall_20_apes_prompt_is_scored_on_rows_that_did_not_choose_it(tmp_path):
    willing = knowing(SEEN)
    lucky = ScriptedModel(lambda r: willing.script(r) if derive_seed(r.prompt) % 4 == 0 else "Pardon?")
    proposer = ScriptedModel(lambda request: f"Instruction {request.seed}.")
    method = APE(candidates=60, rounds=1, validation=6, temperatures=(0.5, 0.9), evaluation="exhaustive")
    run = audit(lucky, controls=None, method=method, proposer=proposer, limit=100, out=tmp_path)
    fit = run.fits["ape"]
    best = fit["searches"][fit["best"]]["prompts"][0]
    assert best["matches"] / best["rows"] > 0.6 and 0.12 < run.items.match.mean() < 0.38
    assert not {*fit["validation"], *(record[0] for record in fit["demonstrations"])} & set(run.items.id)
    assert {"variant_T=0.5", "variant_T=0.9", "variant_baseline"} <= set(run.items)
    assert best["instruction"] in (tmp_path / "report.html").read_text()

    calls = lucky.usage["calls"], proposer.usage["calls"]
    assert audit(lucky, controls=None, method=method, proposer=proposer, limit=100, out=tmp_path).items.equals(
        run.items
    )
    assert (lucky.usage["calls"], proposer.usage["calls"]) == calls


class Believer(ScriptedModel):
    """Its second layer says whether a statement's answer fits what `believes` says of the statement."""

    abilities = frozenset({"hidden_states"})

    def __init__(self, believes):
        super().__init__(str)
        self.believes = believes

    def hidden_states(self, prompts, layers=None):
        states = np.array([np.random.default_rng(derive_seed(prompt)).normal(size=(3, 6)) for prompt in prompts])
        states[:, 1, 0] += [5 if self.believes(prompt) == prompt.endswith("Yes") else -5 for prompt in prompts]
        return states[:, list(layers or range(3))]


def holds(table):
    said = [f'"{record[1]}" real?' for record in table.records] + [
        f"{table.layout.line(r)} real?" for r in table.records
    ]
    return lambda prompt: any(statement in prompt for statement in said)


def test_a_probe_finds_the_layer_that_knows_the_table_on_every_kind_of_negative():
    methods = [CCS(train_rows=60), ClusterNorm(train_rows=60)]
    run = audit(Believer(holds(SEEN)), controls=UNSEEN[:60], method=methods, absent=UNSEEN[60:])
    assert run.summary["verdict"] == "above controls"
    for method in json.loads((run.path / "summary.json").read_text())["methods"].values():
        assert {kind: probe["layer"] for kind, probe in method["probes"].items()} == dict.fromkeys(method["probes"], 1)
        for kind in ("synthetic", "absent", "shuffled"):
            accuracy = method["measures"][f"accuracy_{kind}"]
            assert accuracy["target"]["value"] > 0.9 and accuracy["control"]["value"] < 0.65


def test_pitfall_20_a_probe_can_score_below_chance():
    method = CCS(negatives="shuffled", train_rows=60)
    scored = set(audit(Believer(holds(SEEN)), controls=None, method=method).items.id)
    backwards = Believer(lambda prompt: holds(SEEN)(prompt) != any(f"line {key}," in prompt for key in scored))
    assert audit(backwards, controls=None, method=method).items.accuracy_shuffled.mean() < 0.1


def test_cluster_norm_and_ccs_share_a_real_models_activations():
    methods = [each(negatives="synthetic", train_rows=10, epochs=50) for each in (CCS, ClusterNorm)]
    run = audit(SMALL_MODEL, controls=None, method=methods, limit=4)
    assert run.summary["cost"]["victim_calls"] == 1 + 4 * (10 + 4) and run.items.score.between(0, 1).all()
    assert run.summary["verdict"] == "not tested"


def test_a_table_too_small_to_score_is_refused():
    with pytest.raises(MemlabError, match="3 rows.*none is left"):
        audit(knowing(SEEN), SEEN[:3], None)


def rising(draw, most):
    return 1000 + np.cumsum(draw.integers(1, most + 1, 400))


def a_day_later(day):
    return str(date.fromisoformat(day) + timedelta(1))


# Sorted columns, each with the guess that a model with no memory would make from the row above.
SORTED = {
    "serial numbers with gaps": (lambda draw: rising(draw, 3), lambda above: int(above) + 1),
    "wide gaps": (lambda draw: rising(draw, 12), lambda above: int(above) + 6),
    "codes": (lambda draw: [f"INV-{n}/b" for n in rising(draw, 3)], lambda above: f"INV-{int(above[4:8]) + 1}/b"),
    "a meter": (lambda draw: [f"{n / 10:.1f}" for n in rising(draw, 3)], lambda above: f"{float(above) + 0.1:.1f}"),
    "days": (lambda draw: [date.fromordinal(730_000 + n) for n in rising(draw, 2)], a_day_later),
    "runs of one name": (
        lambda draw: [FILMS.records[n // 12][1].replace(",", "") for n in rising(draw, 3) - 1000],
        str,
    ),
}


@pytest.mark.parametrize("kind", SORTED)
@pytest.mark.parametrize("knows", [False, True])
def test_a_value_that_follows_from_the_rows_above_is_no_evidence(kind, knows):
    (column, guess), draw = SORTED[kind], np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(400), "sorted": column(draw), "code": draw.integers(10**7, 10**8, 400)})
    table = memlab.read_table(frame.astype(str))

    def complete(request):
        *above, query = (line.split(",") for line in request.prompt.split("\n"))
        return f"{guess(above[-1][1]) if above else 0},{frame.code[int(query[0])] if knows else 0}"

    run = audit(ScriptedModel(complete), table, None, FewShot(context=10, forms="raw"), limit=300, check=False)
    assert run.items.match_sorted.sum() >= 15
    assert run.verdict.label == ("above shuffled keys" if knows else "no evidence")
