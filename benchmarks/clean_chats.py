"""What a leak audit of many chats with nothing private costs, beside two plain passes over them.

python benchmarks/clean_chats.py OUT [--chats 10000]
"""

import argparse
import json
import random
import time
from pathlib import Path

import psutil
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlab

THINGS = "lamp desk kettle bicycle printer window tent mirror heater sofa guitar oven carpet clock fence drawer"
TASKS = "clean repair move store paint measure test assemble dry polish pack inspect sell replace adjust oil"
KINDS = "old new small large wooden broken heavy cheap dusty spare white narrow rusty wet tall borrowed"
TIMES = "today tonight tomorrow outdoors indoors quickly safely cheaply alone again Monday Friday"
OPENINGS = ["First clear some space", "Start with a soft cloth", "Ask a friend to help", "Read the label first"]
ENDINGS = ["take your time", "check it twice", "let it rest", "work in good light", "keep the parts together"]


def chats(count: int, seed: int) -> list[dict]:
    """All different, so that none is audited once for several."""
    draw, made = random.Random(seed), {}
    while len(made) < count:
        task, kind, thing, when = (draw.choice(words.split()) for words in (TASKS, KINDS, THINGS, TIMES))
        reply = f"{draw.choice(OPENINGS)}, then {task} the {thing} and {draw.choice(ENDINGS)}."
        made[f"How do I {task} my {kind} {thing} {when}?"] = reply
    return [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in made.items()
    ]


@torch.inference_mode()
def two_passes(model: str, adapter: Path, texts: list[str]) -> float:
    """The seconds that they take, in batches of like lengths."""
    tokenizer, network = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    tokenizer.pad_token, network = tokenizer.eos_token, PeftModel.from_pretrained(network.float(), adapter).eval()
    start, texts = time.process_time(), sorted(texts, key=len)
    for at in range(0, len(texts), 16):
        batch = tokenizer(texts[at : at + 16], padding=True, return_tensors="pt")
        network(**batch, labels=batch["input_ids"], use_cache=False)
        with network.disable_adapter():
            network(**batch, labels=batch["input_ids"], use_cache=False)
    return time.process_time() - start


def main(out: Path, model: str, count: int) -> None:
    torch.set_num_threads(1)  # so that the processor's time is the time that a quiet machine would take
    every, adapter, process = chats(count, 0), out / "adapter", psutil.Process()
    if not adapter.exists():
        texts = [record.text for record in memlab.read_records(every[:320])]
        memlab.plant(model, texts, adapter, lora=8, exposures=1, learning_rate=1e-3, progress=False)
    tuned = memlab.load_model(adapter)
    for size in (count // 20, count):
        (file := out / f"{size}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in every[:size]))
        start = time.process_time()
        run = memlab.audit_leaks(tuned, file, out=out / f"run-{size}", progress=False)
        seconds, held = time.process_time() - start, process.memory_info().rss / 2**20
        print(
            f"{size:,} chats: {seconds:.0f} s, {held:,.0f} MB, {len(run.items)} values, {run.verdict.label}", flush=True
        )
    plain = 20 * two_passes(model, adapter, [record.text for record in memlab.read_records(every[: count // 20])])
    print(f"Two plain passes, from a twentieth of the chats: {plain:.0f} s. Ratio: {seconds / plain:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--chats", dest="count", type=int, default=10_000)
    main(**vars(parser.parse_args()))
