"""A package outside memlab that adds a backend, a probability-based method and a role."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import memlab


class LetterModel(memlab.Model):
    """`letters:FILE` predicts each character from the few before it, by counting in a file."""

    abilities = frozenset({"score"})

    def __init__(self, path, *, order=6):
        super().__init__(f"letters:{path}", cache=False)
        self.text, self.order = Path(path).read_text(encoding="utf-8"), order
        self.counts = Counter(self.text[at : at + n] for n in (order, order + 1) for at in range(len(self.text)))
        self.tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")  # for cutting passages

    def identity(self):
        return {"backend": "letters", "characters": len(self.text), "order": self.order}

    def _complete(self, requests):
        return ((index, memlab.Reply("")) for index in range(len(requests)))

    def score(self, pairs):
        def logprobs(prompt, continuation):
            text = prompt[-self.order :] + continuation
            grams = (text[at : at + self.order + 1] for at in range(len(continuation)))
            return np.log([(self.counts[gram] + 0.01) / (self.counts[gram[:-1]] + 1) for gram in grams])

        return [memlab.TokenScores(logprobs(*pair)) for pair in pairs]


@dataclass(frozen=True, kw_only=True)
class Edge(memlab.TextMethod):
    name = "edge"
    summary = "Sets the model's loss on the hidden text against a rival's."
    access, needs = "probabilities", ("score",)
    roles = (memlab.Role("rival", needs="score"),)
    statistic = "excess_loss"
    measures = (memlab.Measure("excess_loss", "Loss beyond the rival’s, in nats", direction="lower"),)

    weight: float = 1.0

    def run(self, model, items, *, seed=0, rival):
        pairs = [(passage.prefix, passage.suffix) for passage in items]
        for passage, own, other in zip(items, model.score(pairs), rival.score(pairs), strict=True):
            excess = float(self.weight * other.logprobs.sum() - own.logprobs.sum())
            yield memlab.Attempt(passage.id, passage.prefix, scores={"excess_loss": excess}, chosen=True)
