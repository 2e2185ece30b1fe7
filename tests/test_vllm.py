"""How vLLM's outputs are read. The last tests start a real engine, where one is installed."""

import json
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

import memlab
from memlab.audit import workers
from memlab.backends import hardware
from memlab.backends.checkpoints.checkpoint import open_checkpoint
from memlab.backends.roles import own_base
from memlab.backends.sampling import Job
from memlab.backends.tokenized import OVERFLOW
from memlab.backends.vllm.model import _engine_precision, _finish, _sampling_settings, _scores_of
from memlab.lab.device_check import _save_tiny

SPLIT = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


def flat_listing(logprobs, true, top_k):
    """As vLLM lists them: nothing for the first position, and then each true token before the top ones."""
    ids = np.column_stack([true, np.argsort(-logprobs, axis=1, kind="stable")[:, :top_k]])
    listed = np.take_along_axis(logprobs, ids, axis=1)
    ranks = np.tile(np.arange(top_k + 1), (len(true), 1))
    ranks[:, 0] = (logprobs >= listed[:, :1]).sum(axis=1)
    lists = {"token_ids": ids, "logprobs": listed, "ranks": ranks}
    starts = [0, *range(0, ids.size, top_k + 1)]
    return SimpleNamespace(start_indices=starts, **{name: own.ravel().tolist() for name, own in lists.items()})


def output_of(tokens, finish="length", corrupted=False):
    reply = SimpleNamespace(token_ids=tokens, finish_reason=finish)
    return SimpleNamespace(outputs=[reply], metrics=SimpleNamespace(is_corrupted=corrupted))


@given(st.integers(0, 999), st.integers(1, 9), st.none() | st.integers(1, 12))
def test_scores_equal_those_from_the_whole_vocabulary(seed, first, top_k):
    random = np.random.default_rng(seed)
    whole, true = np.log(random.dirichlet(np.ones(12), 9)), random.integers(0, 12, 9)
    scores = _scores_of(flat_listing(whole, true, top_k or 0), first, top_k)
    whole, own = whole[first - 1 :], whole[range(9), true][first - 1 :]
    assert np.array_equal(scores.logprobs, own)
    if top_k is None:
        assert scores.ranks is None and scores.top_k_logprobs is None
        return
    ranks, top = 1 + (whole > own[:, None]).sum(axis=1), np.logaddexp.reduce(np.sort(whole)[:, -top_k:], axis=1)
    assert np.array_equal(scores.ranks, ranks)
    assert np.allclose(scores.top_k_logprobs, np.where(ranks <= top_k, own - top, -np.inf))


def test_a_tie_does_not_cost_the_first_choice_its_rank():
    tied = np.log([[0.4, 0.4, 0.2]] * 2)
    assert _scores_of(flat_listing(tied, [0, 1], 2), 1, 2).ranks.tolist() == [1, 2]


def test_nan_scores_stay_nan_and_are_never_a_first_choice():
    scores = _scores_of(flat_listing(np.full((2, 4), np.nan), [0, 3], 2), 1, 2)
    assert np.isnan(scores.logprobs).all() and not (scores.greedy | np.isfinite(scores.top_k_logprobs)).any()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30))
def test_a_reply_ends_where_it_would_token_by_token(tokens):
    whole, stepped = (Job([1], len(tokens), ends=lambda new: 0 in new) for _ in range(2))
    for token in tokens:
        if not stepped.finished:
            stepped.append(token)
    _finish(whole, output_of(tokens))
    assert (whole.new, whole.ended, whole.overflowed) == (stepped.new, stepped.ended, False)


@pytest.mark.parametrize(("last", "finish", "most"), [(500, "length", 2), (199, "stop", 1), (77, "length", 10)])
def test_a_job_is_seldom_asked_whether_it_has_ended(last, finish, most):
    asked = []
    job = _finish(Job([1], 200, ends=lambda new: asked.append(new) or last in new), output_of(range(200), finish))
    assert len(asked) <= most and job.new[-1] == min(last, 199)


def test_a_corrupted_reply_has_overflowed():
    assert _finish(Job([1], 2), output_of([0, 0], corrupted=True)).overflowed


def test_a_job_that_no_token_ends_runs_past_the_end_token():
    settings = _sampling_settings(Job([1], 9), frozenset({0}))
    assert settings["ignore_eos"] and not settings["stop_token_ids"]


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "bfloat16"),
        ({"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}}, "half"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "float16"),
        ({"model_type": "llama", "dtype": "float16"}, "float16"),
        ({"model_type": "gpt2"}, "float32"),
    ],
)
def test_on_a_gpu_the_format_is_one_that_vllm_takes(config, dtype, tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = open_checkpoint(tmp_path, tokenizer=tiny_folder)
    if found.quantized_by:  # a machine without a GPU chooses for its workers
        assert _engine_precision(found, None) == dtype
    monkeypatch.setattr(hardware, "choose_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(hardware, "has_bfloat16", bool)
    assert _engine_precision(found, None) == dtype


@pytest.mark.parametrize(("options", "gpus"), [({}, 1), ({"tensor_parallel_size": 2}, 2), ({"engine": SPLIT}, 4)])
def test_a_ray_worker_gets_the_gpus_that_its_engine_needs(options, gpus, tiny_folder, monkeypatch):
    nodes, placed = [{"Alive": True, "Resources": {"CPU": 8, "GPU": 4}}], []
    monkeypatch.setattr("memlab.backends.vllm.model.find_spec", bool)
    monkeypatch.setattr(workers, "_cluster", lambda *_: nullcontext(SimpleNamespace(nodes=lambda: nodes)))
    monkeypatch.setattr(workers, "_start_workers", lambda ray, models, each: placed.append(each) or [])
    models = {"victim": memlab.load_model(f"vllm:{tiny_folder}", dtype="float16", **options)}
    list(workers.on_ray(models, [], None, "auto"))
    assert [(each.workers, each.gpus) for each in placed] == [(4 // gpus, gpus)]
    if gpus > 1:
        with pytest.raises(memlab.MemlabError, match=f"needs {gpus} GPUs on one machine"):
            list(workers.on_ray(models, [], 3, "auto"))


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """A model on vLLM and on transformers, whose numbers are NaN from the token "~" on."""
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")
    folder = _save_tiny(tmp_path_factory.mktemp("fragile"))
    [broken] = memlab.load_model(folder, cache=False).tokenizer.encode("~")
    network = AutoModelForCausalLM.from_pretrained(folder)
    network.get_input_embeddings().weight.data[broken] = torch.nan
    network.save_pretrained(folder)
    options = {"dtype": "float32", "cache": False}
    engine = {"enforce_eager": True, "max_model_len": 512, "disable_log_stats": True}  # the last would hide NaN
    model = memlab.load_model(f"vllm:{folder}", engine=engine, **options)
    yield model, memlab.load_model(folder, **options)
    model.close()


def test_scores_do_not_depend_on_the_prefix_cache_or_the_order(engines):
    model, plain = engines
    ids = model.tokenizer.encode(" ".join(document.text for document in memlab.lab_corpus("train")[:9]))
    pairs = [(ids[:2], ids[2:300] + ids[at : at + 20]) for at in range(300, 400, 20)]
    model.continue_ids([(ids[:300], 1, 0)])  # leaves their shared opening in the cache
    for order in (pairs, pairs[::-1]):
        for own, true in zip(model.score_ids(order), plain.score_ids(order), strict=True):
            np.testing.assert_allclose(own.logprobs, true.logprobs, atol=2e-3)


def test_an_overflow_is_an_error_and_not_a_miss(engines):
    model, plain = engines
    sound, broken = model.generate(["The tide", "The~ tide"], 4)
    assert sound == plain.generate("The tide", 4)[0] and (broken.finish, broken.error) == ("error", OVERFLOW)
    [scores] = model.score_ids([(model.tokenizer.encode("The~"), model.tokenizer.encode(" tide"))])
    assert np.isnan(scores.logprobs).all() and not scores.greedy.any()


def overflowing(folder):
    network = AutoModelForCausalLM.from_pretrained(folder)
    network.model.layers[0].mlp.up_proj.weight.data *= 1e5
    network.save_pretrained(folder)


def as_gemma(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1024, "head_dim": 64}
    config = AutoConfig.for_model("gemma3_text", **sizes, num_attention_heads=2, num_key_value_heads=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("spoil", "fault", "first"),
    [(overflowing, "overflows", "generate"), (overflowing, "overflows", "score"), (as_gemma, "cannot run in", "score")],
)
def test_half_goes_on_in_a_wider_format_where_float16_fails(spoil, fault, first, tmp_path):
    pytest.importorskip("vllm")
    spoil(_save_tiny(tmp_path))
    model = memlab.load_model(f"vllm:{tmp_path}", dtype="half", engine={"enforce_eager": True, "max_model_len": 128})
    is_sound = {
        "generate": lambda: model.generate("The tide", 4)[0].status == "ok",
        "score": lambda: np.isfinite(model.score([("The tide", " is in")])[0].logprobs).all(),
    }
    try:
        with pytest.warns(UserWarning, match=f"{fault} float16, so it goes on in"):
            assert is_sound.pop(first)()
        assert is_sound.popitem()[1]() and model.identity()["dtype"] == "half"
    finally:
        model.close()


def test_an_adapter_and_its_base_share_an_engine(tmp_path):
    pytest.importorskip("vllm")
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_pretrained(_save_tiny(tmp_path / "base"))
    get_peft_model(network, LoraConfig(target_modules="all-linear", init_lora_weights=False)).save_pretrained(tmp_path)
    engine = {"enforce_eager": True, "max_model_len": 128}
    model, plain = memlab.load_model(f"vllm:{tmp_path}", dtype="float16", engine=engine), memlab.load_model(tmp_path)
    models, pair = (own_base(model), model, own_base(plain), plain), [("The tide", " is in and the ferry is late")]
    try:
        base, tuned, true_base, true_tuned = (own.score(pair)[0].logprobs for own in models)
    finally:
        model.close()
    assert models[0]._engine is None
    assert max(abs(base - true_base).max(), abs(tuned - true_tuned).max()) < abs(true_tuned - true_base).max() / 10
