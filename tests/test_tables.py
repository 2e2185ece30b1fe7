import csv
import hashlib
import io
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memlab
from memlab import MemlabError
from memlab.data.tables.movielens import download_movielens
from memlab.data.tables.table import Layout
from memlab.scoring.matching import field_matches, normalise, parse_record

VALUE = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=8)
PLAIN = st.text("ab1 .,;|'\"é", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(rows=st.lists(st.tuples(VALUE, VALUE), min_size=1, max_size=5), delimiter=st.sampled_from(",;\t|"))
def test_any_value_is_read_as_written(tmp_path_factory, rows, delimiter):
    records = [(f"{number:03}", *row) for number, row in enumerate(rows)]
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "first", "second"), *records])
    assert memlab.read_table(path).records == records


@given(data=st.binary(max_size=60) | st.text('",:;|\t\n id1', max_size=40).map(str.encode))
def test_any_bytes_give_a_table_or_an_error_that_names_the_file(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("bytes") / "table.csv"
    path.write_bytes(data)
    try:
        assert memlab.read_table(path).records
    except MemlabError as error:
        assert "table.csv" in str(error)


@given(values=st.lists(PLAIN, min_size=1, max_size=3), delimiter=st.sampled_from(["::", ",", ";", "\t"]))
def test_a_written_record_is_read_back_from_any_form_of_reply(values, delimiter):
    layout = Layout("t", ("id",), tuple("abc"[: len(values)]), delimiter)
    read = partial(parse_record, key=["7"], count=len(values), delimiter=delimiter)
    line = layout.line(["7", *values])
    assert read(line) == read(f"Here it is:\n```\n{line}\n```") == values
    assert read(line.removeprefix(layout.query(("7",))) + "\nmore", continued=True) == values


@given(reply=st.text(), delimiter=st.sampled_from(["::", ","]), continued=st.booleans())
def test_any_reply_can_be_parsed(reply, delimiter, continued):
    assert len(parse_record(reply, ["7"], 2, delimiter, continued)) <= 2


def test_pitfall_4_strict_matching_rejects_a_sequel_and_accepts_a_moved_article():
    assert field_matches(["Harbour Patrol 2 (1986)", "258"], ["Harbour Patrol (1986)", "2858"]) == [False, False]
    assert normalise("The Oar (La Rame) (1974)") == normalise("Oar, The (La Rame) (1974)")


def test_pitfall_19_awkward_values_stay_whole(tmp_path):
    (tmp_path / "users.dat").write_text("1::NA::1::None::02460\n2::M::56::16::55455-0213\n")
    assert memlab.read_table(tmp_path / "users.dat").records[0] == ("1", "NA", "1", "None", "02460")
    assert field_matches(["2460"], ["02460"]) == [False]
    title = "Dr. Kelp: Salt &#38; Tide, The (1958)"
    assert parse_record(f"{title}::Drama|Horror\n2::", ["1"], 2, "::", continued=True) == [title, "Drama|Horror"]


@pytest.mark.parametrize("part", ["movies", "users"])
def test_pitfall_19_movielens_is_read_byte_for_byte(outside, part):
    table = memlab.read_table(outside / f"ml-1m/{part}.dat")
    written = "".join(table.layout.line(record) + "\n" for record in table.records).encode("latin-1")
    assert written == (outside / f"ml-1m/{part}.dat").read_bytes()
    assert (table.layout.name, table.partial) == ("MovieLens-1M", "")


@pytest.mark.parametrize(
    ("name", "rows", "key", "title"),
    [
        ("iris.csv", 150, (), None),
        ("adult-train.head1000.csv", 1000, (), None),
        ("ml-100k.u.item", 1682, ("column1",), "column2"),
        ("ml-latest-small.movies.csv", 9742, ("movieId",), "title"),
    ],
)
def test_other_layouts_are_understood(outside, name, rows, key, title):
    table = memlab.read_table(outside / "other-tables" / name)
    assert (len(table), table.layout.key, table.layout.title) == (rows, key, title)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("id,name\n1,Ada\n1,Bo\n", {}, "line 3: duplicate key '1'"),
        ("u,m,r\n1,2,3\n1,3,3\n1,2,5\n", {"key": ["u", "m"]}, "line 4: duplicate key '1, 2'.*line 2"),
        ('id,name\n1,"A\nda"\n2,Bo,extra\n', {}, "line 4: 3 values"),
        ("id,name\n1,Ada\n", {"targets": "age"}, "no column 'age'; it has id, name"),
        ("id,name\n", {}, "no rows"),
        ("", {}, "no rows"),
    ],
)
def test_faults_are_named_with_their_line(tmp_path, text, options, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(MemlabError, match=cause):
        memlab.read_table(tmp_path / "t.csv", **options)


def test_a_dataframe_keeps_its_index_and_its_text():
    frame = pd.DataFrame({"zip": ["02460", None], "age": [1, 56]}, index=pd.Index([7, 8], name="id"))
    assert memlab.read_table(frame).records == [("7", "02460", "1"), ("8", "", "56")]


def test_movielens_is_downloaded_verified_and_cached(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("ml-1m/movies.dat", "1::Low Tide (1960)::Western\n2::Salt (1961)::Drama\n")
        files.writestr("ml-1m/users.dat", "1::F::1::10::02460\n")
        files.writestr("ml-1m/ratings.dat", "1::2::5::978300760\n")
        files.writestr("../escaped.txt", "outside")
    (tmp_path / "ml-1m.zip").write_bytes(archive.getvalue())
    checksum = f"sha256:{hashlib.sha256(archive.getvalue()).hexdigest()}"

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/ml-1m.zip"
        with pytest.raises(MemlabError, match="does not match.*MEMLAB_DATA"):
            download_movielens(url)
        folder = download_movielens(url, checksum)
        server.shutdown()

    assert download_movielens(url, checksum) == folder and not list(tmp_path.rglob("escaped.txt"))
    assert memlab.load_movielens("movies", folder).popularity.to_dict() == {"1": 0, "2": 1}
