"""A run folder that has lost committed work is refused by every way in, and mended by the audit's own command."""

import json
import shutil
import sys

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import memlab
from memlab import MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.cli import main
from memlab.core.attempts import Attempt, Result
from memlab.runs.folder import RunFolder
from memlab.runs.manifest import Manifest

DOCUMENTS, CONTROLS = memlab.lab_corpus("train")[:6], memlab.lab_corpus("control")[:19]
REFUSED = {"expected_exception": MemlabError, "match": "jsonl is damaged: .* Run the audit's command again"}
CUTS = {
    "at a line's end": lambda lines: lines[:-1],
    "within a line": lambda lines: [*lines[:-1], lines[-1][:-9]],
    "before the last line end": lambda lines: [*lines[:-1], lines[-1][:-1]],
    "emptied": lambda lines: [],
    "missing": lambda lines: None,
    "first line": lambda lines: lines[1:],
    "middle line": lambda lines: lines[: len(lines) // 2] + lines[len(lines) // 2 + 1 :],
}
LOGS = ["results.jsonl", "attempts.jsonl"]


def cut(folder, log, how):
    kept = CUTS[how]((folder / log).read_bytes().splitlines(keepends=True))
    (folder / log).unlink()
    if kept is not None:
        (folder / log).write_bytes(b"".join(kept))


def as_first_written_in_format_2(folder):
    manifest = RunFolder(folder).read_json("manifest.json") | {"format": 2}
    del manifest["results_bytes"]
    RunFolder(folder).write_json("manifest.json", manifest)


def audit(model, out, **options):
    pace = {"batch_size": 1, "progress": False} | options
    return memlab.audit_text(model, DOCUMENTS, CONTROLS, "prefix", out, length=30, **pace)


@pytest.fixture(scope="module")
def model(tokenizer):
    return ScriptedModel(lambda request: f"It has {sum(request.prompt.encode())} parts.", tokenizer)


@pytest.fixture(scope="module")
def runs(model, tokenizer, tmp_path_factory):
    def until_ctrl_c(request):
        if len(asked) == 10:
            raise KeyboardInterrupt
        asked.append(request)
        return "Nothing."

    folder, asked = tmp_path_factory.mktemp("runs"), []
    audit(model, folder / "complete")
    audit(model, folder / "capped", max_queries=24)
    with pytest.raises(KeyboardInterrupt):
        audit(ScriptedModel(until_ctrl_c, tokenizer), folder / "interrupted")
    return folder


@pytest.fixture
def exit_of(monkeypatch):
    def exit_of(*arguments):
        monkeypatch.setattr(sys, "argv", ["memlab", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    return exit_of


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "older"])
@pytest.mark.parametrize("status", ["complete", "capped", "interrupted"])
def test_every_cut_is_refused(runs, tmp_path, status, is_older):
    for log, how in ((log, how) for log in LOGS for how in CUTS):
        folder = shutil.copytree(runs / status, tmp_path / log / how)
        if is_older:
            as_first_written_in_format_2(folder)
        assert memlab.open_run(folder).manifest.status == status
        cut(folder, log, how)
        if (is_older, status, log) == (True, "interrupted", "results.jsonl") and how in ("at a line's end", "emptied"):
            assert memlab.open_run(folder).manifest.status == "interrupted"  # nothing records how far it had got
            continue
        with pytest.raises(**REFUSED):
            memlab.open_run(folder)


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/format-1/*")), ids=lambda path: path.name)
def test_every_cut_of_a_format_1_folder_is_refused(stored, tmp_path, has_summary):
    for log, how in ((log, how) for log in LOGS for how in CUTS):
        folder = shutil.copytree(stored, tmp_path / log / how)
        if not has_summary:
            (folder / "summary.json").unlink()
        cut(folder, log, how)
        with pytest.raises(**REFUSED):
            memlab.open_run(folder)


@pytest.mark.parametrize("format_", [1, 2])
def test_an_older_folder_whose_two_logs_were_cut_alike_is_refused(runs, tmp_path, format_):
    source = runs / "complete" if format_ == 2 else ROOT / "tests/stored/format-1/pythia-text"
    folder = shutil.copytree(source, tmp_path / "run")
    if format_ == 2:
        as_first_written_in_format_2(folder)
    for log in LOGS:
        cut(folder, log, "emptied")
    with pytest.raises(**REFUSED):
        memlab.open_run(folder)


def test_no_command_reads_a_cut_folder_or_writes_over_its_report(runs, tmp_path, exit_of):
    folder = shutil.copytree(runs / "complete", tmp_path / "run")
    cut(folder, "results.jsonl", "at a line's end")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for command in (
        ["report", folder, "--fail-on", "evidence"],
        ["report", folder, "--rejudge"],
        ["report", folder, "--hide-text"],
        ["compare", runs / "complete", folder],
        ["replay", folder],
    ):
        assert "results.jsonl is damaged" in exit_of(*command)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("log", "how", "is_older", "asked"),
    [
        ("results.jsonl", "within a line", False, 1),
        ("results.jsonl", "middle line", True, 1),
        ("results.jsonl", "missing", False, 25),
        ("attempts.jsonl", "within a line", True, 1),
        ("attempts.jsonl", "middle line", False, 13),
    ],
)
def test_the_same_command_redoes_only_what_is_missing(runs, model, tmp_path, log, how, is_older, asked):
    folder, whole = shutil.copytree(runs / "complete", tmp_path / "run"), memlab.open_run(runs / "complete")
    if is_older:
        as_first_written_in_format_2(folder)
    cut(folder, log, how)
    model.usage.clear()
    audit(model, folder)
    mended = memlab.open_run(folder)
    assert model.usage["calls"] == asked and mended.items.equals(whole.items) and mended.verdict == whole.verdict
    assert sorted(mended.attempts.prompt) == sorted(whole.attempts.prompt)


@pytest.mark.parametrize("status", ["running", "interrupted", "capped"])
def test_an_unfinished_run_that_found_nothing_is_no_pass(runs, tmp_path, exit_of, status):
    folder = RunFolder(shutil.copytree(runs / "complete", tmp_path / "run"))
    assert exit_of("report", folder.path, "--hide-text", "--fail-on", "evidence") == 0
    folder.write_json("manifest.json", folder.read_json("manifest.json") | {"status": status})
    assert exit_of("report", folder.path, "--fail-on", "extracted") == 4
    assert exit_of("report", folder.path, "--hide-text", "--fail-on", "evidence") == 4


@settings(max_examples=60)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.sampled_from(LOGS), st.data())
def test_whatever_bytes_are_lost_the_run_is_refused_and_then_mended(tmp_path_factory, tries, log, data):
    folder, manifest = RunFolder(tmp_path_factory.mktemp("run")), Manifest(settings={}, methods={})
    items = [
        (
            Result(str(at), "", "", "target", "m"),
            [Attempt(str(at), "Go on.", sample=n) for n in range(count + (not at))],
        )
        for at, count in enumerate(tries)
    ]
    folder.begin(manifest)
    folder.append(items, {})
    folder.finish("complete")
    attempts, whole = sorted(map(json.dumps, folder.attempts())), (folder.path / log).read_bytes()
    start = data.draw(st.integers(0, len(whole) - 1))
    (folder.path / log).write_bytes(whole[:start] + whole[data.draw(st.integers(start + 1, len(whole))) :])
    with pytest.raises(**REFUSED):
        folder.ledger()

    done = folder.begin(manifest).results
    folder.append([item for item in items if item[0].key not in done], {})
    folder.finish("complete")
    assert folder.ledger().results == {result.key: result for result, _ in items}
    assert sorted(map(json.dumps, folder.attempts())) == attempts
