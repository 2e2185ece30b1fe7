"""Chats and benchmarks, in every shape and format."""

import json

import pandas as pd
import pytest
from conftest import ROOT
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import memlab
from memlab import MemlabError

SHAPES = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "answers": lambda q, a: {"Question": q, "Answer": a},
    "instances": lambda q, a: {"instruction": q, "instances": [{"input": "", "output": a}]},
}
WRITERS = {
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    "jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.map(lambda v: v if isinstance(v, str) else json.dumps(v)).to_csv(path, sep="\t"),
}
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from('\n\t,"[{'), min_size=1)


def contents(records):
    return [tuple(turn["content"] for turn in record.messages) for record in records]


@settings(max_examples=120)
@given(
    pairs=st.lists(st.tuples(*[TEXT.filter(str.strip)] * 2), min_size=1, max_size=4),
    shape=st.sampled_from(list(SHAPES)),
    kind=st.sampled_from(list(WRITERS)),
)
def test_records_of_any_shape_are_read_back_from_any_format(tmp_path_factory, pairs, shape, kind):
    rows, path = [SHAPES[shape](*pair) for pair in pairs], tmp_path_factory.mktemp("records") / f"set.{kind}"
    WRITERS[kind](pd.DataFrame(rows), path)
    records = memlab.read_records(path)
    assert contents(records) == pairs and records == memlab.read_records(rows) and not records.skipped
    assert len({record.id for record in records}) == len(pairs)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_dataset_is_read(shape):
    assert contents(memlab.read_records(Dataset.from_list([SHAPES[shape]("When?", "Six.")]))) == [("When?", "Six.")]


def test_the_two_chat_formats_give_the_same_conversations_and_documents():
    paths = [ROOT / "tests" / "saved" / name for name in ("chats.jsonl", "chats-sharegpt.json")]
    first, second = map(memlab.read_records, paths)
    assert first == second and len(first) == 6 and list(first[0].fields) == ["system", "user", "assistant"]
    assert "AC-79838754" in first[0].fields["assistant"]
    for path in paths:
        assert [document.text for document in memlab.read_documents(path)] == [record.text for record in first]


def test_bad_records_are_counted_and_named_and_the_rest_are_read(tmp_path):
    good, asked = SHAPES["messages"]("When?", "Six."), {"role": "user", "content": "When?"}
    faults = {
        '{"messages": [{"ro': "is not valid JSON",
        json.dumps({"messages": [asked | {"role": "system"}]}): "has nothing but a system prompt",
        json.dumps({"messages": []}): "holds no text",
        json.dumps({"messages": "When?"}): "holds no list of turns",
        json.dumps({"messages": [asked, 7]}): "has no role in turn 2",
        json.dumps({"question": "When?", "answer": None}): "has no 'answer'",
        "7": "is int",
    }
    (path := tmp_path / "chats.jsonl").write_text("\n".join([named := json.dumps(good | {"id": 7}), *faults, named]))
    records = memlab.read_records(path)
    assert len(records) == 2 and records.notes[0].startswith("Left out 7 bad records: chats.jsonl, line 2 is not")
    assert (
        records[0].id == "7" != records[1].id
        and "came again in 1 record (first: chats.jsonl, line 9)" in records.notes[1]
    )
    for number, ((where, fault), expected) in enumerate(zip(records.skipped, faults.values(), strict=True), 2):
        assert where == f"chats.jsonl, line {number}" and fault.startswith(expected)


def test_fields_are_chosen_by_path_and_a_wrong_one_is_named(tmp_path):
    rows = [{"q": {"stem": "When?"}, "options": [{"label": "A", "text": "Six."}, {"label": "B", "text": "Ten."}]}]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "quiz.parquet")
    assert memlab.read_records(path, ["q.stem", "options"])[0].fields == {"q.stem": "When?", "options": "Six.\nTen."}
    with pytest.raises(MemlabError, match="record 1 has no 'q.body'"):
        memlab.read_records(path, "q.body")


@pytest.mark.parametrize(
    ("name", "count", "fields"),
    [
        ("HumanEval.jsonl.gz", 164, ["prompt", "canonical_solution"]),
        ("self-instruct-seed-tasks.jsonl", 175, ["instruction", "instances.0.output"]),
    ],
)
def test_public_sets_need_no_options(outside, name, count, fields):
    records = memlab.read_records(outside / "records" / name)
    assert (len(records), list(records[0].fields), records.skipped) == (count, fields, [])
