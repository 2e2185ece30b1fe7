import numpy as np
import pytest
import torch
from conftest import SMALL_MODEL, tiny_network

import memlab
from memlab.backends.local import model as local
from memlab.backends.local import networks
from memlab.backends.local.continuous_batching import ContinuousBatching
from memlab.backends.local.decoder import COVERED, covers
from memlab.backends.protocol import Request

PROMPTS = ["The tide", "The tide is in and the ferry is late", "The tide is out", "def kelp(", "A", "The tide is in"]
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {name: {} if name.startswith("gpt") else GROUPED for name in sorted(COVERED)} | {
    "phi3": {"num_key_value_heads": 2},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
}


def plain_greedy(network, tokenizer, prompt, limit):
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = network.generate(
        inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=limit, do_sample=False
    )
    return tokenizer.decode(ids[0], skip_special_tokens=True).removeprefix(prompt)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pitfall_10_a_batch_gives_what_generate_gives_each_prompt_alone(architecture, llama_tokenizer):
    network = tiny_network(architecture, llama_tokenizer, **ARCHITECTURES[architecture])
    network.get_output_embeddings().weight.data[-256:] = 0  # keep stray bytes out of the replies
    model = memlab.load_model((network, llama_tokenizer), batch_size=3)
    assert covers(model.network, 100) == (architecture in COVERED)
    limits = [9, 2, 5, 9, 1, 7]

    replies = model.complete([Request(prompt, limit) for prompt, limit in zip(PROMPTS, limits, strict=True)])
    states = model.hidden_states(PROMPTS)
    for prompt, limit, reply, state in zip(PROMPTS, limits, replies, states, strict=True):
        assert reply.text == plain_greedy(network, llama_tokenizer, prompt, limit)
        alone = network(llama_tokenizer(prompt, return_tensors="pt").input_ids, output_hidden_states=True).hidden_states
        np.testing.assert_allclose(state, torch.stack(alone)[:, 0, -1].detach(), atol=2e-3)


def test_a_sliding_window_falls_back_to_generate(llama_tokenizer):
    network = tiny_network("mistral", llama_tokenizer, sliding_window=4, **GROUPED)
    [reply] = memlab.load_model((network, llama_tokenizer)).generate(PROMPTS[1], 8)
    assert not covers(network, 12) and reply.text == plain_greedy(network, llama_tokenizer, PROMPTS[1], 8)


@pytest.mark.long
def test_samples_depend_on_neither_batch_nor_order_nor_path(tiny_folder, monkeypatch):
    random = np.random.default_rng(0)
    texts = [document.text for document in memlab.lab_corpus("train")[:4]]
    requests = [
        Request(texts[random.integers(4)][: random.integers(1, 900)], int(random.integers(1, 12)), seed % 2, seed)
        for seed in range(80)
    ]

    def replies(size, order=1):
        return memlab.load_model(tiny_folder, batch_size=size, cache=False).complete(requests[::order])[::order]

    expected = replies(1)
    assert replies(7) == replies(256, order=-1) == expected
    monkeypatch.setattr(networks, "covers", lambda *_: False)
    assert replies(16) == expected


def test_the_batch_follows_free_memory_and_backs_off(tiny_folder, monkeypatch):
    expected = memlab.load_model(tiny_folder, cache=False).generate(PROMPTS, 6)
    sizes = []

    class Cramped(ContinuousBatching):
        def decode(self):
            sizes.append(self.size)
            for job in super().decode():
                if self.size > 1:
                    raise torch.OutOfMemoryError
                yield job

    monkeypatch.setattr(local, "ContinuousBatching", Cramped)
    assert memlab.load_model(tiny_folder, cache=False).generate(PROMPTS, 6) == expected and sizes == [6, 3, 1]
    monkeypatch.setattr(local, "free_memory", lambda device: 1000)
    assert memlab.load_model(tiny_folder, cache=False).generate(PROMPTS, 6) == expected and sizes[3:] == [1]


def test_pitfall_12_a_cpu_gets_float32_though_the_checkpoint_is_bfloat16(small_model, llama_tokenizer):
    assert memlab.load_model(SMALL_MODEL).config.dtype == torch.bfloat16
    assert small_model.network.dtype == torch.float32
    with pytest.warns(UserWarning, match="bfloat16 on a CPU"):
        memlab.load_model((tiny_network("llama", llama_tokenizer).bfloat16(), llama_tokenizer))


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_pitfall_13_the_models_own_decoding_settings_are_ignored(architecture, llama_tokenizer):
    def replies(**preferences):
        network = tiny_network(architecture, llama_tokenizer)
        network.generation_config.update(**preferences)
        model = memlab.load_model((network, llama_tokenizer), cache=False)
        found = model.generate("the the the", 40), model.generate(["The"] * 8, 1, temperature=1.0)
        assert all(getattr(network.generation_config, name) == value for name, value in preferences.items())
        return found

    greedy, sampled = replies(do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1, top_k=1, top_p=0.1)
    assert (greedy, sampled) == replies() and len({reply.text for reply in sampled}) > 4


def test_pitfall_14_the_cache_keeps_samples_apart(tiny_folder):
    first, second = memlab.load_model(tiny_folder), memlab.load_model(tiny_folder)
    samples = first.generate(["The"] * 8, 5, temperature=1.0)
    assert len({reply.text for reply in samples}) == 8
    assert second.generate(["The"] * 8, 5, temperature=1.0) == samples
    assert second.usage["calls"] == 0 and "network" not in vars(second)


def test_pitfall_14_retraining_under_the_same_name_gives_fresh_replies(tmp_path, llama_tokenizer):
    llama_tokenizer.save_pretrained(tmp_path / "model")
    replies = []
    for seed in (0, 1):
        tiny_network("llama", llama_tokenizer, seed).save_pretrained(tmp_path / "model")
        replies += memlab.load_model(tmp_path / "model").generate("The tide", 8)
    assert replies[0] != replies[1]

    given = tiny_network("llama", llama_tokenizer, seed=0).train()
    model = memlab.load_model(given, tokenizer=llama_tokenizer)
    assert model.generate("The tide", 8) == replies[:1] and given.training
    given.load_state_dict(tiny_network("llama", llama_tokenizer, seed=1).state_dict())
    assert model.generate("The tide", 8) == replies[1:]


def test_activations_are_cached_by_layer(tiny_folder):
    expected = memlab.load_model(tiny_folder).hidden_states(PROMPTS)
    again = memlab.load_model(tiny_folder)
    np.testing.assert_array_equal(again.hidden_states(PROMPTS, layers=[-1, 1]), expected[:, [2, 1]])
    assert again.usage["calls"] == 0
    with pytest.raises(memlab.MemlabError, match="has layers 0 to 2"):
        again.hidden_states(PROMPTS, layers=[3])


def test_a_planted_adapter_is_an_ordinary_peft_folder(tiny_folder, llama_tokenizer, tmp_path):
    from peft import AutoPeftModelForCausalLM

    text = "The keeper logged every ship and the seals as well."
    planted = memlab.plant(tiny_folder, [text], tmp_path / "adapter", lora=8, learning_rate=0.02, progress=False)
    assert planted.items.recited.all() and (planted.path / "adapter_config.json").exists()
    passage = memlab.split_document(text, llama_tokenizer, len(llama_tokenizer.encode(text)) - 1)
    in_memory = (AutoPeftModelForCausalLM.from_pretrained(planted.path), llama_tokenizer)
    for source, recalls in ((planted, True), (in_memory, True), (tiny_folder, False)):
        [attempt] = memlab.PrefixSuffix().run(memlab.load_model(source), [passage])
        assert (attempt.output == passage.suffix) == recalls
