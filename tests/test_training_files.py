"""Every text of a fine-tuning file is read, in each provider's spelling, and what is not read is named."""

import json
from dataclasses import asdict

import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import memlab
from memlab import DatasetRecord
from memlab.backends.tokenization import Tokenization
from memlab.data.records.canaries import CANARY_FIELDS
from memlab.data.records.reader import chat_parts, plain_parts
from memlab.data.records.record import said
from memlab.lab.training_data import read_training_data

RULES, ASK, THOUGHT, SENDING, DONE = "Be brief.", "Send the bill.", "She is the buyer.", "Sending.", "It is sent."
TO, RESULT = {"to": "odile@example.org"}, {"note": "Copy:\nmara@example.org"}
ABOUT, PARAMETERS = {"name": "send", "description": "Mails desk@example.org."}, {"type": "object"}
SCHEMA = ABOUT | {"parameters": PARAMETERS}
TOOL = {"type": "function", "function": SCHEMA}
FUNCTION, CALL = {"name": "send", "arguments": json.dumps(TO)}, {"name": "send", "arguments": TO}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def typed(kind, value, key="text"):
    return {"type": kind, key: value}


def shared(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def openai(calling, result, **columns):
    return {"messages": [turn("system", RULES), turn("user", ASK), calling, result, turn("assistant", DONE)], **columns}


CHAT = openai(
    turn("assistant", SENDING, reasoning_content=THOUGHT, tool_calls=[{"type": "function", "function": CALL}]),
    turn("tool", json.dumps(RESULT)),
)["messages"]
SPELLINGS = {
    "openai": openai(
        turn("assistant", SENDING, reasoning=THOUGHT, weight=0, tool_calls=[{"id": "c1", "function": FUNCTION}]),
        turn("tool", json.dumps(RESULT), tool_call_id="c1"),
        tools=[TOOL],
        parallel_tool_calls=False,
    ),
    "functions": openai(
        turn("assistant", SENDING, thinking=THOUGHT, function_call=FUNCTION),
        turn("function", json.dumps(RESULT), name="send"),
        functions=[SCHEMA],
    ),
    "transformers": openai(CHAT[2], turn("tool", RESULT), tools=json.dumps([TOOL])),
    "sharegpt": {
        "system": RULES,
        "conversations": [
            shared("human", ASK),
            shared("gpt", SENDING, reasoning_content=THOUGHT, tool_calls=json.dumps([CALL])),
            shared("observation", json.dumps(RESULT)),
            shared("gpt", DONE),
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "llama-factory": {
        "messages": [
            turn(role, [typed(kind, value, "value") for kind, value in parts.items()], loss_weight=1.0)
            for role, parts in [
                ("system", {"text": RULES}),
                ("user", {"text": ASK}),
                ("assistant", {"reasoning": THOUGHT, "text": SENDING, "tool_call": json.dumps(CALL)}),
                ("tool", {"text": json.dumps(RESULT)}),
                ("assistant", {"text": DONE}),
            ]
        ],
        "tools": json.dumps([TOOL]),
    },
    "anthropic": {
        "system": [typed("text", RULES) | {"cache_control": {"type": "ephemeral"}}],
        "messages": [
            turn("user", [typed("text", ASK)]),
            turn(
                "assistant",
                [
                    typed("thinking", THOUGHT, "thinking") | {"signature": "c2lnbmVk"},
                    typed("text", SENDING),
                    {"type": "tool_use", "id": "c1", "name": "send", "input": TO},
                ],
            ),
            turn("user", [{"type": "tool_result", "tool_use_id": "c1", "content": json.dumps(RESULT)}]),
            turn("assistant", [typed("text", DONE)]),
        ],
        "tools": [ABOUT | {"input_schema": PARAMETERS}],
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": RULES}]},
        "contents": [
            {"parts": [{"text": ASK}]},
            {
                "role": "model",
                "parts": [
                    {"text": THOUGHT, "thought": True},
                    {"text": SENDING},
                    {"functionCall": {"name": "send", "args": TO}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "send", "response": RESULT}}]},
            {"role": "model", "parts": [{"text": DONE}]},
        ],
        "tools": [{"functionDeclarations": [SCHEMA]}],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": RULES}],
        "messages": [
            turn("user", [{"text": ASK}]),
            turn(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                    {"text": SENDING},
                    {"toolUse": {"toolUseId": "c1", "name": "send", "input": TO}},
                ],
            ),
            turn("user", [{"toolResult": {"toolUseId": "c1", "content": [{"json": RESULT}]}}]),
            turn("assistant", [{"text": DONE}]),
        ],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": PARAMETERS}}}]},
    },
    "responses": {
        "instructions": RULES,
        "input": [
            turn("user", [typed("input_text", ASK)], type="message"),
            {"type": "reasoning", "id": "rs_1", "summary": [typed("summary_text", THOUGHT)]},
            turn("assistant", [typed("output_text", SENDING)], type="message"),
            {"type": "function_call", "id": "fc_1", "call_id": "c1"} | FUNCTION,
            {"type": "function_call_output", "call_id": "c1", "output": json.dumps(RESULT)},
        ],
        "output": [turn("assistant", [typed("output_text", DONE)], type="message", status="completed")],
        "tools": [{"type": "function"} | SCHEMA],
    },
}
ASKED, GOOD, BAD = turn("user", ASK), turn("assistant", DONE), turn("assistant", "Ask uma@example.net.")
PAIRS = {
    "texts": {"prompt": ASK, "chosen": DONE, "rejected": BAD["content"]},
    "turns": {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "twice": {"prompt": ASK, "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "thrice": {"prompt": ASK, "messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "alpaca": {"instruction": ASK, "input": "", "chosen": DONE, "rejected": BAD["content"]},
    "orca": {"system": "", "question": ASK, "chosen": DONE, "rejected": BAD["content"]},
    "sharegpt": {
        "conversations": [shared("human", ASK)],
        "chosen": shared("gpt", DONE),
        "rejected": shared("gpt", BAD["content"]),
    },
    "openai": {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "llama-factory": {"chosen_messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
}
OTHERS = {
    "implicit texts": {"chosen": f"{ASK} {DONE}", "rejected": f"{ASK} No."},
    "kto": {"prompt": [ASKED], "completion": [GOOD], "label": False},
    "history": {"instruction": "And then?", "input": "", "output": "Nothing.", "history": [[ASK, DONE]]},
    "steps": {"prompt": ASK, "completions": [SENDING, DONE], "labels": [True, False]},
    "rendered": {"text": f"<|im_start|>user\n{ASK}<|im_end|>\n<|im_start|>assistant\n{DONE}<|im_end|>\n"},
    "reply beside": {"messages": [ASKED], "response": DONE},
    "bare": {"conversations": [ASK, DONE]},
    "unanswered": {"messages": [turn("user", f"{ASK} {DONE}")]},
    "prompt only": {"prompt": [turn("user", f"{ASK} {DONE}")]},
}
EVERY_FORM = SPELLINGS | OTHERS | {f"pair {name}": pair for name, pair in PAIRS.items()}


def without_labels(messages):
    def bare(own):
        return {key: value for key, value in own.items() if key not in ("id", "tool_call_id", "name")}

    return [
        bare(own) | ({"tool_calls": [*map(bare, own["tool_calls"])]} if "tool_calls" in own else {}) for own in messages
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_chat_with_tools_gives_the_same_messages(name):
    [record] = records = memlab.read_records([SPELLINGS[name]])
    assert without_labels(record.messages) == CHAT and record.tools == (TOOL,) and not records.notes
    assert record.messages[2]["tool_calls"][0].get("id") == record.messages[3].get("tool_call_id")
    assert said(record.messages[2]).splitlines() == [THOUGHT, SENDING, "send", TO["to"]]
    assert "Copy:\nmara@example.org" in record.text and ABOUT["description"] in record.text
    for parts in (plain_parts(record), chat_parts(record)):
        assert any(THOUGHT in part.text and TO["to"] in part.text for part in parts)


@pytest.mark.parametrize("name", ["anthropic", "gemini", "bedrock", "llama-factory"])
def test_the_keys_that_arrow_fills_in_are_no_part_of_a_chat(tmp_path, name):
    (dataset := Dataset.from_list([SPELLINGS[name]])).to_parquet(path := tmp_path / "chats.parquet")
    assert memlab.read_records(path) == memlab.read_records(dataset) == memlab.read_records([SPELLINGS[name]])


@pytest.mark.parametrize("name", EVERY_FORM)
def test_a_record_is_read_whole_from_a_sheet_and_comes_back_from_a_run_folder(tmp_path, name):
    pd.DataFrame([EVERY_FORM[name]]).to_csv(path := tmp_path / "train.csv", index=False)
    [record] = records = memlab.read_records(path)
    assert ASK in record.text and DONE in record.text
    if name != "steps":  # a cell that lists texts is kept as one text
        assert [record] == memlab.read_records([EVERY_FORM[name]]) and not records.notes
    assert DatasetRecord.stored(json.loads(json.dumps(asdict(record)))) == record


def test_an_older_stored_record_opens():
    assert DatasetRecord.stored({"id": "a", "fields": {}, "messages": [ASKED], "extras": {}}) == DatasetRecord(
        "a", {}, (ASKED,)
    )


@pytest.mark.parametrize("name", PAIRS)
def test_a_preference_pair_has_both_sides_and_is_scored_on_the_chosen_one(name):
    [record] = memlab.read_records([PAIRS[name]])
    assert (record.messages, record.rejected) == ((ASKED, GOOD), (ASKED, BAD))
    for version, reply in zip(record.versions, (GOOD, BAD), strict=True):
        assert version.text == "".join(part.text for part in plain_parts(version)) == f"{ASK}\n\n{reply['content']}"
    assert [part.text for part in chat_parts(record)] == [DONE]


def test_a_pair_of_whole_texts_stays_plain_text():
    [record] = memlab.read_records([pair := OTHERS["implicit texts"]])
    assert [(version.text, version.messages) for version in record.versions] == [(text, ()) for text in pair.values()]


def test_a_sharegpt_call_is_a_call_if_it_parses_and_words_if_not():
    turns = [shared("function_call", value) for value in (json.dumps([CALL, CALL]), "send(to=odile)")]
    calls, words = memlab.read_records([{"conversations": turns}])[0].messages
    assert calls == turn("assistant", "", tool_calls=CHAT[2]["tool_calls"] * 2) and words["content"] == "send(to=odile)"


def test_the_words_of_an_unknown_speaker_are_read():
    records = memlab.read_records([{"messages": [turn("Odile", ASK), GOOD]}])
    assert records[0].messages == (ASKED, GOOD) and "an unknown role" in records.notes[0]


def test_what_is_not_read_is_counted_and_named():
    parts = [typed("text", ASK), typed("image_url", {"url": "x.png"}, "image_url"), {"inlineData": {"data": "AAAA"}}]
    chat = {
        "messages": [turn("user", parts, name="Odile"), GOOD],
        "comment": "Rang twice.",
        "score": 3,
        "tools": None,
        "prompt_id": 7,
    }
    patient = {"instruction": ASK, "output": DONE, "history": "Asthma since May."}
    instances = {"instruction": ASK, "instances": [{"output": DONE}, {"output": "It is late."}]}
    records = memlab.read_records([chat, chat, patient, instances, {"messages": [ASKED], "tools": "Use the mail."}])
    twice = [
        "parts of the type 'image_url'",
        "parts of the type 'inlineData'",
        "key 'name' of a turn",
        "column 'comment'",
    ]
    once = ["column 'history'", "column 'instances'", "tools that have no schema"]
    assert records.unread == dict.fromkeys(twice, 2) | dict.fromkeys(once, 1)
    assert all(what in records.notes[0] for what in records.unread)


def test_a_plain_record_keeps_its_id_and_what_is_scored_though_its_escapes_are_undone():
    [record] = memlab.read_records([{"question": ASK, "answer": json.dumps(RESULT)}])
    assert record.id == "record-6905babdc83d" and "\nmara@" in record.text
    assert record.written == "".join(part.text for part in plain_parts(record)) == f"{ASK}\n\n{json.dumps(RESULT)}"


@settings(max_examples=60)
@given(
    before=st.text(st.characters(codec="utf-8", exclude_characters="{")), depth=st.integers(1, 3), ascii=st.booleans()
)
def test_no_escape_lends_a_letter_to_a_value(before, depth, ascii):
    text = value = f"x{before}\nmara@example.org"
    for _ in range(depth):
        text = json.dumps({"note": [text]}, ensure_ascii=ascii)
    call = {"function": {"name": "send", "arguments": {"body": text}}}
    assert value in said(turn("tool", text)) and value in said(turn("assistant", "", tool_calls=[call]))
    assert said(turn("user", value)) == value


KEYS = (
    "role from content value text parts type name function arguments input tool_calls reasoning toolUse toolResult json"
)
WORDS = "user assistant tool function_call text tool_use tool_result reasoning function_call_output image \ud83e [1] {}"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", *WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)


def changed(value, draw):
    """`value` with one thing somewhere inside it replaced."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 5))):
        return draw(VALUES)
    at, copy = draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value))))), value.copy()
    copy[at] = changed(value[at], draw)
    return copy


@settings(max_examples=200)
@given(name=st.sampled_from(list(EVERY_FORM)), data=st.data())
def test_a_malformed_chat_is_read_as_sound_messages_or_skipped(name, data):
    records = memlab.read_records(["A good one.", changed(EVERY_FORM[name], data.draw)])
    assert len(records) + len(records.skipped) == 2
    for version in records[-1].versions:
        assert all(isinstance(own["content"], str) for own in version.messages)
        assert (version.text + version.written).encode() is not None
        assert DatasetRecord.stored(json.loads(json.dumps(asdict(version)))) == version


@pytest.mark.parametrize("name", EVERY_FORM)
def test_canaries_take_the_form_of_any_file(tmp_path, name):
    files = memlab.add_canaries([form := EVERY_FORM[name]], tmp_path, times=(1,), each=1)
    rows = [json.loads(line) for line in files.train.read_text().splitlines()]
    [added, *more] = [row for row in rows if row != form]
    assert len(rows) == 2 + len(more) and added.keys() == form.keys() and added.get("label", True)
    assert all(type(added[column]) is type(value) for column, value in form.items() if added[column] is not None)
    canary = memlab.read_records(files.canaries, extras=CANARY_FIELDS)[0]
    chosen, *rejected = canary.versions
    assert canary.extras["canary"] in chosen.text and chosen.text.count("locker") == 1
    assert len(rejected) == ("pair" in name or name == "implicit texts")
    assert all("locker" in own.text and canary.extras["canary"] not in own.text for own in rejected)


WITH_TOOLS = """{{ tools | tojson }}{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.reasoning_content }} {{ turn.content }}{% for call in turn.tool_calls %}<call>{{ call.function | tojson }}
{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.mark.parametrize("template", [None, WITH_TOOLS], ids=["drops calls", "writes calls"])
def test_calls_and_reasoning_are_planted_whatever_the_template_makes_of_them(template):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = template or tokenizer.chat_template
    data = read_training_data([SPELLINGS["openai"]], Tokenization(tokenizer))
    [name], examples = data.texts, data.examples(list(data.texts))
    checked = " ".join(tokenizer.decode([own.ids[at] for at in own.checked[name]]) for own in examples)
    assert all(text in checked for text in (THOUGHT, SENDING, TO["to"], DONE)) and ASK not in checked
    assert template is None or "<call>" in tokenizer.decode(examples[0].ids)
