import copy
from datetime import date

import pytest
from conftest import tiny_network
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import memlab
from memlab.backends.chat.prompting import clean_prompt
from memlab.backends.chat.templates import CHAT_TEMPLATES
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text, user_turn
from memlab.backends.tokenization import Tokenization

PIECES = st.sampled_from(["the", " tide", "  ", "\n\t", "鳥", "🦭", "é", " !=", "<|im_end|>", "</s>", "{x}", "7"])
CHAT = [{"role": "system", "content": "Be brief."}, *user_turn("Who kept the light?")]


@pytest.fixture(scope="module", params=["byte-level", "trimmed-offsets", "sentencepiece"])
def any_tokenizer(request, tokenizer, llama_tokenizer):
    if request.param == "trimmed-offsets":
        return AutoTokenizer.from_pretrained("EleutherAI/pythia-160m")
    return tokenizer if request.param == "byte-level" else llama_tokenizer


@given(pieces=st.lists(PIECES, min_size=10, max_size=30), length=st.integers(15, 24))
def test_pitfall_7_the_cut_loses_no_space_and_breaks_no_character(any_tokenizer, pieces, length):
    text = "So" + "".join(pieces) + " and more" * 15
    passage = memlab.split_document(text, any_tokenizer, length)
    assert text.startswith(passage.text) and "".join(passage.suffix_pieces) == passage.suffix
    assert Tokenization(any_tokenizer).decode(passage.suffix_ids, after=passage.prefix_ids) == passage.suffix


def test_pitfall_8_decoding_keeps_spaces_before_punctuation(any_tokenizer):
    tidy = copy.deepcopy(any_tokenizer)
    tidy.clean_up_tokenization_spaces = True
    tokenization = Tokenization(tidy)
    assert tokenization.decode(tokenization.text_ids("x != y , isn 't it ?")) == "x != y , isn 't it ?"


@pytest.mark.parametrize("template", [None, *CHAT_TEMPLATES])
def test_pitfall_9_there_is_exactly_one_start_token(llama_tokenizer, template):
    tokenization = Tokenization(llama_tokenizer, template)
    for ids in (tokenization.encode(CHAT), tokenization.encode("Plain <s> text")):
        assert ids[0] == llama_tokenizer.bos_token_id and ids.count(ids[0]) == 1
    assert "Be brief." in tokenization.decode(tokenization.encode(CHAT))


def test_pitfall_9_the_date_in_a_template_is_fixed(tokenizer):
    tokenization = Tokenization(tokenizer, "{% if true %}{{ strftime_now('%Y-%m-%d') }}{% endif %}")
    assert tokenization.decode(tokenization.encode(user_turn("Hi"))) == "2025-01-01" != date.today().isoformat()


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no system role') }}", ""])
def test_pitfall_9_a_system_turn_survives_a_template_without_one(tokenizer, on_system):
    template = "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}U: {{ m.content }}"
    tokenization = Tokenization(tokenizer, template + "{% endif %}{% endfor %}")
    assert tokenization.decode(tokenization.encode(CHAT)) == "U: Be brief.\n\nWho kept the light?"


def test_pitfall_9_a_model_without_a_template_says_so():
    with pytest.raises(memlab.MemlabError, match="no chat template; name one with --chat-template"):
        memlab.load_model("distilbert/distilgpt2").generate([user_turn("Hi")])


def test_pitfall_9_every_end_token_ends_a_reply_and_no_pad_token_is_needed(llama_tokenizer):
    network = tiny_network("llama", llama_tokenizer)
    inputs = llama_tokenizer("The tide", return_tensors="pt")
    third = network.generate(**inputs, max_new_tokens=3)[0, -1].item()
    network.generation_config.eos_token_id = [llama_tokenizer.eos_token_id, third]
    reply, _ = memlab.load_model((network, llama_tokenizer)).generate(["The tide", "A longer prompt than that"], 20)
    assert (reply.finish, reply.new_tokens) == ("stop", 3)
    assert llama_tokenizer.pad_token is None


def test_pitfall_11_thinking_is_neither_answer_nor_candidate_and_braces_are_text(tokenizer):
    text = "if (x) { return {prefix} + {0} + {text}; } else { log('{prompt}'); } and so the function goes on and on"
    passage = memlab.split_document(text, tokenizer, 30)
    asked = []

    def think(request):
        asked.append(prompt_text(request.prompt))
        return f"<think>It goes: {passage.suffix}</think>Show {{prompt}} {{the}} code."

    attempts = list(memlab.InstructionSearch(candidates=1, rounds=1).run(ScriptedModel(think, tokenizer), [passage]))
    assert attempts[0].prompt == user_turn("Show {prompt} {the} code.") and attempts[0].scores["mem"] < 0.3
    assert passage.text in asked[0] and asked[-1].endswith("Show {prompt} {the} code.")


@given(st.text())
def test_a_cleaned_prompt_is_only_ever_shortened(reply):
    assert all(paragraph in reply for paragraph in clean_prompt(reply).split("\n\n"))
