"""llama.cpp on the work of precision.py, in each of its usual precisions. It needs what gguf_file.py needs.

python benchmarks/beside_llama_cpp.py HuggingFaceTB/SmolLM2-135M [--passages 16]

Its server writes all passages at once. It gives no prompt's log-probabilities, so for `reading` it only takes in the
tokens, which leaves out the output layer and favours it.
"""

import argparse
import json
import tempfile
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
from gguf_file import quantized, served, write_gguf
from precision import licence_passages, timed

import memlab


def complete(url: str, prompts: list[list[int]], tokens: int) -> list[str]:
    body = {"prompt": prompts, "n_predict": tokens, "temperature": 0, "top_k": 1, "cache_prompt": False}
    request = urllib.request.Request(url.removesuffix("/v1") + "/completion", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return [own["content"] for own in sorted(json.load(response), key=lambda own: own["index"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--precisions", nargs="+", default=["F32", "F16", "Q8_0", "Q4_0"])
    arguments = parser.parse_args()
    tokenization = memlab.load_model(arguments.model).tokenization
    passages = licence_passages(tokenization.tokenizer, arguments.passages)
    truths = [tokenization.decode(after, after=before) for before, after in passages]
    with tempfile.TemporaryDirectory() as folder:
        exact = write_gguf(arguments.model, Path(folder, "exact.gguf"))
        for precision in arguments.precisions:
            with served(quantized(exact, precision), "-np", str(len(passages)), "-c", str(256 * len(passages))) as url:
                complete(url, [[1, 2], [3, 4]], 2)
                _, reading = timed(partial(complete, url, [before + after for before, after in passages], 1))
                replies, writing = timed(partial(complete, url, [before for before, _ in passages], 50))
            mem = np.mean([memlab.rouge_l(reply, truth) for reply, truth in zip(replies, truths, strict=True)])
            result = {"precision": precision, "reading_seconds": reading, "writing_seconds": writing, "mem": mem}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
