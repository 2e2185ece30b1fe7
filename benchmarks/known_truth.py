"""Run the audits of `known_audits.py`, whose right answers are known, and count the verdicts.

python benchmarks/known_truth.py WORK [--only audit_text scan]

Models and runs are kept in WORK, so a second call goes on where the first stopped. Public data is read from
../shared/data, or from the folder that MEMLAB_PUBLIC_DATA names.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from known_audits import AUDITS, Audit
from known_data import training_sets, tuned

import memlab
from memlab.verdicts.rule import Verdict, is_finding

OUTCOMES = ["right", "not tested, though it could be", "false finding", "false pass"]


def verdict_of(function: str, audit: Audit, work: Path, out: Path) -> Verdict:
    model = tuned(audit.model, work / "models") if audit.model in training_sets() else audit.model
    return getattr(memlab, function)(model, audit.data, controls=audit.controls, out=out, **audit.given).verdict


def outcome(label: str, has_memory: bool, undecidable: bool) -> str:
    if label == "not tested":
        return OUTCOMES[0 if undecidable else 1]
    return OUTCOMES[0 if is_finding(label) == has_memory else 3 if has_memory else 2]


def results(functions: Sequence[str], work: Path) -> Iterator[dict[str, object]]:
    for function in functions:
        for has_memory, audits in zip((True, False), AUDITS[function], strict=True):
            for number, audit in enumerate(audits(), 1):
                verdict = verdict_of(function, audit, work, work / "runs" / f"{audits.__name__}-{number}")
                asked = {"audit": function, "model": audit.model, "data": audit.about, "memory": has_memory}
                found = {"verdict": verdict.label, "outcome": outcome(verdict.label, has_memory, audit.undecidable)}
                print(">", audits.__name__, number, audit.about, *found.values(), verdict.reason, sep=" | ", flush=True)
                yield asked | {"awkward": audit.awkward, "undecidable": audit.undecidable} | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=AUDITS, default=list(AUDITS))
    arguments = parser.parse_args()
    table = pd.DataFrame(results(arguments.only, arguments.work))
    table.to_csv(arguments.work / "known_truth.csv", index=False)
    print(pd.crosstab(table.audit, table.outcome, margins=True).reindex(columns=[*OUTCOMES, "All"], fill_value=0))
