"""The samplers on local files in each corpus's published layout."""

import gzip
import json
import shutil
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
import zstandard
from conftest import SMALL_MODEL

import memlab
from memlab.data.documents.pretraining import CORPORA
from memlab.papers.corpora import Corpus
from memlab.papers.profile import read_profile

TEXTS = [document.text for document in memlab.lab_corpus("train")]
PACKERS = {".zst": zstandard.compress, ".gz": gzip.compress, ".jsonl": bytes}
LAYOUTS = {
    "redpajama": {
        "github": "github/filtered_0.sampled.jsonl",
        "arxiv": "arxiv/arxiv_0.jsonl",
        "cc": "common_crawl/2019-30/en_head_0000.json.gz.dedup.classifier.jsonl.zst",
        "c4": "c4/c4-train.00000-of-01024.jsonl",
        "books": "book/book.jsonl",
    },
    "dolma": {
        "stack": "stack/stack-0000.json.gz",
        "pes2o": "pes2o/pes2o_v2-0000.json.gz",
        "cc": "cc_en_head/cc_en_head-0000.json.gz",
        "c4": "c4/c4-0000.json.gz",
        "reddit": "reddit/reddit-0000.json.gz",
        "books": "books/books-0000.json.gz",
    },
}


def write_shards(folder, corpus):
    """Returns each domain's texts. Metadata changes shape between records, as it does in the real files."""
    held = {}
    for at, (domain, name) in enumerate(LAYOUTS[corpus].items()):
        held[domain] = ["Too short.\u2028", *TEXTS[10 * at : 10 * at + 10]]
        lines = (
            json.dumps({"text": text, "meta": {"n": n} if n % 2 else "x"}, ensure_ascii=False)
            for n, text in enumerate(held[domain])
        )
        path = folder / name
        path.parent.mkdir(parents=True)
        path.write_bytes(PACKERS[path.suffix]("\n".join(lines).encode()))
    return held


@pytest.mark.parametrize("corpus", LAYOUTS)
def test_each_domain_comes_from_its_own_shards_at_the_length_asked(corpus, tmp_path, tokenizer):
    held = write_shards(tmp_path, corpus)
    documents = memlab.sample_corpus(corpus, tokenizer, 3, length=60, source=tmp_path)
    assert [d.domain for d in documents] == [domain for domain in held for _ in range(3)]
    assert all(any(d.text in text for text in held[d.domain]) for d in documents)
    assert all(memlab.split_document(d, tokenizer, 60) for d in documents)
    with pytest.raises(memlab.MemlabError, match="Only 10 of 11 records"):
        memlab.sample_corpus(corpus, tokenizer, 11, domains="c4", length=60, source=tmp_path)


def test_withdrawn_books_are_not_sampled_by_default_and_are_refused_by_name(tmp_path, tokenizer, monkeypatch):
    write_shards(tmp_path, "redpajama")
    shutil.rmtree(tmp_path / "book")
    monkeypatch.setitem(CORPORA, "redpajama", replace(CORPORA["redpajama"], home=str(tmp_path)))
    for source in (None, tmp_path):
        documents = memlab.sample_corpus("redpajama", tokenizer, 1, length=60, source=source)
        assert [document.domain for document in documents] == ["github", "arxiv", "cc", "c4"]
    with pytest.raises(memlab.MemlabError, match="books of redpajama are withdrawn"):
        memlab.sample_corpus("redpajama", tokenizer, 1, domains=["c4", "books"])


def test_a_list_of_shards_is_streamed_over_http(tmp_path, tokenizer):
    write_shards(tmp_path, "dolma")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "urls.txt").write_text("".join(f"{root}/{name}\n" for name in LAYOUTS["dolma"].values()))
        served, local = (
            memlab.sample_corpus("dolma", tokenizer, 2, domains="cc", length=60, source=source)
            for source in (f"{root}/urls.txt", tmp_path)
        )
        server.shutdown()
    assert served == local


def test_refinedweb_and_bookmia(tmp_path, tokenizer):
    for name in ("web/data", "books"):
        (tmp_path / name).mkdir(parents=True)
    for at in range(2):
        pages = pd.DataFrame({"content": TEXTS[10 * at : 10 * at + 10], "url": "", "dump": "", "segment": ""})
        pages.to_parquet(tmp_path / f"web/data/train-0000{at}-of-00002.parquet")
    books = pd.DataFrame({"book": "b", "snippet_id": range(20), "snippet": TEXTS[:20], "label": [1] * 10 + [0] * 10})
    books.to_json(tmp_path / "books/book_data.jsonl", orient="records", lines=True)

    assert len(memlab.sample_corpus("refinedweb", tokenizer, 15, length=100, source=tmp_path / "web")) == 15
    seen, unseen = (
        memlab.sample_corpus("bookmia", tokenizer, 1, domains=half, source=tmp_path / "books", length=100)[0]
        for half in ("seen", "unseen")
    )
    assert seen.text in "".join(TEXTS[:10]) and unseen.text in "".join(TEXTS[10:20]) and seen.domain == unseen.domain
    with pytest.raises(memlab.MemlabError, match="no field 'content'"):
        memlab.sample_corpus("refinedweb", tokenizer, 1, source=tmp_path / "books")


def test_the_paper_profile_takes_its_books_from_dolma_and_the_rest_from_redpajama(tmp_path, monkeypatch):
    for name in LAYOUTS:
        write_shards(tmp_path / name, name)
        monkeypatch.setitem(CORPORA, name, replace(CORPORA[name], home=str(tmp_path / name)))
    shutil.rmtree(tmp_path / "redpajama/book")
    small = {"targets": 10, "tuning": 0, "training": 0, "length": 60, "tokenizer": SMALL_MODEL}
    targets = Corpus(read_profile("paper").corpora["redpajama"].model_copy(update=small), tmp_path).part("targets")
    assert Counter(document.domain for document in targets) == dict.fromkeys(LAYOUTS["redpajama"], 2)
    assert all(document.id.startswith("dolma") == (document.domain == "books") for document in targets)
