"""Scan a work as it was published, and as an author would hold it: rewrapped, or as DOCX, EPUB or PDF.

python benchmarks/typeset_forms.py WORK... [--model ID] [--dtype mixed] [--forms published pdf] [--plain]

pandoc makes the DOCX and the EPUB, with curled quotes and numbered lists, and LibreOffice prints the DOCX as a PDF.
`--plain` also times a scan in which the model may not set the type. Seconds are the processor's.
"""

import argparse
import re
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

import memlab
from memlab.backends.protocol import Model

WIDTHS = {"40": 40, "60": 60, "unlimited": 10**6}
FORMS = ["published", *WIDTHS, "docx", "epub", "pdf"]


def wrapped(text: str, width: int) -> str:
    paragraphs = filter(None, (" ".join(own.split()) for own in re.split(r"\n\s*\n", text)))
    return "\n\n".join(textwrap.fill(own, width) for own in paragraphs)


def saved_as(form: str, work: Path, folder: Path) -> Path:
    if form == "published":
        return work
    if form in WIDTHS:
        (path := folder / f"{form}.txt").write_text(wrapped(work.read_text(), WIDTHS[form]))
    elif form == "pdf":
        convert = ["soffice", "--headless", "--convert-to", "pdf", "--outdir", folder]
        subprocess.run([*convert, source := saved_as("docx", work, folder)], check=True, capture_output=True)
        path = source.with_suffix(".pdf")
    else:
        markdown = re.sub(r"[<`*_\[\\]", r"\\\g<0>", wrapped(work.read_text(), WIDTHS["unlimited"]))
        convert = ["pandoc", "--from", "commonmark+smart", "--output", path := folder / f"work.{form}"]
        subprocess.run(convert, input=markdown.encode(), check=True, capture_output=True)
    return path


def timed_scan(model: Model, path: Path, method: memlab.Scan) -> tuple[memlab.Run, int]:
    start = time.process_time()
    return memlab.scan(model, path, method=method, progress=False), round(time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    model = memlab.load_model(arguments.model, dtype=arguments.dtype, cache=False)
    print("work, form, share, share as typed, verdict, seconds, seconds without typesetting")
    for work in arguments.works:
        for form in arguments.forms:
            with tempfile.TemporaryDirectory() as folder:
                run, seconds = timed_scan(model, path := saved_as(form, work, Path(folder)), memlab.Scan())
                plain = timed_scan(model, path, memlab.Scan(typeset=False))[1] if arguments.plain else ""
            shares = (f"{run.items[name][0]:.3f}" for name in ("share", "share_as_typed"))
            print(work.stem, form, *shares, run.verdict.label, seconds, plain, sep=", ", flush=True)


if __name__ == "__main__":
    main()
