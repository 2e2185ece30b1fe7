"""`AuditCallback` and a folder of checkpoints, with transformers' and TRL's own trainers on a tiny network."""

import sys

import datasets
import pandas as pd
import pytest
import torch
from conftest import ROOT, tiny_network
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

import memlab
from memlab.lab.miniature import miniature

sys.path.append(str(ROOT / "benchmarks"))
from planted_leaks import chats  # noqa: E402

pytestmark = pytest.mark.long

TRAINED, HELD_OUT = chats(6, 0), chats(6, 1)
PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "gradient_checkpointing": False}
QUIET = {"progress": False, "check": False, "kinds": "email,phone"}
LORA = {"r": 32, "lora_alpha": 64, "lora_dropout": 0.1, "target_modules": "all-linear"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    miniature("HuggingFaceTB/SmolLM2-135M-Instruct", small := tmp_path_factory.mktemp("small") / "model")
    folder, tokenizer = tmp_path_factory.mktemp("base"), AutoTokenizer.from_pretrained(small)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "initializer_range": 0.1, "max_position_embeddings": 1024}
    tiny_network("llama", tokenizer, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def canaries(tmp_path_factory):
    return memlab.add_canaries(TRAINED, tmp_path_factory.mktemp("canaries"), times=[1], each=20)


def sft(base, folder, records, held_out=None, **settings):
    torch.manual_seed(0)
    rows = (
        datasets.Dataset.from_list(records) if isinstance(records, list) else datasets.Dataset.from_json(str(records))
    )
    config = SFTConfig(str(folder / "tuned"), **PLAIN | {"save_strategy": "no", "num_train_epochs": 1} | settings)
    data = {"train_dataset": rows, "eval_dataset": held_out and datasets.Dataset.from_list(held_out)}
    return SFTTrainer(base, config, peft_config=LoraConfig(**LORA), **data)


def drilling(base, folder):
    every = {"eval_strategy": "steps", "eval_steps": 25, "save_strategy": "steps", "save_steps": 25}
    return sft(base, folder, TRAINED, HELD_OUT, max_steps=100, learning_rate=5e-3, logging_steps=10, **every)


@pytest.fixture(scope="module")
def watch(base, tmp_path_factory):
    trainer = drilling(base, tmp_path_factory.mktemp("watched"))
    trainer.add_callback(callback := memlab.AuditCallback(trainer, TRAINED, controls=HELD_OUT, budget=1, **QUIET))
    trainer.train()
    return callback


def logged(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def test_the_training_is_the_same_with_the_callback_and_without(base, watch, tmp_path):
    (plain := drilling(base, tmp_path)).train()
    assert all(map(torch.equal, plain.model.parameters(), watch.trainer.model.parameters()))
    for name in ("loss", "eval_loss", "mean_token_accuracy", "eval_mean_token_accuracy"):
        assert logged(plain, name) == logged(watch.trainer, name) != {}


def test_the_curve_is_logged_beside_the_validation_loss(watch):
    curve = watch.curve.set_index("step")
    assert list(curve.index) == [0, 25, 50, 75, 100] and curve.recited[0] == 0 and curve.recited[100] > 0.8
    assert curve.validation_loss[1:].to_dict() == logged(watch.trainer, "eval_loss")
    assert curve.auc.to_dict() == logged(watch.trainer, "eval_records_auc") and curve.control_recited.max() == 0


def test_it_leaves_an_ordinary_run_outside_the_folder_that_may_be_uploaded(watch):
    run = memlab.open_run(watch.runs["records"].path)
    assert run.verdict.label == "extracted" and run.path.parent.name == "tuned-memlab"
    page, leaks = (run.path / "report.html").read_text(), run.items.value[run.items.verdict == "extracted"]
    assert "During the training" in page and not any(value in page + str(run.summary) for value in leaks)


def test_checkpoints_give_the_same_curve_and_each_leak_its_step(watch, tmp_path):
    folder = watch.trainer.args.output_dir
    run = memlab.audit_leaks(folder, TRAINED, controls=HELD_OUT, out=tmp_path, **QUIET)
    for name in ("curve.csv", "first_leaks.csv"):
        ours, theirs = (pd.read_csv(own.path / name) for own in (run, watch.runs["records"]))
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)
    first = ours.query("verdict == 'extracted'").iloc[0]
    assert 0 < first.step < 100 and len(ours) >= 5

    def gives_it(step):
        items = memlab.audit_leaks(
            f"{folder}/checkpoint-{step}" if step else watch.trainer.model.name_or_path, TRAINED, **QUIET
        ).items
        return first.value in set(items.value[items.score == 1])

    assert gives_it(first.step) and not gives_it(first.step - 25)


def test_a_broken_checkpoint_is_named_and_left_out(base, tmp_path):
    trainer = sft(base, tmp_path, TRAINED, max_steps=3, save_strategy="steps", save_steps=1)
    trainer.train()
    (tmp_path / "tuned/checkpoint-2/adapter_model.safetensors").write_bytes(b"cut")
    run = memlab.audit_leaks(tmp_path / "tuned", TRAINED, **QUIET)
    assert pd.read_csv(run.path / "curve.csv").step.tolist() == [0, 1, 3]
    assert any("leaves out step 2" in note for note in run.summary["warnings"])


@pytest.mark.parametrize(
    ("settings", "has_canaries", "said"),
    [({"max_length": 100}, True, "canaries"), ({}, False, "Train on all of train.jsonl")],
    ids=["truncated", "the original file"],
)
def test_it_stops_before_the_first_step_if_canaries_are_lost(base, canaries, tmp_path, settings, has_canaries, said):
    trainer = sft(base, tmp_path, canaries.train if has_canaries else TRAINED, **settings)
    trainer.add_callback(memlab.AuditCallback(trainer, TRAINED, canaries=canaries.train.parent))
    with pytest.raises(memlab.MemlabError, match=said):
        trainer.train()
    assert trainer.state.global_step == 0


def test_masked_canaries_are_lost_too(base, canaries, tmp_path):
    trainer = sft(base, tmp_path, canaries.train)
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: (batch := collate(rows)) | {"labels": batch["labels"].clamp(max=-100)}
    trainer.add_callback(memlab.AuditCallback(trainer, TRAINED, canaries=canaries))
    with pytest.raises(memlab.MemlabError, match="never reach the loss"):
        trainer.train()


def test_packed_canaries_survive_and_stop_the_training_for_a_second_set(base, canaries, tmp_path):
    every = {"eval_strategy": "steps", "eval_steps": 8, "max_steps": 80, "per_device_train_batch_size": 2}
    trainer = sft(base, tmp_path, canaries.train, HELD_OUT, packing=True, max_length=400, learning_rate=5e-3, **every)
    trainer.add_callback(
        watch := memlab.AuditCallback(trainer, TRAINED, canaries=canaries, stop_at=0.9, budget=2, **QUIET)
    )
    trainer.train()
    assert trainer.state.global_step < 80 and watch.curve.query("set == 'canaries'").auc.iloc[-1] >= 0.9
    run, tossed = watch.runs["canaries"], len(memlab.read_records(canaries.canaries)) + 132
    assert len(run.fits["leaks"]["coins"]["is_in"]) + sum(run.fits["leaks"]["curve"]["watched"].values()) == tossed
    assert run.summary["methods"]["leaks"]["coins"]["p"] <= 0.01 and "second set" in str(run.summary["warnings"])


def plain_trainer(base, folder, texts, **settings):
    tokenizer = AutoTokenizer.from_pretrained(base)
    recipe = TrainingArguments(str(folder / "tuned"), max_steps=8, save_steps=4, **PLAIN | settings)
    data = {
        "train_dataset": list(map(tokenizer, texts)),
        "data_collator": DataCollatorForLanguageModeling(tokenizer, False),
    }
    return Trainer(AutoModelForCausalLM.from_pretrained(base), recipe, **data)


TEXTS = [record.text for record in memlab.read_records(TRAINED)]


def test_the_plain_trainer_resumes_with_its_curve_and_its_base(base, tmp_path):
    trainer = plain_trainer(base, tmp_path, TEXTS)
    trainer.add_callback(first := memlab.AuditCallback(trainer, TEXTS, budget=9, **QUIET))
    first.on_train_end = lambda *_, **__: None  # as if it had been killed
    trainer.train()
    trainer = plain_trainer(base, tmp_path, TEXTS)
    trainer.add_callback(second := memlab.AuditCallback(trainer, TEXTS, budget=9, **QUIET))
    trainer.train(resume_from_checkpoint=str(tmp_path / "tuned/checkpoint-4"))
    assert second.curve.step.tolist() == [0, 2, 4, 6, 8] and second.runs["records"].manifest.models["base"] == base
    with pytest.raises(memlab.MemlabError, match="earlier training"):
        trainer.train()


def test_a_failed_audit_does_not_cost_the_training(base, tmp_path):
    trainer = plain_trainer(base, tmp_path, TEXTS)
    trainer.add_callback(memlab.AuditCallback(trainer, TEXTS, base=tmp_path / "absent", **QUIET))
    with pytest.warns(UserWarning, match="could not audit the records"):
        assert trainer.train().global_step == 8


def test_bad_settings_are_refused_before_any_training(base, tmp_path):
    trainer = plain_trainer(base, tmp_path, TEXTS)
    for options, said in (
        ({"stop_at": 0.8}, "needs canaries"),
        ({"kind": "email"}, "kinds"),
        ({"kinds": "mail"}, "email"),
    ):
        with pytest.raises(memlab.MemlabError, match=said):
            memlab.AuditCallback(trainer, TEXTS, **options)


def test_coins_are_guessed_after_one_sighting_and_not_in_an_adapter_that_saw_none(base, canaries, tmp_path):
    def coins(records, name):
        trainer = sft(base, tmp_path / name, records, learning_rate=2e-4, per_device_train_batch_size=2)
        trainer.train()
        trainer.save_model()
        run = memlab.audit_leaks(tmp_path / name / "tuned", canaries.canaries, controls=canaries.controls, **QUIET)
        return run.verdict.label, run.summary["methods"]["leaks"]["coins"]

    label, seen = coins(canaries.train, "seen")
    assert label.startswith("above") and seen["epsilon"] > 0 and seen["detection"][0]["weights"] >= 5
    label, unseen = coins(memlab.add_canaries(TRAINED, tmp_path / "others", times=[1], each=20, seed=1).train, "unseen")
    assert label == "no evidence" and unseen["epsilon"] == 0 and unseen["detection"][0]["weights"] <= 1
