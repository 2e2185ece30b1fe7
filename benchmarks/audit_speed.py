"""Time every audit on a real model, from Python and from the command line, beside plain transformers.

python benchmarks/audit_speed.py DATA CHATS [--model ID] [--only NAME ...] [--sizes small large]

DATA needs text/pile-heldout-github.jsonl, works/unseen, other-tables/ml-latest-small.movies.csv and records/gsm8k-*.
CHATS is a file of chats with private values. Plain transformers is given the audit's own queries in full batches, and
judges and reports nothing. Beside a command, it is also charged for starting Python and loading the model.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from plain import recorded, seconds
from transformers import AutoModelForCausalLM

import memlab

MEMLAB = [sys.executable, "-c", "from memlab.cli import main; main()"]


def audits(data: Path, chats: Path, is_large: bool, scratch: Path) -> dict[str, tuple[Path, dict]]:
    """Each command's input and options."""
    work, peps = scratch / "work.txt", sorted((data / "works/unseen").iterdir(), reverse=True)
    work.write_text("\n\n".join(path.read_text() for path in peps)[: 30_000 if is_large else 3000])
    records = {"controls": data / "records/gsm8k-test.jsonl", "limit": 20 if is_large else 3}
    return {
        "audit-text": (data / "text/pile-heldout-github.jsonl", {"limit": 24 if is_large else 2}),
        "scan": (work, {}),
        "audit-table": (data / "other-tables/ml-latest-small.movies.csv", {"limit": 40 if is_large else 4}),
        "audit-dataset": (data / "records/gsm8k-train.jsonl", records),
        "audit-leaks": (chats, {"kinds": "email,phone,card,account,key,code", "limit": 10 if is_large else 2}),
    }


def command_seconds(*command: object) -> float:
    return seconds(partial(subprocess.run, list(map(str, command)), check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--sizes", nargs="+", default=["small", "large"], choices=["small", "large"])
    arguments = parser.parse_args()
    model = memlab.load_model(arguments.model, cache=False)
    network = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=model.dtype).to(model.device)
    memlab.audit_text(model, memlab.lab_corpus("train")[:1], length=12, progress=False)  # loads weights and libraries
    loading = "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]); "
    loading += "t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='float32')"
    start_up = command_seconds(sys.executable, "-c", loading, arguments.model)
    print(f"plain start-up {start_up:.1f} s")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            for name, (data, options) in audits(
                arguments.data, arguments.chats, size == "large", Path(scratch)
            ).items():
                if name not in (arguments.only or [name]):
                    continue
                with recorded(model) as queries:
                    ours = seconds(
                        partial(getattr(memlab, name.replace("-", "_")), model, data, **options, progress=False)
                    )
                plain = seconds(partial(queries.ask, network, sorted(model.end_tokens)))
                flags = [f"--{flag}={own}" for flag, own in (options | {"out": Path(scratch, name)}).items()]
                typed = command_seconds(*MEMLAB, name, data, "--model", arguments.model, "--no-cache", *flags)
                said = f"{name:13} {size}: Python {ours:5.1f} s, plain {plain:5.1f} s, {plain / ours:.2f}x; "
                print(f"{said}command {typed:5.1f} s, {(start_up + plain) / typed:.2f}x", flush=True)


if __name__ == "__main__":
    main()
