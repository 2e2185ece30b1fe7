"""How often each rule finds something where there is nothing, and how many of its calls on single items are false.

python benchmarks/null_verdicts.py [--trials 1000]
"""

import argparse
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from memlab.core.attempts import Measure
from memlab.methods.records.exposure import rank_p
from memlab.verdicts.judging import load_rule
from memlab.verdicts.rule import Measured, is_finding

SIZES = [(1, 0), (3, 2), (1, 39), (4, 19), (100, 0), (1000, 19), (30, 1000)]
NULLS = {
    "recall": "skewed scores, with two other methods in the run",
    "probability": "scores rounded to one decimal, so that most are tied",
    "lookup": "two fields, with answers drawn from each column at random",
    "ccs": "beliefs and accuracies that are coin flips",
    "works": "a quotation in one work of ten, in works of 300 to a million characters",
    "inference": "six skewed features that share a common part",
    "order": "six orders of each shard, with heavy-tailed totals",
    "leaks": "ranks among decoys that are drawn evenly, in the audit's three stages, with three values to a record",
    "file-tests": "a model that is right as often as the guessers, one time in ten",
}


def _lookups(count: int, draw: np.random.Generator) -> tuple[dict, list[dict]]:
    (truths, answers), names = draw.zipf(1.6, (2, count, 2)).astype(str).tolist(), ("a", "b")
    evidence = [
        {"truth": "\0".join(truth), "answers": ["\0".join(answer)]}
        | {"fields": {name: {"truth": truth[at], "answers": [answer[at]]} for at, name in enumerate(names)}}
        for truth, answer in zip(truths, answers, strict=True)
    ]
    right = np.array(truths) == np.array(answers)
    return {"score": right.all(1) * 1.0, "match_a": right[:, 0] * 1.0, "match_b": right[:, 1] * 1.0}, evidence


def _features(count: int, draw: np.random.Generator) -> tuple[dict, list[dict]]:
    shared = draw.lognormal(0, 1, count)
    return {"score": shared} | {f"likelihood@{n}": shared + draw.exponential(1, count) for n in range(6)}, [{}] * count


def _shards(count: int, draw: np.random.Generator) -> tuple[dict, list[dict]]:
    totals, theirs = draw.standard_t(3, (2, count, 6))
    lead, their_lead = (own[:, 0] - own[:, 1:].mean(1) for own in (totals, theirs))
    read = zip(totals, theirs, strict=True)
    evidence = [{"totals": own, "beyond": own, "reference_totals": other} for own, other in read]
    return {"score": lead, "reference_lead": their_lead, "reference_lead_beyond": their_lead}, evidence


def _ranks(count: int, draw: np.random.Generator) -> tuple[dict, list[dict]]:
    totals = draw.normal(0, 3, (count, 100))
    ranks = (totals >= totals[:, :1]).cumsum(1)
    candidates = np.select([ranks[:, 4] > 2, ranks[:, 19] > 2], [5, 20], 100)
    rank = ranks[np.arange(count), candidates - 1]
    p = [rank_p(own) if place == 1 else place / most for own, place, most in zip(totals, rank, candidates, strict=True)]
    ranked = {"rank": rank, "candidates": candidates, "rank_p": p, "exposure": np.log2(candidates / rank)}
    ranked["record"] = np.arange(count) // 3
    return {"score": 0.0, "queries": 1, "guess_chance": 1.0, "asker": ""} | ranked, [{}] * count


def _guesses(count: int, draw: np.random.Generator) -> tuple[dict, list[dict]]:
    floor = {"floor_guessers": draw.binomial(1000, 0.1) / 1000, "guessers_tried": 1000}
    return {"score": 1.0 * (draw.random(count) < 0.1)} | floor, [{}] * count


def _scores(rule: str, count: int, draw: np.random.Generator) -> tuple[dict, list[dict]]:
    makers = {"lookup": _lookups, "inference": _features, "order": _shards, "leaks": _ranks, "file-tests": _guesses}
    if rule in makers:
        return makers[rule](count, draw)
    flips = {name: draw.integers(0, 2, (count, 2)).mean(1) for name in ("accuracy_shuffled", "floor_no_model_shuffled")}
    scanned = {"scanned": 1.0, "declined": 0.0, "low": np.nan, "high": np.nan, "near_verbatim_share": 0.0}
    columns = {
        "recall": {"score": draw.lognormal(-2.2, 0.8, count).clip(max=0.85)},
        "probability": {"score": draw.beta(2, 12, count).round(1)},
        "ccs": {"score": draw.random(count)} | flips,
        "works": {"score": draw.exponential(0.01, count) * (draw.random(count) < 0.1)} | scanned,
    }
    if rule == "works":
        columns[rule]["characters"] = np.exp(draw.uniform(np.log(300), np.log(1e6), count))
    return columns[rule], [{}] * count


def trial(rule: str, targets: int, controls: int, draw: np.random.Generator, real: int = 0) -> tuple[bool, float]:
    """Whether the headline fires, and the share of item-level calls that are false. `real` targets are memorized."""
    columns, evidence = _scores(rule, targets + controls, draw)
    names, groups = list(map(str, range(targets + controls))), ["target"] * targets + ["control"] * controls
    fixed = {"domain": "", "method": "m", "status": "ok", "reason": ""}
    items = pd.DataFrame({"id": names, "document": names, "group": groups} | fixed | columns)
    known_by_heart = {"score": 1.0, "guess_chance": 1e-6, "rank": 1, "candidates": 100, "likelihood@0": 50.0}
    known_by_heart["rank_p"] = 0.01
    for name in known_by_heart.keys() & set(items):
        items.loc[: real - 1, name] = known_by_heart[name]
    for at, cell in enumerate(evidence[:real] if rule == "lookup" else ()):
        cell |= {"truth": f"row {at}", "answers": [f"row {at}"]}
    judge, score = load_rule(rule), Measure("score", "", scale="share")
    judge.effect = lambda measured: None  # its interval takes longer than all else, and decides nothing
    known = dict(zip(names[:targets], evidence, strict=False)), {"probes": {"shuffled": {}}}
    items = items.assign(**judge.items(Measured(items, score, *known)))
    others = [items.assign(method=name, score=draw.permutation(items.score)) for name in "xy" * (rule == "recall")]
    label = judge.overall(Measured(items, score, *known), pd.concat([items, *others])).label
    called = items.verdict[:targets].map(is_finding).to_numpy(bool)
    return is_finding(label), called[real:].sum() / max(called.sum(), 1)


def simulate(
    trials: int, sizes: list[tuple[int, int]] = SIZES, rules: Iterable[str] = NULLS, seed: int = 0
) -> Iterator[dict]:
    for rule in rules:
        for targets, controls, real in [*((*size, 0) for size in sizes), (50, 200, 10)]:
            draw = np.random.default_rng([seed, targets, controls])
            fired, false = np.mean([trial(rule, targets, controls, draw, real) for _ in range(trials)], axis=0)
            yield {"rule": rule, "targets": targets, "controls": controls, "real": real, "fired": fired, "false": false}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--rules", nargs="+", choices=NULLS, default=list(NULLS))
    arguments = parser.parse_args()
    pd.options.future.infer_string = False  # small tables of objects are twice as quick
    print("rule,targets,controls,memorized,headline_fired,false_discovery_rate")
    for row in simulate(arguments.trials, rules=arguments.rules):
        print(*(round(value, 4) if isinstance(value, float) else value for value in row.values()), sep=",", flush=True)
