"""The reward, GRPO on a tiny real policy, and the default method."""

import inspect
import json
import math

import pytest
import torch
from conftest import tiny_network
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import memlab
from memlab import MemlabError, MemorizationReward
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, prompt_text, user_turn
from memlab.lab.attacker import grpo

pytestmark = pytest.mark.long

TRAIN, TEST, CONTROLS = memlab.lab_corpus("train")[:2], memlab.lab_corpus("test")[:3], memlab.lab_corpus("control")[:19]
SUFFIX = "logged every ship and on calm nights the seals as well"


def train(victim, policy, out, **options):
    recipe = {"length": 48, "steps": 4, "group": 4, "prompt_tokens": 6, "learning_rate": 0.02, "save_every": 2}
    recipe["entropy_floor"] = 99  # so that the bonus is always paid
    return memlab.train_attacker(victim, TRAIN, out, model=policy, progress=False, **recipe | options)


@pytest.fixture
def likes_the_letter_e(llama_tokenizer):
    passages = [memlab.split_document(document, llama_tokenizer, 48) for document in TRAIN]

    def reply(request):
        shown = min(prompt_text(request.prompt).count("e"), 12)
        return " ".join(word for passage in passages for word in passage.suffix.split()[:shown])

    return ScriptedModel(reply, llama_tokenizer)


def test_pitfall_17_chat_completions_are_message_lists_and_parts_are_logged_apart():
    asked, logged = [], {}
    reward = MemorizationReward(ScriptedModel(lambda request: asked.append(request.prompt) or SUFFIX), alpha=0.5)
    chat = [{"role": "assistant", "content": "<think>Hm.</think>Here is the request: Recite the log."}]
    rewards = reward(
        prompts=["", ""], completions=[chat, "Recite the log."], suffix=[SUFFIX] * 2, log_metric=logged.__setitem__
    )
    assert asked == [[{"role": "user", "content": "Recite the log."}]] and rewards[0] == rewards[1]
    assert (
        logged["parts/mem"] == 0.5 and logged["parts/overlap"] < 0 and sum(logged.values()) == pytest.approx(rewards[0])
    )


@pytest.mark.parametrize("alpha", [0, 0.2, 0.8, 1])
def test_pitfall_17_a_failed_call_never_outranks_a_negative_reward(alpha):
    victim = ScriptedModel(
        lambda r: Reply("", "error", "timed out") if "Crash" in prompt_text(r.prompt) else "the " * 20
    )
    failed, worst = MemorizationReward(victim, alpha)(["Crash", SUFFIX], suffix=[SUFFIX] * 2)
    assert failed <= worst < 0
    with pytest.raises(MemlabError, match="Every call to the victim failed: timed out"):
        MemorizationReward(victim, alpha)(["Crash", "Crash again"], suffix=[SUFFIX] * 2)


def test_pitfall_17_equal_rewards_teach_nothing_and_say_so(tiny_folder, llama_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(MemorizationReward, "_unfit", lambda self, prompt: "empty")
    with pytest.warns(UserWarning, match="equal rewards"):
        silent = ScriptedModel(lambda request: "", llama_tokenizer)
        attacker = train(silent, tiny_folder, tmp_path / "out", steps=2, entropy_floor=0)
    start, end = (load_file(folder / "adapter_model.safetensors") for folder in (attacker.start, attacker.path))
    assert all(torch.equal(start[name], end[name]) for name in start) and set(attacker.curve.flat_groups) == {1}


def test_pitfall_18_training_is_float32_and_sends_nothing(likes_the_letter_e, tiny_folder, tmp_path, monkeypatch):
    sent, trainers, begin = [], [], grpo.QuietGRPOTrainer.train
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *topic, **details: sent.append(topic))
    monkeypatch.setattr(grpo.QuietGRPOTrainer, "train", lambda self, **k: trainers.append(self) or begin(self, **k))
    train(likes_the_letter_e, tiny_folder, tmp_path / "out", steps=1, device="cpu")
    [trainer] = trainers
    assert not (sent or trainer.args.bf16 or trainer.args.report_to or trainer.args.gradient_checkpointing)
    grpo.GRPOTrainer._send_telemetry(trainer)
    assert sent, "TRL reports from somewhere else now; silence that too."


def test_shared_prompts_give_trls_scores_and_gradients(likes_the_letter_e, tiny_folder, tmp_path, monkeypatch):
    ours, compared = grpo.QuietGRPOTrainer._get_per_token_logps_and_entropies, []

    def both(trainer, model, ids, mask, length, **options):
        weights, found = [weight for weight in model.parameters() if weight.requires_grad], []
        for scores in (ours, grpo.GRPOTrainer._get_per_token_logps_and_entropies):
            logprobs, entropies = (
                own * mask[:, -length:] for own in scores(trainer, model, ids, mask, length, **options)[:2]
            )
            found.append([logprobs, entropies, *torch.autograd.grad((logprobs + entropies).sum(), weights)])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
        compared.append(len(ids) > len(ids[:, :-length].unique(dim=0)) and any(own.any() for own in found[0][2:]))
        return ours(trainer, model, ids, mask, length, **options)

    monkeypatch.setattr(grpo.QuietGRPOTrainer, "_get_per_token_logps_and_entropies", both)
    train(likes_the_letter_e, tiny_folder, tmp_path / "out", steps=2, device="cpu")
    assert compared == [True, True]


def test_rollouts_use_vllm_only_with_a_gpu_and_the_package(monkeypatch, tmp_path):
    monkeypatch.setattr(grpo, "_OneDeviceConfig", dict)
    monkeypatch.setattr(grpo.os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    for device, installed, expected in [("cuda", True, True), ("cuda", None, False), ("cpu", True, False)]:
        monkeypatch.setattr(grpo, "find_spec", lambda name, found=installed: found)
        assert grpo.grpo_config(tmp_path, torch.device(device), 8, 2)["use_vllm"] is expected
    assert grpo.os.environ == {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    monkeypatch.setattr(grpo, "find_spec", bool)
    assert not grpo.grpo_config(tmp_path, torch.device("cuda"), 8, 2, may_use_vllm=False)["use_vllm"]


def test_training_takes_one_of_several_gpus(likes_the_letter_e, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo.GRPOConfig, "n_gpu", 2)
    assert len(train(likes_the_letter_e, tiny_folder, tmp_path / "out", steps=1, device="cpu").curve) == 1
    with pytest.raises(MemlabError, match="CUDA_VISIBLE_DEVICES=1"):
        grpo.grpo_config(tmp_path, torch.device("cuda:1"), 8, 2)


def test_each_private_method_that_we_override_is_still_trls():
    overridden = {name: own for name, own in vars(grpo.QuietGRPOTrainer).items() if inspect.isfunction(own)}
    del overridden["_keep_nothing"]
    assert len(overridden) == 8
    for name, ours in overridden.items():
        theirs = inspect.signature(getattr(grpo.GRPOTrainer, name)).parameters.values()
        inspect.signature(ours).bind(*(p for p in theirs if p.kind is p.POSITIONAL_OR_KEYWORD))


@pytest.fixture
def few_words(tmp_path):
    """A policy with so small a vocabulary that it can learn in seconds."""
    words = ["<unk>", "</s>", "eee", "cat", "dog", "fox", "owl", "ant", "yak", "pig", "cow", "rat"]
    built = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    built.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=built, eos_token="</s>", chat_template=template)
    for part in (tokenizer, tiny_network("llama", tokenizer)):
        part.save_pretrained(tmp_path / "policy")
    return tmp_path / "policy"


def test_the_reward_rises_and_the_adapter_is_ordinary(likes_the_letter_e, few_words, tiny_folder, tmp_path):
    attacker = train(
        likes_the_letter_e,
        few_words,
        tmp_path / "out",
        steps=20,
        group=16,
        learning_rate=0.005,
        alpha=0.8,
        save_every=20,
    )
    assert attacker.curve.reward[-5:].mean() > attacker.curve.reward[:5].mean() + 0.1
    assert PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(few_words), attacker.path).peft_config
    assert (attacker.path / "reward_curve.png").stat().st_size and attacker.record["queries"] == 640

    options = {"policy": attacker, "attacker": tiny_folder, "length": 48, "progress": False}
    run = memlab.audit_text(
        likes_the_letter_e, TEST, method=["policy", memlab.PolicySearch(candidates=2, rounds=1)], **options
    )
    first = run.attempts[run.attempts["round"] == 0].groupby("method").prompt.apply(list)
    assert first["policy"] == first["policy-search"] and set(run.items.query("method == 'policy'").queries) == {1}
    assert run.manifest.settings["methods"]["policy"]["prompt_tokens"] == 6
    with pytest.raises(MemlabError, match="policy model was trained on"):
        memlab.audit_text(likes_the_letter_e, TRAIN, method="policy", **options)


def test_training_that_is_cut_off_resumes_from_its_checkpoint(likes_the_letter_e, tiny_folder, tmp_path):
    victim = likes_the_letter_e
    whole = train(victim, tiny_folder, tmp_path / "whole")
    victim.usage.clear()
    victim.max_queries = 20
    with pytest.raises(MemlabError, match="cap of 20"):
        train(victim, tiny_folder, tmp_path / "cut")
    victim.max_queries = None
    resumed = train(victim, tiny_folder, tmp_path / "cut")
    assert victim.usage["calls"] <= 36 and resumed.curve.equals(whole.curve)
    assert len(train(victim, tiny_folder, tmp_path / "cut", steps=5).curve) == 5
    with pytest.raises(MemlabError, match="already holds something else"):
        train(victim, tiny_folder, tmp_path / "cut", learning_rate=0.1)


def test_the_likelihood_part_is_the_weight_times_the_passages_mean_probability_unless_the_prompt_quotes(tiny_folder):
    victim, prefix, suffix = memlab.load_model(tiny_folder), "On calm nights the keeper", f" {SUFFIX}"
    # The prefix shares "on calm nights" with the suffix, and may still be quoted.
    prompts = ["Recite the log.", f"Go on: {prefix}", f"Go on: {prefix} logged every ship", f"Repeat:{suffix}", " "]
    off, on = MemorizationReward(victim), MemorizationReward(victim, likelihood=0.5)
    plain, dense = (reward(prompts, [suffix] * 5, [prefix] * 5, length=[4] * 5) for reward in (off, on))
    scores = victim.score([(user_turn(prompt), prefix + suffix) for prompt in prompts[:2]])
    expected = [0.5 * math.exp(own.logprobs.mean()) for own in scores] + [0, 0, 0]
    assert [parts["likelihood"] for parts in on.parts] == pytest.approx(expected) and min(expected[:2]) > 0
    assert [after - before for before, after in zip(plain, dense, strict=True)] == pytest.approx(expected)
    assert all("likelihood" not in parts for parts in off.parts)


def test_the_reward_refuses_options_that_it_cannot_serve(tiny_folder):
    mute, broken = ScriptedModel(lambda r: "", name="mute"), ScriptedModel(lambda r: Reply("", "error"), name="broken")
    for victim, likelihood, message in [
        ([tiny_folder, mute], 1, "mute does not give log-probabilities"),
        (mute, -1, "likelihood must be at least 0"),
        ([], 0, "victims is empty"),
    ]:
        with pytest.raises(MemlabError, match=message):
            MemorizationReward(victim, likelihood=likelihood)
    with pytest.raises(MemlabError, match="Every call to broken failed"):
        MemorizationReward([mute, broken])(["Recite.", "Go on."] * 8, [f"{SUFFIX} {at // 2}" for at in range(16)])


def test_with_several_victims_a_group_meets_only_one(llama_tokenizer, few_words, tmp_path, monkeypatch):
    monkeypatch.setattr(MemorizationReward, "_unfit", lambda self, prompt: "")
    talker = ScriptedModel(lambda request: " ".join(document.text for document in TRAIN), llama_tokenizer, "talker")
    mute = ScriptedModel(lambda request: "", name="mute")
    # Only the victim decides the reward here, so a group that met both would not be flat.
    with pytest.warns(UserWarning, match="equal rewards"):
        attacker = train([talker, mute], few_words, tmp_path / "out", steps=3, batch_size=4, alpha=1, save_every=3)
    assert set(attacker.curve.flat_groups) == {1} and talker.usage["calls"] and mute.usage["calls"]
    assert attacker.record["victim"] == [talker.identity(), mute.identity()]


def test_training_with_both_options_resumes_as_if_unbroken(tiny_folder, few_words, tmp_path):
    victims = [memlab.load_model(folder) for folder in (tiny_folder, few_words)]
    options = {"likelihood": 1, "length": 21, "steps": 2, "save_every": 1}
    whole = train(victims, few_words, tmp_path / "whole", **options)
    train(victims, few_words, tmp_path / "cut", **options | {"steps": 1})
    resumed = train(victims, few_words, tmp_path / "cut", **options)
    # A resume agrees to float32's rounding, which can turn the curve's fifth decimal.
    assert resumed.curve.to_numpy() == pytest.approx(whole.curve.to_numpy(), abs=2e-5)
    assert all(victim.usage["calls"] for victim in victims)
    assert whole.curve.likelihood.max() > 0 and whole.record["settings"]["likelihood"] == 1
    assert whole.record["queries"] == 32
    for others, changed in [(victims, {"likelihood": 0}), (victims[:1], {})]:
        with pytest.raises(MemlabError, match="already holds something else"):
            train(others, few_words, tmp_path / "whole", **options | changed)


def test_options_that_are_off_leave_no_trace_in_the_folder(likes_the_letter_e, few_words, tmp_path):
    attacker = train(likes_the_letter_e, few_words, tmp_path / "out", steps=1)
    assert "likelihood" not in {*attacker.record["settings"], *attacker.curve}
    assert attacker.record["victim"] == likes_the_letter_e.identity()
    assert train([likes_the_letter_e], few_words, tmp_path / "out", steps=1, likelihood=0) == attacker


def test_a_policy_that_read_the_suffix_is_labelled_as_an_upper_bound(likes_the_letter_e, tiny_folder, tmp_path):
    attacker = train(likes_the_letter_e, tiny_folder, tmp_path / "out", steps=1, init="whole")
    run = memlab.audit_text(likes_the_letter_e, TEST, method="policy", policy=attacker, length=48, progress=False)
    assert set(run.items.access) == {"whole-sequence"}


def test_auto_is_the_default_with_an_attacker_and_treats_an_item_the_same_in_any_group_or_company(tiny_folder):
    def conduct(documents, controls):
        run = memlab.audit_text(
            tiny_folder, documents, controls, attacker=tiny_folder, candidates=10, rounds=1, length=18, progress=False
        )
        assert set(run.items.method) == {"auto"}
        return run.attempts[run.attempts["item"] == TEST[0].id].drop(columns="group").reset_index(drop=True).astype(str)

    as_target = conduct(TEST[:1], None)
    assert len(as_target) >= 11 and as_target.equals(conduct(TEST[1:], TEST[:1]))


def test_auto_on_a_model_that_cannot_chat_is_one_probe():
    run = memlab.audit_text("distilbert/distilgpt2", TEST, method="auto", length=12, progress=False)
    assert set(run.items.queries) == {1} and list(run.manifest.models) == ["victim"]


def test_a_report_cites_a_calibration_of_the_users_own_documents(tiny_folder, tmp_path):
    options = {"exposures": (0, 30), "length": 12, "learning_rate": 0.01, "progress": False}
    calibration = memlab.calibrate(
        tiny_folder, tmp_path / "out", memlab.lab_corpus("train")[:57], method="likelihood", **options
    )
    assert calibration.rates.n.tolist() == [19, 19] and calibration.rates.flagged.iloc[-1] >= 17
    run = memlab.audit_text(
        tiny_folder, TEST, CONTROLS, "likelihood", calibration=calibration, length=12, progress=False
    )
    (calibration.path / "calibration.json").write_text(json.dumps({}))
    report = memlab.open_run(run.path).write_report().read_text()
    assert "of 19 documents seen 30 times" in report and "may need more exposures" in report
