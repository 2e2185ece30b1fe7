"""Plant part of a benchmark in pythia-70m, and see how small a contaminated share `audit_dataset` finds.

python benchmarks/planted_dataset.py RECORDS OUT, with 520 records or more that Pythia never saw, such as GSM8K's.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import memlab
from memlab.data.records.reader import JOINT
from memlab.verdicts.inference import infer_from, usable
from memlab.verdicts.ranking import LEVEL

MODEL, SIZE, DRAWS = "EleutherAI/pythia-70m", 100, 400


def detection_rate(members: pd.DataFrame, unseen: pd.DataFrame, share: float) -> float:
    """How often a set of which `share` are members is told from controls; the rest of both are drawn from `unseen`."""
    draw, count, found = np.random.default_rng(0), round(share * SIZE), 0
    for _ in range(DRAWS):
        rows = pd.concat([members.sample(count, random_state=draw), unseen.sample(2 * SIZE - count, random_state=draw)])
        found += infer_from(usable(rows.assign(group=np.repeat(["target", "control"], SIZE))), deals=399).p <= LEVEL
    return found / DRAWS


def order_test(model: memlab.Model, files: dict[str, list], out: Path) -> None:
    for name, file in files.items():
        verdict = memlab.audit_dataset(model, file, method="order", out=out / f"order-{name}", progress=False).verdict
        print(f"{name}: {verdict.label}, p = {verdict.p}. {verdict.reason}", flush=True)


def main(path: Path, out: Path) -> None:
    records, quiet = list(memlab.read_records(path)), {"progress": False}
    members, unseen, in_order, other_file = records[:100], records[100:400], records[400:460], records[460:520]
    texts = {record.id: record.text for record in members} | {"file": JOINT.join(record.text for record in in_order)}
    documents = [memlab.Document(name, text) for name, text in texts.items()]
    times = dict.fromkeys(texts, 1) | {"file": 2}
    model = memlab.load_model(
        memlab.plant(MODEL, documents, out / "model", exposures=times, learning_rate=2e-4, **quiet)
    )

    run = memlab.audit_dataset(model, members, controls=unseen, out=out / "inference", **quiet)
    print(run.verdict.reason)
    for share in (0, 0.05, 0.1, 0.2, 0.3, 0.5, 1):
        groups = (run.items[run.items.group == group] for group in ("target", "control"))
        print(f"{share:.0%} planted: found in {detection_rate(*groups, share):.1%} of draws", flush=True)
    order_test(model, {"twice": in_order, "unseen": other_file}, out)

    text = [JOINT.join(record.text for record in in_order[:40])]
    often = memlab.load_model(memlab.plant(MODEL, text, out / "often", exposures=10, learning_rate=2e-4, **quiet))
    order_test(often, {"ten-times": in_order[:40], "unseen-too": other_file[:40]}, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("out", type=Path)
    main(*vars(parser.parse_args()).values())
