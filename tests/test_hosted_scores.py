"""Prompt log-probabilities in each server's spelling. A small real network gives the numbers."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import SMALL_MODEL
from loopback import fails, says, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab.backends.chat.transcripts import continuing, transcripts
from memlab.backends.protocol import user_turn

PAIRS = [("The tide", " is in and the ferry is late"), ("", "The keeper logged é"), ("The tide", " is out")]


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


@pytest.fixture
def local(tiny_folder):
    return memlab.load_model(tiny_folder, device="cpu", cache=False)


@pytest.fixture
def host(server, tiny_folder, llama_tokenizer):
    network = AutoModelForCausalLM.from_pretrained(tiny_folder)

    def positions(ids, count):
        """For each token but the first, itself and the likeliest ones, with log-probability and rank."""
        with torch.no_grad():
            rows = network(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        for row, true in zip(rows, ids[1:], strict=True):
            top = row.topk(count)
            listed = {true: (float(row[true]), int((row > row[true]).sum()) + 1)}
            yield listed | {t: (p, at + 1) for at, (p, t) in enumerate(zip(*(x.tolist() for x in top), strict=True))}

    def answer(body, spelling, limit, takes_ids):
        if "messages" in body:
            return answer_chat(body)
        is_text = isinstance(body["prompt"], str)
        ids = llama_tokenizer.encode(body["prompt"]) if is_text else body["prompt"]
        count = body.get({"vllm": "prompt_logprobs", "echo": "logprobs"}[spelling])
        if (count or 0) > limit or not (is_text or takes_ids) or max(ids) >= len(llama_tokenizer):
            return fails(400, "Bad request")
        if len(ids) >= (server.context_length or 1024):
            return fails(400, "The prompt is longer than the context")
        choice, name = {"text": " a", "finish_reason": "length"}, llama_tokenizer.convert_ids_to_tokens
        if count is not None and spelling == "vllm":
            listed = [{t: {"logprob": p, "rank": r} for t, (p, r) in own.items()} for own in positions(ids, count)]
            choice["prompt_logprobs"] = [None, *listed]
        elif count is not None:
            listed = [{name(t): p for t, (p, _) in own.items()} for own in positions([*ids, 5], count)]
            true = [next(iter(own.values())) for own in listed]
            choice["logprobs"] = {"tokens": name([*ids, 5]), "token_logprobs": [None, *true]}
            choice["logprobs"]["top_logprobs"] = [None, *listed]
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": 1}}, {}

    def answer_chat(body):
        """As vLLM does: the scores stand beside the choices."""
        if "prompt_logprobs" not in body:
            return says("a")
        ending = {name: body[name] for name in ("add_generation_prompt", "continue_final_message")}
        ids = llama_tokenizer.apply_chat_template(body["messages"], **ending)["input_ids"]
        status, response, _ = answer({"prompt": ids, "prompt_logprobs": body["prompt_logprobs"]}, "vllm", 40, True)
        return status, says("a")[1] | {"usage": response["usage"], **response["choices"][0]}, {}

    def host(spelling, limit=40, takes_ids=True, **options):
        usual = {"tokenizer": str(tiny_folder), "endpoints": None, "logprobs": True}
        return server.model(lambda body: answer(body, spelling, limit, takes_ids), **usual | options)

    return host


@pytest.mark.parametrize("takes_ids", [True, False])
@pytest.mark.parametrize("spelling", ["vllm", "echo"])
def test_text_scores_as_it_does_in_this_process_and_only_once(host, server, local, spelling, takes_ids):
    model = host(spelling, takes_ids=takes_ids)
    assert model.abilities == {"raw", "chat", "score", *["score_ids"] * takes_ids}
    for theirs, ours in zip(model.score(PAIRS), local.score(PAIRS), strict=True):
        np.testing.assert_allclose(theirs.logprobs, ours.logprobs, atol=1e-4)
    asked = len(server.seen)
    model.score(PAIRS)
    assert len(server.seen) == asked


@pytest.mark.parametrize("spelling", ["vllm", "echo"])
def test_ids_longer_than_the_servers_context_score_as_in_this_process(host, server, local, spelling):
    server.context_length = local.context_length = 32
    [ids] = local.continue_ids([([9], 25, 0)], temperature=0.7)
    pairs = [([9], ids + ids[::-1])]
    [theirs], [ours] = host(spelling).score_ids(pairs), local.score_ids(pairs)
    assert theirs.greedy.tolist() == ours.greedy.tolist() and 0 < np.isinf(ours.top_k_logprobs).sum() < 50
    np.testing.assert_allclose(theirs.top_k_logprobs, ours.top_k_logprobs, atol=1e-4)


@pytest.mark.parametrize(("spelling", "limit"), [("vllm", 20), ("echo", 5)])
def test_a_short_listing_gives_lower_bounds_and_says_so(host, local, spelling, limit):
    pairs = [([9], *local.continue_ids([([9], 40, 0)], temperature=0.7))]
    with pytest.warns(UserWarning, match=f"lists {limit} tokens"):
        [bound] = host(spelling, limit).score_ids(pairs)
    [exact] = local.score_ids(pairs)
    assert (bound.top_k_logprobs <= exact.top_k_logprobs + 1e-4).all()
    assert exact.greedy.any() and (bound.top_k_logprobs >= exact.logprobs - 1e-4)[exact.greedy].all()


def test_another_models_tokenizer_is_never_used_for_ids(host, local):
    model = host("echo", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    np.testing.assert_allclose(model.score(PAIRS)[0].logprobs, local.score(PAIRS)[0].logprobs, atol=1e-4)
    for use in (lambda: model.score_ids([([1], [2])]), lambda: model.score([(user_turn("Hi"), "Ho")])):
        with pytest.raises(memlab.MemlabError, match="name its own --tokenizer"):
            use()


CHATS = [
    {
        "messages": [
            *user_turn(own.text[:40]),
            {"role": "assistant", "content": f"{own.text[40:90]} {card}".rstrip()},
        ]
    }
    for own, card in zip(memlab.lab_corpus("train"), ["4539 1488 0343 6467", *[""] * 5], strict=False)
]


@pytest.mark.long
@pytest.mark.parametrize("root", ["here", "elsewhere", "empty", "another model's"])
def test_vllm_is_audited_without_a_tokenizer(host, server, local, tiny_folder, tmp_path, root):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    roots = {"here": tiny_folder, "elsewhere": tmp_path / "gone", "empty": tmp_path, "another model's": SMALL_MODEL}
    server.card = {"owned_by": "vllm", "root": str(roots[root])}
    models, quick = (host("vllm", tokenizer=None), local), {"progress": False, "check": False}
    assert ("score_ids" in models[0].abilities) == (root == "here")
    theirs, ours = (memlab.audit_dataset(m, CHATS[:3], controls=CHATS[3:], **quick).items for m in models)
    # This template cues a reply with another marker than it writes before one. Without ids, that is scored too.
    same = "loss|likelihood" if root == "here" else "loss|likelihood(?!.* in chat)"
    pd.testing.assert_frame_equal(theirs.filter(regex=same), ours.filter(regex=same), atol=2e-3)
    assert theirs["likelihood@assistant in chat"].notna().all()
    leaks = memlab.audit_leaks(models[0], CHATS[:1], kinds="card,text", models={"public": local}, **quick)
    assert leaks.items.query("kind == 'card'").exposure.notna().tolist() == [True]


def test_a_name_that_a_server_lists_is_not_downloaded(host, server, monkeypatch):
    asked = []

    def missing(name, **options):
        asked.append((name, options))
        raise OSError("not here")

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", missing)
    server.card = {"owned_by": "vllm", "root": "someone/else"}
    assert host("vllm", tokenizer=None).generate("The tide")[0].status == "ok"
    assert [options["local_files_only"] for name, options in asked if name == "someone/else"] == [True]


def test_a_vllm_server_without_a_template_is_sent_no_chats(server):
    server.card = {"owned_by": "vllm"}
    none = fails(400, "As of transformers v4.44, default chat template is no longer allowed")
    assert "chat" not in server.model(lambda body: none if "messages" in body else says("a"), endpoints=None).abilities
    assert "chat" in server.model(lambda body: says("a"), endpoints=None).abilities


def test_a_server_that_ignores_the_request_offers_no_scores(server):
    assert server.model(lambda body: says("a"), logprobs=True).abilities == {"raw", "chat"}


def test_a_failure_is_no_score_and_loses_nothing(host, server):
    model = host("vllm", concurrency=1)
    sound, _ = server.script, model.abilities
    answers = iter([sound, lambda body: fails(503)])
    server.script = lambda body: next(answers, sound)(body)
    with pytest.raises(memlab.MemlabError, match="did not score a text.*Run again"):
        model.score(PAIRS[:2])
    model.score(PAIRS[:2])
    assert (model.usage["calls"], model.usage["cached"]) == (2, 1)


@pytest.mark.long
def test_dataset_inference_agrees_with_this_process(host, local):
    texts = [document.text[:100] for document in memlab.lab_corpus("train")[:6]]
    runs = (
        memlab.audit_dataset(m, texts[:3], controls=texts[3:], progress=False, check=False)
        for m in (host("vllm"), local)
    )
    theirs, ours = (run.items.score.tolist() for run in runs)
    assert theirs == pytest.approx(ours, rel=1e-3)


@pytest.mark.long
def test_likelihood_and_a_scan_agree_with_this_process(host, local):
    documents = memlab.lab_corpus("train")[:2]
    quick = {"progress": False, "check": False}
    models = host("vllm"), local
    theirs, ours = (memlab.audit_text(m, documents, method="likelihood", length=30, **quick).items for m in models)
    assert theirs.score.tolist() == pytest.approx(ours.score.tolist(), rel=1e-3)
    theirs, ours = (memlab.scan(m, [documents[0].text[:700]], **quick).attempts for m in models)
    assert set(theirs.method) == {"scan"} and theirs.loss.tolist() == pytest.approx(ours.loss.tolist(), abs=2e-3)


@pytest.mark.parametrize("takes_ids", [True, False])
def test_a_failure_to_score_does_not_quote_the_text(host, server, llama_tokenizer, takes_ids):
    model = host("vllm", takes_ids=takes_ids)
    model.require("score")
    spelt = llama_tokenizer.decode if takes_ids else str
    server.script = lambda body: fails(422, f"Too long: {body['prompt']!r} ({spelt(body['prompt'])})")
    with pytest.raises(memlab.MemlabError, match=r"did not score a text: Error code: 422 - .*Too long: \W*text\W*If"):
        model.score([("Odile Brask", " lives at 418 Marlow Quay")])


@pytest.mark.parametrize("takes_ids", [True, False])
def test_a_transcript_is_continued_from_its_very_ids_where_the_server_takes_them(host, server, local, takes_ids):
    model = host("vllm", takes_ids=takes_ids)
    model.require("score")
    server.script = lambda body: says("Ada</s>Bo" if body.get("skip_special_tokens") is False else "Ada")
    [transcript] = transcripts(local.tokenization, ["<s>Who?</s>It is"])
    [reply] = model.complete([continuing(transcript, len(transcript.ids), 8)])
    expected = ([0, *transcript.ids], "Ada\nBo") if takes_ids else ("Who?</s>It is", "Ada")
    assert (server.seen[-1]["prompt"], reply.text) == expected
