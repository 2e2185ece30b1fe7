"""Folders that a release wrote must open whole in every later one. Never regenerate those under stored/."""

import json
import shutil
import subprocess
import sys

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


def append_a_result(folder):
    lines = (folder / "results.jsonl").read_text().splitlines(keepends=True)
    (folder / "results.jsonl").write_text("".join([*lines, lines[0].replace('"id": "', '"id": "another ', 1)]))


def edit(name, old, new):
    def edited(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1))

    return edited


CHANGES = {
    "a result is appended": append_a_result,
    "a result changes and keeps its length": edit("results.jsonl", '"queries": 1', '"queries": 7'),
    "the status changes": edit("manifest.json", '"status": "complete"', '"status": "interrupted"'),
    "the verdicts change": edit("verdicts.json", '"reason": "', '"reason": "Older words. '),
    "the summary is edited": edit("summary.json", '"answer": "', '"answer": "Forged. '),
    "the summary is damaged": edit("summary.json", "{", "["),
    "the hash is missing": lambda folder: (folder / "summary.hash").unlink(),
}


@pytest.mark.long
@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_summary_is_never_served(change, tmp_path):
    folder = memlab.open_run(copy_of("pythia-text", tmp_path)).write_report().parent
    CHANGES[change](folder)
    run = memlab.open_run(folder)
    served = run.summary
    assert run._stored_summary is None
    run.write_report()
    assert memlab.open_run(folder).summary == served


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_summary_gives_the_same_page_with_no_resampling(stored, tmp_path, monkeypatch):
    written = memlab.open_run(shutil.copytree(stored, tmp_path / "run"))
    written.write_report()
    monkeypatch.delattr("memlab.report.views.view.summarise_method")
    opened = memlab.open_run(written.path)
    assert opened.summary == written.summary and opened._repr_html_() == written._repr_html_()


def test_opening_a_run_imports_nothing_that_only_judging_or_drawing_needs(tmp_path):
    rows = [{"question": f"What is {n} squared?", "answer": f"It is {n * n}."} for n in range(12)]
    memlab.audit_dataset("EleutherAI/pythia-70m", rows[:6], controls=rows[6:], out=tmp_path / "run", progress=False)
    code = "import memlab, sys; r = memlab.open_run(sys.argv[1]); r.summary, r.verdict, r.items; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], text=True).split()
    assert not {"matplotlib", "scipy.stats", "sklearn", "nltk", "torch"} & set(loaded)
