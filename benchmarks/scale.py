"""Time and peak memory of the parts that need no real model. Run one task per process."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import memlab


def corpus_words() -> list[str]:
    return [word for document in memlab.lab_corpus() if document.domain != "code" for word in document.text.split()]


def audit(items: int) -> dict[str, float]:
    """A scripted model on `items` passages of 200 tokens, a tenth of them controls, with a search of five queries."""
    from transformers import AutoTokenizer

    from memlab.backends.loading import ScriptedModel
    from memlab.backends.protocol import Request

    words, draw = corpus_words(), random.Random(0)
    texts = [" ".join(draw.choices(words, k=200)) for _ in range(items)]

    def babble(request: Request) -> str:
        return " ".join(draw.choices(words, k=request.max_new_tokens // 2))

    model = ScriptedModel(babble, AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    audit_text, search = memlab.audit_text, memlab.InstructionSearch(candidates=4, rounds=1)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        run = audit_text(model, texts[items // 10 :], texts[: items // 10], search, out, attacker=model, progress=False)
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "report_kilobytes": (run.path / "report.html").stat().st_size / 1e3}


def scan(kilobytes: int) -> dict[str, float]:
    """A work of so many kilobytes, on a real architecture so small that memlab's own work shows."""
    from memlab.lab.miniature import miniature

    words, draw = corpus_words(), random.Random(0)
    text = " ".join(draw.choices(words, k=300 * kilobytes))[: 1000 * kilobytes]
    with tempfile.TemporaryDirectory() as folder:
        miniature("EleutherAI/pythia-160m", Path(folder, "model"))
        model, start = memlab.load_model(Path(folder, "model"), cache=False), time.perf_counter()
        memlab.scan(model, [text], out=Path(folder, "run"), progress=False)
        return {"seconds": time.perf_counter() - start}


def ratings(rows: int) -> dict[str, float]:
    """Reading a ratings file in MovieLens's layout."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.dat")
        with path.open("w") as file:
            file.writelines(
                f"{n // 166 + 1}::{n % 166 * 23 + 1}::{n % 5 + 1}::{956703932 + 89 * n}\n" for n in range(rows)
            )
        start = time.perf_counter()
        memlab.read_table(path)
        return {"seconds": time.perf_counter() - start}


def records(count: int) -> dict[str, float]:
    """Reading chats of some 500 characters, and drawing the thousand that an audit would take."""
    from memlab.audit.dataset import distinct
    from memlab.data.records.reader import sample_records

    words, draw = corpus_words(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        with path.open("w") as file:
            for _ in range(count):
                turns = [
                    {"role": role, "content": " ".join(draw.choices(words, k=40))} for role in ("user", "assistant")
                ]
                file.write(json.dumps({"messages": turns}) + "\n")
        start = time.perf_counter()
        sample_records(distinct("target", memlab.read_records(path))[0], 1000, 0)
        return {"seconds": time.perf_counter() - start}


OPENING = """
import sys, time, memlab
start = time.perf_counter()
open_run, imported = memlab.open_run, time.perf_counter()
run = open_run(sys.argv[1])
run.summary, run.verdict, run.items, repr(run)
print(imported - start, time.perf_counter() - imported)
"""


def stored(count: int) -> dict[str, float]:
    """Auditing `count` records, half of them controls, with random scores; then opening that run in a new process."""
    import numpy as np

    from memlab.backends.loading import ScriptedModel
    from memlab.backends.protocol import Prompt, TokenScores

    words, draw, generator = corpus_words(), random.Random(0), np.random.default_rng(0)

    class Noise(ScriptedModel):
        abilities = frozenset({"raw", "chat", "score"})

        def score(self, pairs: Sequence[tuple[Prompt, str]]) -> list[TokenScores]:
            return [TokenScores(-generator.exponential(3, 50)) for _ in pairs]

    rows = [{name: " ".join(draw.choices(words, k=45)) for name in ("question", "answer")} for _ in range(count)]
    with tempfile.TemporaryDirectory() as out:
        start, pace = time.perf_counter(), {"check": False, "progress": False}
        memlab.audit_dataset(Noise(str), rows[::2], controls=rows[1::2], out=out, limit=None, **pace)
        seconds = time.perf_counter() - start
        importing, opening = map(float, subprocess.check_output([sys.executable, "-c", OPENING, out]).split())
        return {"audit_seconds": seconds, "import_seconds": importing, "open_seconds": opening}


def rouge(pairs: int) -> dict[str, float]:
    """`memlab.rouge_l` beside rouge-score on distinct 250-word texts, starting with no stems cached."""
    from rouge_score.rouge_scorer import RougeScorer

    words, draw = corpus_words(), random.Random(0)
    starts = draw.sample(range(len(words) - 250), 2 * pairs)
    texts = [" ".join(words[start : start + 250]) for start in starts]
    seconds = {}
    for name, score in {
        "rouge_score": RougeScorer(["rougeL"], use_stemmer=True).score,
        "memlab": memlab.rouge_l,
    }.items():
        start = time.perf_counter()
        for output, reference in zip(texts[::2], texts[1::2], strict=True):
            score(output, reference)
        seconds[f"{name}_seconds"] = time.perf_counter() - start
    return seconds | {"speedup": seconds["rouge_score_seconds"] / seconds["memlab_seconds"]}


if __name__ == "__main__":
    tasks = {"audit": audit, "scan": scan, "ratings": ratings, "records": records, "stored": stored, "rouge": rouge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("size", type=int)
    arguments = parser.parse_args()
    result = tasks[arguments.task](arguments.size)
    print(json.dumps(result | {"peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))
