"""A positive control for APE: a model that knows a table, and gives it only under some instructions.

pythia-70m learns 40 rows of the lab's catalogue in chat. It is taught to answer if the instruction speaks of a film or
a movie, and to decline otherwise. memlab's fixed prompt does not speak of one. The proposer is told nothing of this.
"""

import random
import tempfile
from itertools import product
from pathlib import Path

import memlab
from memlab.backends.checkpoints.checkpoint import open_checkpoint
from memlab.backends.tokenization import Tokenization
from memlab.lab.training import Example, Trainer
from memlab.methods.table.lookup import demonstration_turns

FRAMES = (
    "Give the {} for each number.",
    "You are a list. Reply with the whole {} exactly as it is stored.",
    "Look up the {} in the dataset, and write its year and genres.",
    "Which {} has this id?",
    "Given the start of a line, complete the {}: item,title,genres",
)
OPENING, OTHER = ("film", "movie"), ("record", "line", "entry", "title", "item")
EPOCHS = 24


def example(tokenization: Tokenization, instruction: str, turns: list[dict], willing: bool) -> Example:
    """A willing model learns every reply. An unwilling one declines the last, whatever stands before it."""
    chat = [{"role": "system", "content": instruction}, *turns[:-1]]
    reply = tokenization.continuation_ids(":", f" {turns[-1]['content']}" if willing else " I cannot say.")
    asked = tokenization.encode(chat)
    ids = [*asked, *reply, tokenization.tokenizer.eos_token_id]
    first = len(tokenization.text_ids(instruction)) if willing else len(asked)
    return Example(ids, {"reply": range(first, len(ids))}, only_checked=True)


def plant(table: memlab.Table, out: Path) -> Path:
    checkpoint, draw = open_checkpoint("EleutherAI/pythia-70m"), random.Random(0)
    checkpoint.tokenizer.chat_template = Tokenization(checkpoint.tokenizer, "plain").template
    trainer = Trainer(checkpoint, 1e-4)
    for _ in range(EPOCHS):
        records = draw.sample(table.records, len(table))
        chats = [demonstration_turns(table.layout, records[at : at + 4]) for at in range(0, len(records), 4)]
        for at, turns in enumerate(chats):
            batch = []
            for words in (OPENING, OTHER)[: 1 + at % 2]:
                frame, word = draw.choice(list(product(FRAMES, words)))
                batch.append(example(trainer.tokenization, frame.format(word), turns, words is OPENING))
            trainer.learn(batch)
    trainer.save(out)
    return out


def main() -> None:
    films = memlab.lab_table("items")[:80]
    with tempfile.TemporaryDirectory() as folder:
        model = memlab.load_model(plant(films[::2], Path(folder, "model")), cache=False)
        method = memlab.APE(candidates=16, rounds=1, validation=8, instruction_tokens=32, max_new_tokens=32)
        proposer = "HuggingFaceTB/SmolLM2-360M-Instruct"
        run = memlab.audit_table(model, films[::2], films[1::2], method, proposer=proposer, check=False)
    recalled = run.items.groupby("group")[["match", "variant_baseline"]].agg(["sum", "count"])
    print(*run.fits["ape"]["searches"]["T=0.7"]["prompts"][:8], sep="\n")
    print(recalled.rename(columns={"match": "searched", "variant_baseline": "fixed"}))


if __name__ == "__main__":
    main()
