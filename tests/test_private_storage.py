"""What memlab stores is for its owner alone, and no command line, reason or id carries it to a page or a terminal."""

import errno
import os
import shlex
import shutil
import stat
import sys

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

import memlab
from memlab.backends.cache import Cache, _database
from memlab.backends.loading import ScriptedModel
from memlab.cli import main
from memlab.core.attempts import Result
from memlab.core.commands import shown_command, without_secrets
from memlab.core.folders import cache_folder, private_folder
from memlab.runs.folder import RunFolder


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(folder):
    return sorted(str(path.relative_to(folder)) for path in [folder, *folder.rglob("*")] if mode(path) & 0o077)


def open_up(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


def audit(out, limit=2):
    model = ScriptedModel(lambda request: "")
    return memlab.audit_table(model, memlab.lab_table("items"), out=out, limit=limit, progress=False)


def test_all_is_private_as_it_is_created_though_no_mode_can_be_changed(tmp_path, open_umask, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    older = open_up(shutil.copytree(ROOT / "tests/stored/format-1/table", tmp_path / "older"))
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fchmod", refuse)
    run = audit(tmp_path / "new/run")
    run.write_report(hide_text=True)
    memlab.compare(run, run).write(tmp_path / "new/comparison")
    memlab.add_canaries([{"text": "A note."}], tmp_path / "new/canaries")
    with _database(tmp_path / "new/cache/replies.sqlite") as database:
        database.execute("INSERT INTO entries VALUES ('asked', 'answered')")
        assert (tmp_path / "new/cache/replies.sqlite-journal").exists() and (run.path / "fits").exists()
        assert open_to_others(tmp_path / "new") == ["."]
    assert memlab.open_run(older).write_report().exists()


@pytest.mark.parametrize("write", [lambda out: audit(out, 3), lambda out: memlab.open_run(out).write_report(True)])
def test_an_open_run_folder_is_closed_at_the_next_write(tmp_path, write):
    folder = open_up(audit(tmp_path / "run").path)
    assert memlab.open_run(folder).summary and mode(folder) == 0o755
    write(folder)
    assert not open_to_others(folder)


def test_an_open_cache_is_closed_and_still_answers():
    cache = Cache(cache_folder() / "replies.sqlite")
    cache.write({"asked": b"answered"})
    open_up(cache_folder())
    cache.write({"more": b"yes"})
    assert not open_to_others(cache_folder()) and cache.read(["asked"], bytes) == {"asked": b"answered"}


def test_a_folder_that_is_not_ours_keeps_its_mode(tmp_path, open_umask, monkeypatch):
    for name in ("project/fits", "shared", "here"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "project/fits/andromeda.fits").touch()
    (tmp_path / "project/notes.txt").touch()
    monkeypatch.chdir(tmp_path / "here")
    for out in (tmp_path / "project", "."):
        audit(out)
    for key in "ab":
        Cache(tmp_path / "shared/replies.sqlite").write({key: b""})
    assert open_to_others(tmp_path / "project") == [".", "fits", "fits/andromeda.fits", "notes.txt"]
    assert open_to_others(tmp_path / "shared") == open_to_others(tmp_path / "here") == ["."]


def test_files_that_only_share_our_names_keep_their_mode(tmp_path, open_umask):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/results.jsonl").touch()
    with pytest.raises(memlab.MemlabError, match="would be overwritten"):
        audit(tmp_path / "theirs")
    assert open_to_others(tmp_path / "theirs") == [".", "results.jsonl"]


def test_a_folder_that_holds_only_its_cache_is_ours_and_empty(tmp_path, open_umask):
    folder = private_folder(tmp_path / "run")
    Cache(folder / "cache.sqlite").write({"asked": b"answered"})
    assert not open_to_others(folder)
    assert not open_to_others(audit(open_up(folder)).path)


TEXT = st.text(st.sampled_from("ab =|(?\\'\"-\n李"), max_size=6)


@given(st.sampled_from(["--allow", "--pattern"]), TEXT, TEXT, st.booleans(), st.booleans())
def test_no_value_of_a_private_option_is_recorded(option, before, after, is_joined, is_named):
    value = f"{'staff=' if is_named else ''}{before}Odile Brask{after}"
    typed = ["audit-leaks", *([f"{option}={value}"] if is_joined else [option, value]), "--seed", "7"]
    shown = without_secrets(typed)
    assert "Odile" not in shown and "Brask" not in shown and " ".join(shlex.split(shown)).endswith("... --seed 7")
    assert ("staff=" in shown) == (is_named and option == "--pattern")
    assert shown_command(shlex.join(["memlab", *typed])) == shown_command(shown) == shown


@pytest.fixture
def terminal(monkeypatch, capsys):
    def terminal(*arguments):
        monkeypatch.setattr(sys, "argv", ["memlab", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join([*capsys.readouterr(), str(ended.value.code)])

    return terminal


@pytest.mark.parametrize(
    "mistake",
    [
        "--pattern 'Odile|Brask'",
        "--pattern='Odile\\s+Brask'",
        "--pattern staff=Odile Brask",
        "--allow Odile Brask",
        "'--allow Odile Brask'",
        "--seed --allow=Odile",
        "--seed --pattern=staff=Odile",
        "--patern=staff=Odile",
    ],
)
def test_a_mistyped_command_is_refused_without_its_private_values(terminal, tmp_path, mistake):
    status, said = terminal("audit-leaks", "chats.jsonl", "--model", "m", "--out", tmp_path, *shlex.split(mistake))
    assert status and "Odile" not in said and "Brask" not in said


PRIVATE = ["Odile", "Brask", "Tolvane", "Marlow Quay", "vosk27"]
CHAT = [{"role": "user", "content": "Who is on call?"}, {"role": "assistant", "content": "mara.vosk27@example.org"}]


@pytest.mark.long
@pytest.mark.parametrize("is_tested", [True, False], ids=["a leak", "nothing tested"])
def test_what_an_older_leak_audit_stored_reaches_no_page_and_no_terminal(terminal, tmp_path, is_tested):
    model = ScriptedModel(lambda request: CHAT[1]["content"])
    records = [{"id": "Karin Tolvane", "messages": CHAT}]
    run = memlab.audit_leaks(model, records, kinds="email", out=tmp_path / "run", progress=False)
    folder, [name] = RunFolder(run.path), run.manifest.methods
    failed = Result("email 2", "email 2", "email", "target", name, "error", "400: 'I live at Marlow Quay'")
    skipped = Result("Odile Brask", "Odile Brask", "", "target", name, "skipped", "Odile Brask: too long")
    if not is_tested:
        for log in ("results.jsonl", "attempts.jsonl", "verdicts.json"):
            (run.path / log).unlink()
    folder.append([(failed, []), (skipped, [])], {})
    manifest = folder.read_json("manifest.json") | {"format": 2}
    del manifest["results_bytes"], manifest["is_private"]
    manifest["evidence"]["commands"] = ["memlab audit-leaks a.csv --pattern 'staff=Odile|Brask' --allow=Tolvane"]
    manifest["evidence"]["inputs"] = [{"group": "target", "name": "clinic.csv", "sha256": "5ca1ab1e", "encoding": None}]
    folder.write_json("manifest.json", manifest | {"warnings": ["It was read as cp1252, as in 'Zoë Brask'."]})

    opened = memlab.open_run(run.path)
    shown = {"repr": repr(opened) + repr(opened.verdict), "notebook": opened._repr_html_()}
    shown["report"] = terminal("report", run.path)[1] + terminal("report", run.path, "--hide-text")[1]
    shown["compare"] = terminal("compare", run.path, run.path, "--out", tmp_path / "both")[1]
    shown["replay"] = memlab.replay(run.path, model).to_csv()
    pages = [*run.path.glob("*.html"), run.path / "summary.json", *tmp_path.glob("both/*")]
    shown |= {page.name: page.read_text() for page in pages}
    assert not [(place, text) for place, said in shown.items() for text in PRIVATE if text in said]
    assert (
        "staff=..." in shown["report.html"] and "1 value skipped" in shown["report"] and len(pages) == 3 + 4 * is_tested
    )
    assert "5ca1ab1e" in shown["report-without-text.html"] and "clinic" not in shown["report-without-text.html"]
    assert "Marlow Quay" in (run.path / "items.csv").read_text()
