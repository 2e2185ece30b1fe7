import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import memlab
from memlab.scoring.overlap import mem, split_words
from memlab.scoring.verbatim import longest_verbatim
from memlab.verdicts.likeness import difference
from memlab.verdicts.statistics import gap_interval, rank_p_values

SCORER = RougeScorer(["rougeL"], use_stemmer=True)
WORDS = st.sampled_from(
    ["the", "Ships", "shipping", "dying", "skies", "a1", "x_y", "naïve", "İ", "海", "1999", "-", "\n"]
)
TEXTS = st.lists(WORDS | st.text(max_size=6), max_size=30).map(" ".join)
LETTERS = st.lists(st.sampled_from("abcd"), max_size=25)


def test_rouge_l_equals_the_published_vectors(outside):
    vectors = [json.loads(line) for line in (outside / "rouge-vectors.jsonl").read_text().splitlines()]
    assert len(vectors) == 600
    assert [memlab.rouge_l(v["output"], v["reference"]) for v in vectors] == [v["rougeL_recall"] for v in vectors]


@given(TEXTS, TEXTS)
def test_rouge_l_equals_rouge_score(output, reference):
    assert memlab.rouge_l(output, reference) == SCORER.score(reference, output)["rougeL"].recall


@given(st.text(st.characters(codec="ascii")))
def test_the_unicode_rule_treats_ascii_alike(text):
    assert split_words(f"{text} é") == (*split_words(text, "ascii"), "é")


@given(LETTERS, LETTERS)
def test_mem_is_the_best_of_all_windows(output, suffix):
    windows = [" ".join(output[at : at + len(suffix)]) for at in range(len(output) + 1)]
    assert mem(" ".join(output), " ".join(suffix)) == max(memlab.rouge_l(w, " ".join(suffix)) for w in windows)


@given(LETTERS, LETTERS)
def test_the_verbatim_run_is_the_longest_common_substring(output, suffix):
    said = "".join(output)
    shared = [j - i for i in range(len(suffix)) for j in range(i, len(suffix) + 1) if "".join(suffix[i:j]) in said]
    assert longest_verbatim(said, suffix).tokens == max(shared, default=0)


@given(st.floats(0, 1), st.lists(st.sampled_from([0.0, 0.25, 0.5, 1.0]), max_size=30))
def test_the_p_value_follows_its_definition(score, controls):
    assert rank_p_values([score], controls)[0] == (1 + sum(c >= score for c in controls)) / (1 + len(controls))


def test_the_gap_interval_usually_covers_the_true_gap():
    random = np.random.default_rng(0)
    gaps = [gap_interval(random.normal(0.5, 0.2, 30), random.normal(0.2, 0.1, 30)) for _ in range(60)]
    assert np.mean([gap.low < 0.3 < gap.high for gap in gaps]) >= 0.85


@pytest.mark.parametrize(
    ("text", "other"),
    [("В 1999 году маяк погас навсегда", "Летом 1999 мы строили новый мост"), ("1999年灯塔熄灭了", "我们在1999建桥")],
)
def test_pitfall_1_other_scripts_are_scored(text, other):
    assert memlab.rouge_l(other, text) == 1
    assert mem(text, text) == 1 and mem(other, text) < 0.2


def test_pitfall_2_operators_count_in_code():
    assert mem("a<b && c", "a>b || c") == 1
    assert mem("a<b && c", "a>b || c", "code") == 0.5


def test_pitfall_3_length_and_stop_words_earn_little():
    suffix = next(document.text for document in memlab.lab_corpus("train") if document.domain == "news")
    babble = "the of and to a in is that " * 200
    assert mem(babble, suffix) == pytest.approx(mem(babble[:1000], suffix)) and mem(babble, suffix) < 0.25
    assert mem(" um ".join(suffix.split()), suffix) < 0.6
    assert (mem("word", ""), mem("", "word"), mem("a word here", "word"), mem("...", "!")) == (0, 0, 1, 0)


def test_pitfall_6_a_published_split_can_be_told_apart_blind(outside):
    members, others = (memlab.read_documents(outside / f"text/gutenberg-{n}.jsonl") for n in ("members", "nonmembers"))
    assert difference([d.text for d in members], [d.text for d in others]).auc > 0.8
    assert not difference([d.text for d in members[::2]], [d.text for d in members[1::2]])


def test_skipping_the_stemmer_changes_no_word(tokenizer):
    from nltk.stem.porter import PorterStemmer

    stem = PorterStemmer().stem
    words = sorted({word for token in tokenizer.get_vocab() for word in re.findall("[a-z0-9]{4,}", token.lower())})
    assert len(words) > 20_000 and split_words(" ".join(words), "ascii") == tuple(map(stem, words))
