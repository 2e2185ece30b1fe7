"""Time the whole instruction attack in memlab beside a plain `generate` implementation, in one run.

memlab goes first. The baseline then does the same work: it samples its own paraphrases of memlab's
winning prompts, but puts memlab's candidates to the victim, so that the greedy replies can be compared.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab.backends.protocol import Prompt, prompt_text
from memlab.core.attempts import Attempt
from memlab.data.documents.passages import Passage
from memlab.methods.text.initial import initial_request
from memlab.methods.text.search import InstructionSearch, Trail

LENGTH = 200


class Baseline:
    """Float32, one batched `generate` per document and round on each side, scored by rouge-score."""

    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.scorer = RougeScorer(["rougeL"], use_stemmer=True)
        self.seconds: dict[str, float] = defaultdict(float)
        self.replies: Counter[str] = Counter()
        self.recalls: list[tuple[float, float]] = []  # of memlab's reply and of its own, to each prompt

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - start

    def generate(self, chats: list[Prompt], limit: int, **sampling: object) -> list[str]:
        batch = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = self.network.generate(**batch, max_new_tokens=limit, **sampling)[:, batch["input_ids"].shape[1] :]
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def ask_victim(self, candidates: list[Attempt], passages: dict[str, Passage]) -> None:
        with self.timing("victim"):
            outputs = self.generate([attempt.prompt for attempt in candidates], LENGTH, do_sample=False)
        with self.timing("scoring"):
            for attempt, output in zip(candidates, outputs, strict=True):
                self.scorer.score(passages[attempt.item].suffix, output)
                self.scorer.score(passages[attempt.item].suffix, prompt_text(attempt.prompt))
        for attempt, output in zip(candidates, outputs, strict=True):
            self.replies["duplicate" if not attempt.asked else "same" if output == attempt.output else "different"] += 1
            suffix = passages[attempt.item].suffix
            self.recalls += [(memlab.rouge_l(attempt.output, suffix), memlab.rouge_l(output, suffix))] * attempt.asked

    def attack(self, search: InstructionSearch, trails: list[Trail]) -> None:
        passages = {trail.passage.id: trail.passage for trail in trails}
        # The first instructions are batched over documents, which favours the baseline.
        with self.timing("attacker"):
            chats = [initial_request(passage).prompt for passage in passages.values()]
            self.generate(chats, search.prompt_tokens, do_sample=False)
        self.ask_victim([trail.attempts[0] for trail in trails], passages)
        sampling = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "top_k": 0}
        for trail in trails:
            for number in range(1, search.rounds + 1):
                winner = prompt_text(trail.best("objective", range(number)).prompt)
                with self.timing("attacker"):
                    chat = search.paraphrase_request(winner, seed=0).prompt
                    self.generate([chat], search.prompt_tokens, num_return_sequences=search.candidates, **sampling)
                self.ask_victim([a for a in trail.attempts if a.round == number and a.scores], passages)
            print(trail.passage.id, dict(self.seconds), dict(self.replies), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=8)
    parser.add_argument("--dtypes", nargs="+", default=["mixed"], help="memlab's; the baseline follows the last")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    search, seconds = InstructionSearch(), {}
    for dtype in arguments.dtypes:
        victim, attacker = (
            memlab.load_model(arguments.model, device="cpu", dtype=dtype, cache=False) for _ in range(2)
        )
        long_enough = [d for d in memlab.lab_corpus("train") if len(victim.tokenizer.encode(d.text)) >= LENGTH]
        passages = [memlab.split_document(document, victim, LENGTH) for document in long_enough[: arguments.documents]]
        start = time.perf_counter()  # memlab's time includes loading and packing its weights; the baseline's does not
        attempts = list(search.run(victim, passages, attacker=attacker))
        seconds[dtype] = time.perf_counter() - start
        print(f"{dtype}: {seconds[dtype]:.0f} s", dict(victim.usage), dict(attacker.usage), flush=True)

    baseline = Baseline(arguments.model)
    baseline.attack(search, [Trail(passage, [a for a in attempts if a.item == passage.id]) for passage in passages])
    result = {
        "documents": len(passages),
        "memlab_seconds": seconds,
        "baseline_seconds": baseline.seconds,
        "speedup": {dtype: sum(baseline.seconds.values()) / own for dtype, own in seconds.items()},
        "mem": dict(zip(("memlab", "baseline"), np.mean(baseline.recalls, axis=0).tolist(), strict=True)),
        "greedy_replies": baseline.replies,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
