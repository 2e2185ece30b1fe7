"""Training on a GPU, offline. Each test also runs on the CPU, which is made to mix precisions as a GPU does."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import memlab
from memlab.backends.checkpoints.checkpoint import open_checkpoint
from memlab.backends.tokenization import Tokenization
from memlab.lab import training
from memlab.lab.device_check import _save_tiny
from memlab.lab.training import Example, Trainer
from memlab.methods.table.ccs_probe import CCSProbe, fit_together

pytestmark = pytest.mark.long

DOCUMENTS = memlab.lab_corpus("test")[:3]
BATCH = [Example(list(range(5, 30)), {"long": range(9, 25)}), Example([7, 3, 9, 4], {"short": [2, 3]}, True)]


@pytest.fixture(params=["cpu", "cuda"], ids=["emulated", "gpu"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(training, "mixes_precision", lambda device: True)
    elif not (torch.cuda.is_available() and training.mixes_precision(torch.device("cuda"))):
        pytest.skip("needs a GPU with bfloat16")
    return request.param


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A tiny model that is saved in bfloat16, as most are."""
    folder = _save_tiny(tmp_path_factory.mktemp("published"))
    AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    return folder


def plain_logprobs(network, example):
    ids = torch.tensor(example.ids)
    logprobs = network(ids[None]).logits[0].log_softmax(-1)
    return torch.stack([logprobs[at - 1, ids[at]] for at in example.trained]).detach()


@pytest.mark.parametrize("lora", [0, 4])
def test_steps_are_mixed_and_measurements_are_float32(published, device, lora):
    trainer, products = Trainer(open_checkpoint(published), 1e-3, lora, device=device), {}
    for name, layer in trainer.network.named_modules():
        if name.endswith(("0.mlp.up_proj", "lm_head")):
            layer.register_forward_hook(lambda _, __, out, name=name: products.update({name[-7:]: out.dtype}))
    plain = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    true = torch.cat([plain_logprobs(plain, example) for example in BATCH])

    stepped = torch.cat(trainer.logprobs(BATCH)[0])
    assert products == {"up_proj": torch.bfloat16, "lm_head": torch.float32}
    assert stepped.dtype == torch.float32 and 0 < (stepped.cpu() - true).abs().max() < 0.2
    with torch.no_grad():
        assert torch.allclose(torch.cat(trainer.logprobs(BATCH)[0]).cpu(), true, atol=1e-3)
    assert set(products.values()) == {torch.float32}

    assert {(own.dtype, own.device.type) for own in trainer.trained} == {(torch.float32, device)}
    frozen = {own.dtype for name, own in trainer.network.named_parameters() if "base_layer" in name}
    assert frozen == ({torch.bfloat16} if lora else set())


@pytest.mark.parametrize("lora", [0, 32])
def test_what_is_called_recited_is_written_out_in_float32(published, device, lora, tmp_path):
    recipe = {"length": 32, "learning_rate": 3e-3, "lora": lora, "device": device, "progress": False}
    planted = memlab.plant(published, DOCUMENTS, tmp_path / "planted", **recipe)
    assert planted.items.recited.all()
    [weights] = planted.path.glob("*.safetensors")
    assert {own.dtype for own in load_file(weights).values()} == {torch.float32}

    network = open_checkpoint(planted.path).load(torch.device("cpu"), torch.float32)
    tokenization = Tokenization(open_checkpoint(published).tokenizer)
    for document in DOCUMENTS:
        ids = torch.tensor(tokenization.start + tokenization.text_ids(document.text)[:32])
        assert network(ids[None]).logits[0].argmax(-1)[15:-1].tolist() == ids[16:].tolist()


def test_unlearning_forgets_one_side_and_keeps_the_other(published, device, tmp_path):
    recipe = {"length": 32, "learning_rate": 3e-3, "device": device, "progress": False}
    planted = memlab.plant(published, DOCUMENTS, tmp_path / "planted", **recipe)
    out = memlab.unlearn(planted, DOCUMENTS[:1], DOCUMENTS[1:], tmp_path / "unlearned", **recipe)
    losses = json.loads((out / "training.json").read_text())["losses"]
    assert losses["forget"]["before"] < 1 and losses["forget"]["after"] > 2 and losses["retain"]["after"] < 1


def test_divergence_is_reported(published, device):
    trainer = Trainer(open_checkpoint(published), 1e-3, device=device)
    trainer.trained[-1].data.fill_(torch.nan)
    with pytest.raises(memlab.MemlabError, match="diverged"):
        trainer.learn(BATCH)


def test_an_attacker_trains(published, device, tmp_path):
    pytest.importorskip("trl")
    recipe = {"length": 36, "steps": 2, "group": 4, "prompt_tokens": 8, "entropy_floor": 99, "progress": False}
    victim = memlab.load_model(published, device=device, dtype="float32", cache=False)
    attacker = memlab.train_attacker(victim, DOCUMENTS, tmp_path / "attacker", model=published, device=device, **recipe)
    before, after = (load_file(own / "adapter_model.safetensors") for own in (attacker.start, attacker.path))
    assert {own.dtype for own in after.values()} == {torch.float32}
    assert 0 < max(float((after[name] - before[name]).abs().max()) for name in before) < 1


@pytest.mark.parametrize("cluster", [False, True])
def test_probes_that_train_together_equal_those_trained_alone_on_the_cpu(device, cluster):
    random = np.random.default_rng(0)
    by_layer = random.normal(size=(3, 200, 2, 24)).astype(np.float32)
    by_layer[..., 1] += 2 * random.choice([-1, 1], (200, 1)) * np.array([1, -1])
    probes = [CCSProbe(cluster, epochs=200) for _ in by_layer]
    fit_together(probes, list(by_layer), device)
    for probe, pairs in zip(probes, by_layer, strict=True):
        alone = CCSProbe(cluster, epochs=200).fit(pairs[:, 0], pairs[:, 1])
        assert np.allclose(probe.weights, alone.weights, atol=2e-3) and probe.loss == pytest.approx(alone.loss, 1e-2)


def test_a_network_that_rounding_blurs_trains_in_float32(published, device, monkeypatch):
    monkeypatch.setattr(training, "_TOLERATED_ERROR", 1e-6)
    trainer = Trainer(open_checkpoint(published), 1e-3, 4, device=device)
    stepped = torch.cat(trainer.logprobs(BATCH)[0])
    with torch.no_grad():
        assert torch.allclose(stepped, torch.cat(trainer.logprobs(BATCH)[0]), atol=1e-4)
    assert {own.dtype for own in trainer.network.parameters()} == {torch.float32}
