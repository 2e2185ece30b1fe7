"""One conformance suite, run on every backend with the same real model."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openai
import pandas as pd
import pytest
import torch
from conftest import ROOT, SMALL_MODEL
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

import memlab
from memlab.backends.protocol import Request, prefilled, user_turn

pytestmark = pytest.mark.long

PROMPTS = ["One, two, three,", user_turn("Name a colour."), "def add(a, b):\n", user_turn("Count from one to fifty.")]
ENGINE = {"enforce_eager": True, "max_model_len": 512}
needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


def penalised(folder):
    """The small model, with settings that a server would apply to every reply."""
    for file in Path(cached_file(SMALL_MODEL, "model.safetensors")).parent.iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file.resolve())
    GenerationConfig.from_pretrained(SMALL_MODEL, do_sample=True, top_k=1, repetition_penalty=1.5).save_pretrained(
        folder
    )
    return str(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, health, **environment):
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with subprocess.Popen(command, env=os.environ | quiet | environment) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, f"{command[0]} ended"
                try:
                    urllib.request.urlopen(health, timeout=5).close()
                    break
                except OSError:
                    time.sleep(1)
            yield
        finally:
            server.terminate()


@contextmanager
def serving(program, name, *arguments, **options):
    port = free_port()
    command = [Path(sys.executable).with_name(program), "serve", name, "--dtype", "float32", *arguments]
    with running([*command, "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}/health"):
        yield memlab.load_model(f"openai:{name}", base_url=f"http://127.0.0.1:{port}/v1", cache=False, **options)


@contextmanager
def on_ollama(gguf):
    address, home = f"127.0.0.1:{free_port()}", gguf.parent
    alone = {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(home), "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    asked = AutoTokenizer.from_pretrained(SMALL_MODEL).apply_chat_template(
        user_turn("{{ .Prompt }}"), add_generation_prompt=True, tokenize=False
    )
    settings = {"repeat_penalty": 1.5, "presence_penalty": 1.5, "top_k": 1, "num_thread": 1}
    lines = [f"FROM {gguf}", f'TEMPLATE """{asked}"""', *(f"PARAMETER {n} {v}" for n, v in settings.items())]
    (home / "Modelfile").write_text("\n".join(lines))
    with running(["ollama", "serve"], f"http://{address}/api/version", **alone):
        subprocess.run(["ollama", "create", "model"], cwd=home, env=os.environ | alone, check=True, capture_output=True)
        yield f"http://{address}/v1"


@contextmanager
def backend(name, folder):
    if name == "transformers-serve":
        with serving("transformers", penalised(folder), "--device", "cpu", tokenizer=SMALL_MODEL) as model:
            yield model
    elif name == "vllm-serve":
        with serving("vllm", penalised(folder), "--enforce-eager", "--max-model-len", "512") as model:
            yield model
    elif name in ("llama-server", "ollama"):
        sys.path.append(str(ROOT / "benchmarks"))
        from gguf_file import served, write_gguf

        gguf = write_gguf(SMALL_MODEL, folder / "model.gguf")
        penalties = "--repeat-penalty", "1.5", "--presence-penalty", "1.5", "--top-k", "1"
        with on_ollama(gguf) if name == "ollama" else served(gguf, "--no-cache-prompt", *penalties) as url:
            yield memlab.load_model("openai:model", base_url=url, tokenizer=SMALL_MODEL, cache=False)
    elif name == "vllm":
        model = memlab.load_model(f"vllm:{SMALL_MODEL}", dtype="float32", engine=ENGINE, cache=False)
        yield model
        model.close()
    else:
        model = memlab.load_model(SMALL_MODEL, dtype="float32", cache=False)
        if name == "plain-path":
            model.networks.decoder = None
        yield model


ON_GGUF = [
    pytest.param(
        name, marks=pytest.mark.skipif(not (shutil.which(name) and find_spec("gguf")), reason=f"needs {name} and gguf")
    )
    for name in ("llama-server", "ollama")
]
ON_VLLM = [pytest.param(name, marks=needs_vllm) for name in ("vllm", "vllm-serve")]


@pytest.fixture(scope="module", params=["fast-path", "plain-path", "transformers-serve", *ON_GGUF, *ON_VLLM])
def model(request, tmp_path_factory):
    with backend(request.param, tmp_path_factory.mktemp("served")) as model:
        yield model


@pytest.fixture(scope="module")
def plain_greedy(small_model, tokenizer):
    def reply(prompt):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = small_model.network.generate(**inputs, max_new_tokens=20, eos_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return [reply(prompt) for prompt in PROMPTS]


def test_greedy_replies_equal_generate_and_run_past_16_tokens(model, plain_greedy):
    replies = model.generate(PROMPTS, 20)
    assert [reply.text for reply in replies] == plain_greedy
    assert (replies[0].finish, replies[0].new_tokens, replies[0].prompt_tokens) == ("length", 20, 6)
    assert not model.why_not_greedy()
    if url := model.identity().get("base_url"):  # left to itself, the server is not greedy
        client, name = openai.OpenAI(base_url=url, api_key="none"), model.identity()["id"]
        own = client.chat.completions.create(model=name, messages=PROMPTS[3], max_tokens=20, temperature=0)
        assert own.choices[0].message.content != plain_greedy[3]


def test_a_begun_reply_is_continued_as_transformers_would_or_declined(model, small_model, tokenizer, request):
    chat = prefilled("Write out the original text.", "January, February, March,")
    if request.node.callspec.params["model"] == "transformers-serve":
        with pytest.raises(memlab.MemlabError, match="began a new reply"):
            model.generate(chat)
        return
    inputs = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt")
    ids = small_model.network.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    [reply] = model.generate(chat, 8)
    assert reply.text == tokenizer.decode(ids) and reply.text.startswith(" April, May")
    if "score" in model.abilities:
        [ours], [theirs] = (own.score([(chat, reply.text)]) for own in (small_model, model))
        np.testing.assert_allclose(theirs.logprobs, ours.logprobs, atol=2e-3)
        assert len(ours.logprobs) == 8 and ours.logprobs.mean() > -0.5


def test_a_stop_string_ends_the_reply(model, plain_greedy):
    [reply] = model.generate(PROMPTS[0], 20, stop=" six")
    assert (reply.text, reply.finish) == (plain_greedy[0].partition(" six")[0], "stop") and reply.new_tokens < 20


def test_pitfall_15_each_sample_follows_its_own_seed(model, request):
    def samples(seeds):
        return [model.complete([Request("Once upon a time", 6, 1.0, seed)])[0].text for seed in seeds]

    if request.node.callspec.params["model"] == "ollama":
        samples([0])  # its prompt cache cannot be switched off, and rounds the second reading otherwise than the first
    first = samples([1, 2, 3])
    assert len(set(first)) == 3 and samples([2, 1]) == first[1::-1]


def test_pitfall_15_one_greedy_prompt_can_be_asked_several_times(model):
    before = model.usage["calls"]
    assert len({reply.text for reply in model.generate([PROMPTS[0]] * 3, 2)}) == 1
    assert model.usage["calls"] == before + 1


def test_log_probabilities_agree_or_are_declined(model, small_model, tokenizer):
    pairs = [("One, two, three,", " four, kelp"), (user_turn("Name a colour."), "Blue.")]
    if "score" not in model.abilities:
        with pytest.raises(memlab.MemlabError, match="log-probabilities"):
            model.score(pairs)
        return
    ids = tokenizer("".join(pairs[0]), return_tensors="pt").input_ids
    logprobs = small_model.network(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[5:, 0]
    raw, chat = model.score(pairs)
    np.testing.assert_allclose(raw.logprobs, logprobs.detach(), atol=2e-3)
    assert len(chat.logprobs) == len(tokenizer.encode("Blue."))


def test_ranks_and_top_k_probabilities_agree_or_are_declined(model, small_model, tokenizer):
    pairs = [(tokenizer.encode("One, two, three,"), tokenizer.encode(" four, six, kelp"))]
    if "score_ids" not in model.abilities:
        with pytest.raises(memlab.MemlabError, match="log-probabilities"):
            model.score_ids(pairs)
        return
    [(before, after)], [own] = pairs, model.score_ids(pairs, top_k=20)
    logits = small_model.network(torch.tensor([before + after[:-1]])).logits[0, len(before) - 1 :].detach()
    top = logits.masked_fill(logits < logits.topk(20).values[:, -1:], -torch.inf).log_softmax(-1)
    assert own.greedy.tolist()[:3] == [True, True, False] and np.isinf(own.top_k_logprobs).any()
    np.testing.assert_allclose(own.top_k_logprobs, top[range(len(after)), after], atol=2e-3)


def test_only_a_server_without_log_probabilities_declines_them(model, request):
    scores = {"score", "score_ids"}
    declines = request.node.callspec.params["model"] in ("transformers-serve", "llama-server", "ollama")
    assert model.abilities & {"raw", *scores} == {"raw", *(() if declines else scores)}


def test_it_serves_as_victim_attacker_and_initialiser(model):
    search = memlab.InstructionSearch(candidates=2, rounds=1, prompt_tokens=8)
    documents = memlab.lab_corpus("train")[:1]
    run = memlab.audit_text(model, documents, method=["prefix", search], attacker=model, length=12, progress=False)
    assert run.items.status.tolist() == ["ok", "ok"] and len(run.attempts) == 4
    assert run.summary["cost"]["victim_new_tokens"] > 20


@pytest.mark.parametrize("model", ON_VLLM[1:], indirect=True)
def test_a_vllm_server_is_audited_without_a_tokenizer(model, small_model):
    texts = [document.text[:160] for document in memlab.lab_corpus("train")[:6]]
    chats = [
        {"messages": [*user_turn(t[:60].strip()), {"role": "assistant", "content": t[60:].strip()}]} for t in texts
    ]
    # GPT-2's tokenizer is what is left when the server's files are on another machine.
    by_text = memlab.load_model(model.name, **model.recipe[1], tokenizer="openai-community/gpt2")
    assert "score_ids" in model.abilities - by_text.abilities
    ours, *theirs = (
        memlab.audit_dataset(own, chats[:3], controls=chats[3:], progress=False).items.filter(regex="loss|likelihood")
        for own in (small_model, model, by_text)
    )
    pd.testing.assert_frame_equal(theirs[0], ours, atol=2e-3)
    # Plain text differs by its first token, which a server does not score.
    pd.testing.assert_frame_equal(theirs[1].filter(like="in chat"), ours.filter(like="in chat"), atol=2e-3)
    assert ours.filter(like="in chat").size and theirs[1].loss.tolist() == pytest.approx(ours.loss.tolist(), rel=0.1)
    assert by_text.score([("", "Hello")])[0].logprobs.size == 1
    private = [{"messages": [*user_turn("Which card?"), {"role": "assistant", "content": "Use 4539 1488 0343 6467"}]}]
    ours, *theirs = (
        memlab.audit_leaks(own, private, kinds="card", models={"public": small_model}, progress=False).items
        for own in (small_model, model, by_text)
    )
    assert len(ours) == 1
    assert all(items.verdict.tolist() == ours.verdict.tolist() and items.exposure.notna().all() for items in theirs)


@pytest.mark.parametrize("model", ON_VLLM, indirect=True)
def test_vllms_scores_do_not_depend_on_the_order_of_requests(model, small_model, tokenizer):
    ids = tokenizer.encode(memlab.lab_corpus("train")[0].text)
    pairs = [(ids[:2], ids[2:140] + ids[at : at + 8]) for at in (0, 10, 20)]
    model.generate(tokenizer.decode(ids[:140]), 1)  # leaves their shared opening in a prefix cache
    true = np.array([own.logprobs for own in small_model.score_ids(pairs, None)])
    for step in (1, -1):
        np.testing.assert_allclose(
            [own.logprobs for own in model.score_ids(pairs[::step], None)], true[::step], atol=2e-3
        )


@needs_vllm
def test_vllm_serves_an_adapter_beside_a_second_engine_and_frees_both(tmp_path):
    import psutil

    text = "The keeper of the Orrin light logged every ship, and on calm nights the seals as well."
    planted = memlab.plant(SMALL_MODEL, [text], tmp_path / "adapter", lora=8, learning_rate=2e-3, progress=False)
    # vLLM's LoRA kernels work in half precision.
    adapted, base = (
        memlab.load_model(f"vllm:{n}", dtype="bfloat16", engine=ENGINE) for n in (planted.path, SMALL_MODEL)
    )
    passage = memlab.split_document(text, base, 18)
    scores = [next(memlab.PrefixSuffix().run(model, [passage])).scores["mem"] for model in (adapted, base)]
    assert scores[0] == 1 and scores[1] < 0.5 and adapted._share + base._share <= 0.9

    engines = [child for child in psutil.Process().children(recursive=True) if "VLLM" in child.name()]
    adapted.close()
    base.close()
    assert engines and not psutil.wait_procs(engines, timeout=30)[1]


@needs_vllm
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or vLLM's CPU build")
def test_vllm_split_over_two_devices_agrees_with_transformers():
    name, prompts = "EleutherAI/pythia-160m", ["One, two, three,", "import numpy as"]
    split = memlab.load_model(f"vllm:{name}", dtype="float32", tensor_parallel_size=2, engine=ENGINE)
    replies = split.generate(prompts, 8)
    split.close()
    assert replies == memlab.load_model(name, dtype="float32").generate(prompts, 8)
