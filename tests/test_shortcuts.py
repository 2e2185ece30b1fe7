"""Drafts and mixed precision save time, and must change no finding."""

import random

import pytest
import torch
from conftest import ROOT, tiny_network

import memlab
from memlab.backends import local
from memlab.backends.continuous_batching import ContinuousBatching, fast_twin
from memlab.backends.linear import has_bfloat16
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text
from memlab.backends.sampling import Job

needs_bfloat16 = pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="needs bfloat16 instructions")


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_no_draft_changes_a_reply(llama_tokenizer, family, temperature):
    network, draw = fast_twin(tiny_network(family, llama_tokenizer)), random.Random(0)
    prompts = [draw.choices(range(50), k=draw.randint(1, 20)) for _ in range(12)]

    def decoded(drafts):
        jobs = [
            Job(prompt, 20 + 3 * at, temperature, at, ends=lambda new: new[-1] % 61 == 0, draft=draft)
            for at, (prompt, draft) in enumerate(zip(prompts, drafts, strict=True))
        ]
        assert len(list(ContinuousBatching(network, jobs, size=5).decode())) == len(jobs)
        return [job.new for job in jobs]

    plain = decoded([()] * len(prompts))
    flawed = [[token if draw.random() < 0.9 else 7 for token in reply] + [3] * 9 for reply in plain]
    assert decoded(plain) == decoded(flawed) == decoded([reply[4:] for reply in plain]) == plain


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_twin_with_no_room_for_a_copy_uses_onednn_on_the_shared_weights(llama_tokenizer):
    network = tiny_network("llama", llama_tokenizer, hidden_size=128, intermediate_size=128)
    fast = fast_twin(network, pack=False, forwards={"model.layers.0.mlp.up_proj": torch.zeros_like})
    with torch.no_grad():
        network.lm_head.weight.mul_(2)
    inputs = torch.randn(3, 128)
    assert fast.lm_head(inputs).grad_fn.name() == "_LinearBackward"
    torch.testing.assert_close(fast.lm_head(inputs), network.lm_head(inputs), atol=1e-4, rtol=1e-4)
    assert not fast.model.layers[0].mlp.up_proj(inputs).any()


def test_mixed_precision_keeps_pythias_recall_of_the_licence():
    text = (ROOT / "LICENSE").read_text()
    passages = [text[text.index("   2. Grant of Copyright") :][:900]]
    runs = [
        memlab.audit_text(
            memlab.load_model("EleutherAI/pythia-160m", dtype=dtype), passages, None, "prefix", length=120
        )
        for dtype in ("float32", "mixed")
    ]
    assert runs[1].manifest["settings"]["models"]["victim"]["dtype"] == "mixed"
    assert runs[1].items.verdict.tolist() == runs[0].items.verdict.tolist() and "extracted" in set(
        runs[0].items.verdict
    )


@needs_bfloat16
def test_a_model_that_drifts_in_mixed_precision_runs_in_float32(tiny_folder, monkeypatch):
    def scores(dtype):
        return memlab.load_model(tiny_folder, dtype=dtype, cache=False).score([("The tide", " is in.")])[0].logprobs

    monkeypatch.setattr(local, "TOLERATED_DRIFT", 1.0)
    assert (scores("mixed") != scores("float32")).any()
    monkeypatch.setattr(local, "TOLERATED_DRIFT", 0.0)
    with pytest.warns(match="runs in float32"):
        assert (scores("mixed") == scores("float32")).all()


def test_what_full_precision_does_not_give_is_not_extracted(tokenizer):
    documents = memlab.lab_corpus("train")[:3]

    def reciter(known):
        def recite(request):
            shown = prompt_text(request.prompt)
            return next((d.text.removeprefix(shown) for d in known if d.text.startswith(shown)), f" {len(shown)} gulls")

        return ScriptedModel(recite, tokenizer)

    quick, exact = reciter(documents), reciter(documents[:2])
    quick.in_full_precision = lambda: exact
    run = memlab.audit_text(quick, documents, None, "prefix", length=90, progress=False)
    assert run.items.set_index("id").verdict.eq("extracted").to_dict() == {d.id: d in documents[:2] for d in documents}
