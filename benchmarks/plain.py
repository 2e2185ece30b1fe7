"""Plain transformers, given the very queries that an audit made, in full batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from memlab.backends.hardware import varying_shapes
from memlab.backends.local.padded import padded


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = perf_counter()
    work()
    wait()
    return perf_counter() - start


def _batches(rows: Sequence[list[int]], tokens: int, most: int = 256) -> Iterator[list[list[int]]]:
    """Sorted by length, so that little is padding."""
    left = sorted(rows, key=len, reverse=True)
    while left:
        count = min(max(tokens // len(left[0]), 1), most)
        yield left[:count]
        del left[:count]


@dataclass
class Queries:
    """`prompts` are grouped by their limit on new tokens and their temperature."""

    prompts: dict[tuple[int, float], list[list[int]]] = field(default_factory=lambda: defaultdict(list))
    scored: list[list[int]] = field(default_factory=list)
    probed: list[list[int]] = field(default_factory=list)

    @torch.inference_mode()
    def ask(self, network: Any, end_tokens: Sequence[int]) -> None:
        device, tokens = network.device, 8192 if network.device.type == "cuda" else 1024
        with varying_shapes():
            for (limit, temperature), prompts in self.prompts.items():
                settings = {"max_new_tokens": limit, "eos_token_id": list(end_tokens), "pad_token_id": 0}
                settings |= {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
                for batch in _batches(prompts, 16 * tokens):
                    network.generate(**padded(batch, device, "left"), **settings)
            for inputs in (padded(batch, device) for batch in _batches(self.scored, tokens)):
                logprobs = network(**inputs, use_cache=False).logits[:, :-1].float().log_softmax(-1)
                logprobs.gather(-1, inputs["input_ids"][:, 1:, None]).cpu()
            for inputs in (padded(batch, device, "left") for batch in _batches(self.probed, tokens)):
                output = network(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1)
                torch.stack([layer[:, -1] for layer in output.hidden_states]).cpu()


@contextmanager
def recorded(model: Any) -> Iterator[Queries]:
    """Note what a model of the transformers backend is asked."""
    queries, decode, score, states = Queries(), model._decode, model._score, model.hidden_states

    def decoding(jobs: Sequence[Any]) -> Any:
        for job in jobs:
            queries.prompts[job.max_new_tokens, job.temperature].append(job.prompt)
        return decode(jobs)

    def scoring(pairs: Sequence[Any], top_k: int | None) -> Any:
        queries.scored += [before + after for before, after in pairs]
        return score(pairs, top_k)

    def probing(prompts: Sequence[str], layers: Sequence[int] | None = None) -> Any:
        queries.probed += model.tokenizer(list(prompts))["input_ids"]
        return states(prompts, layers)

    with patch.multiple(model, _decode=decoding, _score=scoring, hidden_states=probing):
        yield queries
