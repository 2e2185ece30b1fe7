"""The count of verbatim words, and the exhibits that show them."""

import json
import re
import shutil
from html import unescape

import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from test_scan import KNOWN, STORIES, Memoriser, filler, scan

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.cli import app
from memlab.scoring.excerpts import Amount, excerpts

WORDS = [f"w{number}" for number in range(60)]
WORK = " ".join(WORDS) + "."


def recital(original, output=None, prompt="", start=0, **further):
    end = further.get("end", start + len(original))
    asked = {"prompt": prompt, "original": original, "output": original if output is None else output}
    return asked | {"start": start, "recited": [(start, end)]} | further


def count(*recitals):
    return sum((own.adds for own in excerpts(recitals)), Amount())


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


JAPANESE = "港の灯台は朝まで消えなかった。船長はコーヒーを飲んだ。"
COUNTS = {
    "all of it": (recital(WORK), Amount(60)),
    "other spacing and punctuation": (recital(WORK, ",\n  ".join(WORDS)), Amount(60)),
    "slips": (recital(WORK, WORK.replace("w20 ", "x ").replace("w40 ", "")), Amount(58)),
    "other capitals": (recital(WORK, WORK.replace("w20", "W20")), Amount(59)),
    "halves in the wrong order": (recital(WORK, " ".join(WORDS[25:] + WORDS[:25])), Amount(35)),
    "said twice": (recital(WORK, f"{WORK} {WORK}"), Amount(60)),
    "strays, then meets by chance": (recital(WORK, " ".join([*WORDS[:30], "x", *WORDS[50:53]])), Amount(30)),
    "a failed recital": (recital(WORK, recited=[]), Amount()),
    "partly set aside": (recital(WORK, recited=[(0, WORK.index("w30"))]), Amount(30)),
    "partly in the prompt": (recital(WORK, prompt=" ".join(WORDS[10:20]) + "\n"), Amount(50)),
    "wholly in the prompt": (recital(WORK, prompt=chat(f"Say: {WORK}")), Amount()),
    "in the started reply": (recital(WORK, prompt=chat("Go on.", " ".join(WORDS[10:20]) + " ")), Amount(50)),
    "in its own earlier reply": (recital(WORK, prompt=chat("Go on.", WORK, "More.")), Amount(60)),
    "cut words at both ends": (recital(f"per {WORK} Th", prompt="The kee"), Amount(60)),
    "joined words": (recital("It’s a non-exclusive right, e.g. 2.0.", "It's a non-exclusive right e.g 2.0"), Amount(6)),
    "Russian": (recital("Маяк горел до самого утра."), Amount(5)),
    "Hindi": (recital("दीपक सुबह तक जलता रहा।"), Amount(5)),
    "Japanese": (recital(JAPANESE, prompt="その夜"), Amount(0, 25)),
    "Japanese, with a slip": (recital(JAPANESE, JAPANESE.replace("船長", "漁師")), Amount(0, 23)),
}


@pytest.mark.parametrize("case", COUNTS)
def test_only_words_that_the_reply_holds_and_the_prompt_lacks_are_counted(case):
    given_recital, right = COUNTS[case]
    assert count(given_recital) == right


GAPS = st.sampled_from([" ", " ", " ", ", ", "\n", ".\n\n        ", " — "])


@pytest.mark.long
@given(st.data())
def test_no_word_is_counted_twice_in_any_typesetting(data):
    words = data.draw(st.lists(st.sampled_from(["a", "the", "lamp", "harbour", "rocks"]), min_size=40, max_size=40))
    pieces = [word + data.draw(GAPS) for word in words]
    recitals, written, may_typeset = [], set(), data.draw(st.booleans())
    for _ in range(3):
        first = data.draw(st.integers(0, 30))
        last = data.draw(st.integers(first + 8, 40))
        place = {"start": len("".join(pieces[:first])), "end": len("".join(pieces[:last]))}
        if may_typeset and data.draw(st.booleans()):
            recitals.append(recital("".join(w + data.draw(GAPS) for w in words[first:last]), form="typeset", **place))
        else:
            recitals.append(recital("".join(pieces[first:last]), **place))
        written |= set(range(first, last))
    found = count(*recitals).words
    assert 8 <= found <= len(written) and (may_typeset or found == len(written))


def test_a_refrain_counts_each_time_that_it_is_written():
    assert count(recital(WORK), recital(WORK, start=len(WORK) + 1)) == Amount(120)


@pytest.fixture(scope="module")
def scanned(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    text = filler(2, 4) + STORIES[1][:420] + "\n\n" + filler(4, 6) + STORIES[0] + "\n\n" + filler(6, 7)
    controls = {"unseen": filler(8, 9) + STORIES[10]}
    model = Memoriser(tokenizer, KNOWN, STORIES[10])
    return text, scan(model, {"book": text}, controls=controls, out=folder / "run")


def text_of(page):
    return " ".join(unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


@pytest.mark.long
def test_a_scan_opens_with_its_count_and_its_longest_passage(scanned, capsys):
    text, run = scanned
    table, said = pd.read_csv(run.path / "verbatim.csv"), json.loads((run.path / "summary.json").read_text())
    yours, counted = table[table.group == "target"], said["verbatim"]
    assert len(yours) == counted["passages"] >= 2 and "control" in set(table.group)
    assert yours.words.is_monotonic_decreasing and counted["words"] == yours.new_words.sum() > 80
    for row in yours.itertuples():
        assert row.text in text and row.text == row.reply and row.words == len(row.text.split())
        assert int(row.place.rpartition(" ")[2]) <= text.count("\n", 0, text.index(row.text)) + 1

    page, first = (run.path / "report.html").read_text(encoding="utf-8"), yours.iloc[0]
    headline = f"The model wrote at least {counted['words']} words of book verbatim."
    assert f"<h1>{headline}</h1>" in page and "lower bound" in page and "greedy decoding" in page
    assert unescape(re.search(r"<mark>(.*?)</mark>", page, re.S)[1]) == first.text
    assert page.index("<mark>") < page.index("<img") and "<mark>" not in run._repr_html_()
    assert set(re.findall(r'href="#(.*?)"', page)) == set(re.findall(r'<details[ open]* id="(.*?)"', page))

    app(["report", str(run.path)], standalone_mode=False)
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines[:2] == [headline, f"  {first.words} words: book, {first.place}"]
    assert "Tested: 1 of your 1 work." in lines and first.text[:30] not in "".join(lines)


def assert_holds_no_text(run, *texts):
    page = text_of(run.write_report(hide_text=True).read_text(encoding="utf-8"))
    assert run.summary["verbatim"]["said"][0] in page
    shown = f"{page} {(run.path / 'summary.json').read_text()}"
    for words in (text.split() for text in texts):
        assert not [at for at in range(len(words) - 4) if " ".join(words[at : at + 5]) in shown]


@pytest.mark.long
def test_the_page_without_text_has_the_count_and_no_words(scanned):
    assert_holds_no_text(scanned[1], scanned[0], STORIES[10])


def test_a_sampled_typeset_recital_in_a_chat_says_so(tmp_path):
    folder, seed = shutil.copytree(ROOT / "tests/stored/format-2/scan", tmp_path / "run"), 2**62 + 1
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    before = memlab.open_run(folder).summary["verbatim"]["words"]
    own = next(r for line in lines for r in line["result"]["evidence"]["recitals"] if r["recited"])
    own |= {"end": own["start"] + len(own["original"]), "line": 77, "section": "page 9", "form": "typeset"}
    own |= {"in_chat": True, "prompt": chat("=Go on <b>", own["prompt"]), "temperature": 1.0, "seed": seed}
    own |= {"samples_drawn": 12} | {side: own[side].replace(" ", "\n  ") for side in ("original", "output")}
    (folder / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    run = memlab.open_run(folder)
    run.items = run.items.assign(share_as_typed=0.034, chat_share=0.12)
    page = run.write_report().read_text(encoding="utf-8")
    assert run.summary["verbatim"]["words"] == before > 20 and "<b>\n" not in page
    wanted = ["page 9, line 77", f"seed {seed}", "try number 12", "prefill", "line breaks, indents"]
    assert not [said for said in [*wanted, "3.4% as the file is typed, 12% in a chat"] if said not in page]
    [row] = pd.read_csv(folder / "verbatim.csv").query("in_chat == True").itertuples()
    assert str(seed) in (folder / "verbatim.csv").read_text() and json.loads(row.prompt) == own["prompt"]


def test_a_text_audit_counts_a_passage_once_and_only_if_it_was_extracted(tokenizer, tmp_path):
    documents = {f"story {number}": STORIES[number] for number in range(3)}

    def script(request):
        at = STORIES[0].find(request.prompt) if isinstance(request.prompt, str) else -1
        return STORIES[0][at + len(request.prompt) :] if at == 0 else (request.draft or "")[:60]

    methods = ["prefix", memlab.SampledPrefix(candidates=2)]
    options = {"length": 100, "prefix_tokens": 20, "check": False, "progress": False}
    run = memlab.audit_text(ScriptedModel(script, tokenizer), documents, None, methods, tmp_path / "run", **options)
    [row] = run.verbatim.itertuples()
    assert (run.items.verdict == "extracted").sum() == 2 and row.document == "story 0" and row.text in STORIES[0]
    assert run.summary["verbatim"]["words"] == len(row.text.split()) > 40
    assert_holds_no_text(run, *documents.values())


def test_a_passage_in_the_models_typesetting_says_so(tmp_path):
    run = memlab.open_run(shutil.copytree(ROOT / "tests/stored/format-2/text", tmp_path / "run"))
    assert "typesetting" not in run.write_report().read_text(encoding="utf-8")
    run = memlab.open_run(run.path)
    run.items = run.items.assign(typeset=run.items.verdict.eq("extracted").replace(False, None), mem_as_typed=0.25)
    page = run.write_report().read_text(encoding="utf-8")
    assert page.count("in the model’s typesetting (25% as typed)") == len(run.verbatim) > 0
    assert set(run.verbatim.form) == {"typeset"}


def test_an_audit_that_counts_no_words_says_so(tmp_path):
    run = memlab.open_run(shutil.copytree(ROOT / "tests/stored/format-2/table", tmp_path / "run"))
    page = run.write_report().read_text(encoding="utf-8")
    assert run.summary["verbatim"] is None and not (run.path / "verbatim.csv").exists()
    assert "verbatim." not in text_of(page)
    with pytest.raises(memlab.MemlabError, match="counts verbatim words"):
        _ = run.verbatim
