"""Records are rendered as TRL trains on them, by the templates of real models, which TRL ships."""

import copy
import json
import re
import traceback
from dataclasses import replace
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
from conftest import tiny_network
from tokenizers import processors

import memlab
from memlab.backends.chat.transcripts import asking, continuing, training_text, training_texts, transcripts
from memlab.backends.protocol import Request, _key, prompt_text, user_turn
from memlab.backends.tokenization import Tokenization
from memlab.backends.tokenized import TokenModel
from memlab.core.seeds import digest
from memlab.data.records.reader import DatasetRecord, read_records
from memlab.methods.records.method import parts_for, passes

# As strict as Mistral's: turns alternate, ids have nine characters, and text beside a call is dropped.
STRICT = """{{ bos_token }}
{%- for m in messages if m.role != 'tool' and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{%- endfor %}{{ tools | tojson if tools }}
{%- for m in messages %}
{%- for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}
{%- if id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}#{{ id }}{% endfor %}
{%- if m.tool_calls %}[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}
{%- elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% else %}[{{ m.role }}]{{ m.content }}[/]{% endif %}
{%- endfor %}"""
FAMILIES = ["smollm2", "qwen3", "qwen3_thinking_2507", "gptoss", "deepseek_r1_distill", "gemma", "gemma4", "llama3_1"]


@cache
def template(name):
    return STRICT if name == "strict" else (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, **more):
    return {"type": "function", "function": {"name": "send", "arguments": arguments}, **more}


def result(content, **more):
    return {"role": "tool", "name": "send", "content": content, **more}


def chat(*turns, tools=()):
    fields = {role: " ".join(t["content"] for t in turns if t["role"] == role) for role in ("user", "assistant")}
    return DatasetRecord(digest(turns)[:8], fields, turns, tools=tools)


SYSTEM, [ASK], [AGAIN] = {"role": "system", "content": "Desk SYS1."}, user_turn("Who? ASK1"), user_turn("And? ASK2")
PARAMETERS = {"type": "object", "properties": {"to": {"type": "string", "description": "Whom."}}, "required": ["to"]}
TOOLS = ({"type": "function", "function": {"name": "send", "description": "Sends DESC1.", "parameters": PARAMETERS}},)
PLAIN = chat(ASK, assistant("Ada ANS1."), AGAIN, assistant("Bo ANS2."))
REASONED = chat(ASK, assistant("Ada ANS1.", reasoning_content="Hm WHY1."))
CALLING = (ASK, assistant("", tool_calls=[call({"to": 'Renée "R"\nARG1'})]), result("Sent RES1."), assistant("ANS1."))
WITH_TOOLS = chat(*CALLING, tools=TOOLS)
AWKWARD = [
    chat(SYSTEM, *CALLING, tools=TOOLS),
    chat(
        SYSTEM, *REASONED.messages, AGAIN, assistant("<think>WHY2</think>ANS2"), *user_turn("ASK3"), assistant("ANS3")
    ),
    chat(
        ASK,
        assistant("ANS1", reasoning_content="WHY1", tool_calls=[call({"to": "ARG1"}, id="a"), call("{ARG2", id="b")]),
        result("RES2", tool_call_id="b"),
        result("RES1", tool_call_id="a"),
        assistant("ANS2"),
    ),
    chat(assistant("ANS1"), result("RES1"), SYSTEM, ASK, AGAIN, assistant("<|channel|>final<|message|>ANS2")),
]


def marks(value):
    return sorted(re.findall(r"[A-Z]{3,4}\d", value if isinstance(value, str) else json.dumps(value)))


def read(tokenization, ids):
    return tokenization.tokenizer.decode(ids)


def trained_by_trl(tokenizer, rows, folder):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(folder, use_cpu=True, bf16=False, report_to=[], max_length=None)
    dataset = Dataset.from_list(rows)
    return SFTTrainer(tiny_network("llama", tokenizer), settings, train_dataset=dataset, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("name", "record"),
    [("smollm2", PLAIN), ("qwen3", REASONED), ("qwen3", WITH_TOOLS), ("gptoss", WITH_TOOLS), ("gptoss", REASONED)],
)
def test_a_chat_has_the_ids_that_trl_trains_on(llama_tokenizer, tmp_path, name, record):
    tokenizer = copy.deepcopy(llama_tokenizer)
    tokenizer.chat_template = re.sub(r"strftime_now\(.*?\)", "'today'", template(name))
    key = "thinking" if name == "gptoss" else "reasoning_content"
    messages = json.loads(json.dumps(record.messages).replace("reasoning_content", key))
    row = {"messages": messages, "tools": json.dumps(record.tools)}
    [ids] = trained_by_trl(tokenizer, [row], tmp_path).train_dataset["input_ids"]
    tokenization = Tokenization(tokenizer)
    assert [own.ids for own in transcripts(tokenization, training_texts(tokenization, record))] == [ids]


def test_a_prompt_and_its_completion_are_read_as_trl_joins_them_and_as_a_chat(llama_tokenizer, tmp_path):
    row, tokenization = {"prompt": "The keeper is", "completion": " Ada."}, Tokenization(llama_tokenizer)
    [ids] = trained_by_trl(copy.deepcopy(llama_tokenizer), [row], tmp_path).train_dataset["input_ids"]
    joined, as_chat = transcripts(tokenization, training_texts(tokenization, read_records([row])[0]))
    assert [*tokenization.start, *joined.ids, llama_tokenizer.eos_token_id] == ids
    assert as_chat.text.startswith("<s>[user] The keeper is</s>[assistant]")


@pytest.mark.parametrize("name", [*FAMILIES, "mistral_v3", "smolvlm", "strict"])
def test_no_chat_is_refused_and_no_text_goes_unread(tokenizer, name):
    tokenization = Tokenization(tokenizer, template(name))
    for record in [PLAIN, REASONED, *AWKWARD]:
        assert marks(training_text(tokenization, record)) == marks([record.messages, record.tools])
        for turn in range(len(record.messages)):
            [ids] = tokenization.encode_requests([asking(record, turn, 8)])
            assert set(marks(read(tokenization, ids))) <= set(marks([record.messages[:turn], record.tools]))


def test_what_trl_drops_is_read_in_one_form_and_what_it_keeps_in_another(tokenizer):
    folded, as_trl = training_texts(Tokenization(tokenizer), WITH_TOOLS)
    assert as_trl == tokenizer.apply_chat_template(list(CALLING), list(TOOLS), tokenize=False)
    assert "ARG1" in folded and "ARG1" not in as_trl


def test_calls_keep_their_own_form_where_ids_must_have_nine_characters(tokenizer):
    calls = [call({"to": "ARG1"}, id="call_first"), call({"to": "ARG2"}, id="call_second")]
    results = [result("RES2", tool_call_id="call_second"), result("RES1", tool_call_id="call_first")]
    text = training_text(Tokenization(tokenizer, STRICT), chat(ASK, assistant("", tool_calls=calls), *results))
    assert "#call00000#call00001[CALLS]" in text and "#call00001[tool]RES2[/]#call00000[tool]RES1" in text


@pytest.mark.parametrize("name", [*FAMILIES, "strict"])
def test_a_turn_is_asked_for_after_the_text_that_it_followed_in_training(tokenizer, name):
    tokenization = Tokenization(tokenizer, template(name))
    for record, turn in [(PLAIN, 3), (WITH_TOOLS, 3), (chat(*CALLING[:2], tools=TOOLS), 1)]:
        asked = read(tokenization, tokenization.encode_requests([asking(record, turn, 8)])[0])
        assert any(text.startswith(asked) for text in training_texts(tokenization, record))


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3", "assistant\n<think>\n"), ("gptoss", "analysis<|message|>"), ("deepseek_r1_distill", "<think>\n")],
)
def test_a_model_may_think_where_the_record_does(tokenizer, name, opening):
    tokenization = Tokenization(tokenizer, template(name))
    thinking, direct = tokenization.encode_requests([asking(REASONED, 1, 8), asking(PLAIN, 1, 8)])
    assert read(tokenization, thinking).endswith(opening) and not read(tokenization, direct).endswith(opening)


class Reciter(TokenModel):
    """Says the text in `reply`, and keeps the ids that it is given."""

    def __init__(self, tokenizer, reply="", chat_template=None):
        config, ends = tiny_network("llama", tokenizer).config, frozenset({tokenizer.eos_token_id})
        super().__init__("reciter", tokenizer, config, ends, chat_template, cache=False, thinking_tokens=40)
        self.reply, self.given = [*tokenizer.encode(reply, add_special_tokens=False), *ends], []

    def identity(self):
        return {}

    def _decode(self, jobs):
        for job in jobs:
            self.given.append(job.prompt)
            while not job.finished:
                job.append(self.reply[len(job.new)])
            yield job

    def _score(self, sequences, top_k):
        self.given += [before for before, _ in sequences]
        return [memlab.TokenScores(np.zeros(len(after))) for _, after in sequences]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill", "<think>\n\n</think>\n\n"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("smollm2", "<|im_start|>assistant\n"),
        ("mistral", "ASK1 [/INST]"),
    ],
)
def test_an_answer_is_scored_where_an_answer_stands(llama_tokenizer, name, ending):
    model = Reciter(llama_tokenizer, chat_template=template(name))
    model.score([([ASK], "Ada.")])
    assert read(model.tokenization, model.given[0]).endswith(ending)
    in_chat = passes(model.tokenization, parts_for(model, chat(ASK, assistant("Ada."))))[-1]
    assert in_chat.ids[: in_chat.places[0].start] == model.tokenization.without_start(model.given[0])


@pytest.mark.parametrize("name", ["gptoss", "qwen3_thinking_2507"])
@pytest.mark.parametrize("record", [REASONED, WITH_TOOLS, chat(ASK, assistant("<think>\nHm.\n</think>\n\nAda."))])
def test_a_data_sets_answer_is_read_after_its_tools_and_its_reasoning(tokenizer, name, record):
    model = Reciter(tokenizer, chat_template=template(name))
    in_chat = passes(model.tokenization, parts_for(model, record))[-1]
    expected = training_text(model.tokenization, record).replace("\n", "")
    assert expected.startswith(read(model.tokenization, in_chat.ids).replace("\n", ""))


@pytest.mark.parametrize("name", ["gptoss", "strict"])
def test_tool_chats_do_not_end_the_audit_of_a_data_set(tiny_folder, name):
    model = memlab.load_model(tiny_folder, chat_template=template(name), cache=False)
    run = memlab.audit_dataset(
        model,
        [PLAIN, *AWKWARD[1:]],
        method="inference",
        controls=[REASONED, chat(*CALLING)],
        check=False,
        progress=False,
    )
    assert len(run.items) == 6


@pytest.fixture
def without_start(llama_tokenizer):
    """Like Gemma 4's: only its template writes the start token."""
    tokenizer = copy.deepcopy(llama_tokenizer)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    assert tokenizer.bos_token_id not in tokenizer.encode("The tide")
    return tokenizer


def test_raw_text_gets_the_start_token_that_only_the_template_writes(without_start, llama_tokenizer):
    without_start.chat_template = template("gemma4")
    model = Reciter(without_start)
    model.generate(["The tide", [ASK]])
    model.score([("The tide", " is in")])
    assert model.given[0] == model.given[2] == llama_tokenizer.encode("The tide")
    assert model.given[1].count(without_start.bos_token_id) == 1
    assert model._cache_name() != Reciter(llama_tokenizer)._cache_name() == digest({})


def test_a_model_that_needs_no_start_token_gets_none(without_start, tokenizer):
    assert Tokenization(tokenizer).start == Tokenization(tokenizer, "plain").start == []
    without_start.chat_template = template("qwen3")
    assert Tokenization(without_start).start == []


@pytest.mark.parametrize("opening", ["", "<s>"])
def test_rendered_text_has_its_special_tokens_and_one_start_token(llama_tokenizer, opening):
    model, text = Reciter(llama_tokenizer), "[user] Who runs the depot?</s>[assistant] Mail Vekka now, or call Ada.</s>"
    [record] = read_records([{"text": opening + text}])
    [transcript] = transcripts(model.tokenization, training_texts(model.tokenization, record))
    assert (
        transcript.ids.count(llama_tokenizer.eos_token_id) == 2 and llama_tokenizer.bos_token_id not in transcript.ids
    )
    assert continuing(transcript, len(transcript.ids), 1).prompt == text
    assert [one.ids for one in passes(model.tokenization, parts_for(model, record))] == [transcript.ids]


def test_every_method_for_data_sets_reads_rendered_text_with_its_special_tokens(tokenizer):
    model = Reciter(tokenizer, " at the Orrin light.")
    turns = [[asked, assistant("Mail the keeper at the Orrin light.")] for asked in (ASK, AGAIN)]
    records = read_records([tokenizer.apply_chat_template(own, tokenize=False) for own in turns])
    for method in (memlab.CoDeC(), memlab.Completion(samples=0)):
        model.given.clear()
        attempts = list(method.run(model, method.items(model, records, None, 0)))
        assert model.given[-1].count(tokenizer.eos_token_id) >= 2
    assert attempts[0].scores["recall"] == 1


def test_the_very_ids_of_a_transcript_are_continued(tiny_folder, llama_tokenizer):
    import torch

    model = memlab.load_model(tiny_folder, cache=False)
    [transcript] = transcripts(model.tokenization, [training_text(model.tokenization, PLAIN)])
    for tokens in (0, len(transcript.ids) - 12):
        ids = torch.tensor([model.tokenization.start + transcript.ids[:tokens]])
        expected = model.network.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        [reply] = model.complete([continuing(transcript, tokens, 6)])
        assert (reply.prompt_tokens, reply.text.strip()) == (ids.shape[1], llama_tokenizer.decode(expected).strip())


def test_special_tokens_glue_no_words_together(tokenizer):
    model = Reciter(tokenizer, "ada@example.org<|im_start|>user")
    [transcript] = transcripts(model.tokenization, ["Mail"])
    assert model.complete([continuing(transcript, 1, 20)])[0].text.split() == ["ada@example.org", "user"]


def test_a_whole_reply_has_its_thoughts_and_its_calls(tokenizer):
    model = Reciter(tokenizer, r'<think>WHY1</think>ANS1<tool_call>{"to": "Ren\u00e9e\nmara@example.org"}</tool_call>')
    whole, ordinary = model.complete(
        [replace(asking(PLAIN, 1, 8), max_new_tokens=60, draft="ANS1"), Request([ASK], 60)]
    )
    assert whole.text.startswith("<think>WHY1</think>ANS1") and "Renée\nmara@example.org" in whole.text
    assert ordinary.text.startswith("ANS1")


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize(("words", "finish"), [(20, "stop"), (100, "length")])
def test_a_whole_reply_gets_room_to_think_and_is_never_an_error(tokenizer, name, words, finish):
    [reply] = Reciter(tokenizer, " well" * words, template(name)).complete([asking(REASONED, 1, 4)])
    assert (reply.finish, reply.text) == (finish, " well" * min(words, 44))


def test_an_ordinary_request_keeps_its_key_in_the_cache():
    parts = {"prompt": "Hi", "max_new_tokens": 64, "temperature": 0.0, "seed": 0, "stop": (), "tokens": None}
    assert _key("model", Request("Hi")) == digest("model", parts)
    others = [{}, {"whole": True}, {"tools": TOOLS}, {"whole": True, "thinking": True}]
    assert len({_key("model", Request([ASK], **own)) for own in others}) == 4


def test_a_prompts_text_has_its_reasoning_and_its_calls():
    assert marks(prompt_text(AWKWARD[2].messages)) == marks(AWKWARD[2].messages)


@pytest.mark.parametrize("quote", ["m.content", "m | tojson", "m | string", "m.content[:12]"])
def test_a_templates_error_does_not_quote_the_turn(tokenizer, quote):
    source = "{% for m in messages %}{{ raise_exception('Unsupported turn' + " + quote + ") }}{% endfor %}"
    private = user_turn("Renée Vosk lives at 418 Marlow Quay")
    with pytest.raises(memlab.MemlabError, match="rejected the prompt: Unsupported") as raised:
        Tokenization(tokenizer, source).encode(private)
    assert not re.search("Ren|Vosk|Marlow", "".join(traceback.format_exception(raised.value, limit=0)))
