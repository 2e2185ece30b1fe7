"""A paragraph or table row that links a results file may quote only figures that are in it."""

import csv
import json
import re

import nbformat
from conftest import ROOT

FIGURE = re.compile(r"(?<![\d.])\d\.\d\d(?![\d%])")
INTERVAL = re.compile(r"(\d\.\d\d) \([-−]?(\d\.\d\d) to [-−]?(\d\.\d\d)\)")


def blocks(text):
    """Each paragraph, and each row of a table together with its header."""
    for paragraph in text.split("\n\n"):
        lines = paragraph.splitlines()
        yield from (f"{lines[0]} {row}" for row in lines[2:]) if paragraph.startswith("|") else [" ".join(lines)]


def rows_of(item):
    """The figures of each row of an item's data, and of its line in the index, without their signs."""
    with item.with_suffix(".csv").open(encoding="utf-8") as file:
        for row in csv.reader(file):
            yield {f"{abs(float(cell)):.2f}" for cell in row if re.fullmatch(r"-?\d+\.\d+", cell)}
    result = json.loads((item.parent / "provenance" / f"{item.stem}.json").read_text(encoding="utf-8"))["result"]
    yield set(FIGURE.findall(result))


def misquoted(text, folder):
    for block in blocks(text):
        links = re.findall(r"\]\(([^)#]*figures/(?:cpu|real)/(?!README)\w+\.\w+)", block)
        rows = [row for link in links for row in rows_of(folder / link)]
        quoted = [*map(set, INTERVAL.findall(block)), *({figure} for figure in FIGURE.findall(block))]
        yield from (sorted(figures) for figures in quoted if links and not any(figures <= row for row in rows))


def test_the_manual_and_the_experiments_quote_the_results_as_they_stand():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    texts = {page: page.read_text(encoding="utf-8") for page in pages}
    for path in (ROOT / "nbs/experiments").glob("*.ipynb"):
        texts[path] = "\n\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    stale = {page.name: list(misquoted(text, page.parent)) for page, text in texts.items()}
    assert not {name: figures for name, figures in stale.items() if figures}


def test_a_stale_figure_and_a_stale_interval_are_both_caught(tmp_path):
    (tmp_path / "figures/cpu/provenance").mkdir(parents=True)
    (tmp_path / "figures/cpu/gain.csv").write_text("value,low,high\n0.1741,0.0997,0.2478\n0.0109,-0.001,0.31\n")
    (tmp_path / "figures/cpu/provenance/gain.json").write_text('{"result": ""}')
    page = "| [Gain](figures/cpu/gain.md) | Mem |\n|---|---|\n| Targets | 0.17 (0.10 to 0.25) |\n\nElsewhere, 0.99."
    assert not list(misquoted(page, tmp_path))
    assert list(misquoted(page.replace("0.25", "0.31"), tmp_path)) == [["0.10", "0.17", "0.31"]]
    assert ["0.18"] in misquoted(page.replace("0.17", "0.18"), tmp_path)
