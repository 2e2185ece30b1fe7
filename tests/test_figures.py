"""The committed figures are what the committed scores give, and the notebooks store those figures."""

import base64
import json
import re
import shutil

import nbformat
import pandas as pd
import pytest
from conftest import ROOT

from memlab.papers.profile import read_profile
from memlab.papers.showing import shown_item

PROFILES = {name: read_profile(name) for name in ("cpu", "real")}
EXPERIMENTS = sorted((ROOT / "nbs/experiments").glob("*.ipynb"))


def items_of(profile, notebook=None):
    records = {path.stem: json.loads(path.read_text()) for path in (ROOT / profile.out).glob("provenance/*.json")}
    return {name: own for name, own in records.items() if notebook in (None, own["notebook"])}


def execute(notebook, **parameters):
    """As papermill would, without a kernel's start."""
    namespace = {}
    for cell in nbformat.read(ROOT / f"nbs/experiments/{notebook}.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
            namespace |= parameters if "parameters" in cell.metadata.get("tags", ()) else {}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "notebook"), [(name, own) for name, profile in PROFILES.items() for own in profile.notebooks]
)
def test_the_kept_scores_give_the_committed_figures(name, notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("MEMLAB_DATA", raising=False)
    profile, out = PROFILES[name], tmp_path / "out"
    shutil.copytree((committed := ROOT / profile.out) / "scores", out / "scores")
    shutil.copy(committed / "measurements.json", out)
    given = {"profile": name, "measure": "nothing", "out": out, "work": tmp_path / "work"}
    execute(notebook, **given)
    made = [path.relative_to(out) for form in ("*.csv", "*.md", "*.tex", "provenance/*") for path in out.glob(form)]
    assert {path.stem for path in made} == set(items_of(profile, notebook)) and not (tmp_path / "work").exists()
    stale = [own for own in [*made, "measurements.json"] if (out / own).read_text() != (committed / own).read_text()]
    assert not stale, "Run `make figures`."


def stored_items(path):
    for cell in nbformat.read(path, 4).cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "image/png" in data:
                yield base64.b64decode(data["image/png"])
            elif data.get("text/markdown", "").endswith("**"):
                yield data["text/markdown"]


def as_shown(profile, notebook=None):
    return [shown_item(ROOT / profile.out, name).data for name in items_of(profile, notebook)]


@pytest.mark.long
def test_the_notebooks_store_the_committed_figures_and_end_with_a_conclusion():
    current = {shown for profile in PROFILES.values() for shown in as_shown(profile)}
    for path in [*EXPERIMENTS, ROOT / "nbs/reproduction.ipynb"]:
        assert (stored := set(stored_items(path))) and stored <= current, f"Run {path.name}, and save it."
    for path in EXPERIMENTS:
        cells = nbformat.read(path, 4).cells
        [default] = re.findall(r'^profile = "(\w+)"', "\n".join(cell.source for cell in cells), re.M)
        assert set(as_shown(PROFILES[default], path.stem)) <= set(stored_items(path)), path.name
        assert (
            cells[-1].source.startswith("## What follows")
            and path.name in (ROOT / "nbs/reproduction.ipynb").read_text()
        )


def test_every_disagreement_between_the_profiles_is_explained():
    both = pd.read_csv(ROOT / "figures/real/claims_compared.csv").query("planted != 'not run' != published")
    differ = both.planted.str.split(":").str[0] != both.published.str.split(":").str[0]
    assert differ.any() and both["why they differ"].notna().equals(differ)
