"""Test the notebooks that are named, such as `nbs/lib/scoring/overlap.ipynb`, or else all that CI tests."""

import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent

if __name__ == "__main__":
    test = f"{TESTS}/test_notebooks.py::test_notebook"
    names = [Path(path).resolve().relative_to(TESTS.parent / "nbs").as_posix() for path in sys.argv[1:]]
    sys.exit(pytest.main(["-v", "-m", "", *(f"{test}[{name}]" for name in names)] if names else [test]))
