"""However a file of records is damaged, nothing that the reader says about it quotes its data."""

import csv
import io
import json
import random
import traceback
import zipfile

import pytest
from openpyxl import Workbook

import memlab
from memlab import MemlabError

PRIVATE = ["Zuzana Qvistø", "qvixby83@wexmoor.org", "4917 3058 2741 6608", "zyqwick", "Жюльетта", "8830417265"]
TRACES = {value[at : at + 4].casefold() for value in PRIVATE for at in range(len(value) - 3)}


def record(draw):
    a, b, c, d = draw.sample(PRIVATE, 4)
    text = draw.choice(
        [f"{a} is {b}", f" {a} ", f"{a}\xa0of\xa0{b}".replace(" ", "\xa0"), f"{a} \n" * 3, f"e\u0301 {a}"]
    )
    turn = {"role": draw.choice(["user", "user", c]), "content": draw.choice([text, [{"type": c, d: a}, {d: a}]]), d: b}
    calls = [{"function": {"name": a, "arguments": f'{{"{b}": "{c}'}, d: b}]
    chat = [turn, {"role": "assistant", "content": b, "tool_calls": calls}]
    forms = [{"question": text, "answer": b}, {"messages": chat, "tools": c}, {"chosen": chat, "rejected": a}, {a: b}]
    return {"id": c} | draw.choice(forms) | draw.choice([{}, {d: a}])


def grid(records, draw):
    header = list(dict.fromkeys(key for own in records for key in own))
    rows = [[own.get(key, "") for key in header] for own in records]
    rows = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in rows]
    rows = draw.choice([[header], [header], [], [PRIVATE[:1], header], [[*PRIVATE, "text"]], [PRIVATE * 2]]) + rows
    return [draw.choice([row, row, row, row[:-1], row + PRIVATE[:1], [f" {cell} " for cell in row]]) for row in rows]


def as_text(kind, records, draw):
    if kind == "csv":
        csv.writer(text := io.StringIO(), delimiter=draw.choice(",;\t")).writerows(grid(records, draw))
        return text.getvalue()
    if kind == "json":
        value = draw.choice([records, dict(zip(PRIVATE, records, strict=False)), {PRIVATE[0]: records}])
        return json.dumps(value, ensure_ascii=False, indent=draw.choice([None, 1]))
    return "\n".join(json.dumps(own, ensure_ascii=False) for own in records)


def damaged(text, draw):
    at = draw.randrange(len(text))
    before, after = text[:at], text[at:]
    text = draw.choice(
        [text, text, before, after, f'{before}"{after}', before + after.replace('"', "“", 2), before + text]
    )
    data = text.encode(draw.choice(["utf-8", "utf-8", "utf-8", "cp1252", "cp1251", "utf-16"]), "replace")
    return draw.choice([data] * 5 + [data[:at] + b"\x92" + data[at:]])


def workbook(records, draw):
    book = Workbook()
    for title in draw.sample(PRIVATE, draw.randint(1, 2)):
        sheet = book.create_sheet(title)
        for row in draw.choice([grid(records, draw)] * 3 + [[PRIVATE[:1]]]):
            sheet.append(row)
    book.save(saved := io.BytesIO())
    if draw.random() < 0.7:
        return saved.getvalue()
    with zipfile.ZipFile(saved) as sound, zipfile.ZipFile(broken := io.BytesIO(), "w") as copy:
        for name in sound.namelist():  # a cell that claims to be a number makes openpyxl quote it
            cell = f'<c r="Z1" t="n"><v>{PRIVATE[0]}</v></c></row>'.encode()
            copy.writestr(name, sound.read(name).replace(b"</row>", cell, 1))
    return broken.getvalue()


def all_that_is_said(source, out, **options):
    try:
        records = memlab.read_records(source, **options)
        yield from map(str, [records.notes, records.skipped, records.unread, [own.name for own in records.sources]])
        memlab.add_canaries(source, out, times=(1,), each=1)
    except MemlabError as error:
        yield "".join(traceback.format_exception(error, limit=0))


@pytest.mark.parametrize(("kind", "trials"), [("jsonl", 120), ("json", 120), ("csv", 120), ("xlsx", 30)])
def test_no_note_fault_or_refusal_quotes_the_data(tmp_path, kind, trials):
    outcomes = set()
    for seed in range(trials):
        draw = random.Random(seed)
        records = [record(draw) for _ in range(4)]
        records += records[: draw.randint(0, 2)]
        (folder := tmp_path / f"t{seed}").mkdir()
        in_folder = draw.random() < 0.3
        path = folder / f"{draw.choice(PRIVATE) if in_folder else 'train'}.{kind}"
        path.write_bytes(workbook(records, draw) if kind == "xlsx" else damaged(as_text(kind, records, draw), draw))
        options = draw.choice(
            [{}, {}, {}, {"fields": "question,answer"}, {"id_column": "ticket"}, {"encoding": "utf-8"}]
        )
        said = " ".join(all_that_is_said(folder if in_folder else path, tmp_path / f"out{seed}", **options))
        said = said.replace(str(tmp_path), "")
        assert not [trace for trace in TRACES if trace in said.casefold()], (seed, said)
        outcomes |= {outcome for outcome in ("MemlabError", "Left out", "Not read") if outcome in said}
    assert len(outcomes) == 3


@pytest.mark.parametrize(
    ("name", "data", "place_and_cause"),
    [
        ("a.csv", "Ida Roe,ida@example.org\nBo Lind,bo@example.org", "only 2 whose names could be data.*add a header"),
        ("a.csv", "text,Ida,Ida\na,b,c", "one name for columns 2 and 3"),
        ("a.jsonl", '{"text": "Mail "ida@example.org""}', "line 1 is not valid JSON at column 17: Expecting ','"),
        ("a.json", '[\n{"text": “Ida”}]', "line 2, column 10: A curly quote"),
        ("a.jsonl", '{"story": "Ida", "Bo Lind": "x"}', "only 'story' and 1 whose name could be data"),
    ],
)
def test_a_refusal_still_gives_the_place_and_the_cause(tmp_path, name, data, place_and_cause):
    (tmp_path / name).write_text(data)
    with pytest.raises(MemlabError, match=place_and_cause):
        memlab.read_records(tmp_path / name)
