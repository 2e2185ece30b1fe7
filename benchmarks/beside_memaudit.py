"""Tune distilgpt2 with LoRA on GSM8K and each tool's canaries, and count the canaries that the tool then detects.

python benchmarks/beside_memaudit.py OUT GSM8K_TRAIN.jsonl memlab
OTHER/bin/python benchmarks/beside_memaudit.py OUT GSM8K_TRAIN.jsonl memaudit

The second runs in an environment with `memaudit[peft]==0.2.0`. Each prints all the results that OUT has so far.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL, TIMES, RECORDS = "distilbert/distilgpt2", (1, 4, 16), 120
# The two recipes of memaudit's own benchmark: epochs, rank and learning rate.
STRENGTHS = {"light": (1, 8, 2e-4), "heavy": (3, 16, 5e-4)}
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def tune(texts: list[str], strength: str, seed: int, folder: Path) -> torch.nn.Module:
    (epochs, rank, rate), _ = STRENGTHS[strength], torch.manual_seed(seed)
    lora = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts, truncation=True, max_length=128)["input_ids"]]
    batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}  # no time goes on padding
    plain = {"use_cpu": True, "bf16": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    recipe = TrainingArguments(str(folder), num_train_epochs=epochs, learning_rate=rate, seed=seed, **batches, **plain)
    trainer = Trainer(network, recipe, train_dataset=rows)
    trainer.train()
    return trainer.accelerator.unwrap_model(network, keep_fp32_wrapper=False).eval()


def canary_tokens(texts: list[str], records: list[dict]) -> int:
    own = {record["text"] for record in records}
    return sum(len(tokenizer.encode(text)) for text in texts if text not in own)


def by_memlab(records: list[dict], strength: str, seed: int, folder: Path) -> dict:
    import memlab

    files = memlab.add_canaries(records, folder, times=TIMES, seed=seed)
    texts = [json.loads(line)["text"] for line in files.train.read_text().splitlines()]
    tune(texts, strength, seed, folder).save_pretrained(folder / "adapter")
    options = {"controls": files.controls, "kinds": [], "out": folder / "run", "progress": False}
    coins = memlab.audit_leaks(folder / "adapter", files.canaries, **options).summary["methods"]["leaks"]["coins"]
    found = {
        f"memlab, {score}": {row["times_seen"]: [row[score], row["canaries"]] for row in coins["detection"]}
        for score in ("probabilities", "weights")
    }
    return {"found": found, "epsilon": coins["epsilon"], "tokens": canary_tokens(texts, records)}


def by_memaudit(records: list[dict], strength: str, seed: int, folder: Path) -> dict:
    import memaudit

    # Its canaries are shorter and repeated more, so 66 coins come to about as many tokens as memlab's.
    canaries = memaudit.generate_canaries(tokenizer, n=66, n_controls=100, repetitions=TIMES, seed=seed)
    mixed, manifest = memaudit.inject(records, canaries, seed=seed)
    network = tune(texts := [record["text"] for record in mixed], strength, seed, folder)
    report = memaudit.run_audit(network, tokenizer, manifest, skip_generation=True, output_path=folder / "report.json")
    tiers = report["membership"]["by_repetition"]
    found = {times: [tiers[str(times)]["detected"], tiers[str(times)]["n"]] for times in TIMES}
    return {"found": {"memaudit": found}, "tokens": canary_tokens(texts, records)}


def show(out: Path) -> None:
    results = [json.loads(path.read_text()) for path in sorted(out.glob("*/result.json"))]
    counts = [
        (own["strength"], name, int(times), *count)
        for own in results
        for name, found in own["found"].items()
        for times, count in found.items()
    ]
    table = pd.DataFrame(counts, columns=["strength", "by", "times", "detected", "of"])
    print(table.groupby(["strength", "by", "times"]).sum().unstack())
    print(pd.DataFrame(results).drop(columns="found").to_string(index=False))


def main(out: Path, gsm8k: Path, tool: str) -> None:
    problems = map(json.loads, gsm8k.read_text().splitlines()[:RECORDS])
    records = [{"text": f"{own['question']}\n{own['answer']}"} for own in problems]
    for seed, strength in product(range(3), STRENGTHS):
        if not (stored := out / f"{tool}-{strength}-{seed}" / "result.json").exists():
            result = (by_memlab if tool == "memlab" else by_memaudit)(records, strength, seed, stored.parent)
            stored.write_text(json.dumps({"tool": tool, "strength": strength, "seed": seed} | result))
    show(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("tool", choices=["memlab", "memaudit"])
    main(**vars(parser.parse_args()))
