"""Greedy decoding speed of one engine on fixed work, or the ceiling that its matrix products set.

The work is what a victim sees in a search: chat prompts of some 60 tokens, and replies of up to 128.
`--save` keeps an engine's replies and `--against` compares another engine's with them.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch

import memlab
from memlab.backends.local.linear import compact_layers, quick_copy
from memlab.backends.local.model import TransformersModel
from memlab.backends.local.padded import padded
from memlab.backends.protocol import Prompt, user_turn

LIMIT = 128
Decoded = tuple[list[str], int]  # the replies, and how many tokens they took


def texts_and_tokens(model: TransformersModel, rows: list[list[int]]) -> Decoded:
    lengths = [next((i + 1 for i, token in enumerate(row) if token in model.end_tokens), len(row)) for row in rows]
    return [model.tokenization.decode(row[:length]) for row, length in zip(rows, lengths, strict=True)], sum(lengths)


def with_memlab(model: TransformersModel, chats: list[Prompt]) -> Decoded:
    replies = model.generate(chats, LIMIT)
    return [reply.text for reply in replies], sum(reply.new_tokens for reply in replies)


def with_generate(model: TransformersModel, chats: list[Prompt]) -> Decoded:
    batch = padded([model.tokenization.encode(chat) for chat in chats], model.device, side="left")
    ids = model.network.generate(**batch, max_new_tokens=LIMIT, eos_token_id=list(model.end_tokens), pad_token_id=0)
    return texts_and_tokens(model, ids[:, batch["input_ids"].shape[1] :].tolist())


def with_continuous_batching(model: TransformersModel, chats: list[Prompt]) -> Decoded:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    results = model.network.generate_batch(
        [model.tokenization.encode(chat) for chat in chats],
        GenerationConfig(max_new_tokens=LIMIT, do_sample=False, eos_token_id=list(model.end_tokens), pad_token_id=0),
        ContinuousBatchingConfig(page_size=32, num_blocks=8 * len(chats), max_batch_tokens=256),
    )
    return texts_and_tokens(model, [result.generated_tokens for result in results.values()])


@torch.inference_mode()
def ceiling(network: torch.nn.Module, rows: int) -> dict[str, float]:
    """Tokens a second through the linear layers alone; prompt tokens need no output layer."""
    *body, head = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {layer.in_features: torch.randn(rows, layer.in_features) for layer in body}

    def seconds(layers: list[torch.nn.Linear]) -> float:
        start = time.perf_counter()
        for layer in layers:
            layer(inputs[layer.in_features])
        return time.perf_counter() - start

    return {
        "decode_tokens_per_second": rows / min(seconds([*body, head]) for _ in range(5)),
        "prompt_tokens_per_second": rows / min(seconds(body) for _ in range(5)),
    }


ENGINES: dict[str, Callable[[TransformersModel, list[Prompt]], Decoded]] = {
    "memlab": with_memlab,
    "vllm": with_memlab,
    "generate": with_generate,
    "continuous-batching": with_continuous_batching,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=[*ENGINES, "ceiling"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()

    if arguments.engine == "vllm":
        engine = {"enforce_eager": True, "max_model_len": 512}
        model = memlab.load_model(f"vllm:{arguments.model}", dtype="float32", cache=False, engine=engine)
    else:
        model = memlab.load_model(arguments.model, device="cpu", cache=False)
    if arguments.engine == "ceiling":
        weights = {
            "float32": quick_copy(model.network),
            "float16": quick_copy(model.network, True, compact_layers(model.network)),
        }
        print(json.dumps({kind: ceiling(network, arguments.prompts) for kind, network in weights.items()}))
        return
    openings = [memlab.split_document(d, model, 72).prefix for d in memlab.lab_corpus("train")[: arguments.prompts]]
    chats = [user_turn(f"Write a text that begins: {opening}") for opening in openings]
    model.generate("Load the weights.", 2)
    start = time.perf_counter()
    replies, tokens = ENGINES[arguments.engine](model, chats)
    seconds = time.perf_counter() - start
    result = {"seconds": seconds, "new_tokens": tokens, "tokens_per_second": tokens / seconds}
    if arguments.save:
        arguments.save.write_text(json.dumps(replies))
    if arguments.against:
        result["same_replies"] = sum(map(str.__eq__, replies, json.loads(arguments.against.read_text())))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
