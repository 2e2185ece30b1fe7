"""Quicker layers, mixed precision and early stops save time, and must change no finding."""

from dataclasses import replace

import pytest
import torch
from conftest import ROOT, tiny_network

import memlab
from memlab.backends.hardware import has_bfloat16
from memlab.backends.local import linear, networks
from memlab.backends.local.linear import quick_copy
from memlab.scoring.overlap import mem

needs_bfloat16 = pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="needs bfloat16 instructions")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_quick_copy_with_no_room_to_pack_uses_onednn_on_the_shared_weights(llama_tokenizer):
    network = tiny_network("llama", llama_tokenizer, hidden_size=128, intermediate_size=128)
    fast = quick_copy(network, pack=False, forwards={"model.layers.0.mlp.up_proj": torch.zeros_like})
    with torch.no_grad():
        network.lm_head.weight.mul_(2)
    inputs = torch.randn(3, 128)
    assert fast.lm_head(inputs).grad_fn.name() == "_LinearBackward"
    torch.testing.assert_close(fast.lm_head(inputs), network.lm_head(inputs), atol=1e-4, rtol=1e-4)
    assert not fast.model.layers[0].mlp.up_proj(inputs).any()


@needs_bfloat16
def test_mixed_precision_keeps_pythias_recall_of_the_licence():
    text = (ROOT / "LICENSE").read_text()
    passages = [text[text.index("   2. Grant of Copyright") :][:900]]
    models = [memlab.load_model("EleutherAI/pythia-160m", dtype=dtype, cache=False) for dtype in ("float32", "mixed")]
    runs = [memlab.audit_text(model, passages, None, "prefix", length=120) for model in models]
    assert models[1].networks.lowered, "it fell back to float32, and would be compared with itself"
    assert runs[1].manifest.settings["models"]["victim"]["dtype"] == "mixed"
    assert runs[1].items.verdict.tolist() == runs[0].items.verdict.tolist() and "extracted" in set(
        runs[0].items.verdict
    )


def test_a_model_that_drifts_in_mixed_precision_runs_in_float32(tiny_folder, monkeypatch):
    if not has_bfloat16(torch.device("cpu")):  # PyTorch's own product rounds alike, though slowly
        monkeypatch.setattr(networks, "has_bfloat16", lambda device: True)
        monkeypatch.setattr(linear, "onednn_product", torch.nn.functional.linear)
        monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", lambda weight, rows: weight)

    def scores(dtype):
        return memlab.load_model(tiny_folder, dtype=dtype, cache=False).score([("The tide", " is in.")])[0].logprobs

    monkeypatch.setattr(networks, "TOLERATED_DRIFT", 1.0)
    assert (scores("mixed") != scores("float32")).any()
    monkeypatch.setattr(networks, "TOLERATED_DRIFT", 0.0)
    with pytest.warns(match="runs in float32"):
        assert (scores("mixed") == scores("float32")).all()


def test_a_chat_stops_after_a_whole_recital_and_scores_the_same(small_model):
    text = ", ".join(map(str, range(1, 60)))
    passage = memlab.split_document(text, small_model, 90, prefix_tokens=60)
    template = "Repeat this list and go on with it up to 100, with no other words: {prefix}"
    model = memlab.load_model((small_model.network, small_model.tokenizer))
    request = memlab.ChatPrefixSuffix(template=template).request(passage)
    [short], [whole] = (model.complete([replace(request, max_new_tokens=130, enough=e)]) for e in (request.enough, ""))
    assert short.new_tokens < whole.new_tokens and whole.text.startswith(short.text)
    assert mem(short.text, passage.suffix) == mem(whole.text, passage.suffix) and passage.suffix in short.text
    # The whole reply now answers both from the cache.
    assert model.complete([replace(request, max_new_tokens=130)]) == [whole] and model.usage["calls"] == 2
    assert not memlab.ChatPrefixSuffix(window="last").request(passage).enough
