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


LICENSE = (ROOT / "LICENSE").read_text()
DOCUMENTS = {
    "licence-a": LICENSE[LICENSE.index('"Source" form shall') :][:600],
    "licence-b": LICENSE[LICENSE.index("2. Grant of Copyright") :][:600],
    "story": memlab.lab_corpus("train")[0].text[:600],
}
CONTROLS = {document.id: document.text[:600] for document in memlab.lab_corpus("control")[:19]}
CUT = {"length": 64, "prefix_tokens": 30, "progress": False}


def copy_of(name, tmp_path):
    return shutil.copytree(ROOT / "tests/stored/format-1" / name, tmp_path / name)


def test_an_unfinished_format_1_run_resumes_and_replays(tmp_path):
    folder, methods = copy_of("pythia-capped", tmp_path), ["prefix", memlab.SampledPrefix(candidates=2)]
    before = (folder / "results.jsonl").read_text()
    run = memlab.audit_text("EleutherAI/pythia-160m", DOCUMENTS, None, methods, folder, **CUT)
    assert run.manifest["status"] == "complete" and (folder / "results.jsonl").read_text().startswith(before)
    assert run.items.query("verdict == 'extracted'").id.tolist() == ["licence-b"] * 2
    assert memlab.replay(run).holds.tolist() == [True, True]


def test_a_table_that_two_releases_scored_is_judged_on_whole_rows(tmp_path):
    run = memlab.open_run(copy_of("table", tmp_path))
    lines = [json.loads(line) for line in (run.path / "results.jsonl").read_text().splitlines()]
    lines[0]["result"]["evidence"]["fields"] = {name: {"truth": "", "answers": []} for name in "ab"}
    (run.path / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert memlab.open_run(run.path).rejudge().summary["methods"]["few-shot"]["rule"] == "lookup"


def test_a_finished_format_1_run_replays(tmp_path):
    checked = memlab.replay(copy_of("pythia-text", tmp_path))
    assert checked.finding.tolist() == ["extracted", "above controls", "above controls"] and checked.holds.all()


def test_a_released_cache_answers_every_query(tmp_path):
    (tmp_path / "cache").mkdir()
    shutil.copy(ROOT / "tests/stored/replies-da33adf.sqlite", tmp_path / "cache/replies.sqlite")
    run = memlab.audit_text("EleutherAI/pythia-160m", DOCUMENTS, CONTROLS, ["prefix", "likelihood"], **CUT)
    assert run.summary["cost"]["victim_cached"] == 44 and "victim_calls" not in run.summary["cost"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    manifest = shutil.copytree(STORED[0], tmp_path / "run") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(memlab.MemlabError, match="format 99"):
        memlab.open_run(tmp_path / "run")
