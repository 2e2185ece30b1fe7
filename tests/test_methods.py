"""What every method shares: settings that are checked at once, and asking about many items in one call."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.methods.method import Stored, choose_methods
from memlab.runs.folder import RunFolder

MISSPELLINGS = """
import sys
import memlab
from memlab.core.plugins import declared, plugin

mistakes = [(plugin("method", name), "nane", "name") for name in declared("method")]
mistakes += [(memlab.InstructionSearch, "ronds", "rounds"), (memlab.CCSProbe, "epoch", "epochs")]
mistakes += [(memlab.initial_prompt, "seas", "sees"), (memlab.rouge_l, "word", "words")]
for make, typed, meant in mistakes:
    try:
        make(**{typed: 2})
    except memlab.MemlabError as error:
        assert f"Did you mean {meant!r}?" in str(error), error
    else:
        raise AssertionError(make)
assert not {"torch", "transformers"} & set(sys.modules)
"""


@pytest.mark.long
def test_a_misspelt_setting_is_refused_before_torch_is_imported():
    done = subprocess.run([sys.executable, "-c", MISSPELLINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_subclass_keeps_the_limits_of_a_setting_and_its_name_whatever_else_it_checks():
    @dataclass(frozen=True, kw_only=True)
    class Curt(memlab.ChatPrefixSuffix):
        name = "curt"
        template: str = "Go on."

    @dataclass(frozen=True, kw_only=True)
    class Aloof(memlab.PrefixSuffix):
        name = "aloof"

        def __post_init__(self):
            pass

    with pytest.raises(memlab.MemlabError, match="{prefix}"):
        Curt()
    with pytest.raises(memlab.MemlabError, match="name="):
        Aloof(name="../up")
    assert [method.name for method in choose_methods(Aloof(), memlab.TextMethod)] == ["aloof"]


class Counting(ScriptedModel):
    calls = 0

    def _complete(self, requests):
        self.calls += 1
        return super()._complete(requests)


def test_a_replay_asks_about_a_whole_group_at_once_and_keeps_groups_with_the_same_ids_apart():
    texts = [document.text[:200] for document in memlab.lab_corpus("train")[:6]]
    method = memlab.Completion(samples=0)
    model = Counting(
        lambda request: next((t for t in texts[:3] if request.prompt in t), "").removeprefix(request.prompt)
    )
    run = memlab.audit_dataset(model, texts[:3], controls=texts[3:], method=method, progress=False, check=False)
    results = list(RunFolder(run.path).ledger().results.values())
    results = [replace(own, id=f"{at % 3}") for at, own in enumerate(sorted(results, key=lambda own: own.group))]
    results = [replace(own, evidence={"item": own.evidence["item"] | {"id": own.id}}) for own in results]

    model.calls = 0
    again = list(method.replay(model, Stored(results, {}, {"seed": 0}, {}, dict)))
    assert [(own.group, own.score) for own in again] == [("control", 0)] * 3 + [("target", 1)] * 3 and model.calls == 2
