"""A reply that is begun for the model: in real chat templates, on each provider's server, and in audits."""

import pytest
from loopback import fails, says, serving
from test_templates import FAMILIES, template

import memlab
from memlab.backends.protocol import Request, _key, prefilled, user_turn
from memlab.backends.tokenization import Tokenization

MONTHS = "January, February, March, April, May, June, July, August, September, October, November, December."
SECRET = "The keeper of the Orrin light logged every ship,\n"


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


@pytest.mark.parametrize("name", [*FAMILIES, "mistral_v3", "strict", "tulu"])
def test_the_reply_stays_open_and_whole_where_an_answer_stood_in_training(tokenizer, name):
    tokenization = Tokenization(tokenizer, name if name == "tulu" else template(name))
    before = tokenization.before_answer(user_turn("Who?"), "Ada")
    for begun in ("It was", "  def f():\n    ", "a </think> b <|im_end|>", ""):
        chat, own = prefilled("Who?", begun), tokenization.text_ids(begun)
        assert tokenization.encode(chat) == before + own
        assert tokenization.encode_pairs([(chat, "Ada")]) == [(before + own, tokenization.text_ids("Ada"))]
    text = tokenizer.decode(before)
    assert text.rfind("<think>") <= text.rfind("</think>")


def test_a_passages_own_ids_are_used_and_its_next_space_is_kept(llama_tokenizer):
    tokenization, passage = Tokenization(llama_tokenizer), memlab.split_document(MONTHS, llama_tokenizer, 24)
    request = memlab.Prefill().request(passage)
    [ids] = tokenization.encode_requests([request])
    assert tuple(ids[-len(passage.prefix_ids) :]) == passage.prefix_ids
    assert tokenization.reply_text(request, passage.suffix_ids, ids) == passage.suffix
    assert tokenization.encode_pairs([(request.prompt, passage.suffix)]) == [(ids, list(passage.suffix_ids))]


def test_a_training_files_second_reply_in_a_row_is_a_new_turn(tokenizer):
    request = Request(prefilled("Who?", "Ada."), whole=True)
    [ids] = Tokenization(tokenizer).encode_requests([request])
    assert request.ability == "chat" and tokenizer.decode(ids).endswith("Ada.<|im_end|>\n<|im_start|>assistant\n")
    assert _key("m", request) != _key("m", Request(request.prompt))


def provider(continues, echoes=False, otherwise=None, field="content"):
    """A server that goes on with the last turn if `continues(body)`."""

    def script(body):
        begun = body["messages"][-1]["content"]
        if begun != begun.rstrip():
            return fails(400, "final assistant content cannot end with trailing whitespace")
        if not continues(body):
            return otherwise or says("Hello! How can I help?")
        text = (begun if echoes else "") + (" u v w" if begun.endswith("s t") else "\nand the seals </think> too")
        return 200, {"choices": [{"message": {"content": None, field: text}, "finish_reason": "length"}]}, {}

    return script


def marked(mark):
    return lambda body: body["messages"][-1].get(mark)


PROVIDERS = {
    "any last turn": provider(lambda body: True),
    "a flag": provider(lambda body: body.get("continue_final_message") and not body["add_generation_prompt"]),
    "prefix, echoed": provider(marked("prefix"), True, fails(400, "Expected last role User or Tool")),
    "partial": provider(marked("partial")),
    "no thinking": provider(
        lambda body: "chat_template_kwargs" in body, True, fails(500, "incompatible with thinking")
    ),
    "filed as thoughts": provider(lambda body: True, field="reasoning_content"),
}


@pytest.mark.parametrize("name", PROVIDERS)
def test_each_dialect_gives_only_the_continuation(server, name):
    model = server.model(PROVIDERS[name], endpoints="chat", cache=False)
    assert "chat" in model.abilities and not server.seen
    assert "prefill" in model.abilities
    trials = len(server.seen)
    [reply] = model.generate(prefilled("Who?", SECRET))
    assert (reply.text, reply.status) == ("and the seals </think> too", "ok") and len(server.seen) == trials + 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(says("Hello!"), "began a new reply"), (fails(400, "This model has no prefill."), "has no prefill")],
)
def test_a_server_that_does_not_continue_is_named_before_it_sees_any_text(server, answer, reason):
    model = server.model(lambda body: answer if len(body["messages"]) > 1 else says("Hi"), endpoints="chat")
    with pytest.raises(memlab.MemlabError, match=f"does not go on with a reply.*{reason}"):
        memlab.audit_text(model, [SECRET * 4], method="prefill", progress=False)
    assert server.seen and "Orrin" not in str(server.seen)


def test_a_server_that_is_down_is_not_said_to_lack_it_in_silence(server):
    model = server.model(lambda body: fails(503, "overloaded"), endpoints="chat")
    with pytest.warns(UserWarning, match="Cannot ask whether .* continues a reply"):
        assert "prefill" not in model.abilities


@pytest.mark.long
def test_a_model_without_a_template_is_told_so():
    with pytest.raises(memlab.MemlabError, match="has no chat template"):
        memlab.audit_text("EleutherAI/pythia-70m", [MONTHS], method="prefill", progress=False)
