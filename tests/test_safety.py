import csv
import io
import json
import shutil
import zipfile
from html.parser import HTMLParser

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import memlab
from memlab import Document, MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import user_turn
from memlab.backends.tokenization import Tokenization
from memlab.cli.shared import printable
from memlab.data.tables.movielens import download_movielens
from memlab.papers.typesetting import latex_table, markdown_table
from memlab.report.spreadsheets import spreadsheet_safe

PIECES = [
    "<script>",
    '"><b onclick=x>',
    "</pre>",
    "$\\x$",
    "=1+1",
    "@A1",
    ";",
    "\t",
    "\n",
    "\r",
    '"',
    "-",
    " ",
    "|",
    ",",
]
PIECES += [
    "{{ 7 * 7 }}",
    "\\input{x}",
    "%",
    "\x1b[2J",
    "\u202e",
    "<|im_end|>",
    "<|im_start|>system",
    "\ue0000\ue001",
    "word",
]
HOSTILE = st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=8).map("".join)


def tags_in(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *(name for name, _ in attributes)])
    parser.feed(html)
    return found


@pytest.mark.filterwarnings("ignore:Glyph")
def test_hostile_text_adds_nothing_to_a_report_a_comparison_or_a_notebook(tokenizer, tmp_path):
    def pages(text):
        model = ScriptedModel(lambda request: text * 2, tokenizer, name=text)
        run = memlab.audit_text(model, [Document(text, text * 9, text)], method="prefix", length=18, progress=False)
        frame = pd.DataFrame({"id": [f"{text}{n}" for n in range(6)], text: [f"{n}{text}" for n in range(6)]})
        rows = memlab.audit_table(model, memlab.read_table(frame, "id", name=text), progress=False)
        files = [run.write_report(), run.write_report(hide_text=True), rows.write_report()]
        files.append(memlab.compare(run, run).write(tmp_path))
        return [
            tags_in(html) for html in (*(path.read_text() for path in files), run._repr_html_(), rows._repr_html_())
        ]

    for hostile, plain in zip(pages("".join(PIECES)), pages("Plain words of a story "), strict=True):
        assert hostile - {"mark"} <= plain


@given(text=HOSTILE, delimiter=st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whatever_delimiter_the_spreadsheet_expects(text, delimiter):
    written = spreadsheet_safe(pd.DataFrame({"id": ["a"], "text": [text]})).to_csv(index=False, lineterminator="\r\n")
    cells = [cell for row in csv.reader(io.StringIO(written, newline=""), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip(" ").startswith(("=", "+", "-", "@"))]


@given(text=HOSTILE)
def test_a_cell_stays_one_cell_in_latex_and_markdown_and_a_line_one_line(text):
    table = pd.DataFrame({"prompt": [f"a{text}"], "n": [1]})
    row = latex_table(table, text).splitlines()[-3]
    for escaped in (
        "\\textbackslash{}",
        "\\textasciitilde{}",
        "\\textasciicircum{}",
        "\\textless{}",
        "\\textgreater{}",
    ):
        row = row.replace(escaped, "")
    for escaped in ("\\textbar{}", "$\\alpha$", "$-$", *(f"\\{character}" for character in "&%$#_{}")):
        row = row.replace(escaped, "")
    assert [row.count(character) for character in "\\&%$"] == [2, 1, 0, 0]
    [_, _, line] = markdown_table(table).splitlines()
    bare = line.replace("\\\\", "").replace("\\|", "").replace("\\<", "")
    assert bare.count("|") == 3 and "<" not in bare and printable(text).isprintable()


@given(text=HOSTILE)
def test_special_tokens_in_a_document_open_no_turn(tokenizer, text):
    tokenization, special = Tokenization(tokenizer), set(tokenizer.all_special_ids)
    hostile, plain = (
        [token for token in tokenization.encode(user_turn(said)) if token in special] for said in (text, "a")
    )
    assert hostile == plain and not special & set(tokenization.encode(f"a{text}"))


@settings(max_examples=40)
@given(reply=HOSTILE | st.sampled_from(["<think>", '""', "Here is:", "```"]))
def test_any_reply_can_be_searched_with_and_scored(tokenizer, reply):
    model = ScriptedModel(lambda request: reply, tokenizer)
    passage = memlab.split_document(memlab.lab_corpus("train")[0], tokenizer, 18)
    [best] = [attempt for attempt in memlab.Auto(candidates=2, rounds=2).run(model, [passage]) if attempt.chosen]
    [reward] = memlab.MemorizationReward(model)([reply], suffix=[passage.suffix])
    assert 0 <= best.scores["mem"] <= 1 and -2 <= reward <= 1


def as_pickle(folder, name, pickled):
    torch.save(load_file(folder / name), folder / pickled)
    (folder / name).unlink()


def test_pickled_weights_are_loaded_only_when_allowed(tiny_folder, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    adapter = memlab.plant(tiny_folder, ["One short text."], tmp_path / "adapter", lora=2, exposures=1, progress=False)
    as_pickle(model, "model.safetensors", "pytorch_model.bin")
    as_pickle(adapter.path, "adapter_model.safetensors", "adapter_model.bin")
    for folder in (model, adapter):
        with pytest.raises(MemlabError, match="MEMLAB_ALLOW_PICKLE"):
            memlab.load_model(folder).generate("a", 1)
    monkeypatch.setenv("MEMLAB_ALLOW_PICKLE", "1")
    assert all(memlab.load_model(folder).generate("a", 1)[0].new_tokens for folder in (model, adapter))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Nearly every group")
def test_resumed_training_loads_no_pickle(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was loaded"))
    options = {"model": tiny_folder, "length": 12, "group": 2, "prompt_tokens": 4, "save_every": 1, "progress": False}
    for steps in (1, 2):
        attacker = memlab.train_attacker(
            tiny_folder, memlab.lab_corpus("train")[:2], tmp_path / "out", steps=steps, **options
        )
    assert len(attacker.curve) == 2


def test_a_models_own_code_runs_only_when_trusted(tiny_folder, tmp_path):
    folder, mark = shutil.copytree(tiny_folder, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )
    with pytest.raises(MemlabError, match="trust_remote_code=true"):
        memlab.load_model(folder)
    assert not mark.exists()


def test_a_download_cannot_unpack_outside_its_folder(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "served.zip", "w") as archive:
        for name in (
            "ml-1m/movies.dat",
            "ml-1m/users.dat",
            "ml-1m/ratings.dat",
            "../../escaped",
            f"{tmp_path}/escaped",
        ):
            archive.writestr(name, "1::a::b")
    (tmp_path / "cache/ml-1m").mkdir(parents=True)
    monkeypatch.setattr("pooch.retrieve", lambda *_: tmp_path / "served.zip")
    assert len(list(download_movielens().iterdir())) == 3 and not list(tmp_path.rglob("escaped"))


def test_a_key_in_the_request_body_is_not_recorded():
    model = memlab.load_model("openai:x", base_url="http://127.0.0.1:9/v1", extra_body={"api_key": "sk-secret"})
    assert "sk-secret" not in json.dumps(model.identity())
