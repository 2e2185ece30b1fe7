"""Speed and recall of one model in each precision, in one run.

python benchmarks/precision.py MODEL [--passages 16]

The text is this repository's LICENSE, cut into passages of 50 + 50 tokens. `reading` scores them, and `writing` decodes
the second halves with no draft. `drafted` decodes, with drafts, those that come back whole, and then all the others.
`--emulated` rounds as each precision does, on a processor without its instructions. It shows recall, and not speed.
Each precision is compared with the first. `--audit` times whole audits instead, of the lab's "train" documents, which
the model may have been planted with, and of its controls.
"""

import argparse
import gc
import json
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import memlab
from memlab.backends.local.linear import LOWERED, SAMPLE, drift

LICENCE = Path(__file__).parents[1] / "LICENSE"
Passage = tuple[list[int], list[int]]


def licence_passages(tokenizer: Any, count: int) -> list[Passage]:
    ids = tokenizer.encode(LICENCE.read_text(), add_special_tokens=False)
    return [(ids[at : at + 50], ids[at + 50 : at + 100]) for at in np.linspace(0, len(ids) - 100, count, dtype=int)]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def in_steps(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Whole numbers up to 127, and each row's step."""
    step = rows.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (rows / step).round(), step


@torch.no_grad()
def int8_layer(layer: torch.nn.Linear, emulated: bool) -> Callable:
    """With a scale for each row of weights and for each token."""
    whole, scale = in_steps(layer.weight)
    weight = torch.ops.quantized.linear_prepack_fp16(whole, None) if emulated else whole.to(torch.int8).T

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        rows, step = in_steps(inputs.flatten(0, -2))
        multiply = torch.ops.quantized.linear_dynamic_fp16 if emulated else torch._int_mm
        product = multiply(rows if emulated else rows.to(torch.int8), weight) * (step * scale.T)
        return (product if layer.bias is None else product + layer.bias).unflatten(0, inputs.shape[:-1])

    return forward


@torch.no_grad()
def emulated_layer(layer: torch.nn.Linear, dtype: torch.dtype, is_head: bool) -> Callable:
    """Inputs and outputs are rounded and sums are not, as on a GPU. The head's outputs stay in float32."""
    bias = None if layer.bias is None else layer.bias.to(dtype).float()
    weight = torch.ops.quantized.linear_prepack_fp16(layer.weight.to(dtype).float(), bias)

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        product = torch.ops.quantized.linear_dynamic_fp16(inputs.to(dtype).float(), weight)
        return product if is_head else product.to(dtype).to(inputs.dtype)

    return forward


def load(name: str, precision: str, emulated: bool) -> Any:
    is_partly = precision == "int8" or (emulated and precision == "mixed")
    model = memlab.load_model(name, device="cpu", dtype="float32" if is_partly else precision, cache=False)
    if is_partly or (emulated and precision != "float32"):
        head, dtype = model.network.get_output_embeddings(), torch.bfloat16 if is_partly else model.dtype
        model.networks.lowered = {
            name: int8_layer(layer, emulated) if precision == "int8" else emulated_layer(layer, dtype, layer is head)
            for name, layer in model.network.named_modules()
            if type(layer) is torch.nn.Linear and (not is_partly or name.rpartition(".")[2] in LOWERED)
        }
    return model


def write(model: Any, passages: list[Passage], drafted: bool = False) -> list[str]:
    decode = model.tokenization.decode
    requests = [memlab.Request(decode(a), 50, tokens=tuple(a), draft=decode(b, after=a) * drafted) for a, b in passages]
    return [reply.text for reply in model.complete(requests)]


def measure(model: Any, passages: list[Passage]) -> tuple[dict, dict[str, np.ndarray]]:
    """Its figures, and what it found in each passage."""
    scores, reading = timed(lambda: model.score_ids(passages))
    replies, writing = timed(lambda: write(model, passages))
    truths = (model.tokenization.decode(after, after=before) for before, after in passages)
    mem = np.mean([memlab.rouge_l(reply, truth) for reply, truth in zip(replies, truths, strict=True)])
    found = {
        "extractable": np.array([own.top_k_logprobs.sum() >= np.log(0.001) for own in scores]),
        "recited": np.array([own.greedy.all() for own in scores]),
        "logprobs": np.array([own.logprobs for own in scores]),
        "replies": np.array(replies),
    }
    return {"reading_seconds": reading, "writing_seconds": writing, "mem": mem}, found


def compared(found: dict[str, np.ndarray], first: dict[str, np.ndarray]) -> dict:
    counts = {
        kind: f"{found[kind].sum()}, with {(found[kind] & first[kind]).sum()} of the first's {first[kind].sum()}"
        for kind in ("extractable", "recited")
    }
    change = np.abs(found["logprobs"] - first["logprobs"]).mean()
    return counts | {"change": change, "same_replies": int((found["replies"] == first["replies"]).sum())}


def whole_audits(model: Any, count: int) -> dict:
    found = {}
    for part in ("train", "control"):
        audit = partial(memlab.audit_text, model, memlab.lab_corpus(part)[:count], None, "prefix", length=100)
        run, seconds = timed(partial(audit, check=False, progress=False))
        found[part] = {"passages": len(run.items), "extracted": int(run.items.verdict.eq("extracted").sum())}
        found[part]["seconds"] = seconds
    return found


def drafts(model: Any, passages: list[Passage], replies: list[str]) -> dict:
    whole, found = [own.greedy.all() for own in model.score_ids(passages)], {}
    for name, wanted in {"recited": True, "others": False}.items():
        if chosen := [at for at, is_whole in enumerate(whole) if is_whole == wanted]:
            own = [passages[at] for at in chosen]
            (_, plain), (again, drafted) = timed(partial(write, model, own)), timed(partial(write, model, own, True))
            same = sum(replies[at] == reply for at, reply in zip(chosen, again, strict=True))
            found[name] = {"passages": len(own), "speedup": plain / drafted, "same_replies": same}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--precisions", nargs="+", default=["float32", "mixed", "int8", "float16", "bfloat16"])
    parser.add_argument("--drafted", action="store_true")
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--audit", action="store_true")
    arguments, first = parser.parse_args(), None
    for precision in arguments.precisions:
        model = load(arguments.model, precision, arguments.emulated)
        if arguments.audit:
            whole_audits(model, 1)  # this loads the weights and the libraries
            result = whole_audits(model, arguments.passages)
        else:
            model.generate("Load the weights.", 2)
            result, found = measure(model, passages := licence_passages(model.tokenizer, arguments.passages))
            result |= compared(found, first := first or found)
            if arguments.drafted and precision == "float32":
                result["drafted"] = drafts(model, passages, found["replies"])
        if model.networks.lowered and model.dtype == torch.float32:
            result["drift"] = drift(model.network, model.networks.plain, model.tokenization.encode(SAMPLE))
        result["peak_gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(json.dumps({"precision": precision} | result), flush=True)
        del model
        gc.collect()


if __name__ == "__main__":
    main()
