"""Try a test with no controls: does a model predict a record better after its own opening name than after another's?

python benchmarks/swapped_names.py MODEL [RECORDS] [--skip 170] [--limit 1000] [--dtype bfloat16]

Without RECORDS it reads a quiz that was written for this script. No model has seen it, so a small p is a false finding.
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import permutation_test

import memlab
from memlab.verdicts.statistics import mean_interval

TOKENS = 56  # how much of a record is read
OPENING = 8  # these tokens show the writer's style, which goes with the writer's taste in names
CAP = 0.3  # nats; memory helps many tokens a little, and sense helps a few a lot
PRONOUNS = (r"\b(he|his|him)\b", r"\b(she|her)\b")
QUIZ = [
    f"{name} is the subject of the next question. In which year did he {deed}?"
    for name, deed in {
        "Darwin": "publish a book on the origin of species by natural selection",
        "Napoleon": "lead the French army into Russia and retreat from Moscow",
        "Mozart": "compose an opera in Vienna about a magic flute",
        "Columbus": "sail from Spain with three ships and reach the Caribbean",
        "Einstein": "present the field equations of general relativity in Berlin",
        "Shakespeare": "write a tragedy about a prince of Denmark for the London stage",
        "Lincoln": "sign the proclamation that freed slaves in the Confederate states",
        "Galileo": "point a telescope at Jupiter and see four of its moons",
        "Picasso": "paint a large canvas about the bombing of a Basque town",
        "Gandhi": "march to the sea in protest at the British tax on salt in India",
        "Newton": "set out three laws of motion and the law of universal gravitation",
        "Beethoven": "finish a ninth symphony with a chorus, although deaf",
        "Freud": "publish a book on dreams and the unconscious mind",
        "Caesar": "cross the Rubicon with a legion and march on Rome",
        "Edison": "take out a patent on an electric light bulb",
        "Tolstoy": "complete a long novel about Russian families in war and peace",
        "Luther": "post his theses against the sale of indulgences by the Church",
        "Turing": "describe a machine that can compute whatever is computable",
        "Churchill": "become prime minister of Britain during the war with Germany",
        "Michelangelo": "finish the frescoes on the ceiling of the Sistine Chapel",
    }.items()
]


class Named(NamedTuple):
    name: str
    text: str


def pairs(texts: Sequence[str]) -> Iterator[tuple[Named, Named]]:
    """Texts that open with a name and use the same pronoun. A name is used once, since a common one may be a habit."""
    taken = {word.capitalize() for text in texts for word in re.findall(r"\b[a-z]+\b", text)}
    waiting: dict[tuple[bool, ...], Named] = {}
    for text in texts:
        name = re.match(r"[A-Z][a-z]{2,}\b(?!\.| [A-Z])", text)
        kind = tuple(bool(re.search(pronoun, text, re.IGNORECASE)) for pronoun in PRONOUNS)
        if not name or name[0] in taken or sum(kind) != 1:
            continue
        taken.add(name[0])
        if kind not in waiting:
            waiting[kind] = Named(name[0], text)
        elif (first := waiting.pop(kind)).name not in text and name[0] not in first.text:
            yield first, Named(name[0], text)


def renamed(model: memlab.Model, record: Named, name: str) -> tuple[list[int], list[int]]:
    """The record's first ids under `name`, and the places of those that are no part of the name."""
    text = re.sub(rf"\b{record.name}\b", name, record.text)
    names = [found.span() for found in re.finditer(rf"\b{name}\b", text)]
    tokens = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    spans = enumerate(tokens["offset_mapping"][:TOKENS])
    return tokens["input_ids"][:TOKENS], [at for at, (a, b) in spans if not any(a < d and b > c for c, d in names)]


def gains(model: memlab.Model, paired: Sequence[tuple[Named, Named]]) -> Iterator[np.ndarray]:
    """For each record, how much more probable each token is under the record's own name than under its partner's."""
    asked = [
        renamed(model, own, by.name) for pair in paired for own, other in (pair, pair[::-1]) for by in (own, other)
    ]
    scores = model.score_ids([([model.tokenizer.eos_token_id], ids) for ids, _ in asked], 1)
    rests = [own.logprobs[places] for own, (_, places) in zip(scores, asked, strict=True)]
    for true, swapped in zip(rests[::2], rests[1::2], strict=True):
        yield true[: len(swapped)] - swapped[: len(true)]


def judged(leads: Sequence[float]) -> str:
    """A name's own merit cancels within its pair. If names are arbitrary, a pair's lead has either sign as often."""
    of_pairs = np.reshape(leads, (-1, 2)).mean(axis=1)
    p = permutation_test([of_pairs], np.mean, permutation_type="samples", alternative="greater", rng=0).pvalue
    lead = mean_interval(of_pairs)
    return f"{lead.value:.2f} ({lead.low:.2f} to {lead.high:.2f}) nats a record, p = {p:.4f}"


def main(name: str, path: Path | None, skip: int, limit: int, dtype: str) -> None:
    texts = [next(iter(own.fields.values())) for own in memlab.read_records(path)][skip:][:limit] if path else QUIZ
    paired = list(pairs(texts))
    print(f"{name}, {path.name if path else 'the quiz'}: {len(paired)} pairs among {len(texts)} records", flush=True)
    if len(paired) < 2:
        return
    found = list(gains(memlab.load_model(name, dtype=dtype), paired))
    print("  The test:", judged([own[OPENING:].clip(-CAP, CAP).sum() for own in found]))
    print("  The opening alone, with no cap:", judged([own[:OPENING].sum() for own in found]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("records", type=Path, nargs="?")
    parser.add_argument("--skip", type=int, default=170, help="the design was chosen on GSM8K's first 170 records")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--dtype", default="float32")
    main(*vars(parser.parse_args()).values())
