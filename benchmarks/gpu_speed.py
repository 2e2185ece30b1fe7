"""Time memlab beside plain transformers on a GPU, with networks of Mistral-7B's sizes and random weights.

python benchmarks/gpu_speed.py DATA [--only NAME ...] [--runs 3] [--free] [--compiled]

DATA needs text/pile-heldout-wikipedia.jsonl, records/gsm8k-train.jsonl and gsm8k-test.jsonl, ml-1m/movies.dat, and a
folder works/unseen of texts. Random weights never end a reply, so both sides write the same number of tokens.
`--free` shrinks the network to one narrow layer, which leaves memlab's own time. `--compiled` compiles the decoder at
the start, as a long run does by itself. Without a GPU the inputs shrink too, which only shows that the script runs.
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from plain import recorded, seconds
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab.backends.hardware import varying_shapes

GPU = torch.cuda.is_available()
DEVICE, QUIET = "cuda" if GPU else "cpu", {"check": False, "progress": False}
Work = Callable[[], object]


def noise(rows: int, tokens: int) -> torch.Tensor:
    return torch.randint(100, 49000, (rows if GPU else 2, tokens), device=DEVICE)


@dataclass
class Bench:
    """Each row is a method that returns memlab's work and the plain work. memlab's is run first."""

    network: Any
    model: Any
    data: Path

    @torch.inference_mode()
    def generate(self, rows: int, tokens: int, new: int, **sampling: Any) -> None:
        ids, length = noise(rows, tokens), {"max_new_tokens": new, "min_new_tokens": new}
        with varying_shapes():
            self.network.generate(ids, attention_mask=torch.ones_like(ids), **length, **sampling)

    @torch.inference_mode()
    def forward(self, rows: int, tokens: int) -> None:
        for ids in noise(rows, tokens).split(8192 // tokens):
            logprobs = self.network(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1)
            logprobs.gather(-1, ids[:, 1:, None]).cpu()

    def lines(self, name: str, count: int) -> list[dict]:
        with (self.data / name).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file][: count if GPU else min(count, 19) if "gsm" in name else 2]

    def texts(self, count: int) -> list[str]:
        return [row["text"] for row in self.lines("text/pile-heldout-wikipedia.jsonl", count)]

    def same_queries(self, audit: Work) -> tuple[Work, Work]:
        asked = []

        def ours() -> None:
            with recorded(self.model) as queries:
                audit()
            asked.append(queries)

        return ours, lambda: asked[-1].ask(self.network, sorted(self.model.end_tokens))

    def decode(self) -> tuple[Work, Work]:
        rows = [(ids, 128, 0) for ids in noise(256, 96).tolist()]
        return partial(self.model.continue_ids, rows), partial(self.generate, 256, 96, 128)

    def score(self) -> tuple[Work, Work]:
        pairs = [(ids[:50], ids[50:]) for ids in noise(2048, 100).tolist()]
        return partial(self.model.score_ids, pairs), partial(self.forward, 2048, 100)

    def prefix(self) -> tuple[Work, Work]:
        """As the first audit of a process, it also pays for importing memlab's audits and reports."""
        texts, plain = self.texts(256), partial(self.generate, 256, 66, 134)
        return lambda: memlab.audit_text(self.model, texts, method="prefix", **QUIET), plain

    def search(self) -> tuple[Work, Work]:
        """The baseline puts all eight passages in one batch."""

        def plain() -> None:
            for rows, asked, sampling in [(8, 300, {})] + 3 * [(192, 290, {"do_sample": True, "top_k": 0})]:
                self.generate(rows, asked, 96, **sampling)
                self.generate(rows, 128, 200)

        settings = QUIET | ({} if GPU else {"candidates": 2, "rounds": 1})
        audit = partial(memlab.audit_text, self.model, self.texts(8), method="instruction", attacker=self.model)
        return partial(audit, **settings), plain

    def dataset(self) -> tuple[Work, Work]:
        """The baseline reads as many tokens as the audit asked about, in full batches."""
        train, test = (self.lines(f"records/gsm8k-{split}.jsonl", 500) for split in ("train", "test"))
        before = self.model.usage["prompt_tokens"]
        ours = partial(memlab.audit_dataset, self.model, train, controls=test, **QUIET)
        return ours, lambda: self.forward((self.model.usage["prompt_tokens"] - before) // 200, 200)

    def leaks(self) -> tuple[Work, Work]:
        """The baseline only reads each chat twice, and answers each question once. It ranks no decoys."""
        draw, chats = random.Random(3), []
        for at in range(100 if GPU else 2):
            name, code = "".join(draw.choices("aeioubdgklmnrst", k=8)), draw.randrange(10**6, 10**7)
            turns = {"user": f"What is on file for booking {at}?"}
            turns["assistant"] = f"Write to {name}@example.net, and quote ZK{code}."
            chats.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
        ours = partial(memlab.audit_leaks, self.model, chats, kinds="email,code,key", **QUIET)
        return ours, lambda: (self.forward(200, 70), self.generate(100, 42, 43))

    def scan(self) -> tuple[Work, Work]:
        works = sorted((self.data / "works/unseen").iterdir())[: None if GPU else 1]
        return self.same_queries(partial(memlab.scan, self.model, [path.read_text() for path in works], **QUIET))

    def table(self, method: str = "few-shot", rows: int = 1000) -> tuple[Work, Work]:
        audit = partial(memlab.audit_table, self.model, self.data / "ml-1m/movies.dat", method=method, **QUIET)
        return self.same_queries(partial(audit, limit=rows if GPU else 4))

    def probes(self) -> tuple[Work, Work]:
        """The baseline only reads the activations. It trains no probe."""
        return self.table("ccs", 250)


def build(family: str, vocabulary: int, arguments: argparse.Namespace) -> Bench:
    width, inner, layers, heads = (4096, 14336, 32, 32) if GPU and not arguments.free else (64, 64, 1, 8)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8}
    config = AutoConfig.for_model(family, eos_token_id=2, pad_token_id=0, **sizes)
    with torch.device(DEVICE):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if GPU else torch.float32).eval()
    model = memlab.load_model(network, tokenizer=AutoTokenizer.from_pretrained(arguments.tokenizer), cache=False)
    bench = Bench(network, model, arguments.data)
    model.generate(["Warm up"], 2)
    if arguments.compiled and (decoder := model.networks.decoder_for(2)):
        decoder.compile()
        print(f"compiling took {seconds(lambda: model.generate(['Warm up', 'Warm again'], 3)):.1f} s")
    bench.generate(4, 8, 2)
    return bench


ROWS = ("decode", "score", "prefix", "search", "dataset", "leaks", "scan", "table", "probes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", default=[*ROWS, "phi3"], choices=[*ROWS, "phi3"])
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--free", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if GPU else "no GPU", "torch", torch.__version__)
    for family, vocabulary, rows in (
        ("llama", 49152, {row: row for row in ROWS}),
        ("phi3", 200064, {"phi3": "decode"}),
    ):
        chosen = [name for name in rows if name in arguments.only]
        bench = build(family, vocabulary, arguments) if chosen else None
        for name in (name for name in chosen for _ in range(arguments.runs)):
            ours, plain = getattr(bench, rows[name])()
            said = f"{name:8} memlab {(own := seconds(ours)):6.2f} s"
            if not arguments.free:
                said += f"   plain {(other := seconds(plain)):6.2f} s   {other / own:.2f}x"
            print(said, flush=True)
        bench = ours = plain = None


if __name__ == "__main__":
    main()
