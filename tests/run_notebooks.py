"""Run nbdev's notebook tests, each in a new process.

`nbdev-test` keeps its workers, and they keep every model that a notebook loaded: some 20 GB by the end.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from nbdev.test import test_nb

NOTEBOOKS = Path(__file__).resolve().parents[1] / "nbs"
SLOW = ("audit_your_table", "check_an_unlearning")  # they train for minutes; `make test-slow` names them
PRELOADED = ["nbdev.test", "pandas", "peft", "sklearn.linear_model", "nltk.stem.porter"]


def main() -> None:
    found = sorted(NOTEBOOKS.rglob("*.ipynb"))
    testable = [path for path in found if not (path.parent / ".notest").exists() and path.parent.name[0] != "."]
    paths = [Path(name).resolve() for name in sys.argv[1:]] or [path for path in testable if path.stem not in SLOW]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    failed = []
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        for path, (passed, seconds) in zip(paths, pool.map(test_nb, paths), strict=True):
            print(f"{'passed' if passed else 'FAILED'} {seconds:4.0f} s  {path.relative_to(NOTEBOOKS)}", flush=True)
            failed += [] if passed else [path.name]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
