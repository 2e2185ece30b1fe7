"""Data sets named as hf://ID. A mock answers every request in the hub's place, so none leaves the process."""

import hashlib
import io
import json
import re
from pathlib import Path

import datasets
import pandas as pd
import pytest
from huggingface_hub import HfFileSystem, constants, set_client_factory
from huggingface_hub.utils import _http
from typer.testing import CliRunner

import memlab
from memlab import MemlabError
from memlab.cli import app

ID, COMMIT = "harbour/sums", "c0ffee" * 6 + "abcd"
README = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: notes
  data_files: [{split: test, path: notes/test-*}]
---
"""


def parquet(rows):
    pd.DataFrame(rows).to_parquet(saved := io.BytesIO())
    return saved.getvalue()


def sums(first, count=20):
    return [
        {"question": f"What is {n} and {n + 7}?", "answer": f"It is {2 * n + 7}."} for n in range(first, first + count)
    ]


FILES = {
    "README.md": README.encode(),
    "main/train-00000-of-00002.parquet": parquet(sums(100, 10)),
    "main/train-00001-of-00002.parquet": parquet(sums(110, 10)),
    "main/test-00000-of-00001.parquet": parquet(sums(200)),
    "notes/test-00000-of-00001.parquet": parquet([{"id": "ebb", "text": "The tide goes out."}]),
}
ENTRIES = [{"type": "file", "path": path, "size": len(data), "oid": "0" * 40} for path, data in FILES.items()]
ENTRIES += [{"type": "directory", "path": path, "oid": "0" * 40} for path in ("main", "notes")]
httpx = getattr(_http, "httpx2", None) or _http.httpx


def answer(request):
    def missing(code):
        return httpx.Response(404, headers={"X-Error-Code": code, "X-Repo-Commit": COMMIT})

    if not (found := re.fullmatch(rf"(?:/api)?/datasets/{ID}(?:/([\w-]+)/([^/]+)/?(.*))?", request.url.path)):
        return missing("RepoNotFound")
    verb, revision, path = found.groups()
    if revision not in (None, "main", COMMIT):
        return missing("RevisionNotFound")
    if verb in (None, "revision"):
        return httpx.Response(200, json={"id": ID, "sha": COMMIT})
    if verb == "tree":
        is_deep = request.url.params.get("recursive", "").lower() == "true"
        below = [own for own in ENTRIES if own["path"].startswith(f"{path}/" if path else "")]
        below = [own for own in below if is_deep or own["path"].rpartition("/")[0] == path]
        return httpx.Response(200, json=below) if below else missing("EntryNotFound")
    if verb == "paths-info":
        return httpx.Response(
            200,
            json=[
                own for own in ENTRIES if own["path"] in httpx.QueryParams(request.content.decode()).get_list("paths")
            ],
        )
    if path not in FILES:
        return missing("EntryNotFound")
    data = FILES[path]
    headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest(), "Content-Length": str(len(data))}
    return httpx.Response(200, headers=headers, content=b"" if request.method == "HEAD" else data)


@pytest.fixture(autouse=True)
def mock_hub(tmp_path, monkeypatch):
    usual = _http._GLOBAL_CLIENT_FACTORY
    set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, tmp_path / name)
    for module in (constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
    HfFileSystem.clear_instance_cache()
    yield
    set_client_factory(usual)


def test_a_split_is_read_by_its_options_or_its_address_and_its_commit_is_recorded():
    records = memlab.read_records(f"hf://{ID}", config="main", split="train")
    assert records == memlab.read_records(sums(100)) == memlab.read_records(Path(f"hf://{ID}:main:train"))
    [source] = records.sources
    assert source.name == f"hf://{ID}@{COMMIT}:main:train" and memlab.read_records(source.name).sources == [source]
    assert source.sha256 != memlab.read_records(f"hf://{ID}:test", config="main").sources[0].sha256


def test_a_table_comes_from_the_hub_too():
    table = memlab.read_table(f"hf://{ID}:main:test")
    assert table.frame.to_dict("records") == sums(200) and table.sources[0].name == f"hf://{ID}@{COMMIT}:main:test"


def test_documents_come_from_the_hub_too_and_an_only_split_needs_no_name():
    assert memlab.read_documents(f"hf://{ID}:notes:") == [memlab.Document("ebb", "The tide goes out.")]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (ID, "needs a configuration. .*--config.*: main, notes.$"),
        (f"{ID}:mian:test", "has no configuration 'mian'.*: main, notes.$"),
        (f"{ID}:main:", "needs a split. .*--split.*: train, test.$"),
        (f"{ID}:main:dev", "has no split 'dev'.*: train, test.$"),
        (f"{ID}@v9:main:test", "Revision 'v9' doesn't exist"),
        ("harbour/none:test", "doesn't exist on the Hub"),
        (f"{ID}:main:test:more", "as hf://ID, hf://ID:SPLIT"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(address, message):
    with pytest.raises(MemlabError, match=message):
        memlab.read_records(f"hf://{address}")


def test_what_was_downloaded_is_read_offline_and_the_rest_is_refused(monkeypatch):
    online = memlab.read_records(f"hf://{ID}:main:test")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    offline = memlab.read_records(f"hf://{ID}:main:test")
    assert offline == online and offline.sources == online.sources
    for address, message in {f"{ID}:notes:test": "cannot be reached.*main", "harbour/none": "Couldn't reach"}.items():
        with pytest.raises(MemlabError, match=message):
            memlab.read_records(f"hf://{address}")


def test_a_downloaded_copy_takes_the_same_options_and_a_file_does_not(tmp_path):
    for name, data in FILES.items():
        (path := tmp_path / "copy" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(data)
    assert memlab.read_records(tmp_path / "copy", config="main", split="test") == memlab.read_records(sums(200))
    with pytest.raises(MemlabError, match="Only a data set on the hub"):
        memlab.read_records(path, split="test")


@pytest.mark.long
def test_one_split_is_audited_against_another_and_python_resumes_the_commands_run(tiny_folder, tmp_path):
    flags = f"--config main --split train --controls-split test --method inference --no-check --out {tmp_path / 'run'}"
    done = CliRunner().invoke(app, ["audit-dataset", f"hf://{ID}", "--model", str(tiny_folder), *flags.split()])
    assert done.exit_code == 0, done.exception
    options = {"method": "inference", "out": tmp_path / "run", "check": False, "progress": False}
    run = memlab.audit_dataset(tiny_folder, f"hf://{ID}:main:train", controls=f"hf://{ID}:main:test", **options)
    inputs = json.loads((run.path / "manifest.json").read_text())["evidence"]["inputs"]
    assert [(own["group"], own["name"]) for own in inputs] == [
        ("target", f"hf://{ID}@{COMMIT}:main:train"),
        ("control", f"hf://{ID}@{COMMIT}:main:test"),
    ]
    assert run.items.group.value_counts().to_dict() == {"target": 20, "control": 20}
