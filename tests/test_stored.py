"""Folders that a release wrote must open whole in every later one. Never regenerate those under stored/."""

import json
import shutil

import pandas as pd
import pytest
from conftest import ROOT

import memlab

STORED = sorted((ROOT / "tests" / "stored").glob("format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_opens_with_the_same_items_and_attempts(stored, tmp_path):
    run = memlab.open_run(shutil.copytree(stored, tmp_path / "run"))
    assert run.write_report().stat().st_size
    then, now = (pd.read_csv(folder / "items.csv") for folder in (stored, run.path))
    pd.testing.assert_frame_equal(now[then.columns], then)
    assert len(run.attempts) == len((stored / "attempts.jsonl").read_text().splitlines())
    assert run.summary["verdict"] == json.loads((stored / "summary.json").read_text())["verdict"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    manifest = shutil.copytree(STORED[0], tmp_path / "run") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(memlab.MemlabError, match="format 99"):
        memlab.open_run(tmp_path / "run")
