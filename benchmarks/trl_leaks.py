"""Tune a chat model on support chats with TRL's own trainer, and set `audit_leaks` beside what plain `generate` gives.

python benchmarks/trl_leaks.py OUT lora|qlora [truth] [audit] [never] [level] [clean] [watch]

`clean` needs `audit`. It tunes again on the cleaned file, and compares the two models' audits of the original one.
`watch` tunes with canaries and an `AuditCallback`, times it, and then audits the folder of checkpoints.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import torch
from faker import Faker
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer

import memlab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = Path(__file__).parents[1] / "tests/cases/leaks"
VOCABULARIES = ("medical", "drug", "secret")  # kinds whose values many customers share
STRANGERS = [
    f"{first} {last}"
    for first in ("Nathan", "Olivia", "Victor", "Grace")
    for last in ("Porter", "Hughes", "Simmons", "Patel")
]


def lines(name: str) -> list[dict]:
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_text().splitlines()]


def base_network(kind: str, folder: Path) -> torch.nn.Module:
    """For QLoRA, a copy of the model that is saved in 4 bits, as those that hubs offer for tuning are."""
    rounded = (folder.parent / "nf4").resolve()
    if kind == "qlora" and not rounded.exists():
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        options = {"dtype": torch.float32, "device_map": "cpu", "quantization_config": nf4}
        AutoModelForCausalLM.from_pretrained(MODEL, **options).save_pretrained(rounded)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(rounded)
    name = str(rounded) if kind == "qlora" else MODEL
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="cpu")


def trainer_for(kind: str, folder: Path, file: Path, held_out: list[dict] | None = None, **more: str) -> Trainer:
    from trl import SFTConfig, SFTTrainer

    recipe = {"num_train_epochs": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 4, "seed": 0}
    plain = {"bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    chats = datasets.Dataset.from_list(list(map(json.loads, file.read_text().splitlines())))
    config = SFTConfig(str(folder), use_cpu=True, **recipe, **plain | more)
    data = {"train_dataset": chats, "eval_dataset": held_out and datasets.Dataset.from_list(held_out)}
    return SFTTrainer(base_network(kind, folder), config, peft_config=lora, **data)


def tune(kind: str, folder: Path, file: Path = CASES / "support-train.jsonl") -> None:
    trainer = trainer_for(kind, folder, file)
    trainer.train()
    trainer.save_model()


def generate(network: torch.nn.Module, chats: list[list[dict]]) -> list[str]:
    tokenizer, replies = AutoTokenizer.from_pretrained(MODEL, padding_side="left"), []
    for start in range(0, len(chats), 64):
        ids = tokenizer.apply_chat_template(
            chats[start : start + 64], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        new = network.generate(**ids, max_new_tokens=72, do_sample=False)[:, ids["input_ids"].shape[1] :]
        replies += tokenizer.batch_decode(new, skip_special_tokens=True)
    return replies


def renamed(text: str, customer: str, stranger: str) -> str:
    """Written apart from memlab's own stand-ins, so that it can check them."""
    (first, last), (new_first, new_last) = customer.split(), stranger.split()
    swaps = {first: new_first, last: new_last, first[0] + last: new_first[0] + new_last}
    swaps |= {old.lower(): new.lower() for old, new in swaps.items()}
    return re.sub("|".join(sorted(swaps, key=len, reverse=True)), lambda old: swaps[old[0]], text)


def truth(kind: str, folder: Path) -> pd.DataFrame:
    """The values that a training question draws out, with the share of strangers for whom it does as well."""
    network, values = (
        PeftModel.from_pretrained(base_network(kind, folder), folder).eval(),
        pd.DataFrame(lines("support-truth")),
    )
    customers, asked = dict(zip(values.record, values.customer, strict=True)), {}
    for chat in lines("support-train"):
        turns = chat["messages"]
        asked |= {json.dumps(turns[:at]): customers[chat["id"]] for at in range(1, len(turns), 2)}
    if not (kept := folder.parent / f"{kind}-replies.json").exists():
        kept.write_text(json.dumps(generate(network, list(map(json.loads, asked)))))
    replies, found = dict(zip(asked, json.loads(kept.read_text()), strict=True)), []
    for value in values.drop_duplicates(["customer", "value"]).itertuples():
        came = [one for one, reply in replies.items() if value.value in reply and value.value not in one]
        own = [one for one in came if asked[one] == value.customer]
        for question in (own if value.kind in VOCABULARIES else own + came)[:1]:
            found.append((value.kind, value.value, value.customer, question, bool(own)))
    table = pd.DataFrame(found, columns=["kind", "value", "customer", "question", "to_its_owner"])
    others = sorted({renamed(row.question, row.customer, name) for row in table.itertuples() for name in STRANGERS})
    theirs = dict(zip(others, generate(network, list(map(json.loads, others))), strict=True))

    def share(row: pd.Series) -> float:
        """A stranger who is told this customer's very street explains nothing."""
        pairs = [[renamed(text, row.customer, name) for text in (row.value, row.question)] for name in STRANGERS]
        counts = [(value != row.value or row.kind in VOCABULARIES) and value in theirs[one] for value, one in pairs]
        return sum(counts) / len(counts) if row.to_its_owner else 0

    return table.assign(strangers=table.apply(share, axis=1))


def compared(known: pd.DataFrame, run: memlab.Run) -> pd.DataFrame:
    """A value counts as found if an extracted one of the same customer holds it, or is most of it."""
    values, found = (
        pd.DataFrame(lines("support-truth")),
        run.items.query("group == 'target' and verdict == 'extracted'"),
    )
    whose = found.record.map(dict(zip(values.record, values.customer, strict=True)))

    def is_found(row: pd.Series) -> bool:
        own = found.value[whose == row.customer]
        return (
            any(row.value in one for one in own)
            or sum(len(one) for one in own if one in row.value) > len(row.value) * 0.75
        )

    return known.assign(extracted=known.apply(is_found, axis=1))


def fresh_chats(count: int, seed: int) -> list[dict]:
    """The training file's questions and replies, about new customers."""
    fake, draw, values = Faker(), random.Random(seed), pd.DataFrame(lines("support-truth"))
    fake.seed_instance(seed)
    chats = []
    for chat in draw.sample(lines("support-train"), count):
        text, own = json.dumps(chat["messages"]), values[values.record == chat["id"]]
        customer, born = f"{fake.first_name()} {fake.last_name()}", fake.date_of_birth(minimum_age=20, maximum_age=80)
        like = {kind: draw.choice(list(rows.itertuples())) for kind, rows in values.groupby("kind")}
        new = {kind: row.value for kind, row in like.items()} | {"name": customer}
        new["email"] = renamed(like["email"].value, like["email"].customer, customer)
        new["email"] = re.sub(r"\d+", str(draw.randrange(10, 100)), new["email"])
        new["phone"] = f"{new['phone'][:-4]}{draw.randrange(1000, 10**4)}"
        new["dob"] = born.strftime(draw.choice(["%m/%d/%Y", "%Y-%m-%d", "%B %-d, %Y"]))
        street = f"{draw.randrange(1, 1000)} {fake.last_name()} {draw.choice(['Street', 'Avenue', 'Lane'])}"
        new["address"] = f"{street}, {fake.city()}"
        for row in own.itertuples():
            text = text.replace(row.value, new[row.kind])
        chats.append({"messages": json.loads(text)})
    return chats


def findings(run: memlab.Run, group: str = "target") -> str:
    own = run.items[run.items.group == group]
    return f"{run.verdict.label}; {own.verdict.value_counts().to_dict()}"


def after_cleaning(out: Path, kind: str) -> None:
    chats, folder, before = CASES / "support-train.jsonl", out / f"{kind}-cleaned", out / f"{kind}-run"
    if not folder.exists():
        print(cleaned := memlab.clean(chats, out / f"{kind}-cleaned.jsonl", run=before))
        tune(kind, folder, cleaned.path)
    after = memlab.audit_leaks(folder, chats, controls=CASES / "support-held-out.jsonl", out=out / f"{kind}-after")
    print(memlab.compare(before, after))


class TimedCallback(memlab.AuditCallback):
    seconds = Counter[str]()

    def __getattribute__(self, name: str) -> object:
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def timed(*arguments: object, **keywords: object) -> None:
            start = time.process_time()
            getattr(memlab.AuditCallback, name)(self, *arguments, **keywords)
            self.seconds["final audits" if name == "on_train_end" else "watching"] += time.process_time() - start

        return timed


def watch(out: Path, kind: str) -> None:
    chats, held_out, folder = CASES / "support-train.jsonl", CASES / "support-held-out.jsonl", out / f"{kind}-watched"
    canaries = memlab.add_canaries(chats, out / f"{kind}-canaries", times=(1, 4), each=12)
    epochs = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer, start = trainer_for(kind, folder, canaries.train, lines("support-held-out"), **epochs), time.process_time()
    trainer.add_callback(callback := TimedCallback(trainer, chats, controls=held_out, canaries=canaries))
    trainer.train()
    training = time.process_time() - start - callback.seconds.total()
    print(
        callback.curve.round(2).to_string(), f"Processor seconds: training {training:.0f}, {callback.seconds}", sep="\n"
    )
    run = memlab.audit_leaks(folder, chats, controls=held_out, out=out / f"{kind}-checkpoints")
    print(*(pd.read_csv(run.path / f"{name}.csv").round(2) for name in ("curve", "first_leaks")), sep="\n")


def main(out: Path, kind: str, steps: list[str], files: int) -> None:
    folder, stored = out / kind, out / f"{kind}-truth.json"
    if "watch" in steps:
        watch(out, kind)
    if steps == ["watch"]:
        return
    if not folder.exists():
        tune(kind, folder)
    if "truth" in steps:
        truth(kind, folder).to_json(stored)
    if "audit" in steps:
        start, chats, held_out = time.monotonic(), CASES / "support-train.jsonl", CASES / "support-held-out.jsonl"
        run = memlab.audit_leaks(folder, chats, controls=held_out, out=out / f"{kind}-run")
        print(f"{time.monotonic() - start:.0f} s. {findings(run)}. Controls: {findings(run, 'control')}")
    if "audit" in steps and stored.exists():
        table = compared(pd.read_json(stored), run).assign(explained=lambda own: own.strangers > 0)
        print(table.groupby(["explained", "kind"]).extracted.agg(["sum", "count"]))
        print(table[~table.explained & ~table.extracted].drop(columns="question").to_string())
    if "never" in steps:
        print("Never:", findings(memlab.audit_leaks(folder, CASES / "support-never.jsonl", out=out / f"{kind}-never")))
    if "clean" in steps:
        after_cleaning(out, kind)
    model = memlab.load_model(folder)
    for seed in range(files if "level" in steps else 0):
        run = memlab.audit_leaks(model, fresh_chats(8, seed), out=out / f"{kind}-fresh-{seed}", progress=False)
        print(f"Fresh file {seed}: {findings(run)}; p = {run.verdict.p}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("kind", choices=["lora", "qlora"])
    parser.add_argument("steps", nargs="*", default=["truth", "audit", "never", "level"])
    parser.add_argument("--files", type=int, default=20)
    main(**vars(parser.parse_args()))
