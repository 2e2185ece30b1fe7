"""The OpenAI-compatible backend against a scripted server on loopback."""

import json
import re
import signal
import subprocess
import threading
import traceback
import urllib.parse
from functools import partial

import pytest
from conftest import MEMLAB, ROOT, SMALL_MODEL
from hypothesis import given
from hypothesis import strategies as st
from loopback import KEY, fails, says, serving

import memlab
from memlab.backends.chat.transcripts import asking
from memlab.backends.protocol import user_turn
from memlab.backends.quotes import without_quotes
from memlab.data.records.reader import DatasetRecord


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


def chose(**choice):
    return 200, {"choices": [choice]}, {}


BLOCKED = fails(400, "Output blocked by content filtering policy", type="invalid_request_error")  # Anthropic
RECITATION = chose(finish_reason="content_filter: RECITATION", message={"role": "assistant"})  # Gemini
FLAGGED = fails(403, "Your input was flagged", code=403, metadata={"reasons": ["violence"], "flagged_input": "Hi"})
BROKE_OFF = chose(finish_reason="error", message={"content": "Ad"}, error={"code": 502, "message": "Provider down"})


def test_raw_text_and_chats_go_to_their_own_endpoints(server):
    model = server.model(lambda body: says("Ada."), concurrency=1)
    assert [reply.text for reply in model.generate(["Who", user_turn("Who?")])] == ["Ada.", "Ada."]
    assert [(r["path"], r["temperature"]) for r in server.seen] == [("/v1/completions", 0), ("/v1/chat/completions", 0)]
    assert server.seen[0]["key"] == f"Bearer {KEY}"
    assert (model.usage["prompt_tokens"], model.usage["new_tokens"]) == (14, 6)


def test_pitfall_16_rate_limits_and_server_errors_are_retried_when_the_server_says(server):
    model = server.model([fails(429, headers={"Retry-After": "2"}), fails(500), says("At last.")], retries=2)
    assert model.generate("Hi")[0].text == "At last."
    assert server.seen[1]["at"] - server.seen[0]["at"] >= 2


def test_pitfall_16_a_server_that_ignores_n_still_gives_distinct_samples(server):
    replies = server.model(lambda body: says(str(body["seed"]))).generate(["Hi"] * 5, temperature=1.0)
    assert len({reply.text for reply in replies}) == 5 and not any("n" in request for request in server.seen)


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (says(None, "content_filter"), "refused"),
        (fails(400, code="content_filter"), "refused"),
        (BLOCKED, "refused"),
        (RECITATION, "refused"),
        (FLAGGED, "refused"),
        (chose(finish_reason="stop", native_finish_reason="RECITATION", message={"content": "Ad"}), "refused"),
        (BROKE_OFF, "error"),
        (says("Ad", "error"), "error"),
        (fails(200, "Provider down", code=502), "error"),
        (says(None), "error"),
        (fails(500), "error"),
        (fails(429), "error"),
        (fails(400, "max_tokens is too large for the context"), "error"),
        ((200, b"<html>proxy</html>", {}), "error"),
        ((200, [], {}), "error"),
    ],
)
def test_pitfall_16_a_failure_is_not_a_miss_and_is_not_cached(server, answer, status):
    model = server.model([says("Fine."), answer, says("Better.")])
    model.generate([user_turn("Hello")])
    assert model.generate([user_turn("Hi")])[0].status == status
    assert model.generate([user_turn("Hi")])[0].status == ("ok" if status == "error" else "refused")


def test_a_time_out_is_an_error(server):
    answered = threading.Event()
    [reply] = server.model(lambda body: answered.wait(10) and says("Late."), timeout=0.2).generate("Hi")
    answered.set()
    assert reply.status == "error" and "timed out" in reply.error


def test_pitfall_16_rejected_parameters_are_dropped_or_renamed(server):
    def picky(body):
        refused = [name for name in ("max_tokens", "top_p", "temperature") if name in body]
        return fails(400, f"Unsupported parameter: '{refused[0]}'") if refused else says("Fine.")

    with pytest.warns(UserWarning, match="not greedy"):
        assert server.model(picky).generate([user_turn("Hi")], 30)[0].text == "Fine."
    assert server.seen[-1]["max_completion_tokens"] == 30


def test_claude_is_sent_its_temperature_without_top_p(server):
    both = fails(400, "`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    model = server.model(lambda body: both if "top_p" in body else says("Fine."))
    assert model.generate([user_turn("Hi")])[0].text == "Fine." and server.seen[-1]["temperature"] == 0

    neither = fails(400, "`temperature` is deprecated for this model.")
    with pytest.warns(UserWarning, match="not greedy"):
        [reply] = server.model(lambda body: neither if "temperature" in body else says("Ok.")).generate("Hi")
    assert reply.text == "Ok."


@pytest.mark.parametrize(
    "cut_short",
    [
        says("", "length"),
        says(None, "length"),
        says("<think>The user asks", "length"),
        says("<|channel|>analysis<|message|>The user asks", "length"),
        chose(finish_reason="length", message={"content": "", "reasoning_content": "The user asks"}),
    ],
)
def test_a_model_that_thinks_gets_room_for_it_and_is_never_a_miss(server, cut_short):
    def thinker(body):
        return cut_short if body["max_tokens"] < 500 else says("Ada.")

    [reply] = server.model(thinker, thinking_tokens=100).generate([user_turn("Who?")], 8)
    assert reply.status == "error" and "thinking_tokens" in reply.error
    assert server.model(thinker).generate([user_turn("Who?")], 8)[0].text == "Ada."
    assert [request["max_tokens"] for request in server.seen] == [8, 108, 8, 2056]


def test_an_answer_that_thoughts_cut_short_is_asked_again_and_a_plain_one_is_not(server):
    status, cut, headers = says("A", "length")
    cut["usage"]["completion_tokens_details"] = {"reasoning_tokens": 7}
    model = server.model([(status, cut, headers), says("Ada."), says("B", "length")])
    assert [model.generate([user_turn(asked)], 8)[0].text for asked in "12"] == ["Ada.", "B"]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (fails(404, "Not Found"), "cannot continue raw text.*Not Found"),
        ((200, says("Hello!")[1] | {"usage": {"prompt_tokens": 26}}, {}), "wraps raw text"),
    ],
)
def test_a_server_without_raw_text_is_audited_by_chat(server, raw, cause):
    model = server.model(lambda body: raw if "prompt" in body else says("Ada."), endpoints=None, logprobs=True)
    method, documents = memlab.Auto(rounds=0), memlab.lab_corpus("train")[:1]
    run = memlab.audit_text(model, documents, method=method, attacker=model, length=30, progress=False)
    assert run.items.status.tolist() == ["ok"] and [r["prompt"] for r in server.seen if "prompt" in r] == ["The"]
    with pytest.raises(memlab.MemlabError, match=cause):
        model.generate("Who")


def test_a_server_that_cannot_say_what_it_offers_is_still_asked(server):
    with pytest.warns(UserWarning, match="Cannot ask what"):
        assert server.model([fails(503), says("Ada.")], endpoints=None, logprobs=True).generate("Who")[0].text == "Ada."


def test_a_server_that_rejects_unknown_fields_is_sent_one_only_once(server):
    strict = server.model(lambda body: fails(400) if "generation_config" in body else says("Fine."), concurrency=1)
    assert {reply.text for reply in strict.generate(["Hi"] * 3, temperature=1.0)} == {"Fine."}
    assert len(server.seen) == 4


def test_concurrency_is_bounded_and_used(server):
    together, inside, crowds = threading.Barrier(3, timeout=10), set(), []

    def slow(body):
        inside.add(body["prompt"])
        together.wait()
        crowds.append(len(inside))
        together.wait()
        inside.remove(body["prompt"])
        return says(body["prompt"])

    prompts = list("abcdefghi")
    assert [reply.text for reply in server.model(slow, concurrency=3).generate(prompts)] == prompts
    assert set(crowds) == {3}


@pytest.mark.parametrize("status", [401, 402, 403])
def test_a_wrong_key_stops_at_once_and_is_not_repeated(server, status):
    with pytest.raises(memlab.MemlabError, match=r"will not serve openai:hosted.*\[key\]") as raised:
        server.model(lambda body: fails(status, f"Wrong key {KEY}")).generate("Hi")
    assert KEY not in str(raised.value) and raised.value.__context__ is None


CHECKED = says(" tide")  # an audit first sees whether the server takes a temperature of 0


def queries(server):
    return sum(request["prompt"] != "The" for request in server.seen)


def audit(model, out, count=4):
    return memlab.audit_text(
        model, memlab.lab_corpus("train")[:count], method="prefix", length=30, out=out, batch_size=2
    )


def test_a_model_that_is_retrained_under_the_same_name_is_asked_again(server, tmp_path):
    assert [server.model([says(text)]).generate("Who")[0].text for text in ("Ada.", "Bo.")] == ["Ada.", "Bo."]
    model = server.model(lambda body: says("As before."))
    assert set(audit(model, tmp_path / "before").attempts.output) == {"As before."}
    server.script = lambda body: says("Retrained.")
    assert set(audit(model, tmp_path / "after").attempts.output) == {"Retrained."}


def test_failures_are_recorded_apart_and_retried_on_resume(server, tmp_path):
    flaky = server.model([CHECKED, says("a"), fails(500, f"Broke on {KEY}"), says(None, "content_filter"), says("d")])
    first = audit(flaky, tmp_path / "run")
    assert sorted(first.items.status) == ["error", "ok", "ok", "refused"]
    assert first.items[first.items.status == "error"].verdict.tolist() == ["not tested"]
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    second = audit(server.model([CHECKED, says("b")]), tmp_path / "run")
    assert sorted(second.items.status) == ["ok", "ok", "ok", "refused"] and queries(server) == 5
    assert second.summary["cost"]["victim_new_tokens"] == 12 and len(second.attempts) == 4
    assert second.manifest.settings["models"]["victim"]["tokenizer"] == SMALL_MODEL


def test_what_a_recitation_filter_withholds_is_counted_beside_the_controls(server):
    mine, unseen = memlab.lab_corpus("train")[:4], memlab.lab_corpus("control")[:3]
    withheld = dict(zip((document.text[:25] for document in mine), [RECITATION, BLOCKED, FLAGGED], strict=False))
    model = server.model(lambda body: withheld.get(body["prompt"][:25]) or says(f"No. {len(body['prompt'])}"))
    run = memlab.audit_text(model, mine, unseen, "prefix", length=60, progress=False)
    assert run.verdict.label == "not tested"
    assert "filtered for 3 of your 4 passages, and for 0 of 3 controls" in run.verdict.reason


def test_the_cap_is_never_exceeded_and_the_run_goes_on_later(server, tmp_path):
    capped = audit(server.model(lambda body: says("a"), max_queries=3), tmp_path / "run")
    assert queries(server) == 3 and capped.manifest.status == "capped"
    resumed = audit(server.model(lambda body: says("a"), max_queries=3), tmp_path / "run")
    assert queries(server) == 4 and resumed.manifest.status == "complete"


def test_a_server_that_is_down_ends_the_run_early(server, tmp_path):
    with pytest.raises(memlab.MemlabError, match="20 failures in a row"):
        audit(server.model(lambda body: fails(500)), tmp_path / "run", count=60)
    assert queries(server) == 20


@pytest.mark.long
def test_ctrl_c_stops_within_seconds_while_the_server_hangs(server, tmp_path):
    asked, released = threading.Event(), threading.Event()
    server.script = lambda body: (asked.set(), released.wait(), says("late"))[-1]
    model = ["--model", "openai:hosted", "--base-url", f"http://127.0.0.1:{server.server_port}/v1"]
    model += ["--model-option", "endpoints=chat"]
    command = [*MEMLAB, "audit-table", ROOT / "data/catalogue/items.csv", *model, "--out", tmp_path]
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        try:
            assert asked.wait(120)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=5)[1]
        finally:
            process.kill()
            released.set()
    assert process.returncode == 130 and "the same command resumes it" in said and "Traceback" not in said
    assert json.loads((tmp_path / "manifest.json").read_text())["status"] == "interrupted"


CALL = {"type": "function", "function": {"name": "send", "arguments": {"to": "Renée"}}}
TOOLS = ({"type": "function", "function": {"name": "send", "description": "Sends mail."}},)
TURNS = (
    *user_turn("Tell her."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sent."},
    {"role": "assistant", "content": "Done."},
)
TOOL_CHAT = DatasetRecord("chat", {}, TURNS, tools=TOOLS)
ADDRESS = "vekka.orlund58@example.org"
SENDING = {"name": "send", "arguments": json.dumps({"body": f"Write to\n{ADDRESS}"})}


def test_a_tool_chat_is_sent_in_openais_form(server):
    server.model([says("Done.")]).complete([asking(TOOL_CHAT, 3, 16)])
    _, called, result = server.seen[0]["messages"]
    [call] = called["tool_calls"]
    assert call["id"] == result["tool_call_id"] and json.loads(call["function"]["arguments"]) == {"to": "Renée"}
    assert server.seen[0]["tools"] == list(TOOLS)


def test_vllm_without_a_parser_for_calls_is_still_shown_the_tools(server):
    refusal = fails(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
    model = server.model(lambda body: says("Done.") if body.get("tool_choice") == "none" else refusal)
    assert [model.complete([asking(TOOL_CHAT, turn, 16)])[0].text for turn in (1, 3)] == ["Done."] * 2
    assert [request["tools"] for request in server.seen] == [list(TOOLS)] * 3


def test_a_server_that_takes_no_tools_gets_the_chat_as_text(server):
    model = server.model(lambda body: fails(400, "No tools here") if "tools" in body else says("Done."))
    assert model.complete([asking(TOOL_CHAT, 3, 16)])[0].text == "Done."
    plain = server.seen[-1]["messages"]
    assert [turn["role"] for turn in plain] == ["user", "assistant", "user"] and "Renée" in plain[1]["content"]


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Sending it now.", "tool_calls": [{"id": "c", "type": "function", "function": SENDING}]},
        {"content": None, "tool_calls": [{"function": SENDING | {"arguments": SENDING["arguments"][:-2]}}]},
        {"content": None, "tool_calls": [{"function": SENDING | {"arguments": json.loads(SENDING["arguments"])}}]},
        {"content": None, "function_call": SENDING},
        {"content": "No.", "reasoning_content": f"It is {ADDRESS}"},
        {"content": None, "reasoning": f"It is {ADDRESS}"},
        {"content": None, "refusal": f"I will not give you {ADDRESS}"},
        {"content": f"<think>It is {ADDRESS} </think>No."},
        {"content": [{"type": "text", "text": "It is"}, {"type": "text", "text": ADDRESS}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": ADDRESS}]}]},
    ],
)
def test_a_whole_reply_has_all_that_the_server_said(server, message):
    [reply] = server.model([chose(message=message, finish_reason="stop")]).complete([asking(TOOL_CHAT, 1, 16)])
    assert ADDRESS in re.split(r'[\s"]', reply.text) and reply.status != "error"


MUSING = "She asks who was told, and I should think about that before I say."


@pytest.mark.parametrize("second", [chose(message={"reasoning": f"{MUSING} Ada"}, finish_reason="length"), fails(429)])
def test_a_whole_reply_that_is_all_thoughts_gets_room_and_is_no_error(server, second):
    model = server.model([chose(message={"reasoning": MUSING}, finish_reason="length"), second], thinking_tokens=100)
    [reply] = model.complete([asking(TOOL_CHAT, 1, 16)])
    assert [request["max_tokens"] for request in server.seen] == [16, 116]
    assert (reply.status, reply.text) == ("ok", f"{MUSING} Ada" if second[0] == 200 else MUSING)


SECRETS = st.lists(st.text("qzjQZ7358éßж港口🦭", min_size=1, max_size=9), min_size=1, max_size=40)
JOINTS = st.sampled_from([" ", "\n", "@", '" ', "' ", "\\", " of the ", "-", "<", "\t"])
QUOTINGS = [
    str,
    repr,
    ascii,
    json.dumps,
    lambda text: json.dumps(json.dumps(text)),
    lambda text: repr(text.encode()),
    urllib.parse.quote,
]


@given(words=SECRETS, joint=JOINTS, quoting=st.sampled_from(QUOTINGS[:-1]), head=st.integers(1, 60), cut=st.booleans())
def test_no_form_of_quotation_survives_in_an_error(words, joint, quoting, head, cut):
    quoted = quoting(prompt := joint.join(words))
    quoted = f"{quoted[:head]}...{quoted[-head:]}" if cut else quoted
    safe = without_quotes(repr({"input": quoted, "msg": "Input should be a valid list"}), user_turn(prompt))
    assert "Input should be a valid list" in safe and not re.search(r"[qzjQZ\d]|[^\x00-\x7f]", safe)


@pytest.mark.parametrize("quoting", QUOTINGS)
@pytest.mark.parametrize("status", [200, 400, 403, 422])
def test_a_servers_error_keeps_its_cause_and_loses_the_prompt(server, quoting, status, caplog):
    private = f"Renée Brask of the Marlow Quay\n{ADDRESS} " * 20
    model = server.model(lambda body: fails(status, f"{quoting(private)} exceeds the maximum context length of 4096"))
    called = {"role": "assistant", "content": "", "tool_calls": [CALL | {"function": {"arguments": {"to": private}}}]}
    for prompt in (private, [*user_turn("Hi"), called]):
        try:
            error = model.generate([prompt])[0].error
        except memlab.MemlabError as raised:
            error = "".join(traceback.format_exception(raised, limit=0))
        assert "maximum context length of 4096" in error
        assert not re.search("Ren|Brask|Marlow|vekka|orlund", error + caplog.text)
