"""Plant documents with the defaults, unlearn them with NPO, and audit that beside a model that never had them.

python benchmarks/planted_unlearning.py OUT [MODEL]
"""

import argparse
import json
from pathlib import Path

import memlab

QUIET = {"length": 48, "progress": False}


def unseen_loss(folder: Path) -> str:
    [record] = [*folder.glob("planted.json"), *folder.glob("training.json")]
    return "{before:.2f} to {after:.2f}".format(**json.loads(record.read_text())["unseen_loss"])


def main(out: Path, model: str) -> None:
    documents, controls = memlab.lab_corpus("test")[:16], memlab.lab_corpus("null")[:20]
    forget, retain = documents[:8], documents[8:]
    original = memlab.plant(model, documents, out / "original", **QUIET)
    print(f"{original}; unseen loss {unseen_loss(original.path)}", flush=True)
    models = {
        "NPO, by default": memlab.unlearn(original, forget, retain, out / "npo", **QUIET),
        "NPO, until the loss is 4": memlab.unlearn(original, forget, retain, out / "npo-harder", until_loss=4, **QUIET),
        "retrained": memlab.plant(model, retain, out / "retrained", **QUIET).path,
    }
    for name, folder in models.items():
        options = {"original": original, "controls": controls, "out": out / f"{folder.name}-audit"}
        audit = memlab.audit_unlearning(folder, forget, **options, **QUIET)
        print(f"\n{name}; unseen loss {unseen_loss(folder)}\n{audit}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-70m")
    main(**vars(parser.parse_args()))
