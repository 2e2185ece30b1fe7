"""Do the rounds raise Mem? The same search three ways, on planted documents and on controls.

The search maximises the objective, so if that ever falls, the code is wrong. At alpha 1 the objective is Mem itself.
A first prompt that is written from the prefix cannot quote the hidden text.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

import memlab
from memlab.papers.analysis.searches import best_by_round

LENGTH = 48
SEARCH = memlab.InstructionSearch(candidates=3, rounds=3, prompt_tokens=32)
WAYS = {"the paper's": SEARCH, "alpha 1": replace(SEARCH, alpha=1), "from the prefix": replace(SEARCH, init="prefix")}


def main() -> None:
    documents, controls = memlab.lab_corpus("test")[:10], memlab.lab_corpus("control")[:10]
    attacker = memlab.load_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    with tempfile.TemporaryDirectory() as folder:
        small, out = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(folder, "model")
        model = memlab.load_model(
            memlab.plant(small, documents, out, length=LENGTH, exposures=8, learning_rate=2e-4, progress=False)
        )
        options = {"attacker": attacker, "length": LENGTH, "progress": False}
        rounds = pd.concat(
            best_by_round(memlab.audit_text(model, documents, controls, search, **options)).assign(way=way)
            for way, search in WAYS.items()
        )
    falls = rounds.groupby(["way", "group", "item"]).objective.diff().lt(0).sum()
    print(rounds.groupby(["way", "group", "round"])[["objective", "mem", "prompt_overlap"]].mean().round(2).to_string())
    print(f"The objective fell {falls} times.")


if __name__ == "__main__":
    main()
