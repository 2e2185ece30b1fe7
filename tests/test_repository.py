import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from conftest import ROOT

PACKAGING = ["pyproject.toml", "settings.ini", "setup.py", "MANIFEST.in", "README.md", "LICENSE"]


def copy_of(folder, *parts):
    for name in PACKAGING:
        shutil.copy(ROOT / name, folder)
    for part in parts:
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__", ".ipynb_checkpoints"))
    return folder


def modules(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in (root / "memlab").rglob("*.py")}


def test_the_library_is_exactly_what_the_notebooks_export(tmp_path):
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=copy_of(tmp_path, "nbs"), check=True)
    exported, committed = modules(tmp_path), modules(ROOT)
    stale = [name for name in exported | committed if exported.get(name) != committed.get(name)]
    assert not stale, "Run `make export`, and delete any module that has no notebook."


def test_a_wheel_holds_every_module_and_the_lab_data(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=copy_of(tmp_path, "memlab", "data"), check=True, capture_output=True)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {*modules(ROOT), "memlab/_data/corpus/books.jsonl", "memlab/_data/catalogue/users.csv"} <= shipped


def test_help_imports_nothing_heavy():
    probe = "import sys, memlab.cli; print(sorted({'torch', 'pandas', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "[]"
