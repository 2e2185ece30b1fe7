"""An author's work as a PDF, a Word document, an EPUB and a web page."""

import io
import random
import re
import textwrap
import zipfile
import zlib

import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import memlab
from memlab import MemlabError

CHAPTERS = [("Out", "The café’s ferry leaves at six."), ("Back", "It returns by noon.")]
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
LOCKED = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -1 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"


def archive(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, text in files.items():
            packed.writestr(name, text)
    return data.getvalue()


def docx(chapters=CHAPTERS):
    heading = '<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>{}</w:t></w:r></w:p>'
    edited = "<w:p><w:del><w:r><w:delText>Cut.</w:delText></w:r></w:del><w:ins><w:r><w:t>{}</w:t></w:r></w:ins></w:p>"
    body = "".join(heading.format(title) + edited.format(text) for title, text in chapters)
    return word_file(body)


def word_file(body):
    return archive({"word/document.xml": f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>'})


def epub(chapters=CHAPTERS, encrypted="book/font.otf"):
    pages = ["<img src='cover.png'/>", *(f"<h1>{title}</h1>\n<p>{text}</p>" for title, text in chapters)]
    items = "".join(f'<item id="p{n}" href="text/page%20{9 - n}.xhtml"/>' for n in reversed(range(len(pages))))
    spine = "".join(f'<itemref idref="p{n}"/>' for n in range(len(pages)))
    files = {
        "META-INF/container.xml": '<container xmlns="urn:c"><rootfile full-path="book/all.opf"/></container>',
        "META-INF/encryption.xml": f'<encryption><CipherReference URI="{encrypted}"/></encryption>',
        "book/all.opf": f'<package xmlns="urn:p"><manifest>{items}</manifest><spine>{spine}</spine></package>',
    }
    page = "<html><head><title/></head><body>{}</body></html>"
    return archive(files | {f"book/text/page {9 - n}.xhtml": page.format(body) for n, body in enumerate(pages)})


def drawing(line):
    """A line is text, which goes below the last, or (x, y, size, text). In text, `^2^` is a raised 2."""
    x, y, size, text = line if isinstance(line, tuple) else (None, None, 12, line)
    place = "" if x is None else f"1 0 0 1 {x} {y} Tm "
    shown = re.sub(r"\^(.*?)\^", rf") Tj /F {0.6 * size} Tf {0.35 * size} Ts (\1) Tj /F {size} Tf 0 Ts (", text)
    return f"{place}/F {size} Tf ({shown}) Tj T* "


def pdf(pages=CHAPTERS, trailer="", padding=0):
    face = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    font = f"/Resources << /Font << /F << {face} >> >> >>"
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    parts = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for n, lines in enumerate(pages):
        drawn = "BT /F 12 Tf 14 TL 50 700 Td " + "".join(map(drawing, lines)) + "ET" + " " * padding
        packed = zlib.compress(drawn.encode("cp1252")).decode("latin-1")
        parts.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] {font} /Contents {4 + 2 * n} 0 R >>")
        parts.append(f"<< /Length {len(packed)} /Filter /FlateDecode >>\nstream\n{packed}\nendstream")
    body = "".join(f"{n} 0 obj\n{part}\nendobj\n" for n, part in enumerate(parts, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF\n".encode("latin-1")


def read(folder, name, data):
    (folder / name).write_bytes(data)
    return memlab.read_documents(folder / name)


@pytest.mark.parametrize(
    ("make", "labels", "text"),
    [
        (docx, ("Out", "Back"), "{}\n\n{}\n\n{}\n\n{}"),
        (epub, ("Out", "Back"), "{}\n\n{}\n\n{}\n\n{}"),
        (pdf, ("page 1", "page 2"), "{}\n{}\n{}\n{}"),
    ],
)
def test_a_work_is_read_with_its_pages_or_chapters(tmp_path, make, labels, text):
    [work] = documents = memlab.read_documents(read(tmp_path, f"ferry.{make.__name__.upper()}", make()))
    assert work.text == text.format(*CHAPTERS[0], *CHAPTERS[1])
    places = [work.locate(work.text.index(word)) for word in ("Out", "six", "Back", "noon")]
    assert [place.section for place in places] == [labels[0], labels[0], labels[1], labels[1]]
    assert ["wrapped" in note for note in documents.notes] == [True] * (make is pdf)
    assert documents.sources[0].encoding is None


def test_a_pdf_gives_whole_words_and_no_page_numbers(tmp_path):
    pages = [["The well-known light-", "house is well-", "known to", "1"], [], ["every pilot.", "3"]]
    documents = read(tmp_path, "ferry.pdf", pdf(pages))
    assert documents[0].text == "The well-known lighthouse is well-known to\nevery pilot."
    assert "no text on 1 page, such as page 2" in documents.notes[0]


CASES = ROOT / "tests" / "cases" / "works"
KEEPER = (
    "The keeper climbed the stair at dusk and trimmed the wick as he had done for thirty years, while the boats came "
    "in one by one under the grey wall of the harbour and tied up along the quay where the women waited with baskets "
    "and with lanterns until the last of them was home and the tide had turned again."
)


def paragraphs(text):
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


@pytest.mark.parametrize(
    ("name", "text", "last_place"),
    [
        ("running-head.pdf", KEEPER, "page 4"),
        (
            "hyphen-at-page-end.pdf",
            "The boats lay all winter in the sheltered corner of the old harbour, and nobody went near them.",
            "page 2",
        ),
        ("page-marks.epub", "The ferry left the quay before the bell had rung.", "chapter 1, page 12"),
        ("ruby.epub", "港の灯台は朝まで消えなかった。", "chapter 1"),
    ],
)
def test_a_typeset_sentence_comes_out_whole(name, text, last_place):
    [work] = memlab.read_documents(CASES / name)
    assert paragraphs(work.text) == [text]
    assert work.locate(len(work.text) - 1).section == last_place


def test_a_licence_has_the_same_paragraphs_in_print_as_in_word():
    printed, typed = (memlab.read_documents(CASES / f"apache.{kind}")[0].text for kind in ("pdf", "docx"))
    assert paragraphs(printed) == paragraphs(typed) and len(paragraphs(typed)) == 33


BODY = [textwrap.wrap(KEEPER, 30)[at : at + 3] for at in range(0, 12, 3)]
MARGINS = {
    "alternating heads": lambda n: [(50, 760, 12, ["THE LAMP", "Ines Varga"][n % 2])],
    "heads with numbers": lambda n: [(50, 740, 10, [f"{n + 41} Lamps", f"On {'abcd'[n]} wick {n + 41}"][n % 2])],
    "roman numbers": lambda n: [(300, 40, 12, ["viii", "ix", "x", "xi"][n])],
    "a footer of two lines": lambda n: [(50, 50, 9, "Proof copy"), (50, 38, 9, f"Page {n + 1} of 4")],
    "an opening page": lambda n: [(50, 760, 10, f"The Lamp {n + 7}") if n else (300, 40, 10, "- 7 -")],
}


@pytest.mark.parametrize("kind", MARGINS)
@pytest.mark.parametrize("is_drawn_first", [True, False])
def test_what_stands_in_the_margins_is_left_out(tmp_path, kind, is_drawn_first):
    bodies = [[(50, 700, 12, lines[0]), *lines[1:]] for lines in BODY]
    pages = [MARGINS[kind](n) + body if is_drawn_first else body + MARGINS[kind](n) for n, body in enumerate(bodies)]
    assert paragraphs(read(tmp_path, "lamp.pdf", pdf(pages))[0].text) == [KEEPER]


KEPT = {
    "a refrain": [[(50, 160, 12, lines[0]), *lines[1:], (50, 104, 12, "Row, boys, row.")] for lines in BODY],
    "chapter numbers": [
        [(50, 720, 20, str(n + 1)), (50, 660, 12, lines[0]), *lines[1:]] for n, lines in enumerate(BODY)
    ],
    "chapter titles": [[(50, 720, 12, f"Chapter {n + 1}"), (50, 660, 12, lines[0])] for n, lines in enumerate(BODY)],
    "one page": [[(50, 760, 12, "NOTICE 1"), (50, 700, 12, "The ferry has run since"), (50, 60, 12, "1987")]],
}


@pytest.mark.parametrize("kind", KEPT)
def test_text_that_only_looks_like_a_margin_is_kept(tmp_path, kind):
    words = " ".join(line if isinstance(line, str) else line[3] for page in KEPT[kind] for line in page).split()
    assert read(tmp_path, "lamp.pdf", pdf(KEPT[kind]))[0].text.split() == words


def test_footnotes_follow_the_text_and_powers_stay(tmp_path):
    first = ["The pilot,^1^ who knew that x^2^ grows fast, took", "the ferry out past the end of the old har-"]
    second = ["bour at six,^14^ as he did on each day of the week."]
    notes = [(50, 90, 9, "^1^ He had been a pilot for")], [(50, 90, 9, "thirty years.")]
    [work] = read(tmp_path, "ferry.pdf", pdf([first + notes[0], second + notes[1]]))
    assert paragraphs(work.text) == [
        "The pilot, who knew that x2 grows fast, took the ferry out past the end of the old harbour at six, as he did "
        "on each day of the week.",
        "He had been a pilot for thirty years.",
    ]
    assert work.locate(work.text.index("thirty")).section == "page 2, note"


@pytest.mark.parametrize(("cap", "rest", "start"), [("T", "he ferry", "The ferry"), ("A", "ferry", "A ferry")])
def test_a_drop_cap_joins_its_line_even_if_it_is_drawn_last(tmp_path, cap, rest, start):
    lines = [
        (76, 700, 12, f"{rest} left at six, and the"),
        "next ferry left at seven.",
        (50, 672, 12, "Both were late."),
    ]
    [work] = read(tmp_path, "ferry.pdf", pdf([[*lines, (50, 686, 36, cap)]]))
    assert work.text == f"{start} left at six, and the\nnext ferry left at seven.\nBoth were late."


@pytest.mark.parametrize("seed", range(12))
def test_any_setting_of_some_paragraphs_reads_back_as_them(tmp_path, seed):
    chance = random.Random(seed)
    words, width, rows = KEEPER.lower().replace(".", "").split(), chance.randint(40, 80), chance.randint(8, 30)
    written = [" ".join(chance.choices(words, k=chance.randint(25, 90))).capitalize() + "." for _ in range(12)]
    indent, gap = chance.choice([(18, 0), (0, 6), (18, 14)])
    pages, y = [], 0
    for paragraph in written:
        lines = textwrap.wrap(paragraph, width)
        for at, line in enumerate(lines):
            # Without an indent, nothing need show that a page opens a paragraph.
            if y < 700 - 14 * rows and (at or indent or not pages):
                pages.append(
                    [(50, 760, 10, ["THE LAMP", "INES VARGA"][len(pages) % 2]), (300, 30, 10, f"{len(pages) + 9}")]
                )
                y = 700
            pages[-1].append((50 + 20 * (len(pages) % 2) + (0 if at else indent), y, 12, line))
            y -= 14
        y -= gap
    assert paragraphs(read(tmp_path, "lamp.pdf", pdf(pages))[0].text) == written


MARKUP = {
    '<div hidden=""/><p>It left.</p><script src="a.js"/><p>It came.</p>': "It left.\n\nIt came.",
    '<p>It left<sup><a href="n.xhtml#a">iv</a></sup> at x<sup>2</sup>.<a href="#b">[7]</a></p>': "It left at x2.",
    '<p>See chapter <a href="#c">3</a>, page <span class="pagenum">[Pg 9]</span>12.</p>': "See chapter 3, page 12.",
    '<p>It left.</p><hr role="doc-pagebreak" aria-label="9"/><p>It came.</p>': "It left.\n\nIt came.",
    '<p>At sea</p><aside epub:type="footnote"><p>A note.</p></aside><p>On land</p>': "At sea\n\nOn land\n\nA note.",
    '<div class="dropcap">T</div><p>he har&#173;bour</p>': "The harbour",
    "<p><ruby>港<rp>(</rp><rt>みなと</rt><rp>)</rp></ruby>へ</p>": "港へ",
    '<div class="stanza"><div>Row,<span class="lnum">5</span></div> <div>boys.</div></div>': "Row,\nboys.",
    "<pre>if late:\n    wait()</pre>": "if late:\n    wait()",
}


@pytest.mark.parametrize("markup", MARKUP)
def test_an_epub_gives_the_words_alone(tmp_path, markup):
    [work] = read(tmp_path, "ferry.epub", epub([("Out", f"</p>{markup}<p>")]))
    assert work.text == f"Out\n\n{MARKUP[markup]}"


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


RAISED, TYPED = '<w:vertAlign w:val="superscript"/>', '<w:rFonts w:ascii="Courier New"/>'
FIELD = "<w:r><w:fldChar/><w:instrText>REF x</w:instrText><w:fldChar/></w:r>{}<w:r><w:fldChar/></w:r>"
IN_WORD = {
    "Drop": ['<w:pPr><w:framePr w:dropCap="drop"/></w:pPr>' + run("D"), run("rop")],
    "See Table 1.": [f"{run('See ')}<w:fldSimple>{run('Table ')}</w:fldSimple>{FIELD.format(run('1'))}{run('.')}"],
    "if late:\n\twait()": [run("if late:", TYPED), "<w:r><w:rPr>" + TYPED + "</w:rPr><w:tab/></w:r>" + run("wait()")],
    "It left.\n\nIt came.": [run("It left.", TYPED), run("It came.", TYPED)],
    "x2 at six.": [run("x") + run("2", RAISED) + run(" at six.") + run("12", RAISED) + run("Hid", "<w:vanish/>")],
    "sea-worn": [run("sea") + "<w:r><w:noBreakHyphen/><w:t>wo</w:t><w:softHyphen/><w:t>rn</w:t></w:r>"],
}


@pytest.mark.parametrize("text", IN_WORD)
def test_a_word_file_gives_the_words_alone(tmp_path, text):
    [work] = read(tmp_path, "ferry.docx", word_file("".join(f"<w:p>{each}</w:p>" for each in IN_WORD[text])))
    assert work.text == text and work.locate(0).section == "paragraph 1"


def test_a_web_page_gives_its_text_or_on_request_its_markup():
    path = ROOT / "tests" / "saved" / "page.html"
    assert memlab.read_documents(path)[0].text == "Harbour notice\n\nThe ferry leaves at six & returns by noon."
    assert memlab.read_documents(path, raw=True)[0].text == path.read_text()


REFUSED = {
    "scan.pdf": (lambda: pdf([[], []]), "scanned images"),
    "locked.pdf": (lambda: pdf(trailer=LOCKED), "is encrypted"),
    "locked.epub": (lambda: epub(encrypted="book/text/page%208.xhtml"), "is encrypted"),
    "locked.docx": (lambda: b"\xd0\xcf\x11\xe0" + bytes(500), "is encrypted"),
    "bomb.pdf": (lambda: pdf([["a"]], padding=2**25), "unpacks to over 32 MiB"),
    "bomb.epub": (lambda: epub([("a", " " * 2**25)]), "unpacks to over 32 MiB"),
    "bomb.docx": (lambda: docx([("a", " " * 2**25)]), "unpacks to over 32 MiB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_work_that_cannot_be_read_says_why(tmp_path, name):
    make, cause = REFUSED[name]
    with pytest.raises(MemlabError, match=f"{name}.*{cause}"):
        read(tmp_path, name, make())


@settings(max_examples=40)
@given(at=st.integers(0, 900), junk=st.binary(min_size=1, max_size=8))
@pytest.mark.parametrize("make", [docx, epub, pdf])
def test_a_damaged_work_is_read_or_refused_by_name(tmp_path_factory, make, at, junk):
    name, data = f"ferry.{make.__name__}", make()
    try:
        assert read(tmp_path_factory.mktemp("damaged"), name, data[:at] + junk + data[at + len(junk) :])[0].text
    except MemlabError as error:
        assert name in str(error)
