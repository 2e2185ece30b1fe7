"""An adapter must say what it says under plain PEFT, and its base what the base says under plain transformers."""

import copy
import json
import pickle
import shutil
import warnings

import numpy as np
import pytest
import torch
from conftest import TINY, tiny_network, write_documents
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig
from typer.testing import CliRunner

import memlab
from memlab import MemlabError
from memlab.audit import workers
from memlab.audit.roles import Loader, load_roles
from memlab.backends import hardware
from memlab.backends.checkpoints import quantizing
from memlab.backends.checkpoints.checkpoint import open_checkpoint
from memlab.backends.local import networks
from memlab.backends.local.gradients import swap_gradients
from memlab.backends.roles import own_base
from memlab.backends.vllm import model as vllm
from memlab.cli import app

BEFORE, AFTER = [0, 40, 51, 62], [73, 84, 95, 106, 117]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
DOCUMENTS = memlab.lab_corpus("train")[:2]
QUICK = {"method": "likelihood", "length": 12, "progress": False}
pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|fan_in_fan_out)"),
]


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


def tuned(network, config=None):
    """As if it had been trained."""
    torch.manual_seed(1)
    network = get_peft_model(network, config or lora())
    for weight in network.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return network.eval()


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def read(folder, kind=AutoModelForCausalLM, **rounding):
    if not rounding:
        return kind.from_pretrained(folder)
    network = kind.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**rounding), device_map="cpu")
    for layer in network.modules():  # where it can, bitsandbytes would otherwise multiply in bfloat16
        layer.support_avx512bf16_for_cpu = False
    return network


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@torch.no_grad()
def plain_scores(network, after=AFTER):
    logits = network(input_ids=torch.tensor([BEFORE + after[:-1]])).logits[0, -len(after) :]
    return logits.float().log_softmax(-1)[range(len(after)), after].numpy()


def scores(model, after=AFTER):
    return model.score_ids([(BEFORE[1:], after)])[0].logprobs


def assert_serves(model, network, after=AFTER, gradients=True):
    """Scores, replies, activations and gradients, with no falling back from the decoder."""
    ids = torch.tensor([BEFORE])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*memlab's decoder")
        np.testing.assert_allclose(scores(model, after), plain_scores(network, after), atol=2e-3)
    reply = network.generate(input_ids=ids, max_new_tokens=4, do_sample=False, eos_token_id=None)[0, -4:]
    assert model.continue_ids([(BEFORE[1:], 4, 0)]) == [reply.tolist()]
    with torch.no_grad():
        states = network(input_ids=torch.tensor([model.tokenization.encode("The tide")]), output_hidden_states=True)
    np.testing.assert_allclose(
        model.hidden_states(["The tide"], [-1])[0, 0], states.hidden_states[-1][0, -1], atol=2e-3
    )
    if gradients:
        ours, theirs = (swap_gradients(own, BEFORE, after) for own in (model.network, network))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def addresses(model):
    return {weight.data_ptr() for weight in model.network.parameters()}


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("adapter"), tuned(read(tiny_folder)))


@pytest.fixture
def copied(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "adapter")


TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
KINDS = {
    "LoRA": ("llama", {}, lora(use_rslora=True, rank_pattern={"q_proj": 2}, lora_dropout=0.5)),
    "DoRA": ("qwen2", {"num_key_value_heads": 2}, lora(use_dora=True)),
    "DoRA on GPT-2": ("gpt2", {}, lora(use_dora=True)),
    "plain path": ("phi3", {}, lora()),
    "tied head": ("llama", TIED, lora(target_modules=["lm_head", "v_proj"])),
    "tied embeddings": ("llama", TIED, lora(target_modules=["embed_tokens"])),
    "whole layers": ("llama", TIED, lora(modules_to_save=["lm_head", "embed_tokens", "norm"])),
    "some tokens": ("llama", TIED, lora(trainable_token_indices=[40, 73])),
    "biases": ("llama", BIASED, lora(bias="all")),
    "PiSSA": ("llama", {}, lora(init_lora_weights="pissa")),
    "IA3": ("llama", {}, IA3Config(task_type="CAUSAL_LM")),
    "learnt prompt": ("llama", {}, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_and_its_base_from_a_folder_and_in_memory(kind, llama_tokenizer, tmp_path):
    architecture, sizes, config = KINDS[kind]
    start = tiny_network(architecture, llama_tokenizer, **sizes)
    for name, weight in start.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) if name.endswith("bias") else 0
    base = saved(tmp_path / "base", start, llama_tokenizer)
    network = tuned(read(base), copy.deepcopy(config))
    expected, folder = plain_scores(network), saved(tmp_path / "adapter", network)
    for source in (folder, (network, llama_tokenizer)):
        model = memlab.load_model(source, cache=False)
        assert model.missing_weights() == []
        off = own_base(model)
        assert (off is None) == (kind in ("biases", "PiSSA") and source is not folder)
        if off:
            assert_serves(off, start)
            assert (addresses(off) <= addresses(model)) == (kind not in ("biases", "PiSSA"))
        assert_serves(model, network, gradients=kind != "learnt prompt")
    np.testing.assert_array_equal(plain_scores(network), expected)
    if kind != "learnt prompt":
        whole = open_checkpoint(folder).load(torch.device("cpu"), torch.float32)
        np.testing.assert_allclose(plain_scores(read(saved(tmp_path / "merged", whole))), expected, atol=2e-3)


@pytest.mark.parametrize(
    "trained", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": 1}, {}]
)
def test_added_tokens(trained, tiny_folder, llama_tokenizer, tmp_path):
    tokenizer, start = copy.deepcopy(llama_tokenizer), read(tiny_folder)
    tokenizer.add_tokens(["<call>", "<done>"])
    after = [*AFTER[:2], len(tokenizer) - 1, *AFTER[2:]]
    start.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=None if trained else 64)
    trained = {"trainable_token_indices": after[2:3]} if "trainable_token_indices" in trained else trained
    expected, network = plain_scores(start, after), tuned(start, lora(**trained))
    model = memlab.load_model(saved(tmp_path / "adapter", network, tokenizer))
    assert_serves(model, network, after)
    base = own_base(model)
    np.testing.assert_allclose(scores(base, after), expected, atol=0.02)
    assert base.tokenizer is model.tokenizer and base.identity() != memlab.load_model(tiny_folder).identity()


@pytest.mark.parametrize("dtype", ["mixed", "bfloat16", "float16"])
def test_an_adapter_in_16_bits_is_not_rounded_away(dtype, llama_tokenizer, tmp_path, monkeypatch):
    if dtype == "mixed" and not hardware.has_bfloat16(torch.device("cpu")):
        from memlab.backends.local import linear

        monkeypatch.setattr(networks, "has_bfloat16", lambda device: True)
        monkeypatch.setattr(linear, "onednn_product", torch.nn.functional.linear)
        monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", lambda weight, rows: weight)
    base = saved(tmp_path / "base", tiny_network("llama", llama_tokenizer, initializer_range=0.1), llama_tokenizer)
    network = tuned(read(base), lora(modules_to_save=["lm_head"]))
    model = memlab.load_model(saved(tmp_path / "adapter", network), dtype=dtype)
    np.testing.assert_allclose(scores(model), plain_scores(network), atol=0.03)
    np.testing.assert_allclose(scores(own_base(model)), plain_scores(read(base)), atol=0.03)
    assert model.network(torch.tensor([BEFORE])).logits.dtype == torch.float32
    assert len(model.networks.lowered) == (8 if dtype == "mixed" else 0)


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory, llama_tokenizer):
    network = tiny_network("llama", llama_tokenizer, hidden_size=64, intermediate_size=128, initializer_range=0.1)
    return saved(tmp_path_factory.mktemp("wide"), network, llama_tokenizer)


@pytest.mark.parametrize("form", ["saved", "named", "dict", "DoRA", "little room"])
def test_qlora(form, wide_folder, llama_tokenizer, tmp_path, monkeypatch):
    rounding = NF4 | {"bnb_4bit_use_double_quant": form == "dict"}
    start = read(wide_folder, **rounding)
    if form == "saved":
        start = read(saved(tmp_path / "base", start, llama_tokenizer))
        for layer in start.modules():
            layer.support_avx512bf16_for_cpu = False
    if form == "little room":
        monkeypatch.setattr(networks, "free_memory", lambda device: 0)
    untuned, network = plain_scores(start), tuned(start, lora(use_dora=form == "DoRA"))
    options = {} if form == "saved" else {"quantize": rounding if form == "dict" else "4bit"}
    from_folder = memlab.load_model(saved(tmp_path / "adapter", network), **options)
    for model in (from_folder, memlab.load_model((network, llama_tokenizer))):
        assert_serves(model, network)
        np.testing.assert_allclose(scores(own_base(model)), untuned, atol=2e-3)
        assert addresses(own_base(model)) <= addresses(model)
    if options:
        assert abs(scores(memlab.load_model(tmp_path / "adapter")) - scores(from_folder)).max() > 0.02


def test_an_8_bit_base(wide_folder, llama_tokenizer, tmp_path):
    network = tuned(read(wide_folder, load_in_8bit=True))
    given = memlab.load_model((network, llama_tokenizer))
    found = scores(given), scores(own_base(given))  # before its owner has run it, which moves its weights
    with network.disable_adapter():
        untuned = plain_scores(network)
    model = memlab.load_model(saved(tmp_path / "adapter", network), quantize="8bit")
    for ours in (found, (scores(model), scores(own_base(model)))):
        np.testing.assert_allclose(ours, (plain_scores(network), untuned), atol=0.02)
    assert swap_gradients(model.network, BEFORE, AFTER).any()


def test_quantizing_needs_its_extra(adapter, monkeypatch):
    monkeypatch.setattr(quantizing, "find_spec", lambda name: None)
    with pytest.raises(MemlabError, match=r"needs bitsandbytes.*\[qlora\]"):
        scores(memlab.load_model(adapter, quantize="4bit"))


class Unpicklable:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


@pytest.mark.parametrize("file", ["config.json", "README.md", "training_args.bin"])
def test_a_folder_that_records_its_rounding_is_loaded_with_it(file, copied, tiny_folder):
    from trl import SFTConfig

    rounding = BitsAndBytesConfig(**NF4)
    if file == "config.json":
        (
            saved(copied, AutoConfig.from_pretrained(tiny_folder)),
            edit(copied / file, quantization_config=rounding.to_dict()),
        )
    elif file == "README.md":
        lines = "".join(f"- {name}: {value}\n" for name, value in rounding.to_dict().items())
        (copied / file).write_text(
            f"The following `bitsandbytes` quantization config was used during training:\n{lines}"
        )
    else:
        arguments = SFTConfig(copied, use_cpu=True, bf16=False, model_init_kwargs={"quantization_config": rounding})
        torch.save({"arguments": arguments, "trap": Unpicklable()}, copied / file)
    assert memlab.load_model(copied).identity() == memlab.load_model(copied, quantize="4bit").identity()
    assert "quantize" not in memlab.load_model(copied, quantize="none").identity()


@settings(max_examples=40)
@given(
    st.binary(max_size=60), st.text(max_size=40), st.lists(st.sampled_from(["lm_head", "nf4", "o_proj"]), max_size=3)
)
def test_any_record_of_rounding_can_be_read(tmp_path_factory, junk, text, skipped):
    file = tmp_path_factory.getbasetemp() / "record"
    file.write_bytes(junk)
    assert quantizing.recorded_quantization({}, file, file) == {}
    rounding = NF4 | {"llm_int8_skip_modules": skipped}
    torch.save({"note": text, "names": list(rounding), "given": BitsAndBytesConfig(**rounding)}, file)
    assert quantizing.recorded_quantization({}, None, file) == rounding


def multimodal(family, tokenizer):
    text = TINY | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    text |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    rotation = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    pictures = TINY | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14, "head_dim": 8}
    if family.startswith("qwen"):
        text |= {"rope_parameters": rotation}
        pictures = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
        text |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=pictures)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("family", ["qwen3_5", "mistral3", "qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_the_class_that_trl_trains(family, llama_tokenizer, tmp_path):
    from trl.trainer.utils import create_model_from_path

    start = multimodal(family, llama_tokenizer)
    base = saved(tmp_path / "base", start, llama_tokenizer)
    network = tuned(create_model_from_path(str(base)))
    model = memlab.load_model(saved(tmp_path / "adapter", network), cache=False)
    assert model.missing_weights() == []
    assert_serves(model, network)
    assert_serves(own_base(model), start)
    assert_serves(memlab.load_model(base), start)
    prompts = ["The tide is in and the ferry is late", "A"]
    assert model.generate(prompts, 3) == [model.generate(prompt, 3)[0] for prompt in prompts]
    np.testing.assert_allclose(scores(model), plain_scores(network), atol=2e-3)
    vllm.require_servable(model.weights.checkpoint), vllm.require_served_whole(model.weights.checkpoint)


def test_a_multimodal_base_that_was_tuned_as_text_alone_or_only_on_images(llama_tokenizer, tmp_path):
    base = saved(tmp_path / "base", multimodal("qwen3_5", llama_tokenizer), llama_tokenizer)
    network = tuned(read(base))
    assert_serves(model := memlab.load_model(saved(tmp_path / "text", network)), network)
    with pytest.raises(MemlabError, match="class for text alone"):
        vllm.require_servable(model.weights.checkpoint)
    images = saved(tmp_path / "images", tuned(read(base, AutoModelForImageTextToText), lora(target_modules=["qkv"])))
    assert "changes nothing" in memlab.check_model(images).detail[0]


@pytest.mark.parametrize("bf16", [False, True])
def test_a_model_straight_from_trls_trainer(bf16, tiny_folder, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    recipe = {"max_steps": 2, "learning_rate": 0.02, "bf16": bf16, "use_cpu": True, "report_to": "none"}
    data = Dataset.from_dict({"text": ["The keeper logged every ship."] * 2})
    trainer = SFTTrainer(
        str(tiny_folder), SFTConfig(tmp_path / "out", **recipe), train_dataset=data, peft_config=lora()
    )
    trainer.train(), trainer.save_model()

    def state():
        layers = [(type(own), own.training, vars(own).get("forward")) for own in trainer.model.modules()]
        return layers, [(own.requires_grad, own.tolist()) for own in trainer.model.parameters()]

    before, served = state(), AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    for model in (memlab.load_model(trainer.model), memlab.load_model(tmp_path / "out")):
        assert_serves(model, served)
        assert_serves(own_base(model), read(tiny_folder))
    assert state() == before


def test_switching_adapters_in_memory_gives_fresh_scores(adapter, tiny_folder, llama_tokenizer):
    network = PeftModel.from_pretrained(inner := read(tiny_folder), adapter)
    network.add_adapter("other", lora(init_lora_weights=False))
    model = memlab.load_model((network, llama_tokenizer))
    base, first = own_base(model), scores(model)
    network.set_adapter("other")
    assert not np.allclose(scores(model), first, atol=0.01)
    np.testing.assert_allclose(scores(model), plain_scores(network), atol=2e-3)
    np.testing.assert_allclose(scores(base), plain_scores(read(tiny_folder)), atol=2e-3)
    assert load_roles(model, [memlab.GCG()], {"base": inner})["base"].tuned is model
    with network.disable_adapter(), pytest.raises(MemlabError, match="changes nothing"):
        memlab.audit_text(model, DOCUMENTS, **QUICK)


SPOILT = {
    "other names": (
        lambda key, own: {key.replace(".layers", ".language_model.layers"): own},
        "no place for .*language",
    ),
    "one more": (
        lambda key, own: {key: own, key.replace("layers.1", "layers.7"): own.clone()},
        "no place for .*layers.7",
    ),
    "one less": (lambda key, own: {} if "1.mlp.up_proj.lora_B" in key else {key: own}, "lacks .*1.mlp.up_proj.lora_B"),
    "other shapes": (lambda key, own: {key: own[:3].clone()}, "size mismatch for .*q_proj"),
    "untrained": (lambda key, own: {key: 0 * own if "lora_B" in key else own}, "changes nothing"),
}


@pytest.mark.parametrize("fault", SPOILT)
def test_an_adapter_that_is_not_the_trained_one_stops_everything(fault, copied):
    (spoil, cause), file = SPOILT[fault], copied / "adapter_model.safetensors"
    save_file({new: value for pair in load_file(file).items() for new, value in spoil(*pair).items()}, file)
    with pytest.raises(MemlabError, match=cause):
        memlab.audit_text(copied, DOCUMENTS, check=False, **QUICK)
    with pytest.raises(MemlabError, match=cause):
        vllm.require_served_whole(open_checkpoint(copied))
    checks = memlab.check_model(copied)
    assert checks.status.tolist() == ["failed"] and checks.detail.str.contains(cause).all()


def test_cached_replies_do_not_hide_an_adapter_that_changes_nothing(tiny_folder, tmp_path, monkeypatch):
    folder = saved(tmp_path / "adapter", get_peft_model(read(tiny_folder), lora()))
    with monkeypatch.context() as patch:
        patch.setattr(workers, "require_loaded", bool)
        memlab.audit_text(folder, DOCUMENTS, **QUICK)
    with pytest.raises(MemlabError, match="changes nothing"):
        memlab.audit_text(folder, DOCUMENTS, **QUICK)


def test_a_config_beside_an_adapter_does_not_hide_it(copied, adapter, tiny_folder):
    expected = scores(memlab.load_model(adapter))
    for file in ("config.json", "model.safetensors"):
        shutil.copy(tiny_folder / file, copied)
        np.testing.assert_array_equal(scores(memlab.load_model(copied)), expected)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen2"])
def test_a_folder_without_a_tokenizer(architecture, tiny_folder, llama_tokenizer, tmp_path):
    network = tiny_network(architecture, llama_tokenizer, num_key_value_heads=4)
    base = saved(tmp_path / "base", network)
    with pytest.raises(MemlabError, match="no tokenizer.*--tokenizer"):
        memlab.load_model(base)
    np.testing.assert_allclose(scores(memlab.load_model(base, tokenizer=tiny_folder)), plain_scores(network), atol=2e-3)
    model = memlab.load_model(saved(tmp_path / "adapter", tuned(read(base)), llama_tokenizer))
    assert load_roles(model, [memlab.GCG()], {"base": base})["base"].tokenizer is model.tokenizer


@pytest.mark.parametrize("named", ["/gone/job-7/base", None])
def test_a_base_that_has_moved(named, copied, adapter, tiny_folder, wide_folder):
    edit(copied / "adapter_config.json", base_model_name_or_path=named)
    with pytest.raises(MemlabError, match="Cannot find .* --base"):
        memlab.load_model(copied)
    expected = scores(memlab.load_model(adapter))
    for model in (memlab.load_model(copied, base=tiny_folder), Loader().victim(copied, memlab.load_model(tiny_folder))):
        np.testing.assert_array_equal(scores(model), expected)
    assert own_base(Loader().victim(adapter, wide_folder)).name == str(tiny_folder)


@pytest.mark.filterwarnings("error:The base model is not used")
@pytest.mark.parametrize("command", ["audit-text", "scan", "audit-table", "check-model"])
def test_every_command_takes_a_moved_base(command, copied, tiny_folder, tmp_path):
    edit(copied / "adapter_config.json", base_model_name_or_path="/gone")
    (table := tmp_path / "rows.csv").write_text("id,name\n" + "".join(f"{n},kelp {n}\n" for n in range(12)))
    texts, model = (
        write_documents(tmp_path / "texts.jsonl", DOCUMENTS[:1]),
        ["--model", copied, "--out", tmp_path / "run"],
    )
    arguments = {
        "audit-text": [texts, *model, "--method", "likelihood", "--length", 12],
        "scan": [texts, *model],
        "audit-table": [table, *model, "--limit", 2],
        "check-model": [copied],
    }[command]
    result = CliRunner().invoke(app, [command, *map(str, arguments), "--base", str(tiny_folder)])
    assert "ok       loading" in result.output if command == "check-model" else result.exit_code == 0, result.exception


def test_the_base_is_no_second_copy(adapter, tiny_folder, llama_tokenizer, monkeypatch):
    victim = memlab.load_model(adapter, cache=False)
    for named in (tiny_folder, f"{tiny_folder}/", memlab.load_model(tiny_folder)):
        models = load_roles(victim, [memlab.GCG()], {"base": named})
        assert models["base"].tuned is victim
    assert models["base"].identity() == memlab.load_model(tiny_folder).identity()
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "free_memory", lambda device: 1.5 * victim.bytes_to_load()["cpu"])
        workers._require_room(models)
    assert scores(models["base"]).tolist() != scores(victim).tolist()
    quick = [own.networks._forwards | own.networks._packed for own in models.values()]
    assert set(quick[0].values()) == set(quick[1].values())

    given = memlab.load_model((PeftModel.from_pretrained(read(tiny_folder), adapter), llama_tokenizer))
    for model in (victim, given):
        worker = workers._Worker(
            pickle.loads(pickle.dumps(workers._recipes({"base": own_base(model), "victim": model})))
        )
        worker.run(workers.Batch(memlab.PrefixSuffix(), "target", [], 0))
        assert addresses(worker.models["base"]) < addresses(worker.models["victim"])
        np.testing.assert_allclose(scores(worker.models["base"]), scores(models["base"]), atol=1e-4)


def test_an_overflow_widens_the_adapter_and_its_base_together(adapter):
    model = memlab.load_model(adapter, dtype="half", cache=False)
    base = own_base(model)
    assert base.network.dtype == torch.float16
    with pytest.warns(UserWarning, match="overflows"):
        base.weights.widen()
    base._unload()
    assert base.network.dtype == model.network.dtype != torch.float16 and addresses(base) < addresses(model)


def test_only_an_adapter_whose_merge_was_inexact_has_a_new_identity(adapter, llama_tokenizer, tmp_path):
    released = {"backend", "revision", "dtype", "vocabulary", "chat_template"}
    base = saved(tmp_path / "base", tiny_network("llama", llama_tokenizer, **TIED), llama_tokenizer)
    inner, head = (
        saved(tmp_path / name, tuned(read(base), lora(target_modules=[name]))) for name in ("v_proj", "lm_head")
    )
    assert memlab.load_model(adapter).identity().keys() == memlab.load_model(inner).identity().keys() == released
    for folder, dtype in ((head, "float32"), (adapter, "bfloat16"), (adapter, "mixed")):
        assert memlab.load_model(folder, dtype=dtype).identity().keys() > released


@pytest.mark.parametrize("kind", ["DoRA", "whole layers", "some tokens", "biases", "PiSSA", "IA3", "rounded"])
def test_vllm_refuses_what_it_would_not_apply_as_peft_does(kind, llama_tokenizer, tmp_path, monkeypatch):
    architecture, sizes, config = KINDS.get(kind, KINDS["LoRA"])
    base = saved(tmp_path / "base", tiny_network(architecture, llama_tokenizer, **sizes), llama_tokenizer)
    folder = saved(tmp_path / "adapter", tuned(read(base), copy.deepcopy(config)))
    if kind == "rounded":
        edit(base / "config.json", quantization_config=BitsAndBytesConfig(**NF4).to_dict())
    monkeypatch.setattr(vllm, "find_spec", bool)
    causes = {"DoRA": "use_dora", "whole layers": "modules_to_save", "some tokens": "trainable_token", "biases": "bias"}
    causes |= {"PiSSA": "changes its base", "IA3": "IA3", "rounded": "bitsandbytes"}
    with pytest.raises(MemlabError, match=f"vLLM cannot serve .*: .*{causes[kind]}"):
        memlab.load_model(f"vllm:{folder}")


def test_an_adapter_spread_by_device_map(adapter, tiny_folder):
    model = memlab.load_model(adapter, device_map={"model": "cpu", "lm_head": "cpu"}, cache=False)
    np.testing.assert_allclose(scores(own_base(model)), plain_scores(read(tiny_folder)), atol=2e-3)
    np.testing.assert_allclose(scores(model), scores(memlab.load_model(adapter)), atol=2e-3)


def test_an_activated_lora_works_only_after_its_cue(tiny_folder, tmp_path):
    network = tuned(read(tiny_folder), lora(alora_invocation_tokens=BEFORE[2:]))
    model = memlab.load_model(saved(tmp_path / "adapter", network))
    assert model.missing_weights() == []
    assert_serves(model, network, gradients=False)


def test_an_adapter_that_transformers_loaded_by_itself(adapter, tiny_folder, llama_tokenizer):
    model = memlab.load_model((read(adapter), llama_tokenizer))
    assert_serves(model, AutoPeftModelForCausalLM.from_pretrained(adapter))
    assert_serves(own_base(model), read(tiny_folder))
