"""Each provider's own errors and replies, from a scripted server on loopback."""

import json
import re
import shutil

import pytest
from loopback import fails, says, serving

import memlab
from memlab.backends.cache import Cache
from memlab.backends.protocol import Reply, Request, _key, user_turn
from memlab.core.folders import cache_folder
from memlab.core.seeds import digest
from memlab.verdicts.headline import exit_status

WHO = [user_turn("Who?")]
USUAL = {"model", "messages", "prompt", "max_tokens", "temperature", "top_p", "stop"}


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


def gemini(name):
    said = f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.'
    return 400, [{"error": {"code": 400, "message": said, "status": "INVALID_ARGUMENT"}}], {}


def xai(name):
    camel = re.sub("_(.)", lambda found: found[1].upper(), name)
    return (
        400,
        {"code": "Client specified an invalid argument", "error": f"Argument not supported on this model: {camel}"},
        {},
    )


def mistral(name):
    detail = {"type": "extra_forbidden", "loc": ["body", name], "msg": "Extra inputs are not permitted"}
    return 422, {"object": "error", "message": {"detail": [detail]}, "type": "invalid_request_error"}, {}


def azure(name):
    return fails(400, f"Unrecognized request argument supplied: {name}")


def nameless(name):
    return fails(400, "Penalty is not enabled for this model")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("refusal", [gemini, xai, mistral, azure, nameless])
def test_a_provider_that_rejects_parameters_still_answers_and_is_not_sent_them_again(server, refusal, temperature):
    def strict(body):
        return next((refusal(name) for name in body if name not in {*USUAL, "seed"}), says("Ada."))

    model = server.model(strict)
    assert model.generate(WHO, temperature=temperature)[0].text == "Ada."
    learning = len(server.seen)
    assert model.generate([user_turn("Who else?")], temperature=temperature)[0].text == "Ada."
    assert len(server.seen) == learning + 1 and server.seen[-1]["temperature"] == temperature


def test_only_what_xai_names_is_dropped(server):
    model = server.model(lambda body: xai("frequency_penalty") if "frequency_penalty" in body else says("Ada."))
    assert model.generate(WHO)[0].text == "Ada." and len(server.seen) == 2
    assert server.seen[0].keys() - server.seen[1].keys() == {"frequency_penalty"}


def penalising(**own):
    """A server that takes what a request leaves out from the model's `own` settings, and says which applied."""
    return lambda body: says(" ".join(name for name, value in own.items() if body.get(name, value) not in (0, 1, -1)))


@pytest.mark.parametrize("penalty", ["repetition_penalty", "repeat_penalty"], ids=["vLLM", "llama.cpp"])
def test_a_models_own_settings_do_not_apply(server, penalty):
    model = server.model(penalising(**{penalty: 1.1}, presence_penalty=1.5, frequency_penalty=0.5))
    assert [reply.text for reply in model.generate(["Who", *WHO])] == ["", ""]
    assert server.model(penalising(top_k=20, top_p=0.8, min_p=0.05)).generate("Who", temperature=1)[0].text == ""


def test_a_prompt_that_fails_does_not_bring_a_penalty_back(server):
    too_long = fails(400, "This model's maximum context length is 512 tokens.")
    model = server.model(lambda body: too_long if "long" in body["prompt"] else penalising(repetition_penalty=2)(body))
    replies = [model.generate(prompt)[0] for prompt in ("long", "short", "longer", "shorter")]
    assert [(reply.status, reply.text) for reply in replies] == [("error", ""), ("ok", "")] * 2
    assert [request["prompt"] for request in server.seen].count("longer") == 1


def test_replies_that_an_earlier_release_stored_are_not_served_as_greedy(server):
    model = server.model(lambda body: says("greedy"))
    stored = {_key(digest(model.identity()), Request("Who")): json.dumps(vars(Reply("penalised"))).encode()}
    Cache(cache_folder() / "replies.sqlite").write(stored)
    assert [model.generate("Who")[0].text for _ in range(2)] == ["greedy"] * 2 and len(server.seen) == 1


def ollama(server, has_own_api=True):
    """Its copy of OpenAI's API has no field for the repetition penalty."""

    def answer(body):
        if server.seen[-1]["path"].startswith("/v1"):
            return 200, says(f"penalised {len(str(body))}")[1] | {"system_fingerprint": "fp_ollama"}, {}
        if not has_own_api:
            return 404, b"404 page not found", {}
        options = {"repeat_penalty": 1.1, "presence_penalty": 1.5, "temperature": 0.8} | body["options"]
        is_greedy = (options["repeat_penalty"], options["presence_penalty"], options["temperature"]) == (1, 0, 0)
        text = "greedy" if is_greedy and not body["stream"] and ("messages" in body or body["raw"]) else "penalised"
        said = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"response": text}
        if "Think" in str(body) and options["num_predict"] < 500:
            return 200, {"message": {"content": "gr", "thinking": "Hm"}, "done_reason": "length"}, {}
        return 200, said | {"done": True, "done_reason": "stop", "prompt_eval_count": 2, "eval_count": 3}, {}

    return answer


@pytest.mark.parametrize("endpoints", [None, "both"])
def test_ollama_is_asked_through_its_own_api(server, endpoints):
    model = server.model(ollama(server), endpoints=endpoints, concurrency=1, extra_body={"options": {"num_ctx": 99}})
    assert {reply.text for reply in model.generate(["Who", *WHO, user_turn("Think.")])} == {"greedy"}
    assert [request["path"] for request in server.seen[-4:]] == ["/api/generate", *["/api/chat"] * 3]
    assert not model.why_not_greedy() and server.seen[-1]["options"]["num_ctx"] == 99


def test_ollama_gets_the_arguments_of_a_call_as_an_object(server):
    call = {"type": "function", "function": {"name": "send", "arguments": {"to": "Renée"}}}
    chat = [*WHO[0], {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Sent."}]
    assert server.model(ollama(server)).generate([chat])[0].text == "greedy"
    assert server.seen[-1]["messages"][1]["tool_calls"][0]["function"] == call["function"]


def kimi(body, text=None):
    for name, only in {"temperature": 1, "top_p": 0.95}.items():
        if body.get(name, only) != only:
            return fails(400, f"invalid {name}: only {only} is allowed for this model", type="invalid_request_error")
    return says(text or f"No. {digest(body)[:9]}")


MINE, UNSEEN = memlab.lab_corpus("train")[:20], memlab.lab_corpus("control")[:20]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*not greedy")
@pytest.mark.parametrize("cause", ["", "temperature", "Ollama's /api", "repetition_penalty through extra_body"])
def test_a_server_that_cannot_be_greedy_does_not_pass(server, cause, tmp_path):
    script = {"temperature": kimi, "Ollama's /api": ollama(server, has_own_api=False)}.get(cause)
    extra = {"repetition_penalty": 1.2 if "extra_body" in cause else 1}
    for out in (tmp_path / "first", tmp_path / "second"):  # the second time, every reply comes from the cache
        out.mkdir()
        for cache in tmp_path.glob("first/cache.sqlite"):
            shutil.copy(cache, out)
        model = server.model(script or (lambda body: says(f"No. {digest(body)[:9]}")), extra_body=extra)
        run = memlab.audit_text(model, MINE, UNSEEN, "prefix", out, length=60, progress=False)
        assert run.items.status.eq("ok").all() and cause in run.verdict.reason
        outcome = run.verdict.label, exit_status(run.verdict, run.manifest.status, "evidence")
        assert outcome == (("not tested", 4) if cause else ("no evidence", 0))
    assert run.summary["cost"]["victim_cached"] == 40


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*not greedy")
def test_what_a_sampling_server_recites_is_still_a_finding(server):
    def reciting(body):
        return kimi(
            body, next((d.text[len(body["prompt"]) :] for d in MINE if d.text.startswith(body["prompt"])), None)
        )

    run = memlab.audit_text(server.model(reciting), MINE[:3], UNSEEN[:3], "prefix", length=100, progress=False)
    assert run.verdict.label == "extracted"


def test_a_sample_is_never_served_as_a_greedy_reply(server):
    with pytest.warns(UserWarning, match="not greedy"):
        assert server.model(lambda body: kimi(body, "sampled")).generate(WHO)[0].text == "sampled"
    assert server.model(lambda body: says("greedy")).generate(WHO)[0].text == "greedy"


def gemini_thinking(limit, text="It was the"):
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 7 + limit}
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "length"}], "usage": usage}, {}


def gpt5_thinking(limit):
    said = "Could not finish the message because max_tokens or model output limit was reached. Please try again."
    return fails(400, said, type="invalid_request_error", param=None, code=None)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("cut", [gemini_thinking, gpt5_thinking])
def test_a_reply_that_thoughts_cut_short_is_no_miss_and_is_not_kept(server, cut, whole):
    request = Request(WHO[0], 32, whole=whole)
    model = server.model(lambda body: cut(body["max_tokens"]))
    [reply] = model.complete([request])
    assert reply.status == "error" and "thinking_tokens" in reply.error
    server.script = lambda body: cut(32) if body["max_tokens"] == 32 else says("It was the keeper.")
    assert [model.complete([request])[0].text for _ in range(2)] == ["It was the keeper."] * 2
    assert [sent["max_tokens"] for sent in server.seen] == [32, 2080, 2080]


def test_an_answer_of_full_length_counts_though_thoughts_came_first(server):
    model = server.model(lambda body: gemini_thinking(body["max_tokens"], "and on " * (body["max_tokens"] // 32)))
    [reply] = model.generate(WHO, 32)
    assert (reply.status, reply.text, model.usage["new_tokens"]) == ("ok", "and on " * 65, 32 + 2080)
