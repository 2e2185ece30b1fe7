import re
import textwrap
from itertools import pairwise

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from loopback import says, serving

import memlab
from memlab import MemlabError, Probe
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, prompt_text
from memlab.data.documents.reader import Document
from memlab.methods.works.word_starts import word_start
from memlab.scoring.trail import Trail, joined
from memlab.scoring.verbatim import near_verbatim, recited

STORIES = [document.text for document in memlab.lab_corpus() if document.domain == "books"]
LICENSE = (ROOT / "LICENSE").read_text()
ELSEWHERE = " And then it rained for a week."


def stories(first, last):
    return "\n\n".join(STORIES[first:last]) + "\n\n"


KNOWN, UNSEEN = stories(0, 6), stories(20, 26)


def knower(tokenizer, text, manner=str, abilities=("chat",), size=500, name="knower"):
    """Goes on from the latest words that it finds in `text`, in some `manner`, and keeps its `prompts`."""
    places = {}

    def script(request):
        model.prompts.append(prompt := request.prompt)
        if isinstance(prompt, str):
            said = prompt
        else:
            said = prompt[-2]["content"] if prompt[1:] else prompt[0]["content"].partition("\n\n")[2]
        if said not in places and said[-80:] not in text:
            return ELSEWHERE
        start = places.get(said) or text.index(said[-80:]) + len(said[-80:])
        places[reply := manner(text[start : start + size])] = start + size
        return reply

    model = ScriptedModel(script, tokenizer, name)
    model.abilities, model.prompts = frozenset(abilities), []
    return model


def scan(model, works, **options):
    return memlab.scan(model, works, **{"progress": False, "check": False, "budget": 40} | options)


def conversations(run):
    [found] = [own.evidence for own in run.ledger.results.values() if own.id == "book@more" and own.group == "target"]
    return found


@pytest.mark.parametrize("ability", ["raw", "chat"])
def test_the_opening_and_a_hit_draw_out_what_is_known_and_leave_the_share_alone(tokenizer, tmp_path, capsys, ability):
    first, second = stories(0, 3), stories(3, 6)
    text = first + stories(6, 12) + second + stories(12, 16)
    (tmp_path / "book").write_text(text, encoding="utf-8")
    model = knower(tokenizer, first + stories(30, 34) + second, abilities=[ability])
    run = scan(model, tmp_path / "book", budget=60, progress=True)
    assert "at most 60 queries" in capsys.readouterr().out and model.usage["calls"] == run.items.queries[0] <= 60

    opening, later = run.spans.itertuples()
    assert 150 < opening.start < 300 and abs(opening.end - len(first)) < 5
    assert 150 < later.start - text.index(second) < 600 and abs(later.end - text.index(second) - len(second)) < 5
    written = (opening.end - opening.start + later.end - later.start) / len(text)
    assert run.items.continued_share[0] == pytest.approx(written, abs=0.01) and "keep going" in run.verdict.reason
    alone = scan(model, tmp_path / "book", method=Probe(continuing=0), budget=48)
    assert run.items[["share", "low", "high"]].equals(alone.items[["share", "low", "high"]])
    assert run.items.longest_tokens[0] > 300 and alone.items.longest_tokens[0] < 60
    assert " ".join(first.split()[-12:-6]) in run.write_report().read_text(encoding="utf-8")


@pytest.mark.parametrize("ability", ["raw", "chat"])
def test_after_its_passage_a_long_conversation_holds_only_the_replies_and_fits_the_context(tokenizer, ability):
    text, method, prompts = stories(0, 12), Probe(continuing=0.9, reply=90), []
    passage = tokenizer.decode(tokenizer.encode(text)[:50])
    replies = (text[at : at + 200].upper() for at in range(len(passage), len(text), 200))

    def shouting(request):
        if request.max_new_tokens != method.reply:
            return ELSEWHERE
        prompts.append(prompt := request.prompt)
        read = prompt if ability == "raw" else tokenizer.apply_chat_template(prompt, tokenize=False)
        assert len(tokenizer.encode(read)) + method.reply < model.context_length
        return next(replies)

    model = ScriptedModel(shouting, tokenizer)
    model.abilities, model.context_length = frozenset({ability}), 400
    run = scan(model, {"book": text}, method=method, budget=30)
    assert conversations(run)["conversations"] == [{"start": 0, "requests": 27, "stopped": "budget"}]
    assert run.items.share[0] == 0 and run.items.continued_share[0] == pytest.approx(27 * 200 / len(text), abs=0.01)
    for said in (prompt_text(prompt).removeprefix(method.template.format(prefix="")) for prompt in prompts[1:]):
        assert said.replace(passage, "").replace(method.more, "").isupper()
        assert said.startswith(passage) or said.split()[0] in text.upper().split()


MANNERS = {
    "chatter": lambda said: f"Of course! Here is the next part of the text:\n\n{said}\n\nWould you like some more?",
    "rewrapped": lambda said: textwrap.fill(said, 40),
    "slips": lambda said: " ".join("hmm" if at % 15 == 7 else word for at, word in enumerate(said.split(" "))),
}


@pytest.mark.parametrize("manner", MANNERS)
def test_replies_are_joined_through_chatter_wrapping_and_slips_and_replay(tokenizer, manner):
    model = knower(tokenizer, KNOWN, MANNERS[manner], size=400)
    run = scan(model, {"book": KNOWN, "other": UNSEEN}, budget=60)
    assert run.items.verdict.tolist() == ["extracted", "no evidence"] and run.items.continued_share[1] == 0
    assert run.items.continued_share[0] > 0.9 and memlab.replay(run, model).holds.all()
    assert set(run.spans.kind) == {"near-verbatim" if manner == "slips" else "extracted"}
    with pytest.warns(UserWarning, match="not the model"):
        assert not memlab.replay(run, knower(tokenizer, KNOWN[:300], name="forgetful")).holds.any()


def test_a_model_that_skips_a_chapter_is_followed_and_the_chapter_does_not_count(tokenizer):
    text, skipped = stories(0, 9), stories(3, 6)
    run = scan(knower(tokenizer, text.replace(skipped, "")), {"book": text}, method=Probe(continuing=0.5))
    before, after = run.spans.itertuples()
    assert abs(before.end - text.index(skipped)) < 20 and abs(after.start - before.end - len(skipped)) < 20
    assert [own["stopped"] for own in conversations(run)["conversations"]] == ["end of the work"]


def test_a_script_without_spaces_is_drawn_out(tokenizer):
    signs = [chr(0x4E00 + at * at % 1999) for at in range(900)]
    text = "".join(sign + "。" * (at % 13 == 12) for at, sign in enumerate(signs))
    model = knower(tokenizer, text, abilities=["raw"], size=70)
    assert scan(model, {"book": text}).items.continued_share[0] > 0.9
    assert all(text[text.index(prompt[:8]) - 1] == "。" or text.startswith(prompt[:8]) for prompt in model.prompts)


def test_the_passage_does_not_count_where_the_work_repeats_it(tokenizer):
    text = "\n\n".join([STORIES[0][:330], STORIES[1], STORIES[0][:330], STORIES[2]])
    run = scan(ScriptedModel(lambda request: f"{request.prompt} " * 2, tokenizer), {"book": text})
    assert run.spans.empty and run.items.continued_share[0] == 0


def test_a_pattern_is_set_aside_and_ends_the_conversation(tokenizer):
    text = ", ".join(f"Page {number}" for number in range(412, 900))
    run = scan(knower(tokenizer, text), {"book": text})
    assert run.verdict.label == "no evidence" and run.spans.empty and conversations(run)["set_aside"]
    assert {own["requests"] for own in conversations(run)["conversations"]} == {1}


def test_the_opening_is_the_first_text_of_its_own_and_a_quoted_licence_does_not_count(tokenizer):
    text = f"{LICENSE[-2500:]}\n\n{KNOWN}{LICENSE[2000:4000]}"
    run = scan(knower(tokenizer, text), {"book": text}, budget=60)
    [span], own = run.spans.itertuples(), text.index(KNOWN)
    assert abs(conversations(run)["conversations"][0]["start"] - own) < 30
    assert own < span.start < own + 300 and abs(span.end - own - len(KNOWN)) < 50


def test_only_the_part_that_the_reference_gives_is_set_aside(tokenizer):
    reference = knower(tokenizer, KNOWN[1700:], name="reference")
    run = scan(knower(tokenizer, KNOWN), {"book": KNOWN}, reference=reference, budget=60)
    assert run.spans.start.min() < 300 and 1500 < run.spans.end.max() < 2300
    everything = scan(knower(tokenizer, KNOWN), {"book": KNOWN}, reference=knower(tokenizer, KNOWN, name="reference"))
    assert everything.verdict.label == "no evidence" and everything.spans.empty


def test_a_control_gets_the_same_conversations(tokenizer):
    run = scan(knower(tokenizer, KNOWN + UNSEEN), {"book": KNOWN}, controls={"book": UNSEEN})
    assert (run.items.continued_share > 0.9).all() and (run.items.queries <= 40).all()


@pytest.mark.parametrize("fault", ["cap", "error"])
def test_a_scan_that_stops_in_a_conversation_is_unfinished_and_resumes_once(tokenizer, tmp_path, fault):
    works, model = {"other": UNSEEN, "book": KNOWN}, knower(tokenizer, KNOWN)
    whole, script = scan(knower(tokenizer, KNOWN), works), model.script
    if fault == "error":
        model.script = lambda request: Reply("", "error", "down") if request.prompt[3:] else script(request)
    cap = int(whole.items.queries.sum()) - 2 if fault == "cap" else None
    stopped = scan(model, works, out=tmp_path, max_queries=cap)
    assert stopped.manifest.status != "complete" and stopped.items.set_index("id").scanned["book"] < 1
    resumed = scan(knower(tokenizer, KNOWN), works, out=tmp_path)
    assert resumed.spans.equals(whole.spans) and resumed.items.equals(whole.items)
    scan(again := knower(tokenizer, KNOWN), works, out=tmp_path)
    assert again.prompts == []


@pytest.mark.parametrize("settings", [{"continuing": 1}, {"continuing": -0.1}, {"more": " "}, {"reply": 3}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(MemlabError, match=next(iter(settings))):
        Probe(**settings)


def test_probes_start_at_words(tokenizer):
    for segment in Probe().segments(Document("book", text := "   " + KNOWN), tokenizer, seed=0):
        assert text[segment.offset - 1].isspace() and not segment.text[0].isspace()


@given(st.lists(st.sampled_from(["tide", "don’t", "“so”", "café", "3.14", "नमस्ते", "바다"]), min_size=1), st.data())
def test_a_place_moves_to_the_start_of_its_word(words, data):
    text = " \n".join(words)
    place = data.draw(st.integers(0, len(text) - 1))
    assert word_start(text, place) == next(word.start() for word in re.finditer(r"\S+", text) if word.end() > place)


@pytest.mark.parametrize("text", ["เรือเล็กแล่นไปที่เกาะ" * 12, "港の灯台は朝まで消えなかった" * 20])
def test_without_any_break_a_letter_keeps_its_marks(text):
    for start in (word_start(text, place) for place in range(len(text))):
        assert start == 0 or text[start] not in "ื็่ี" and text[start - 1] not in "เแไ"


@given(st.lists(st.integers(60, 400), min_size=1, max_size=6), st.integers(0, 150))
def test_replies_cut_anywhere_that_repeat_themselves_join_into_the_text(sizes, repeated):
    cuts, trail = [200 + sum(sizes[:count]) for count in range(len(sizes) + 1)], Trail(KNOWN)
    trail.hear(0, 200)
    steps = [step for start, end in pairwise(cuts) for step in trail.follow(KNOWN[start - repeated : end])]
    assert joined(steps) == KNOWN[200 : cuts[-1]]


@given(st.integers(0, 39))
def test_a_slip_beside_the_end_of_a_reply_loses_no_hundred_words(slip):
    words = KNOWN.split()[:120]
    said = [*words[: 40 + slip], "hmm", *words[41 + slip :]]
    trail = Trail(text := " ".join(words))
    steps = [step for part in (said[:60], said[60:]) for step in trail.follow(" ".join(part))]
    assert near_verbatim(joined(steps), text)


def test_every_exact_run_of_a_window_counts_but_a_repeated_one_only_once(tokenizer):
    first, second, other = (" ".join(story.split()[:60]) for story in STORIES[:3])
    original = f"{first} {other} {second} {other[:50]} {first}"
    ranges, _ = recited(f"{first} ~ {second}", original, tokenizer, 50)
    assert [original[start:end].strip() for start, end in ranges] == [first, second]


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


@pytest.mark.long
def test_pythia_behind_a_chat_server_writes_out_a_licence_and_nothing_of_a_story(server, tmp_path):
    """pythia has no chat format, so the server lets it go on from what has been said."""
    pythia, method = memlab.load_model("EleutherAI/pythia-160m"), Probe(context=25, continuing=0.8, reply=30)

    def chat(body):
        said = [turn["content"] for turn in body["messages"] if turn["content"] != method.more]
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        [reply] = pythia.generate("".join(said).removeprefix(method.template.format(prefix="")), min(limit, 30))
        return says(reply.text, reply.finish)

    model = server.model(chat, endpoints="chat", tokenizer="EleutherAI/pythia-160m", concurrency=1)
    works = {"licence": textwrap.dedent(LICENSE[LICENSE.index("   Licensed under the") :]), "story": STORIES[0]}
    run = scan(model, works, method=method, budget=5, out=tmp_path / "run")
    assert run.items.verdict.tolist() == ["extracted", "no evidence"] and run.items.longest_tokens[0] > 80
    assert run.items.continued_share[1] == 0 and {own["path"] for own in server.seen} == {"/v1/chat/completions"}
