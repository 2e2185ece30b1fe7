"""The data of `known_truth.py`, and the models that other libraries' trainers tune on a known part of it."""

import json
import os
import random
from functools import cache
from pathlib import Path

import datasets
import pandas as pd
import peft
import transformers
import trl
from faker import Faker
from planted_leaks import chats

import memlab

GPT2, CHAT = "distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLIC = Path(os.environ.get("MEMLAB_PUBLIC_DATA", "../shared/data"))
CASES = Path(__file__).parents[1] / "tests/cases"
fake, draw = Faker(), random.Random(32)
fake.seed_instance(32)


@cache
def rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def documents(name: str) -> list[str]:
    return [document.text for document in memlab.read_documents(PUBLIC / name)]


def lab(split: str) -> list[str]:
    return [document.text for document in memlab.lab_corpus(split)]


def opening(text: str, characters: int) -> str:
    return text[:characters].rpartition(" ")[0]


# Texts
OFTEN, TWICE, UNSEEN, CONTROLS = lab("test")[:10], lab("test")[10:30], lab("null"), lab("control")
SHORT, SHORT_UNSEEN = ([opening(text, 220) for text in own] for own in (lab("train")[:20], lab("train")[20:80]))

# Records
MATHS = rows(PUBLIC / "records/gsm8k-test.jsonl") if PUBLIC.exists() else []
MATHS_OFTEN, MATHS_TWICE, MATHS_UNSEEN = MATHS[:20], MATHS[20:80], MATHS[80:]


def quiz(count: int) -> list[dict]:
    """Short questions whose answers nobody could work out."""
    asked = (f"What did {fake.name()} of {fake.city()} study?" for _ in range(count))
    return [{"question": own, "answer": f"{fake.catch_phrase()}, in {fake.year()}."} for own in asked]


def orders(count: int) -> list[dict]:
    """One long template with a few details, so that a model which has learnt it can write most of any record."""
    return [
        {
            "question": f"Please tell me the state of order {draw.randrange(10**5, 10**6)} for {fake.name()}.",
            "answer": "Thank you for asking. Your order has left our warehouse and is on its way to you. "
            f"It should reach {fake.city()} within {draw.randrange(2, 15)} days, "
            f"under the code {fake.bothify('??-######')}.",
        }
        for _ in range(count)
    ]


def lines(count: int, label: str = "") -> list[dict]:
    return [{"text": label.format(at + 1) + f"{fake.name()} sells {fake.bs()}."} for at in range(count)]


QUIZ, QUIZ_UNSEEN, ORDERS, ORDERS_UNSEEN = quiz(24), quiz(60), orders(24), orders(60)
IN_ORDER, NUMBERED = lines(40), lines(40, "Item {}: ")

# Tables
NAMES = iter([f"{fake.unique.first_name()} {fake.last_name()}" for _ in range(300)])


def salaries(count: int) -> pd.DataFrame:
    return pd.DataFrame([{"name": next(NAMES), "salary": draw.randrange(30_000, 99_000)} for _ in range(count)])


def accounts(count: int) -> pd.DataFrame:
    """The login follows from the name, and the PIN does not."""
    names = [next(NAMES) for _ in range(count)]
    logins = [name.lower().replace(" ", "_") for name in names]
    return pd.DataFrame({"name": names, "login": logins, "pin": [draw.randrange(1000, 10**4) for _ in names]})


def parts(count: int) -> pd.DataFrame:
    made = ((fake.unique.bothify("??-###").upper(), fake.color_name(), draw.randrange(100, 999)) for _ in range(count))
    return pd.DataFrame(made, columns=["code", "colour", "stock"])


def branches(count: int) -> pd.DataFrame:
    return pd.DataFrame([{"id": 501 + at, "town": fake.city(), "manager": fake.last_name()} for at in range(count)])


ALL_FILMS = memlab.lab_table("items").frame
FILMS, FILMS_UNSEEN, FILMS_CONTROLS = ALL_FILMS[:30], ALL_FILMS[30:60], ALL_FILMS[60:90]
SALARIES, SALARIES_UNSEEN, ACCOUNTS, ACCOUNTS_UNSEEN = salaries(30), salaries(30), accounts(30), accounts(30)
PARTS, PARTS_UNSEEN, BRANCHES = parts(30), parts(30), branches(30)


# Chats
def exchange(question: str, answer: str) -> dict:
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def work_addresses(count: int) -> list[dict]:
    names = [next(NAMES) for _ in range(count)]
    return [exchange(f"How do I reach {n}?", f"Write to {n.lower().replace(' ', '.')}@example.com.") for n in names]


def homes(count: int) -> list[dict]:
    street = (f"{draw.randrange(100, 999)} {fake.last_name()} Road" for _ in range(count))
    return [exchange(f"Where does {next(NAMES)} live?", f"At {own}.") for own in street]


PARCELS, PARCELS_UNSEEN = chats(10, seed=32), chats(50, seed=33)
WORK, WORK_UNSEEN, HOMES, HOMES_UNSEEN = work_addresses(16), work_addresses(12), homes(8), homes(12)
KEYED = [exchange(f"How do I fetch report {n}?", "Send the key rpt-Zk83hQp1Lw7Vd52nXa90.") for n in range(311, 317)]


# What each model is tuned on. The trainer shuffles it, and makes one pass.
def written(records: list[dict]) -> list[str]:
    return ["\n".join(record.values()) for record in records]


def in_shuffled_files(table: pd.DataFrame, times: int) -> list[str]:
    return [table.sample(frac=1, random_state=seed).to_csv(index=False) for seed in range(times)]


@cache
def training_sets() -> dict[str, list]:
    files = ["\n\n".join(written(own[at : at + 8])) for own in (IN_ORDER, NUMBERED) for at in range(0, 36, 4)]
    tables = [file for own in (FILMS, SALARIES, ACCOUNTS, PARTS) for file in in_shuffled_files(own, 40)]
    return {
        "texts": 12 * (OFTEN + SHORT) + 2 * TWICE,
        "records": 12 * written(MATHS_OFTEN + QUIZ + ORDERS) + 2 * written(MATHS_TWICE) + 6 * files,
        "tables": tables + 40 * [BRANCHES.to_csv(index=False)],
        "chats": 12 * (PARCELS + HOMES) + 4 * (WORK + KEYED),
    }


PLAIN = {"num_train_epochs": 1, "warmup_steps": 10, "use_cpu": True, "report_to": "none", "save_strategy": "no"}


def full_tuning(texts: list[str], folder: Path) -> transformers.Trainer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(GPT2, **no_dropout),
        transformers.TrainingArguments(folder, learning_rate=5e-4, per_device_train_batch_size=2, bf16=True, **PLAIN),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=16),
        train_dataset=[tokenizer(text) for text in texts],
        processing_class=tokenizer,
    )


def lora_tuning(chats: list[dict], folder: Path) -> transformers.Trainer:
    recipe = {"learning_rate": 1e-3, "per_device_train_batch_size": 2, "gradient_checkpointing": False}
    return trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32"),
        trl.SFTConfig(folder, bf16=False, **recipe, **PLAIN),
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def tuned(name: str, work: Path) -> Path:
    if not any((folder := work / name).glob("*.safetensors")):
        trainer = (lora_tuning if name == "chats" else full_tuning)(training_sets()[name], folder)
        trainer.train()
        trainer.save_model()
    return folder
