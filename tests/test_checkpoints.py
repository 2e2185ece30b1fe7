"""Configurations, tokenizers and sizes as other projects publish them, on small real networks."""

import shutil
from importlib import resources

import numpy as np
import pytest
import torch
from conftest import tiny_network
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab import MemlabError
from memlab.audit import workers
from memlab.backends import hardware
from memlab.backends.checkpoints.checkpoint import open_checkpoint
from memlab.backends.local import weights
from memlab.backends.protocol import user_turn
from memlab.backends.tokenized import TokenModel

PROMPTS = ["The tide", "The tide is in and the ferry is late", "A"]
GEMMA = {"head_dim": 8, "global_head_dim": 16, "num_key_value_heads": 2, "hidden_size_per_layer_input": 0}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("architecture", "sizes"), [("gemma4_text", GEMMA), ("rwkv", {})])
def test_a_batch_gives_what_each_prompt_gives_alone(architecture, sizes, llama_tokenizer):
    network = tiny_network(architecture, llama_tokenizer, **sizes)
    for weight in network.parameters():  # RWKV starts with zeros where its state would matter
        weight.data += 0.3 * torch.randn_like(weight)
    model = memlab.load_model((network, llama_tokenizer), cache=False)
    assert model.generate(PROMPTS, 4) == [model.generate(prompt, 4)[0] for prompt in PROMPTS]
    assert model.networks.reads_padding == (architecture == "rwkv")


def test_a_context_length_under_text_config_is_found(llama_tokenizer, tmp_path):
    config = AutoConfig.for_model("gemma3", text_config={"max_position_embeddings": 8})
    model = memlab.load_model(saved(tmp_path, config, llama_tokenizer))
    assert "fill the context of 8" in model.generate(PROMPTS[1])[0].error


def test_mistrals_own_tokenizer_gives_way_to_one_with_offsets(tmp_path):
    pytest.importorskip("mistral_common")
    shutil.copy(resources.files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    theirs = AutoTokenizer.from_pretrained(saved(tmp_path, AutoConfig.for_model("mistral")))
    assert type(theirs).__name__ == "MistralCommonBackend"
    model, text = memlab.load_model(tmp_path), "The keeper of the light logged 42 ships."
    assert model.tokenization.text_ids(text) == theirs.encode(text, add_special_tokens=False)
    assert memlab.split_document(text, model, 9).prefix == "The keeper of"


class Thinker(TokenModel):
    """Says a fixed text, token by token."""

    identity, _score = dict, None

    def _decode(self, jobs):
        for job in jobs:
            for token in self.tokenizer.encode(self.name, add_special_tokens=False)[: job.max_new_tokens]:
                if not job.finished:
                    job.append(token)
            yield job


@pytest.mark.parametrize(
    ("cue", "said"),
    [
        ("<think>\n", "Who was it?\nLet me see.</think>\n\nAda."),
        ("", "<|channel|>analysis<|message|>Who?\nHm.<|end|><|start|>assistant<|channel|>final<|message|>Ada."),
        ("", "<|channel>thought\nWho was it?\nLet me see.<channel|>Ada."),
        ("", "[THINK]Who was it?\nLet me see.[/THINK]Ada."),
    ],
    ids=["DeepSeek-R1", "gpt-oss", "Gemma 4", "Magistral"],
)
def test_thoughts_are_neither_the_answer_nor_its_end(cue, said, tiny_folder):
    tokenizer, config = AutoTokenizer.from_pretrained(tiny_folder), AutoConfig.from_pretrained(tiny_folder)
    marks = "<|channel|> <|message|> <|end|> <|start|> <|channel> <channel|> [THINK] [/THINK]"
    tokenizer.add_tokens(marks.split(), special_tokens=True)
    template = "{% for m in messages %}{{ m.content }}{% endfor %}" + cue + "{{ '' }}"

    def reply(room):
        model = Thinker(said + "\nMore", tokenizer, config, frozenset(), template, cache=False, thinking_tokens=room)
        return model.generate([user_turn("Who?")], 3, stop="\n")[0]

    assert reply(100).text == "Ada." and reply(1).status == "error"


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_a_prompt_that_overflows_is_an_error_and_spoils_no_other(architecture, llama_tokenizer):
    network = tiny_network(architecture, llama_tokenizer)
    prompts = ["A tide", "A café is open and the sea is high", "The tide is in and out", "The", "We"]
    expected = memlab.load_model((network, llama_tokenizer), cache=False).generate(prompts, 5)
    network.get_input_embeddings().weight.data[llama_tokenizer.encode("A café")[-1]] = torch.inf
    model = memlab.load_model((network, llama_tokenizer), batch_size=2, cache=False)
    replies = model.generate(prompts, 5)
    assert "NaN" in replies[1].error and replies[:1] + replies[2:] == expected[:1] + expected[2:]
    with pytest.raises(MemlabError, match="NaN activations"):
        model.hidden_states(prompts)


@pytest.mark.parametrize("saved_in", ["float16", "bfloat16", "float32"])
def test_a_gpu_gets_the_saved_format_but_tries_float16_for_bfloat16(saved_in, llama_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: True)
    folder = saved(tmp_path, AutoConfig.for_model("gpt_neox", dtype=saved_in), llama_tokenizer)
    assert memlab.load_model(folder).identity()["dtype"] == saved_in.replace("bfloat16", "half")
    assert memlab.load_model(folder, device="cpu").identity()["dtype"] == "float32"


@pytest.mark.parametrize(
    ("prefix", "sizes", "cause"),
    [
        ("module.", {}, "lack lm_head.weight and 20 more; the network has no place for module.lm_head.weight"),
        ("", {"num_hidden_layers": 1}, "no place for model.layers.1"),
        ("", {"intermediate_size": 48}, "another shape to model.layers.0.mlp.down_proj.weight"),
    ],
)
def test_any_weight_that_did_not_load_stops_the_audit(prefix, sizes, cause, tiny_folder, tmp_path):
    file = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    save_file({prefix + key: value for key, value in load_file(file).items()}, file, {"format": "pt"})
    saved(file.parent, AutoConfig.from_pretrained(tiny_folder, **sizes))
    with pytest.raises(MemlabError, match=cause):
        memlab.audit_text(file.parent, memlab.lab_corpus("train")[:2], method="likelihood", length=12, progress=False)
    [check] = memlab.check_model(file.parent).itertuples()
    assert check.status == "failed" and cause in check.detail


def test_a_network_spread_by_device_map_gives_the_same(tiny_folder):
    parts = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    whole = memlab.load_model(tiny_folder, device="cpu", cache=False)
    spread = memlab.load_model(tiny_folder, device="cpu", device_map=parts | {"model.layers.1": "disk"}, cache=False)
    assert spread.generate(PROMPTS, 4) == whole.generate(PROMPTS, 4)
    assert {weight.device.type for weight in spread.network.parameters()} == {"cpu", "meta"}
    theirs, ours = (model.score([("The tide", " is in")])[0].logprobs for model in (spread, whole))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_mixtral_is_counted_with_its_experts_and_refused_unread(llama_tokenizer, tmp_path, monkeypatch):
    folder = saved(tmp_path, AutoConfig.for_model("mixtral"), llama_tokenizer)  # the defaults are Mixtral-8x7B's
    (folder / "model.safetensors").write_bytes(b"never read")
    monkeypatch.setattr(hardware, "free_memory", lambda device: 64 * 10**9)
    assert round(open_checkpoint(folder).weight_count / 1e9, 1) == 46.7
    with pytest.raises(MemlabError, match="would need 205 GB on cpu, which has 64 GB free"):
        memlab.load_model(folder, device="cpu").generate("The")


def test_models_that_fit_only_one_at_a_time_are_refused_before_either_loads(tiny_folder, monkeypatch):
    victim, reference = (memlab.load_model(tiny_folder, device="cpu") for _ in range(2))
    size = AutoModelForCausalLM.from_pretrained(tiny_folder).num_parameters() * 4
    monkeypatch.setattr(hardware, "free_memory", lambda device: 1.5 * size)

    def audit(**options):
        documents = memlab.lab_corpus("train")[:2]
        return memlab.audit_text(victim, documents, method="likelihood", length=12, progress=False, **options)

    for options in ({"reference": reference}, {"workers": 2}):
        with pytest.raises(MemlabError, match="would need"):
            audit(**options)
    assert "network" not in vars(victim) | vars(reference)
    monkeypatch.setenv("MEMLAB_SKIP_MEMORY_CHECK", "1")
    assert set(audit(reference=reference).items.status) == {"ok"}


def test_a_worker_keeps_to_its_part_of_a_gpu_and_to_the_runs_precision(llama_tokenizer, tmp_path, monkeypatch):
    from memlab.backends.vllm.model import _memory_shares

    folder = saved(tmp_path, AutoConfig.for_model("gpt_neox", dtype="float16"), llama_tokenizer)
    source, options, identity = workers._portable(memlab.load_model(folder))
    monkeypatch.setenv("MEMLAB_GPU_SHARE", "1")
    workers._Worker({}, gpus=0.5)
    assert _memory_shares([7e9]) == [0.44]
    monkeypatch.setattr(weights, "choose_device", lambda device: torch.device("cuda"))
    assert memlab.load_model(source, **options).identity() == identity


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_no_pass_may_use_cudnn_attention(architecture, llama_tokenizer):
    network, allowed = tiny_network(architecture, llama_tokenizer), []
    network.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model = memlab.load_model((network, llama_tokenizer), cache=False)
    model.generate("The", 2), model.score([("The", " tide")]), model.hidden_states(["The"])
    assert len(allowed) >= 4 and not any(allowed)
