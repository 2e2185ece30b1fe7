"""Run tabmemcheck's four tests and memlab's on the same tables, through one llama.cpp server.

python benchmarks/beside_tabmemcheck.py OUT [TABLE.csv ...]

It needs tabmemcheck, and what gguf_file.py needs. The tables given are put to --model; an invented one is planted in
SmolLM2-135M and put to that, and another is left unseen.
"""

import argparse
import contextlib
import io
import re
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path

import numpy as np
import pandas as pd
from gguf_file import quantized, served, write_gguf

import memlab

TESTS = ["header", "row-completion", "feature-completion", "first-token"]
QUERIES = 6


def invented_table(rows: int = 40, seed: int = 0) -> pd.DataFrame:
    """Rows drawn independently, which no published model can have seen."""
    draw = np.random.default_rng(seed)
    ports = ["North", "South", "East", "West", "Bay", "Cape", "Isle", "Point"]
    return pd.DataFrame(
        {
            "tons": draw.integers(10, 60, rows),
            "port": draw.choice(ports, rows),
            "cargo": draw.choice(["salt", "coal", "rice", "wool", "tin", "tea"], rows),
            "licence": draw.integers(10_000, 100_000, rows),
        }
    )


def theirs(table: Path, url: str) -> Iterator[str]:
    import openai
    import tabmemcheck
    from tabmemcheck.llm import OpenAILLM

    pd.options.future.infer_string = False  # tabmemcheck 0.1.6 fails on pandas 3's strings
    llm = OpenAILLM(openai.OpenAI(base_url=url, api_key="none"), "model", chat_mode=False)
    longest = max(map(len, table.read_text().splitlines()))
    tabmemcheck.config.max_tokens = max(longest, 80)  # its default of 1,000 would take hours on a CPU
    _, truth, reply = tabmemcheck.header_test(str(table), llm, verbose=False, rng=np.random.default_rng(0))
    yield f"{max(commonprefix([truth, reply]).count(chr(10)) - 1, 0)} whole rows"
    tabmemcheck.config.max_tokens = min(longest, 70)
    for test in (tabmemcheck.row_completion_test, tabmemcheck.feature_completion_test, tabmemcheck.first_token_test):
        # Its feature test raises KeyError if no reply names the feature.
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(KeyError):
            test(str(table), llm, num_queries=QUERIES, rng=np.random.default_rng(0))
        yield " against ".join(re.findall(rf"\d+/{QUERIES}", printed.getvalue())) or "no result"


def ours(table: Path, url: str, out: Path) -> Iterator[str]:
    model = memlab.load_model("openai:model", base_url=url, concurrency=1, cache=False)
    run = memlab.audit_table(model, table, method=TESTS, key=(), limit=QUERIES, out=out, progress=False)
    for name in TESTS:
        scores, test = run.items[run.items.method == name], run.summary["methods"][name]["test"]
        guessed = f"guessing {scores.floor_guessers.max():.0%}"
        yield f"{scores.score.sum():.0f}/{len(scores)}, {guessed}, p = {test['p']:.2g}, {test['verdict']}"


def compare(model: str | Path, tables: list[Path], out: Path) -> None:
    with served(quantized(write_gguf(model, out / "model.gguf"), "Q8_0"), "-c", "2048", "-np", "1") as url:
        for table in tables:
            for row in zip(TESTS, theirs(table, url), ours(table, url, out / table.stem), strict=True):
                print(table.stem, *row, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("tables", type=Path, nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    out, invented = arguments.out, [arguments.out / f"{name}.csv" for name in ("planted", "unseen")]
    out.mkdir(parents=True, exist_ok=True)
    compare(arguments.model, arguments.tables, out)
    for seed, path in enumerate(invented):
        invented_table(seed=seed).to_csv(path, index=False)
    # As a document, since that is how a file on the web reaches a model.
    whole = [invented[0].read_text()]
    compare(
        memlab.plant(
            "HuggingFaceTB/SmolLM2-135M", whole, out / "model", exposures=24, learning_rate=5e-4, progress=False
        ),
        invented,
        out,
    )


if __name__ == "__main__":
    main()
