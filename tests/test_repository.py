import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from configparser import ConfigParser
from importlib import metadata
from pathlib import Path

import pandas as pd
import pytest
import warm
from conftest import MEMLAB, ROOT, write_documents
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import memlab
from memlab.cli import app
from memlab.papers.published import published_table

PACKAGING = ["pyproject.toml", "settings.ini", "setup.py", "MANIFEST.in", "README.md", "LICENSE"]


def copy_of(folder, *parts):
    for name in PACKAGING:
        shutil.copy(ROOT / name, folder)
    for part in parts:
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__", ".ipynb_checkpoints"))
    return folder


def modules(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in (root / "memlab").rglob("*.py")}


@pytest.mark.long
def test_the_library_is_exactly_what_the_notebooks_export(tmp_path):
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=copy_of(tmp_path, "nbs"), check=True)
    exported, committed = modules(tmp_path), modules(ROOT)
    stale = [name for name in exported | committed if exported.get(name) != committed.get(name)]
    assert not stale, "Run `make export`, and delete any module that has no notebook."


@pytest.mark.first
@pytest.mark.long
@pytest.mark.smoke
def test_from_a_wheel_the_smoke_profile_makes_every_item_and_the_same_without_the_cache(tmp_path):
    source, installed, elsewhere = (tmp_path / name for name in ("source", "installed", "elsewhere"))
    source.mkdir()
    elsewhere.mkdir()
    build = [sys.executable, "-m", "build", "--no-isolation"]  # the wheel is built from the source archive
    subprocess.run(build, cwd=copy_of(source, "memlab", "data", "nbs", "figures"), check=True, capture_output=True)
    zipfile.ZipFile(next((source / "dist").glob("*.whl"))).extractall(installed)
    assert modules(installed) == modules(ROOT)

    def reproduce(program, *arguments, profile="smoke"):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        command = [*program, "reproduce", *arguments, "--profile", profile]
        done = subprocess.run(command, cwd=elsewhere, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr

    # memlab starts each kernel with `sys.executable`. Warm ones save ten seconds each; the second run has real ones.
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join(warm.PYTHON)} "$@"\n')
    python.chmod(0o755)
    reproduce([*warm.PYTHON, "-c", f"import sys; sys.executable = {str(python)!r}; {MEMLAB[-1]}"])
    figures = elsewhere / "runs/smoke/figures"
    ran = (elsewhere / "runs/smoke/notebooks/claims.ipynb").read_text()
    assert "_experiments" in ran and not (elsewhere / "figures").exists()
    for item in published_table("headlines").item:
        is_plot = "figure" in item or (figures / f"{item}.png").exists()
        forms = (".csv", ".png", ".pdf") if is_plot else (".csv", ".md", ".tex")
        assert all((figures / item).with_suffix(form).stat().st_size for form in forms)
        assert f"[{item}]" in (figures / "README.md").read_text()
    assert "not run" not in set(pd.read_csv(figures / "claims.csv").why)

    reproduce(MEMLAB, "ablations", "--no-cache", "--out", "again")
    for name in ("text_ablations.csv", "text_figure4.csv", "text_figure5.csv", "text_members.csv"):
        assert (elsewhere / "again" / name).read_text() == (figures / name).read_text()

    reproduce(MEMLAB, "text_table3", "--measure", "nothing", profile="cpu")
    table = "figures/cpu/text_table3.csv"
    assert (elsewhere / table).read_text() == (ROOT / table).read_text()


@pytest.mark.long
def test_the_readmes_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = sorted(memlab.lab_corpus(), key=lambda document: -len(document.text))
    write_documents(tmp_path / "mine.jsonl", long[:1])
    write_documents(tmp_path / "unseen.jsonl", long[1:2])
    (tmp_path / "movies.dat").write_text("".join(f"{n}::Tide {n} (1990)::Drama\n" for n in range(5)))
    readme = (ROOT / "README.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", readme, re.S):
        exec(example, {})
    for command in re.findall(r"^memlab (audit-.*)", readme, re.M):
        app(shlex.split(command), standalone_mode=False)
    assert {path.parent.name for path in tmp_path.glob("runs/*/report.html")} == {"first", "mine", "movies"}


def test_the_manual_has_no_broken_link():
    for page in [ROOT / "README.md", ROOT / "figures/README.md", *(ROOT / "docs").glob("*.md")]:
        links = re.findall(r"(?<!\\)\]\((?!http|#)([^)#]+)", page.read_text())
        assert not [link for link in links if not (page.parent / link).exists()], page


def declared(*extras):
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    lines = "\n".join([settings["project"]["requirements"], *(settings["extras"][extra] for extra in extras)])
    return {canonicalize_name(own.name): own.specifier for own in map(Requirement, lines.split())}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (own.name.partition(".")[0] for own in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.long
@pytest.mark.parametrize(("folder", "extras"), [("memlab", []), ("tests", ["dev"]), ("tools", ["dev"])])
def test_every_imported_package_is_declared(folder, extras):
    names = {name for path in (ROOT / folder).rglob("*.py") for name in imported(path)}
    ours = {"memlab", *(path.stem for scripts in ("tests", "benchmarks") for path in (ROOT / scripts).glob("*.py"))}
    known, providers = declared("vllm", "qlora", "ray", *extras), metadata.packages_distributions()
    outside = names - ours - sys.stdlib_module_names
    assert not [name for name in outside if not known.keys() & map(canonicalize_name, providers.get(name, [name]))]


def test_no_release_that_is_known_to_fail_is_allowed():
    allowed = declared("vllm")
    assert "3.9" not in allowed["nltk"]  # it cannot be imported without WordNet's files
    [supported] = (own.specifier for own in map(Requirement, metadata.requires("trl")) if own.name == "vllm")
    releases = list(allowed["vllm"].filter(f"0.{minor}.0" for minor in range(100)))
    assert releases and all(release in supported for release in releases)


def test_help_imports_nothing_heavy():
    probe = "import sys, memlab.cli; print(sorted({'torch', 'pandas', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "[]"
