"""One table and one set of documents, saved in the ways that people save them."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.parquet import write_table

import memlab
from memlab import Document, MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.data.files.sources import NoTextColumn

ROWS = [["id", "text", "zip"], ["007", "Café olé; a,b", "02139"], ["8", 'She wrote:\n"NA"', "1-2"], ["9", "None", "NA"]]


def delimited(rows=ROWS, delimiter=",", above="", end="\n", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return (above + text.getvalue()).replace("\n", end).encode(encoding)


def workbook(*sheets):
    data = io.BytesIO()
    with pd.ExcelWriter(data) as book:
        for number, rows in enumerate(sheets):
            pd.DataFrame([(row + [None] * 3)[:3] for row in rows]).to_excel(
                book, sheet_name=f"S{number}", header=False, index=False, startcol=1
            )
    return data.getvalue()


SAVED = {
    **{f"{name}.csv": delimited(encoding=name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252", "latin-1")},
    "crlf.csv": delimited(end="\r\n"),
    "semicolons.csv": delimited(delimiter=";"),
    "declared.csv": delimited(delimiter=";", above="sep=;\n"),
    "tabs.tsv": delimited(delimiter="\t", encoding="utf-16", end="\r\n"),
    "header.CSV": delimited([[" ID", "Text ", "Zip"], *ROWS[1:]]),
    "title.csv": delimited(above="Notes of March,,\n\n"),
    "blank.csv": delimited([ROWS[0], [], ROWS[1], ["", "", ""], *ROWS[2:], []]),
    "trailing.csv": delimited([[*row, ""] for row in ROWS]),
    "packed.csv.gz": gzip.compress(delimited()),
    "book.xlsx": workbook([["Notes of March"], [], *ROWS[:2], [], *ROWS[2:]], []),
}


@pytest.mark.parametrize("name", SAVED)
def test_documents_and_tables_are_the_same_however_saved(tmp_path, name):
    (path := tmp_path / name).write_bytes(SAVED[name])
    assert memlab.read_documents(path) == [Document(*row[:2]) for row in ROWS[1:]]
    assert memlab.read_table(path).records == [tuple(row) for row in ROWS[1:]]


@pytest.mark.parametrize("kind", ["csv", "tsv", "dat"])
@pytest.mark.parametrize("delimiter", ["::", "|", ";"])
def test_every_reader_finds_the_same_delimiter(tmp_path, kind, delimiter):
    rows = [("1", "Salt Ledger, The: Part II", "1971"), ("2", "Tide, A", "1958")]
    (path := tmp_path / f"films.{kind}").write_text("\n".join(map(delimiter.join, [("id", "text", "year"), *rows])))
    assert memlab.read_table(path).records == rows
    options = {"text_column": "text"} if kind == "dat" else {}
    for read in (memlab.read_documents(path, **options), memlab.read_records(path)):
        assert [(own.id, own.text) for own in read] == [row[:2] for row in rows]


def test_a_table_whose_first_row_repeats_a_value_is_known_to_have_no_text(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("1::5::5\n2::7::3\n")
    with pytest.raises(NoTextColumn):
        memlab.read_documents(path)


def test_a_misspelt_option_is_refused_with_the_right_one():
    for read in (memlab.read_documents, memlab.read_records, memlab.read_table):
        with pytest.raises(MemlabError, match="Did you mean 'encoding'"):
            read(["Ebb."], encodign="utf-8")


@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_json_is_read_under_either_extension(tmp_path, kind):
    records = [{"id": 1, "text": "a\r\nb"}, {"id": 2, "text": "c"}]
    for text in (json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
        (path := tmp_path / f"d.{kind}").write_text(text, encoding="utf-16")
        assert memlab.read_documents(path) == [Document("1", "a\nb"), Document("2", "c")]


def test_a_key_is_found_in_any_column():
    assert memlab.read_table(pd.DataFrame(ROWS[1:], columns=ROWS[0]).iloc[:, ::-1]).layout.key == ("id",)


@pytest.mark.parametrize(
    ("name", "data", "cause", "option"),
    [
        ("d.csv", b"title,story\na,b", "--text-column", {"text_column": "Story"}),
        ("d.csv", b"body,content\na,b", "could be the text", {"text_column": "content"}),
        ("d.xlsx", workbook([["text"], ["a"]], [["text"], ["b"]]), "--sheet", {"sheet": "S1"}),
    ],
    ids=["no text", "two texts", "two sheets"],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, name, data, cause, option):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(MemlabError, match=cause):
        memlab.read_documents(path)
    assert memlab.read_documents(path, **option)[0].text == "b"


@given(at=st.integers(0, len(SAVED["book.xlsx"])), junk=st.binary(max_size=8), cut=st.booleans())
def test_a_damaged_workbook_is_read_or_refused_by_name(tmp_path_factory, at, junk, cut):
    data, path = SAVED["book.xlsx"], tmp_path_factory.mktemp("damaged") / "book.xlsx"
    path.write_bytes(data[:at] + junk + (b"" if cut else data[at + len(junk) :]))
    try:
        assert memlab.read_documents(path)[0].id == "007"
    except MemlabError as error:
        assert "book.xlsx" in str(error)


CAPPED = """
import resource, sys, memlab
memlab.read_documents, memlab.read_table
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for name in sys.argv[1:]:
    try:
        (memlab.read_table if name.endswith(".dat") else memlab.read_documents)(name)
    except memlab.MemlabError as error:
        print(error)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_inputs_past_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    with (tmp_path / "huge.dat").open("wb") as file:
        file.truncate(2**33)
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b" " * 2**24) * 1000)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", "")
        book.infolist()[0].file_size = 2**31 - 2
    (tmp_path / "long.txt").write_text("word " * 2_000_001)
    (tmp_path / "deep.json").write_text("[" * 1_000_000)
    (tmp_path / "deep.jsonl").write_text('{"text": "a", "more": ' + "[" * 100 + "]" * 100 + "}")
    causes = dict.fromkeys(["huge.dat", "bomb.jsonl.gz", "bomb.xlsx"], "over 1 GiB")
    causes |= {"long.txt": "10,000,000 characters", "deep.json": "100 deep", "deep.jsonl": "100 deep"}
    causes["/dev/zero"] = "a device"
    (tmp_path / "lines.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 2**20) * 60)
    (tmp_path / "lines.jsonl").write_text('"a"\n' * 5_000_001)
    causes |= {"lines.jsonl.gz": "100 times its size", "lines.jsonl": "5,000,000 records"}
    copies = pa.DictionaryArray.from_arrays([0] * 50_000, ["tide " * 20_000])
    bombs = {
        "text": copies,
        "nested": pa.ListArray.from_arrays([0, len(copies)], copies),
        "rows": pa.nulls(2**23, "int8"),
    }
    for name, column in bombs.items():
        write_table(pa.table({"text": column}), tmp_path / f"{name}.parquet", compression="zstd", store_schema=False)
        causes[f"{name}.parquet"] = "100 times its size" if name == "rows" else "over 1 GiB"
    command, environment = [sys.executable, "-c", CAPPED, *causes], os.environ | {"OMP_NUM_THREADS": "1"}
    said = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
    assert all(name in line and cause in line for (name, cause), line in zip(causes.items(), said, strict=True))


def reciter(tokenizer, *texts):
    def recite(request):
        return next((text.partition(request.prompt)[2][:400] for text in texts if request.prompt in text), "")

    return ScriptedModel(recite, tokenizer)


def test_a_whole_book_is_audited_across_its_length(tokenizer):
    book = "\n\n".join(document.text for document in memlab.lab_corpus())
    model, options = reciter(tokenizer, book[len(book) // 2 :]), {"method": "prefix", "length": 90, "progress": False}
    run = memlab.audit_text(model, {"book": book}, passages=10, **options)
    items = run.items.sort_values("offset")
    assert items.offset.iloc[-1] == len(tokenizer.encode(book)) - 90
    assert (items.verdict == "extracted").tolist()[:4] == [False] * 4 and items.verdict.iloc[-1] == "extracted"
    assert any("--passages" in warning for warning in run.summary["warnings"])


def test_duplicates_and_a_target_among_the_controls_are_reported(tokenizer):
    first, second, third = (document.text for document in memlab.lab_corpus("train")[:3])
    targets, controls = {"a": first, "again": first, "b": second}, {"x": second, "y": third}
    run = memlab.audit_text(reciter(tokenizer), targets, controls, "prefix", length=30, progress=False)
    said = " ".join(run.summary["warnings"])
    assert "same passages as 'a'" in said and "Left out: 1 control" in said and "x" not in set(run.items.id)


@pytest.mark.parametrize(
    ("known", "other"),
    [
        (
            "Смотритель маяка записывал каждый корабль и каждого тюленя.",
            "В пекарне у моста продают ржаной хлеб с тмином.",
        ),
        ("灯塔看守人记下了每一艘经过的船和每一只海豹。", "桥边的面包房出售加了茴香的黑麦面包。"),
        ("حارس المنارة سجل كل سفينة مرت وكل فقمة رآها", "يبيع المخبز قرب الجسر خبزا بالشمر والزيت"),
        ("for (i = 0; i < n; i++) { total += w[i]; }", "while (p != NULL) { free(q); q = p->next; }"),
        ("+[>,<-]>[.>]<<[-]++[>+<-]>.<,[.,]+>+<[->-<]", "(*&^) {~} |!| (@#) {%} ?? :: ;; (*&^) {~}"),
    ],
    ids=["russian", "chinese", "arabic", "code", "symbols"],
)
def test_other_scripts_and_code_score_high_only_when_recalled(tokenizer, known, other):
    model = ScriptedModel(lambda request: known, tokenizer)
    length = len(tokenizer.encode(known))
    run = memlab.audit_text(model, [known], [other * 2], "prefix", length=length, progress=False)
    assert run.items.mem[0] >= 0.75 and run.items.mem[1] <= 0.3
