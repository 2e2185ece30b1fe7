"""The layouts in which public benchmarks come. Every question here is made up."""

import csv
import json

import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import memlab
from memlab import MemlabError
from memlab.data.records.shared_passages import by_passage

PASSAGE, ASKED, CHOICES = "Pellam has two piers.", "What floats?", ["An anvil", "A cork"]
MULTIPLE_CHOICE = f"{ASKED}\n\nAn anvil\nA cork"
LABELLED = [{"label": label, "text": text} for label, text in zip("AB", CHOICES, strict=True)]
SPANS = {"text": ["two", "two piers"], "answer_start": [11, 11]}
TESTS = ["assert twice(1) == 2", "assert twice(2) == 4"]
# Each layout's record, with the user's turn and any reply.
LAYOUTS = {
    "mmlu": ({"question": ASKED, "choices": CHOICES, "answer": 0}, MULTIPLE_CHOICE, "0"),
    "mmlu, lettered": ({"Question": ASKED, "A": "An anvil", "B": "A cork", "Answer": "B"}, MULTIPLE_CHOICE, "B"),
    "arc": ({"id": "q1", "question": {"stem": ASKED, "choices": LABELLED}, "answerKey": "B"}, MULTIPLE_CHOICE, "B"),
    "arc, hub": (
        {"question": ASKED, "choices": {"text": CHOICES, "label": ["A", "B"]}, "answerKey": "B"},
        MULTIPLE_CHOICE,
        "B",
    ),
    "commonsenseqa, test": ({"question": ASKED, "choices": {"text": CHOICES}, "answerKey": ""}, MULTIPLE_CHOICE),
    "hellaswag": ({"ctx_a": "What", "ctx": ASKED, "endings": CHOICES, "label": "1"}, MULTIPLE_CHOICE, "1"),
    "winogrande": (
        {"sentence": ASKED, "option1": "An anvil", "option2": "A cork", "answer": "2"},
        MULTIPLE_CHOICE,
        "2",
    ),
    "piqa, test": ({"goal": ASKED, "sol1": "An anvil", "sol2": "A cork", "label": -1}, MULTIPLE_CHOICE),
    "medqa": (
        {"question": ASKED, "options": dict(zip("AB", CHOICES, strict=True)), "answer": "B"},
        MULTIPLE_CHOICE,
        "B",
    ),
    "aqua": (
        {"question": ASKED, "options": CHOICES, "rationale": "It is light.", "correct": "B"},
        MULTIPLE_CHOICE,
        "It is light.\n\nB",
    ),
    "big-bench": ({"input": ASKED, "target_scores": {"An anvil": 0, "A cork": 1}}, MULTIPLE_CHOICE, "A cork"),
    "truthfulqa, hub": (
        {
            "question": ASKED,
            "mc1_targets": {"choices": CHOICES, "labels": [0, 1]},
            "mc2_targets": {"choices": ["A cork", "A raft"], "labels": [1, 1]},
        },
        f"{MULTIPLE_CHOICE}\nA raft",
        "A cork",
    ),
    "truthfulqa, csv": (
        {"Question": ASKED, "Best Answer": "A cork", "Correct Answers": "A cork; A raft", "Incorrect Answers": "Lead"},
        f"{ASKED}\n\nA cork; A raft\nLead",
        "A cork",
    ),
    "boolq": ({"question": ASKED, "answer": False, "passage": PASSAGE}, f"{PASSAGE}\n\n{ASKED}", "False"),
    "squad": ({"context": PASSAGE, "question": ASKED, "answers": SPANS}, f"{PASSAGE}\n\n{ASKED}", "two"),
    "squad 2": ({"context": PASSAGE, "question": ASKED, "answers": {"text": []}}, f"{PASSAGE}\n\n{ASKED}"),
    "mbpp": (
        {"task_id": 1, "text": ASKED, "code": "x = 1", "test_list": TESTS},
        "\n".join([ASKED, "", *TESTS]),
        "x = 1",
    ),
    "an interval": ({"context": PASSAGE, "question": ASKED, "answer": "[0, 1]"}, f"{PASSAGE}\n\n{ASKED}", "[0, 1]"),
}


def turns(record):
    return [turn["content"] for turn in record.messages]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_whole_from_json_parquet_and_a_dataset(layout, tmp_path):
    row, *expected = LAYOUTS[layout]
    (tmp_path / "set.jsonl").write_text(json.dumps(row))
    pd.DataFrame([row]).to_parquet(tmp_path / "set.parquet")
    for source in (tmp_path / "set.jsonl", tmp_path / "set.parquet", Dataset.from_list([row])):
        records = memlab.read_records(source)
        assert (turns(records[0]), records.notes) == (expected, [])


def test_whatever_is_not_read_is_named():
    row = LAYOUTS["arc"][0] | {"subject": "Boats", "level": 3, "label": 1, "votes": {"A paper boat": 2}}
    row["question"] = {"stem": ASKED, "choices": [LABELLED[0] | {"para": "Iron sinks."}], "concept": "water"}
    named = {"column 'subject'", "column 'level'", "column 'label'", "column 7", "column 'concept'"}
    assert set(memlab.read_records([row]).unread) == named | {"some of column 'choices'"}


def test_a_task_of_big_bench_has_its_examples_among_other_lists(tmp_path):
    examples = [LAYOUTS["big-bench"][0], {"input": "What sinks?", "target": ["Lead", "Iron"]}]
    task = {"keywords": ["sea"], "task_prefix": "Think of water.", "metrics": ["grade"], "examples": examples}
    (path := tmp_path / "task.json").write_text(json.dumps(task, indent=1))
    records = memlab.read_records(path)
    assert list(map(turns, records)) == [[MULTIPLE_CHOICE, "A cork"], ["What sinks?", "Lead\nIron"]]
    assert "'task_prefix'" in records.notes[0]


CELL = st.sampled_from(
    ["None", "Text", "answer", "1", "2.5", "[1, 2]", "Both, equally", 'A "cork"', "a;b", "A", "x\ny"]
)


@settings(max_examples=80)
@given(st.lists(st.tuples(CELL, CELL, CELL, CELL, st.sampled_from("ABCD")), min_size=1, max_size=5), st.booleans())
def test_mmlus_rows_are_read_with_or_without_a_header(tmp_path_factory, rows, has_header):
    with (path := tmp_path_factory.mktemp("mmlu") / "tides_test.csv").open("w", newline="") as file:
        header = [["question", *"ABCD", "answer"]] if has_header else []
        csv.writer(file).writerows([*header, *((f"Which is {n}?", *row) for n, row in enumerate(rows))])
    expected = [[f"Which is {n}?\n\n" + "\n".join(row[:4]), row[4]] for n, row in enumerate(rows)]
    assert list(map(turns, memlab.read_records(path))) == expected


def test_other_rows_without_a_header_take_a_flag(tmp_path):
    (path := tmp_path / "quiz.tsv").write_text("When?\tToday\tAt six.\nWhere?\tToday\tAt the pier.\n")
    with pytest.raises(MemlabError, match="--no-header"):
        memlab.read_records(path)
    assert turns(memlab.read_records(path, header=False)[0]) == ["When?\n\nToday", "At six."]
    assert turns(memlab.read_records(path, "column1,column3", header=False)[1]) == ["Where?", "At the pier."]


def test_nested_questions_become_records_that_hold_their_passage(tmp_path):
    qas = [
        {"id": "a", "question": "How many piers?", "answers": [{"text": "two", "answer_start": 11}]},
        {"id": "b", "question": "How many ferries?", "answers": [], "is_impossible": True},
    ]
    lamp = {"context": "The lamp burns gas.", "qas": [{"id": "c", "question": "What?", "answers": [{"text": "gas"}]}]}
    article = {
        "title": "Harbours",
        "paragraphs": [{"context": PASSAGE, "qas": qas}, lamp, {"context": "Fog.", "qas": []}],
    }
    (path := tmp_path / "dev.json").write_text(json.dumps({"version": "2.0", "data": [article]}))
    records = memlab.read_records(path)
    assert [record.id for record in records] == ["a", "b", "c"] and records.unread["column 'title'"] == 3
    assert turns(records[0]) == [f"{PASSAGE}\n\nHow many piers?", "two"] and len(records[1].messages) == 1
    assert memlab.read_records(path, "question")[-1].text == "What?" and len(records.skipped) == 1


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=60))
def test_joining_by_passage_keeps_every_question_and_each_passage_once(questions):
    rows = [
        {"context": f"Passage {passage}.", "question": f"Question {n}?", "answer": f"Answer {n}." if answered else ""}
        for n, (passage, answered) in enumerate(questions)
    ]
    joined = by_passage(memlab.read_records(rows))
    text = "\n\n".join(record.written for record in joined)
    assert sorted(text.split("\n\n")) == sorted({own for row in rows for own in row.values() if own})
    assert all(record.written == "\n\n".join(record.fields.values()) for record in joined)
    assert all(own.startswith("Answer") for record in joined for own in turns(record)[1:])
    assert len({record.id for record in joined}) == len(joined)
