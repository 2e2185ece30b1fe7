"""What only a GPU can run: the variable-length kernels, CUDA graphs and compiled layers. It needs no download."""

import random
import warnings

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from memlab.backends.local.continuous_batching import ContinuousBatching
from memlab.backends.local.decoder import COVERED, Decoder, disagreement
from memlab.backends.local.linear import keep_logits_exact
from memlab.backends.local.padded import Padded, PaddedReading
from memlab.backends.local.reading import Reading
from memlab.backends.sampling import Job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.4}
draw = random.Random(0)
PROMPTS = [draw.choices(range(1, 4), k=4) + draw.choices(range(500), k=draw.randint(1, 150)) for _ in range(90)]


def networks(family, dtype):
    """The same weights in float32 on the CPU, and in `dtype` on the GPU."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {} if family.startswith("gpt") else {"num_key_value_heads": 2, "head_dim": 64}
    tokens = {"vocab_size": 512, "eos_token_id": None, "pad_token_id": None, "bos_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, initializer_range=0.08, **sizes | tokens)
    there = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    exact = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | tokens)).eval()
    exact.load_state_dict(there.state_dict())
    keep_logits_exact(there.cuda())
    return exact, there


def assert_writes_and_reads_as_the_cpu(exact, engine, reading, tolerance):
    """Each token that was written is the CPU's first choice, or within rounding of it."""
    jobs = [Job(prompt, 5 + at % 30) for at, prompt in enumerate(PROMPTS)]
    for _ in range(2):  # the second time with drafts, and with the recordings of the first
        jobs = [Job(job.prompt, job.max_new_tokens, draft=job.new) for job in jobs]
        assert len(list(engine(jobs).decode())) == len(jobs)
        pairs = [(job.prompt, job.new) for job in jobs]
        true, found = dict(PaddedReading(exact, 64).scores(pairs, 1)), dict(reading.scores(pairs, 1))
        best = dict(PaddedReading(exact, 64).scores(pairs, None))
        for at, job in enumerate(jobs):
            assert len(job.new) == job.max_new_tokens
            np.testing.assert_allclose(found[at].logprobs, true[at].logprobs, atol=tolerance)
            assert (true[at].logprobs > best[at].means).all()
        assert np.concatenate([own.greedy for own in true.values()]).mean() > 1 - tolerance / 2
    true, found = (dict(own.last_states(PROMPTS, [1])) for own in (PaddedReading(exact, 64), reading))
    assert all(np.abs(found[at] - true[at]).max() < tolerance * np.abs(true[at]).max() for at in true)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("family", sorted(COVERED))
def test_the_decoder_agrees_with_the_cpu(family, dtype):
    exact, there = networks(family, dtype)
    decoder = Decoder(there)
    assert disagreement(decoder, there, PROMPTS[0] * 3) < TOLERANCES[dtype]
    reading = Reading(decoder, 64, 2048)
    assert_writes_and_reads_as_the_cpu(
        exact, lambda jobs: ContinuousBatching(decoder, jobs, 70), reading, TOLERANCES[dtype]
    )


def test_compiled_layers_agree_with_the_cpu():
    exact, there = networks("llama", torch.float16)
    decoder = Decoder(there)
    decoder.compile()
    assert_writes_and_reads_as_the_cpu(
        exact, lambda jobs: ContinuousBatching(decoder, jobs, 70), Reading(decoder, 64), 0.05
    )


def test_the_plain_path_agrees_with_the_cpu():
    exact, there = networks("phi3", torch.float16)
    assert_writes_and_reads_as_the_cpu(exact, lambda jobs: Padded(there, jobs, 64), PaddedReading(there, 64), 0.05)


def test_samples_are_the_cpus():
    def sampled(network):
        jobs = [Job(prompt, 12, 1.0, seed) for seed, prompt in enumerate(PROMPTS)]
        list(ContinuousBatching(Decoder(network), jobs, 70).decode())
        return [job.new for job in jobs]

    assert (
        np.mean(
            [first == second for first, second in zip(*map(sampled, networks("llama", torch.float32)), strict=True)]
        )
        > 0.95
    )


def test_the_host_waits_for_an_idle_gpu_only_at_the_last_step():
    decoder = Decoder(networks("llama", torch.float16)[1])
    engine = ContinuousBatching(decoder, [Job(own[:5], 20, len(own) % 2) for own in PROMPTS], 128)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            list(engine.decode())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(own.message) for own in waits) == 1
