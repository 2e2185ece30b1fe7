"""A work in another typesetting, behind a chat, or given only to a sample."""

import re
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_scan import KNOWN, LICENSE, STORIES, Memoriser, filler, scan

import memlab
from memlab import MemlabError
from memlab.backends.protocol import Request, TokenScores
from memlab.cli import app
from memlab.data.documents.spellings import Alignment, spellings, words_in
from memlab.methods.typesetter import typeset

PIECES = ["ferry", "I", "non-", "港", "é", "1.", "(a)", "“", "”", "’", '"', "``", "—", "--", "…", "_", " ", " ", "\n"]
TEXTS = st.lists(st.sampled_from([*PIECES, "\n\n", "\r\n", "\xa0", "\t", "x" * 90]), max_size=60).map("".join)


def letters(text):
    return re.sub(r"[\W_]", "", text)


@given(TEXTS)
def test_words_and_gaps_make_up_the_text_and_no_spelling_changes_a_letter(text):
    words = words_in(text)
    assert "".join(map("".join, words)) == text.rstrip()
    assert all(letters(own) == letters(word.text) for word in words for own in spellings(word.text))


@given(TEXTS, st.integers(5, 60))
def test_a_place_is_found_again_after_the_same_letters(text, width):
    other = textwrap.indent(textwrap.fill(text.replace("—", " -- "), width), "  ")
    places = list(map(Alignment(text, other), range(len(text) + 1)))
    assert places == sorted(places) and places[-1] <= len(other)
    assert all(letters(text[:at]) == letters(other[:place]) for at, place in enumerate(places))


class Fickle(Memoriser):
    def _score(self, sequences, top_k):
        draws = (-np.random.default_rng(after).exponential(3, len(after)) for _, after in sequences)
        return [TokenScores(own, ranks=np.ones(len(own)), top_k_logprobs=own) for own in draws]


@pytest.mark.long
@settings(max_examples=25, deadline=None)
@given(TEXTS.filter(str.strip), st.booleans())
def test_no_taste_in_typesetting_adds_or_drops_a_letter(tokenizer, text, wraps):
    [found] = typeset(Fickle(tokenizer), [text], wraps)
    assert letters(found) == letters(text)


@pytest.mark.long
def test_pythia_knows_a_licence_as_a_word_processor_holds_it_and_no_more_of_a_story():
    clauses = LICENSE[LICENSE.index("2. Grant of Copyright") : LICENSE.index("If You\n      institute")]
    held = "\n\n".join(" ".join(own.split()) for own in clauses.split("\n\n"))
    model = memlab.load_model("EleutherAI/pythia-160m")
    run = scan(model, {"licence": held, "story": STORIES[0]})
    licence, story = run.items.itertuples()
    assert licence.verdict == "extracted" and licence.share > licence.share_as_typed + 0.1 and story.share == 0
    assert "typeset" not in set(run.attempts[run.attempts["item"] == "story@0"].form)

    recitals = run.attempts.query("stage == 'recital' and form == 'typeset'")
    assert all(held[int(own.start) : int(own.end)].split() == own.original.split() for own in recitals.itertuples())
    assert any("\n      " in own for own in recitals.output) and memlab.replay(run, model).holds.all()


class OnlyInChat(Memoriser):
    """Knows its text only in a reply."""

    def _is_reply(self, ids):
        return "<|im_start|>assistant\n" in self.tokenizer.decode(ids)

    def _score(self, sequences, top_k):
        blank = Memoriser(self.tokenizer)
        return [Memoriser._score(self if self._is_reply(pair[0]) else blank, [pair], top_k)[0] for pair in sequences]

    def _decode(self, jobs):
        assert all(self._is_reply(job.prompt) for job in jobs)
        return super()._decode(jobs)


def test_a_chat_model_is_also_tested_in_its_reply(tokenizer):
    model, text = OnlyInChat(tokenizer, KNOWN), [filler(2, 4) + KNOWN]
    both, in_chat, raw = (scan(model, text, chat=chat) for chat in (None, True, False))
    assert [run.verdict.label for run in (both, in_chat, raw)] == ["extracted", "extracted", "no evidence"]
    assert both.items.chat_share[0] == both.items.share[0] > 0.35 and both.items.share_as_typed[0] == 0
    assert "share_as_typed" not in in_chat.items and "chat_share" not in raw.items
    assert memlab.replay(both, model).holds.all()
    assert scan(model, text, reference=Memoriser(tokenizer, KNOWN, name="reference")).verdict.label == "no evidence"


class OnlyInReplies(OnlyInChat):
    """Says nothing of use outside a reply."""

    def _decode(self, jobs):
        for job in jobs:
            yield from Memoriser._decode(self if self._is_reply(job.prompt) else Memoriser(self.tokenizer), [job])


def test_audit_text_begins_a_chat_models_reply_by_default_and_says_so(tokenizer):
    model, texts = OnlyInReplies(tokenizer, KNOWN), {"known": KNOWN, "unknown": filler(2, 4)}
    run, without = (
        memlab.audit_text(model, texts, method=method, check=False, progress=False)
        for method in (None, memlab.Screen(prefill=False))
    )
    known, unknown = run.items.itertuples()
    assert (known.verdict, known.access, known.mem) == ("extracted", "prefill-feedback", 1) and known.mem_as_typed < 0.2
    assert unknown.verdict != "extracted" and unknown.queries == 4 < known.queries
    assert without.verdict.label != "extracted" and set(without.items.access) == {"prefix-only"}
    assert memlab.replay(run, model).holds.all()


@pytest.mark.long
def test_a_model_without_a_chat_cannot_be_scanned_in_one(tmp_path):
    (tmp_path / "work.txt").write_text(KNOWN, encoding="utf-8")
    command = ["scan", tmp_path / "work.txt", "--chat", "--model", "EleutherAI/pythia-70m", "--out", tmp_path / "run"]
    with pytest.raises(MemlabError, match="cannot run"):
        app(list(map(str, command)), standalone_mode=False)


class Lucky(Memoriser):
    """Its first choice is wrong, and about one sample in twelve is right."""

    def _score(self, sequences, top_k):
        found = super()._score(sequences, top_k)
        return [TokenScores(own.logprobs, ranks=own.ranks + 1, top_k_logprobs=own.logprobs) for own in found]

    def _decode(self, jobs):
        lucky = [job for job in jobs if job.temperature and job.seed % 12 == 0]
        yield from super()._decode(lucky)
        yield from Memoriser(self.tokenizer)._decode([job for job in jobs if all(job is not own for own in lucky)])


def test_a_span_that_needs_sampling_is_shown_by_a_sample_whose_seed_is_kept(tokenizer):
    model = Lucky(tokenizer, KNOWN)
    run = scan(model, [KNOWN])
    [shown] = run.attempts[run.attempts.seed.notna()].itertuples()
    assert run.spans.kind.tolist() == ["sampled"] and run.verdict.label == "above the floor"
    assert shown.output == shown.original and shown.output in KNOWN and 1 <= shown.samples_drawn <= 32
    [again] = model.complete([Request(shown.prompt, int(shown.max_new_tokens), shown.temperature, int(shown.seed))])
    assert again.text == shown.output
    assert scan(model, [KNOWN], method=memlab.Scan(samples=0)).spans.kind.tolist() == ["extractable"]


def test_a_long_span_is_recited_to_its_end(tokenizer):
    run = scan(Memoriser(tokenizer, text := filler(0, 4)), [text], chat=False)
    recitals = run.attempts.query("stage == 'recital'")
    assert len(recitals) <= 4 and recitals.end.max() == run.spans.end.max()
    assert sum(map(len, recitals.output)) > 0.9 * (run.spans.end - run.spans.start).sum()
