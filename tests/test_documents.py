import csv
import json
from collections import Counter

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import memlab
from memlab import Document, MemlabError
from memlab.scoring.overlap import split_words

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(str.strip)


@pytest.mark.long
@given(texts=st.lists(TEXT, min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_any_text_survives_jsonl_and_csv(tmp_path_factory, texts, delimiter):
    folder = tmp_path_factory.mktemp("documents")
    documents = [Document(f"{number:03}", text) for number, text in enumerate(texts)]
    lines = (json.dumps({"id": d.id, "text": d.text}, ensure_ascii=False) for d in documents)
    (folder / "d.jsonl").write_text("\n".join(lines), encoding="utf-8")
    with (folder / "d.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *((d.id, d.text) for d in documents)])
    assert memlab.read_documents(folder / "d.jsonl") == memlab.read_documents(folder / "d.csv") == documents


@given(data=st.binary(max_size=60) | st.text('{}[]",:;\n textid1', max_size=40).map(str.encode))
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt"])
def test_any_bytes_give_documents_or_a_one_line_error(tmp_path_factory, kind, data):
    path = tmp_path_factory.mktemp("bytes") / f"d.{kind}"
    path.write_bytes(data)
    try:
        assert any(document.text.strip() for document in memlab.read_documents(path))
    except MemlabError as error:
        assert path.name in str(error)


def test_python_objects_are_read():
    expected = [Document("a", "One text.", "web")]
    assert memlab.read_documents(Dataset.from_list([vars(expected[0])])) == expected
    assert memlab.read_documents({"a": "One text."}) == [Document("a", "One text.")]
    assert len({document.id for document in memlab.read_documents(["same", "same"])}) == 2


def test_the_lab_corpus_is_long_enough_and_shares_no_wording(tokenizer):
    documents = memlab.lab_corpus()
    lengths = [len(tokenizer.encode(document.text)) for document in documents]
    assert len(documents) >= 480 and min(lengths) >= 100 and sum(length > 200 for length in lengths) >= 60
    phrases = Counter()
    for words in (split_words(document.text) for document in documents):
        phrases.update({words[at : at + 10] for at in range(len(words) - 9)})
    assert max(phrases.values()) == 1
