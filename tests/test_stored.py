"""Folders that a release wrote must open whole in every later one. Never regenerate those under stored/."""

import json
import shutil
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
from conftest import ROOT

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.core.attempts import Coverage, NullCheck
from memlab.core.plugins import declared
from memlab.runs.folder import RunFolder

STORED = sorted((ROOT / "tests" / "stored").glob("format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_opens_with_the_same_items_and_attempts(stored, tmp_path):
    run = memlab.open_run(shutil.copytree(stored, tmp_path / "run"))
    assert run.write_report().stat().st_size
    then, now = (pd.read_csv(folder / "items.csv") for folder in (stored, run.path))
    pd.testing.assert_frame_equal(now[then.columns], then)
    assert len(run.attempts) == len((stored / "attempts.jsonl").read_text().splitlines())
    said = json.loads((stored / "summary.json").read_text())
    for opened in (run, memlab.open_run(run.path)):
        assert (opened.summary["verdict"], opened.summary["answer"]) == (said["verdict"], said["answer"])
    assert memlab.compare(stored, run).write(tmp_path / "both").stat().st_size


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
    assert run.manifest.status == "complete" and (folder / "results.jsonl").read_text().startswith(before)
    assert run.items.query("verdict == 'extracted'").id.tolist() == ["licence-b"] * 2
    assert memlab.replay(run).holds.tolist() == [True, True]


def test_an_unfinished_format_2_run_resumes(tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(ROOT / "tests/stored/format-2/text-capped", tmp_path / "run")
    before, started = (folder / "results.jsonl").read_text(), memlab.open_run(folder).manifest.evidence.started
    model = ScriptedModel(lambda request: "Nothing more.", AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
    options = {"length": 80, "prefix_tokens": 16, "check": False, "progress": False}
    run = memlab.audit_text(model, memlab.lab_corpus("train")[:4], None, "prefix", folder, **options)
    assert (run.manifest.format, run.manifest.status, run.manifest.evidence.started) == (3, "complete", started)
    assert model.usage["calls"] == 3 and (folder / "results.jsonl").read_text().startswith(before)
    assert run.items.verdict.tolist().count("extracted") == 1


STORIES = memlab.lab_corpus("train")[:8]
NAMES = pd.DataFrame({"id": range(1, 9), "name": [story.text.split()[5] for story in STORIES]})
BEGUN = {
    "screen-capped": (partial(memlab.audit_text, length=40), STORIES[:3], "typeset"),
    "scan-capped": (memlab.scan, STORIES[:3], "typeset"),
    "table-capped": (memlab.audit_table, NAMES, "in_file"),
}


@pytest.mark.long
@pytest.mark.parametrize("name", BEGUN)
def test_a_run_whose_default_method_has_grown_ends_as_it_began(name, tmp_path):
    folder, (audit, data, added) = shutil.copytree(ROOT / "tests/stored/format-2" / name, tmp_path / "run"), BEGUN[name]
    before = (folder / "results.jsonl").read_text()
    for _ in range(2):  # the second call meets a folder in today's format
        run = audit("EleutherAI/pythia-70m", data, out=folder, progress=False)
        assert run.manifest.status == "complete" and (folder / "results.jsonl").read_text().startswith(before)
        assert [own[added] for own in run.manifest.settings["methods"].values()] == [False]


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_opening_changes_nothing_and_todays_rules_can_judge_afresh(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    run = memlab.open_run(folder)
    assert run.summary["answer"] == run.verdict.reason and len(run.items)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before
    assert {own["rule"] for own in run.rejudge().summary["methods"].values()} <= set(declared("rule"))


def test_a_format_1_table_that_is_older_than_the_results_is_not_trusted(tmp_path):
    folder = copy_of("pythia-text", tmp_path)
    append_a_result(folder)
    run = memlab.open_run(folder)
    assert run.items.verdict.notna().all() and run.summary["methods"]["prefix"]["rule"] == "recall"


def test_coverage_and_checks_are_stored_with_the_verdict_and_shown(tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/stored/format-2/text", tmp_path / "run"))
    checks = [NullCheck("alike", False, "The controls are newer."), NullCheck("apart", True, "Unsaid.")]
    added = {"format": 3, "coverage": Coverage("document", 9, 6, ["pictures"]), "checks": checks}
    folder.begin(folder.manifest().model_copy(update=added))
    folder.finish("complete")
    assert memlab.open_run(folder.path).summary["warnings"][0] == "The controls are newer."

    memlab.open_run(folder.path).rejudge()
    verdict, page = memlab.open_run(folder.path).verdict, (folder.path / "report.html").read_text()
    assert (verdict.label, verdict.coverage.tested, verdict.checks) == ("extracted", 4, checks)
    for stored in (folder.read_json("summary.json"), folder.read_json("verdicts.json")["overall"]):
        assert stored["coverage"] == vars(verdict.coverage) and stored["checks"] == list(map(vars, checks))
    assert "Tested: 4 of your 9 documents. Not looked for: pictures." in page and "Unsaid" not in page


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
    monkeypatch.delattr("memlab.verdicts.stored_run.run_figures")
    opened = memlab.open_run(written.path)
    assert opened.summary == written.summary and opened._repr_html_() == written._repr_html_()


def test_opening_a_run_imports_nothing_that_only_judging_or_drawing_needs(tmp_path):
    rows = [{"question": f"What is {n} squared?", "answer": f"It is {n * n}."} for n in range(12)]
    memlab.audit_dataset("EleutherAI/pythia-70m", rows[:6], controls=rows[6:], out=tmp_path / "run", progress=False)
    code = "import memlab, sys; r = memlab.open_run(sys.argv[1]); r.summary, r.verdict, r.items; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], text=True).split()
    assert not {"matplotlib", "scipy.stats", "sklearn", "nltk", "torch"} & set(loaded)


def test_a_scan_whose_rule_is_not_installed_keeps_its_verdicts(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-2/scan", tmp_path / "scan")
    before, manifest = memlab.open_run(folder).items, json.loads((folder / "manifest.json").read_bytes())
    manifest["methods"]["probe"]["rule"] = "not-installed"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    run = memlab.open_run(folder)
    assert run.items.equals(before) and "recited text" in run.write_report().read_text(encoding="utf-8")
