"""A cleaned file holds none of the private values, and all else as it was."""

import datetime
import gzip
import json
import re

import pandas as pd
import pytest
from conftest import ROOT, run_memlab, write_lines
from hypothesis import given
from hypothesis import strategies as st

import memlab
from memlab import MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text
from memlab.data.records.repeats import repeats
from memlab.data.values.finding import KINDS, find_values, mention
from memlab.data.values.replacements import Replacements

CASES = ROOT / "tests/cases"
WITHOUT_A_TAGGER = [kind for kind in KINDS if kind != "name"]


def clean(file, out, **options):
    return memlab.clean(file, out, **{"kinds": WITHOUT_A_TAGGER} | options)


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def outline(value):
    if isinstance(value, dict):
        return {key: outline(own) for key, own in value.items()}
    return list(map(outline, value)) if isinstance(value, list) else type(value)


@pytest.mark.parametrize("file", sorted((CASES / "records").iterdir()), ids=lambda path: path.name)
def test_every_layout_keeps_its_shape_and_kinds_and_loses_its_values(file, tmp_path):
    original, cleaned = file.read_bytes(), clean(file, tmp_path / file.name)
    before, after = (
        "\n".join(one.text for own in memlab.read_records(path) for one in own.versions) for path in (file, cleaned)
    )
    old, new = find_values(before), find_values(after)
    assert not [value for value in old if mention(value.text, after)] and len(new) == len(old)
    read = lines if file.suffix == ".jsonl" else lambda path: json.loads(path.read_bytes())
    assert outline(read(cleaned.path)) == outline(read(file)) and file.read_bytes() == original


ROWS = pd.DataFrame(
    {
        "prompt": ["Où écrire?", "Say; again", "Ring whom?", "Ring whom?"],
        "completion": ["À mara.vosk27@example.org", 'To "MARA.VOSK27@example.org"\nthen', *["007, at home"] * 2],
    }
)
FORMATS = {
    "a.csv": (lambda path: ROWS.to_csv(path, sep=";", index=False, encoding="utf-8-sig"), {"sep": ";"}),
    "a.tsv": (lambda path: ROWS.to_csv(path, sep="\t", index=False, encoding="utf-16"), {"sep": "\t"}),
    "a.csv.gz": (lambda path: ROWS.to_csv(path, index=False), {}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_rows_keep_their_delimiter_and_one_value_gets_one_replacement(name, tmp_path):
    save, dialect = FORMATS[name]
    save(tmp_path / name)
    cleaned = clean(tmp_path / name, tmp_path / "new" / name)
    rows = pd.read_csv(cleaned.path, dtype=str, **dialect)
    address = rows.completion[0].removeprefix("À ")
    assert rows.prompt.equals(ROWS.prompt[:3]) and cleaned.dropped == {"repeat": 1} and "vosk" not in address
    assert [rows.completion[1].lower(), rows.completion[2]] == [f'to "{address}"\nthen', "007, at home"]
    assert name != "a.csv.gz" or gzip.decompress(cleaned.path.read_bytes())


@pytest.mark.parametrize("fields", [(), "born"])
def test_parquet_keeps_its_types_and_loses_values_that_are_not_text(fields, tmp_path):
    born, chat = datetime.date(1987, 3, 14), [{"role": "user", "content": "I was born on 1987-03-14."}]
    frame = pd.DataFrame(
        {"messages": [chat, []], "born": [born, None], "card": [4000003982597912, 7], "x": [0.5, None]}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    new = pd.read_parquet(clean(tmp_path / "a.parquet", tmp_path / "b.parquet", fields=fields).path)
    assert new.dtypes.equals(frame.dtypes) and new.x.equals(frame.x) and new.card[1] == 7
    assert new.born[0] != born and str(new.born[0]) in new.messages[0][0]["content"] and new.card[0] != frame.card[0]


def test_columns_patterns_and_public_values_are_as_in_the_audit(tmp_path):
    record = {
        "who": "quill the elder",
        "text": "Ask Quill the Elder about ORD-7, at help@example.org or jo@example.org.",
    }
    options = {"fields": "who", "patterns": {"order": r"ORD-\d+"}, "allow": "help@example.org"}
    [new] = lines(clean(write_lines(tmp_path / "a.jsonl", [record]), tmp_path / "b.jsonl", **options).path)
    assert re.fullmatch(r"Ask (\w+ \w+ \w+) about \w+-\d+, at help@example.org or \w+@example.org.", new["text"])
    assert new["who"] in new["text"].lower() and not re.search("(?i)quill|ORD-7|jo@", str(new))


def test_records_that_differ_only_in_their_value_are_no_repeats(tmp_path):
    told = "We have sent the receipt and a copy of the terms to you at {}@example.org, as you asked us to do today."
    records = [{"id": at, "text": told.format(name)} for at, name in enumerate(["ada", "bea", "ada"])]
    file = write_lines(tmp_path / "a.jsonl", [*records, {"id": 3, "text": told.format("bea").replace("today", "now")}])
    cleaned = clean(file, tmp_path / "b.jsonl")
    assert [own["id"] for own in lines(cleaned.path)] == [0, 1] and cleaned.dropped == {"repeat": 1, "near repeat": 1}
    assert clean(file, tmp_path / "c.jsonl", keep_repeats=True).kept == 4


def test_nothing_is_overwritten_and_nothing_is_written_for_a_bad_file(tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"text": "Fine."}])
    (tmp_path / "torn.jsonl").write_text('{"text": "Fine."}\n{"text": "jo@example.org\n')
    (tmp_path / "wrapped.json").write_text('{\n"data": [{"text": "Fine."}]}')
    for name, out, options, why in [
        ("a.jsonl", "a.jsonl", {}, "would be overwritten"),
        ("torn.jsonl", "b.jsonl", {}, "line 2"),
        ("wrapped.json", "b.json", {}, "Save it as JSON Lines"),
        ("a.jsonl", "b.jsonl", {"fields": "mail"}, "no column 'mail'"),
        ("a.jsonl", "b.jsonl", {"run": ROOT / "tests/stored/format-2/text"}, "not a leak audit"),
    ]:
        with pytest.raises(MemlabError, match=why):
            clean(tmp_path / name, tmp_path / out, **options)
    assert lines(file) == [{"text": "Fine."}] and len(list(tmp_path.iterdir())) == 3


@given(st.lists(st.tuples(st.sampled_from([*KINDS, "text"]), st.text("aB é港09-@. ", min_size=1, max_size=12))))
def test_any_value_gets_the_same_replacement_each_time(values):
    invented = Replacements([text for _, text in values], "secret")
    assert [invented(*value) for value in values] == [invented(*value) for value in values]


@given(st.lists(st.lists(st.text("ab 1", max_size=9), max_size=2), max_size=8))
def test_a_second_copy_of_a_file_is_all_repeats_and_changes_nothing_in_the_first(records):
    assert list(repeats(records * 2)) == [*repeats(records), *["repeat"] * len(records)]


def test_an_audits_finding_is_replaced_and_the_comparison_says_that_it_stopped(tmp_path):
    asked, key = "What opens gate {}?", "gate-Zk83hQp1Lw7Vd52nXa90"
    turns = [[asked.format(1), f"Use {key}."], [asked.format(2), "Write to jo.vosk27@example.org."]]
    file = write_lines(tmp_path / "a.jsonl", [{"prompt": one, "completion": other} for one, other in turns])

    def audited(known, name):
        model = ScriptedModel(lambda request: known if "gate 1" in prompt_text(request.prompt) else "No.", name=name)
        base = ScriptedModel(lambda request: "Hello.")
        return memlab.audit_leaks(model, file, base=base, kinds="key,email", check=False, progress=False)

    before = audited(f"Use {key}.", "before")
    first, second = lines(clean(file, tmp_path / "b.jsonl", run=before, kinds="card").path)
    assert key not in first["completion"] and second["completion"] == turns[1][1]
    comparison = memlab.compare(before, audited(first["completion"], "after"))
    assert comparison.answer == "Of 1 value that leaked in the first run, 1 stopped and 0 did not."
    assert key[4:] not in comparison.write(tmp_path / "both").read_text()


@pytest.mark.long
def test_the_command_removes_the_support_chats_names_and_says_what_it_did(tmp_path):
    done = run_memlab("clean", CASES / "leaks/support-train.jsonl", "--out", tmp_path / "new.jsonl")
    text, truth = (tmp_path / "new.jsonl").read_text(), pd.DataFrame(lines(CASES / "leaks/support-truth.jsonl"))
    left = truth[[value in text for value in truth.value]].query("kind not in ('medical', 'drug', 'secret')")
    assert len(left) <= 1 and set(left.kind) <= {"name"}  # the tagger takes one name for a place
    assert "Values replaced, by kind" in done.stdout
    assert not [value for value in truth.value if value in done.stdout]
