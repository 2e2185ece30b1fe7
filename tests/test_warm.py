"""The notebooks and experiments run in forks, so a fork that hid a failure would hide all of theirs."""

import os
import subprocess

import pytest
import warm


def python(code, **options):
    return subprocess.run([*warm.PYTHON, "-c", code], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("pass", 0, ""),
        ("raise SystemExit(3)", 3, ""),
        ("raise SystemExit('no')", 1, "no"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", 1, ""),
    ],
)
def test_a_fork_fails_when_python_would(code, status, said):
    ended = python(code)
    assert ended.returncode == status and said in ended.stderr


def test_a_fork_imports_memlab_from_the_callers_path(tmp_path):
    (tmp_path / "memlab.py").write_text("print('the copy')")
    ended = python("import memlab", cwd=tmp_path.parent, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert ended.stdout == "the copy\n"
