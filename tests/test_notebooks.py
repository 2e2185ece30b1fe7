"""The notebooks are the unit tests. Each runs in a process of its own, which frees its models when it ends."""

import subprocess

import nbformat
import pytest
import warm
from conftest import NEEDS_THE_HUB, ROOT

NOTEBOOKS = ROOT / "nbs"
SLOW = ("audit_your_text", "audit_your_benchmark", "audit_your_fine_tune", "fix_a_leak", "check_an_unlearning")
QUICK = ("core", "data", "scoring")  # layers that know nothing of models
FIRST = ("initial", "scan", "screen", "sliding_window", "scan_your_work")  # or a core would idle at the end
RUN = "import sys, nbdev.test; passed, seconds = nbdev.test.test_nb(sys.argv[1]); sys.exit(not passed)"


def notebooks():
    for path in sorted(NOTEBOOKS.rglob("*.ipynb")):
        if (path.parent / ".notest").exists() or path.parent.name.startswith("."):
            continue
        name = path.relative_to(NOTEBOOKS)
        marks = [pytest.mark.slow] if path.stem in SLOW else []
        marks += [pytest.mark.first] if path.stem in FIRST else []
        marks += [] if any(name.is_relative_to(f"lib/{layer}") for layer in QUICK) else [pytest.mark.long]
        yield pytest.param(path, id=name.as_posix(), marks=marks)


def status_of(path):
    return subprocess.run([*warm.PYTHON, "-c", RUN, path], cwd=ROOT).returncode


@pytest.mark.parametrize("path", list(notebooks()))
def test_notebook(path):
    status = status_of(path)
    if status == warm.REFUSED:
        pytest.skip(NEEDS_THE_HUB)
    assert status == 0


def test_a_notebook_with_a_false_assertion_fails(tmp_path):
    for claim, status in (("1 < 2", 0), ("1 > 2", 1)):
        nbformat.write(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(f"assert {claim}")]), tmp_path / "a.ipynb"
        )
        assert status_of(tmp_path / "a.ipynb") == status
