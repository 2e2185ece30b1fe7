"""An author's work as a PDF, a Word document, an EPUB and a web page."""

import io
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


def pdf(pages=CHAPTERS, trailer="", padding=0):
    face = "/Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding"
    font = f"/Resources << /Font << /F << {face} >> >> >>"
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    parts = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for n, lines in enumerate(pages):
        drawn = "BT /F 12 Tf 14 TL 50 700 Td " + "".join(f"({line}) Tj T* " for line in lines) + "ET" + " " * padding
        packed = zlib.compress(drawn.encode("cp1252")).decode("latin-1")
        parts.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] {font} /Contents {4 + 2 * n} 0 R >>")
        parts.append(f"<< /Length {len(packed)} /Filter /FlateDecode >>\nstream\n{packed}\nendstream")
    body = "".join(f"{n} 0 obj\n{part}\nendobj\n" for n, part in enumerate(parts, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF\n".encode("latin-1")


def read(folder, name, data):
    (folder / name).write_bytes(data)
    return memlab.read_documents(folder / name)


@pytest.mark.parametrize(
    ("make", "unit", "joint"), [(docx, "chapter", "\n\n"), (epub, "chapter", "\n\n"), (pdf, "page", "\n")]
)
def test_a_work_is_read_with_its_pages_or_chapters(tmp_path, make, unit, joint):
    [work] = documents = memlab.read_documents(read(tmp_path, f"ferry.{make.__name__.upper()}", make()))
    assert work.text == joint.join(part for chapter in CHAPTERS for part in chapter)
    places = [work.locate(work.text.index(word)) for word in ("Out", "six", "Back", "noon")]
    assert [place.section for place in places] == [f"{unit} {number}" for number in (1, 1, 2, 2)]
    assert ["wrapped" in note for note in documents.notes] == [True] * (make is pdf)
    assert documents.sources[0].encoding is None


def test_a_pdf_gives_whole_words_and_no_page_numbers(tmp_path):
    pages = [["The well-known light-", "house is well-", "known to", "1"], [], ["every pilot.", "3"]]
    documents = read(tmp_path, "ferry.pdf", pdf(pages))
    assert documents[0].text == "The well-known lighthouse is well-known to\nevery pilot."
    assert "no text on 1 page, such as page 2" in documents.notes[0]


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
