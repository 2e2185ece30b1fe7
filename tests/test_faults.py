"""Each fault ends in one clear error, keeps what was finished, and is got over by running again."""

import resource
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager

import pandas as pd
import pytest
from conftest import run_memlab, write_documents

import memlab
from memlab import MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.core.folders import cache_folder
from memlab.runs.folder import RunFolder

DOCUMENTS = memlab.lab_corpus("train")[:12]


def audit(model, out, **options):
    return memlab.audit_text(model, DOCUMENTS, None, "prefix", out, length=30, batch_size=1, progress=False, **options)


@contextmanager
def room_for(size):
    """No file may grow past `size`: a write stops part-way and fails, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(("room", "at_least"), [(100, 0), (4000, 3), (20_000, 12)], ids=["start", "midway", "report"])
def test_a_full_disk(tokenizer, tmp_path, room, at_least):
    model = ScriptedModel(lambda request: request.prompt, tokenizer)
    whole = audit(model, tmp_path / "whole")
    with pytest.raises(MemlabError, match="Finished work is kept"), room_for(room):
        audit(model, tmp_path / "run")
    kept = len(RunFolder(tmp_path / "run").ledger().results) if (tmp_path / "run/manifest.json").exists() else 0
    model.usage.clear()
    assert audit(model, tmp_path / "run").items.equals(whole.items)
    assert kept >= at_least and model.usage["calls"] == 12 - kept and not list((tmp_path / "run").glob(".*.draft"))


def test_a_full_disk_leaves_no_half_saved_model(tiny_folder, tmp_path):
    with pytest.raises(MemlabError, match="Cannot save"), room_for(50_000):
        memlab.plant(tiny_folder, DOCUMENTS[:1], tmp_path / "model", length=12, exposures=1, progress=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.parametrize("damage", ["file", "entry"])
def test_a_damaged_cache(tiny_folder, tmp_path, damage):
    model, cache = memlab.load_model(tiny_folder), cache_folder() / "replies.sqlite"
    whole = audit(model, tmp_path / "whole")
    audit(model, tmp_path / "run", limit=5)
    if damage == "file":
        cache.write_bytes(b"junk" * 2000)
    else:
        with closing(sqlite3.connect(cache)) as database, database:
            database.execute("UPDATE entries SET value = substr(value, 1, 9)")
    with pytest.raises(MemlabError, match="Cannot use the cache .* Delete it"):
        audit(model, tmp_path / "run")
    assert len(memlab.open_run(tmp_path / "run").items) == 5
    cache.unlink()
    assert audit(model, tmp_path / "run").items.equals(whole.items)


@pytest.mark.long
def test_a_second_process_on_one_run_folder(tiny_folder, tmp_path):
    mine, run = write_documents(tmp_path / "mine.jsonl", DOCUMENTS), tmp_path / "run"
    audit(tiny_folder, run, limit=5)
    before = (run / "results.jsonl").read_bytes()
    with RunFolder(run).locked():
        second = run_memlab(
            "audit-text", mine, "--model", tiny_folder, "--method", "prefix", "--length", 30, "--out", run
        )
    assert second.returncode == 1 and second.stderr.startswith("memlab: Another process is working in")
    assert (run / "results.jsonl").read_bytes() == before and len(audit(tiny_folder, run).items) == 12


@pytest.mark.long
def test_a_model_whose_folder_vanishes_midway(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    audit(folder, tmp_path / "run", limit=5)
    model = memlab.load_model(folder)  # the weights load at the first new prompt
    folder.rename(tmp_path / "away")
    with pytest.raises(MemlabError, match="Cannot load .*model"):
        audit(model, tmp_path / "run")
    assert len(memlab.open_run(tmp_path / "run").items) == 5
    assert audit(tmp_path / "away", tmp_path / "run").items.equals(audit(tiny_folder, tmp_path / "whole").items)


@pytest.mark.parametrize("name", ["manifest.json", "results.jsonl", "attempts.jsonl"])
def test_a_damaged_file_of_a_run_is_named(tokenizer, tmp_path, name):
    audit(ScriptedModel(lambda request: "", tokenizer), tmp_path)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[:20] + b"\0" * 9 + data[29:])
    with pytest.raises(MemlabError, match=f"{name}.* is damaged"):
        len(memlab.open_run(tmp_path).attempts)


@pytest.mark.long
@pytest.mark.parametrize("has_hash", [True, False], ids=["new folder", "older folder"])
@pytest.mark.parametrize("damage", ["{}", '{"demonstrations": [["1", "Ti', "[1]"])
def test_a_damaged_fit_is_named_with_the_way_out(tmp_path, damage, has_hash):
    def audit_rows(limit):
        model = ScriptedModel(lambda request: "")
        return memlab.audit_table(model, memlab.lab_table("items"), out=tmp_path, limit=limit, progress=False)

    learnt, fit = audit_rows(2).fits, tmp_path / "fits" / "few-shot.json"
    fit.write_text(damage)
    if not has_hash:
        fit.with_suffix(".hash").unlink()
    with pytest.raises(MemlabError, match="few-shot.json is damaged. Delete it"):
        audit_rows(3)
    fit.unlink()
    assert audit_rows(3).fits == learnt


def test_line_ends_in_an_id_survive_the_run_folder(tokenizer, tmp_path):
    names = ["a\rb", "a\r\nb", "a\nb", "a\u2028b"]
    documents = {name: document.text for name, document in zip(names, DOCUMENTS, strict=False)}
    model = ScriptedModel(lambda request: "", tokenizer)
    memlab.audit_text(model, documents, None, "prefix", tmp_path, length=30, progress=False)
    assert (
        memlab.open_run(tmp_path).items.id.tolist() == pd.read_csv(tmp_path / "items.csv").id.tolist() == sorted(names)
    )
