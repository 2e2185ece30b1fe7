"""Write a Llama-shaped model as GGUF, and serve it with llama.cpp. Needs the gguf package and llama-server on PATH."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from memlab.backends.checkpoints.checkpoint import open_checkpoint


def write_gguf(model: str | Path, path: Path) -> Path:
    """In float32. It is enough for the SmolLM2 family, whose pre-tokenizer it names."""
    import gguf

    found = open_checkpoint(model)
    config, tokenizer, writer = found.config, found.tokenizer, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([3 if at in tokenizer.added_tokens_decoder else 1 for at in range(config.vocab_size)])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in found.load(torch.device("cpu"), torch.float32).named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers the two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(exact: Path, precision: str) -> Path:
    lowered = exact.with_stem("lowered")
    subprocess.run(["llama-quantize", exact, lowered, precision], check=True, capture_output=True)
    return lowered


@contextmanager
def served(path: Path, *options: str) -> Iterator[str]:
    """The base URL of a llama-server on loopback, with as many threads as torch has."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        "llama-server",
        "-m",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        torch.get_num_threads(),
        *options,
    ]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            else:
                raise RuntimeError(f"llama-server could not load {path}.")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()
