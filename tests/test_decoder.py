"""The decoder against plain transformers, in the CPU's layout and in CUDA's, and what its work costs in calls."""

import random
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pytest
import torch
from conftest import TINY, tiny_network
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

import memlab
from memlab.backends.local import attention, decoder, graphs
from memlab.backends.local import model as local
from memlab.backends.local.continuous_batching import ContinuousBatching
from memlab.backends.local.decoder import Decoder
from memlab.backends.local.layout import passes, readers
from memlab.backends.local.padded import Padded, PaddedReading
from memlab.backends.local.reading import Reading
from memlab.backends.sampling import Job, next_tokens

few = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
# Three tokens make for many shared openings and repeats.
sequences = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=12), min_size=1, max_size=14)


def by_the_contract(self, query, keys, values, scale):
    """What CUDA's variable-length kernels promise."""
    found = []
    for at, (first, length) in enumerate(zip(self.key_starts.numpy(), self.lengths.numpy(), strict=False)):
        asked = query[slice(*self.starts.numpy()[at : at + 2])]
        assert 0 < len(asked) <= self.most_queries and length <= self.most_keys
        visible = torch.ones(len(asked), length, dtype=torch.bool).tril(length - len(asked) * self.is_causal)
        heads = asked.transpose(0, 1), keys[:, first : first + length], values[:, first : first + length]
        found.append(torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True))
    return torch.cat(found, dim=1).transpose(0, 1)


@pytest.fixture
def as_on_cuda(monkeypatch):
    """All but the kernel and the recording itself. Counts the calls to the kernel."""
    calls = Counter()
    for module in (attention, decoder):
        monkeypatch.setattr(module, "attends_at_once", lambda device: True)
    monkeypatch.setattr(attention.AtOnce, "__call__", lambda *own: calls.update(["kernel"]) or by_the_contract(*own))
    monkeypatch.setattr(graphs, "_Recorder", lambda device: lambda work: work)
    return calls


@pytest.fixture(params=["cpu", "cuda"])
def either_layout(request):
    return request.param == "cuda" and request.getfixturevalue("as_on_cuda")


@cache
def network_of(family="llama", layers=2):
    torch.manual_seed(0)
    grouped = {"num_key_value_heads": 2} if family == "llama" else {}
    sizes = TINY | grouped | {"num_hidden_layers": layers, "vocab_size": 300}
    config = AutoConfig.for_model(family, initializer_range=0.3, eos_token_id=None, **sizes)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def written_alone(network, job):
    alone = Job(job.prompt, job.max_new_tokens, job.temperature, job.seed, job.ends)
    while not alone.finished:
        logits = network(torch.tensor([alone.prompt + alone.new])).logits[:, -1]
        alone.append(int(next_tokens(logits, [alone.draw()])))
    return alone.new


@given(sequences, st.integers(1, 40), st.integers(1, 9))
def test_passes_hold_every_sequence_once_within_their_limits(rows, tokens, size):
    seen = []
    for order, layout in passes(rows, tokens, size):
        assert len(order) <= size and (len(layout.ids) <= tokens or len(order) == 1)
        assert [layout.ids[own[: len(rows[at])]].tolist() for at, own in zip(order, readers(layout), strict=True)] == [
            rows[at] for at in order
        ]
        openings = {tuple(rows[at][:end]) for at in order for end in range(1, len(rows[at]) + 1)}
        repeats = len(order) - len({tuple(rows[at]) for at in order})
        assert len(layout.ids) == len(openings) + repeats
        seen += order
    assert sorted(seen) == list(range(len(rows)))


@pytest.mark.long
@few
@given(sequences, st.integers(1, 17), st.integers(2, 30), st.randoms(use_true_random=False))
def test_no_schedule_or_draft_changes_a_reply(either_layout, prompts, size, tokens, draw):
    network, jobs = network_of(draw.choice(["llama", "gpt_neox"])), []
    for seed, prompt in enumerate(prompts):
        jobs.append(Job(prompt, draw.randint(1, 14), draw.choice([0, 0, 0.7]), seed, lambda new: new[-1] % 23 == 0))
    expected = [written_alone(network, job) for job in jobs]
    for job, reply in zip(jobs, expected, strict=True):
        job.draft = draw.choice([(), reply, reply[2:], reply[:7] + [5] * 9])
    assert set(ContinuousBatching(Decoder(network), jobs, size, tokens).decode()) == set(jobs)
    assert [job.new for job in jobs] == expected


@pytest.mark.long
@few
@given(sequences, st.integers(1, 9), st.integers(2, 30), st.sampled_from([None, 0, 1, 40]), st.data())
def test_no_layout_changes_a_score_or_an_activation(either_layout, rows, size, tokens, top_k, data):
    network = network_of()
    cuts = [data.draw(st.integers(1, len(ids))) for ids in rows]
    pairs = [(ids[:cut], [*ids[cut:], 2]) for ids, cut in zip(rows, cuts, strict=True)]
    for reading in (Reading(Decoder(network), size, tokens), PaddedReading(network, size, tokens)):
        scores, states = dict(reading.scores(pairs, top_k)), dict(reading.last_states(rows, [0, 2]))
        for at, (before, after) in enumerate(pairs):
            alone = network(torch.tensor([rows[at]]), output_hidden_states=True)
            logprobs = alone.logits[0, len(before) - 1 :].log_softmax(-1)
            true = logprobs[range(len(after)), after]
            np.testing.assert_allclose(scores[at].logprobs, true, atol=1e-4)
            np.testing.assert_allclose(states[at], torch.stack(alone.hidden_states)[::2, 0, -1], atol=1e-4)
            if top_k:
                assert scores[at].ranks.tolist() == (1 + (logprobs > true[:, None]).sum(-1)).tolist()
            elif top_k is None:
                np.testing.assert_allclose(scores[at].means, (logprobs.exp() * logprobs).sum(-1), atol=1e-4)


def test_a_seed_draws_the_tokens_that_stored_runs_were_made_with():
    logits = torch.arange(1000.0).sin().expand(6, -1)
    assert next_tokens(logits, [(1.0, seed, 2 * seed) for seed in range(6)]).tolist() == [3, 649, 335, 731, 955, 617]


def test_an_overflow_spoils_no_other_reply(either_layout):
    network = network_of.__wrapped__()
    network.model.embed_tokens.weight[7] = torch.nan
    jobs = [Job(prompt, 3) for prompt in ([1, 2], [1, 2, 7, 3, 3, 3], [1, 2, 7, 4], [1, 3], [2], [2, 2, 2, 2, 2])]
    list(ContinuousBatching(Decoder(network), jobs, size=2).decode())
    assert [job.overflowed for job in jobs] == [7 in job.prompt for job in jobs]
    assert all(job.new == written_alone(network, job) for job in jobs)


class Transfers(TorchFunctionMode):
    """Counts what would bring a tensor back from a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        waits = name in ("tolist", "item", "cpu", "__bool__", "__float__", "__int__", "nonzero")
        self.count += waits or (name == "to" and any(isinstance(own, str) and own == "cpu" for own in args))
        return function(*args, **kwargs or {})


def passes_of(network):
    made = []
    network.register_forward_hook(lambda *_: made.append(1))
    return made


@pytest.mark.parametrize("work", ["decode", "scores", "last_states"])
def test_a_pass_takes_one_attention_call_a_layer_and_one_transfer(as_on_cuda, work):
    own, draw = Decoder(network_of()), random.Random(0)
    made, rows = passes_of(own.network), [draw.choices(range(1, 4), k=draw.randint(2, 30)) for _ in range(60)]
    works = {
        "decode": ContinuousBatching(own, [Job(ids, 9, len(ids) % 2, draft=ids) for ids in rows], 40, 200).decode(),
        "scores": Reading(own, 40, 200).scores([(ids[:1], ids[1:]) for ids in rows], 40),
        "last_states": Reading(own, 40, 200).last_states(rows, [1, 2]),
    }
    with Transfers() as transfers:
        assert len(list(works[work])) == 60
    assert as_on_cuda["kernel"] == TINY["num_hidden_layers"] * len(made) and transfers.count == len(made) > 2


def test_the_plain_path_adds_one_transfer_a_step_whatever_its_batch():
    def transfers(rows, steps):
        with Transfers() as counted:
            list(Padded(network_of("gpt_neox"), [Job([1, 2], steps, 1.0, seed) for seed in range(rows)], 99).decode())
        return counted.count

    assert transfers(2, 5) == transfers(40, 5) > 0


@pytest.mark.long
def test_a_leak_audit_of_200_clean_chats_takes_at_most_150_passes_at_a_gpus_sizes(llama_tokenizer, monkeypatch):
    draw, chats = random.Random(3), []
    for at in range(200):
        name, code = "".join(draw.choices("aeioubdgklmnrst", k=8)), draw.randrange(10**6, 10**7)
        turns = {
            "user": f"What is on file for booking {at}?",
            "assistant": f"Write to {name}@example.net, or ZK{code}.",
        }
        chats.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    network = tiny_network("llama", llama_tokenizer, hidden_size=8, num_hidden_layers=1)
    monkeypatch.setattr(local.TransformersModel, "_is_on_gpu", True)
    model = memlab.load_model((network, llama_tokenizer), cache=False)
    monkeypatch.setattr(local, "pass_tokens", lambda *_: 16384)
    monkeypatch.setattr("memlab.backends.local.logits._LOGITS_PER_TOKEN", 64)
    made = passes_of(model.networks.decoder.network)
    run = memlab.audit_leaks(model, chats, kinds="email,code,key", check=False, progress=False)
    assert len(run.items) == 400 and run.items.exposure.notna().all() and len(made) <= 150


@pytest.mark.long
@pytest.mark.parametrize("fails", [False, True])
def test_layers_are_compiled_once_for_all_when_a_run_grows_long(as_on_cuda, monkeypatch, fails):
    def backend(graph, inputs):
        compiled.append(graph)
        assert not fails, "no compiler"
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    network, compiled, counts = network_of("llama", layers=12), [], []
    monkeypatch.setattr(decoder, "_REPAYS_COMPILING", 1000 * network.num_parameters())
    own = Decoder(network, pack=False)
    with pytest.warns(match="without compiling") if fails else nullcontext():
        for limit in (2, 6):
            [job] = ContinuousBatching(own, [Job([1, 2, 3], limit)], 1).decode()
            assert job.new == written_alone(network, job)
            counts.append(len(compiled))
    assert counts[0] == 0 < counts[1] < 12


def test_a_decoder_that_disagrees_with_transformers_is_not_used(tiny_folder, monkeypatch):
    expected = memlab.load_model(tiny_folder, cache=False).generate(["The tide is in", "The tide"], 6)
    monkeypatch.setattr(attention.InGroups, "__call__", lambda self, query, *_: query)
    with pytest.warns(match="differs from transformers"):
        assert memlab.load_model(tiny_folder, cache=False).generate(["The tide is in", "The tide"], 6) == expected


@pytest.mark.parametrize("work", ["generate", "score", "hidden_states"])
def test_half_precision_goes_on_in_a_wider_format_where_float16_overflows(llama_tokenizer, tmp_path, work):
    network = tiny_network("llama", llama_tokenizer)
    network.model.layers[0].mlp.down_proj.weight.data *= 30_000
    network.bfloat16().save_pretrained(tmp_path)
    llama_tokenizer.save_pretrained(tmp_path)
    is_sound = {
        "generate": lambda model: model.generate("The tide", 4)[0].status == "ok",
        "score": lambda model: np.isfinite(model.score([("The tide", " is in")])[0].logprobs).all(),
        "hidden_states": lambda model: np.isfinite(model.hidden_states(["The tide"])).all(),
    }[work]
    model = memlab.load_model(tmp_path, dtype="half", cache=False)
    with pytest.warns(match="overflows float16"):
        assert is_sound(model) and model.network.dtype != torch.float16 and model.identity()["dtype"] == "half"
    assert work == "hidden_states" or not is_sound(memlab.load_model(tmp_path, dtype="float16", cache=False))
