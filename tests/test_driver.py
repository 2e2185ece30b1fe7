"""What the driver does for every kind of audit: it batches as the model asks, overlaps its work, and checks names."""

import json
import subprocess
import sys
import threading
from dataclasses import dataclass

import pandas as pd
import pytest
from conftest import ROOT

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.scoring.text import TextScorer

TEXTS = {f"log {n}": f"Entry {n}: the ferry waited for the tide to turn, and then it left the quay." for n in range(6)}
PATIENCE = 60  # only a failing test waits this long


def audit(model, **options):
    return memlab.audit_text(model, TEXTS, **{"method": "prefix", "length": 12, "progress": False} | options)


class Counting(ScriptedModel):
    def __init__(self, tokenizer, in_flight):
        super().__init__(lambda request: " calm", tokenizer)
        self.in_flight, self.calls = in_flight, []

    def _complete(self, requests):
        self.calls.append(len(requests))
        return super()._complete(requests)


@pytest.mark.parametrize(
    ("in_flight", "method", "calls"),
    [
        (4, "prefix", [4, 2]),
        (1000, "prefix", [6]),
        (9, memlab.SampledPrefix(candidates=3), [9, 9]),
        (1, "prefix", [1] * 6),
    ],
)
def test_the_model_gets_as_many_requests_at_once_as_it_asks_for(llama_tokenizer, in_flight, method, calls):
    model = Counting(llama_tokenizer, in_flight)
    audit(model, method=method)
    assert model.calls == calls


def scored_by(scorer):
    @dataclass(frozen=True, kw_only=True)
    class Watched(memlab.PrefixSuffix):
        scorer = property(lambda self: made(self.mem))

    made = type("Watching", (TextScorer,), {"__call__": scorer})
    return Watched()


def test_a_batch_is_scored_while_the_model_works_on_the_next(llama_tokenizer):
    second_batch_asked, overlapped = threading.Event(), []

    def reply(request):
        if "Entry 3" in request.prompt:
            second_batch_asked.set()
        return " calm"

    def score(self, batch, context):
        overlapped.append(second_batch_asked.wait(PATIENCE))
        return TextScorer.__call__(self, batch, context)

    run = audit(ScriptedModel(reply, llama_tokenizer), method=scored_by(score), batch_size=3)
    assert overlapped == [True, True] and run.items.score.count() == 6 and run.summary["cost"]["victim_calls"] == 6


def test_a_scorer_that_asks_a_model_stays_in_the_models_thread(llama_tokenizer):
    threads = set()
    reference = ScriptedModel(
        lambda request: threads.add(threading.current_thread()) or " wind", llama_tokenizer, "other"
    )
    run = audit(Counting(llama_tokenizer, 2), reference=reference)
    assert threads == {threading.current_thread()} and run.summary["cost"]["reference_calls"] == 6


@pytest.mark.parametrize("failing", ["log 0", "log 5"])
def test_a_fault_in_scoring_is_raised_and_the_run_is_not_complete(llama_tokenizer, tmp_path, failing):
    def score(self, batch, context):
        if any(answered.item.id == failing for answered in batch):
            raise OSError("No space left on device")
        return TextScorer.__call__(self, batch, context)

    with pytest.raises(memlab.MemlabError, match="No space left"):
        audit(Counting(llama_tokenizer, 2), method=scored_by(score), out=tmp_path / "run")
    assert memlab.open_run(tmp_path / "run").summary["status"] != "complete"


def test_an_interruption_keeps_the_batch_that_was_being_scored(llama_tokenizer, tmp_path):
    def reply(request):
        if "Entry 3" in request.prompt:
            raise KeyboardInterrupt
        return " calm"

    with pytest.raises(KeyboardInterrupt):
        audit(ScriptedModel(reply, llama_tokenizer), batch_size=3, out=tmp_path / "run")
    assert list(memlab.open_run(tmp_path / "run").items.id) == ["log 0", "log 1", "log 2"]


FILMS = pd.DataFrame({"id": map(str, range(12)), "title": [f"Tide {n}" for n in range(12)]})
LINES = [text * 2 for text in TEXTS.values()]
OVERLAPPING = {
    "audit_text": (LINES[:3], LINES[2:], {"method": "prefix", "length": 12}),
    "scan": (LINES[:3], LINES[2:], {"context": 4, "window": 20, "budget": 2}),
    "audit_dataset": (LINES[:3], LINES[2:], {}),
    "audit_table": (FILMS[:8], FILMS[7:], {"key": "id"}),
    "audit_leaks": (LINES[:3], LINES[2:], {"kinds": "email"}),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_every_kind_leaves_a_target_out_of_the_controls(llama_tokenizer, tiny_folder, name):
    (targets, controls, options), model = OVERLAPPING[name], Counting(llama_tokenizer, 8)
    options = options | {"progress": False} | ({"models": {"public": tiny_folder}} if name == "audit_leaks" else {})
    run = getattr(memlab, name)(model, targets, controls=controls, **options)
    assert [warning for warning in run.summary["warnings"] if warning.startswith("Left out: 1 control found")]
    with pytest.raises(memlab.MemlabError, match="Every control is among"):
        getattr(memlab, name)(model, targets, controls=targets, **options)


MISSPELLING = """
import dataclasses, inspect, json, sys
import memlab
from memlab.cli import main
from memlab.methods.method import Method

def refusal(call):
    try:
        call()
    except BaseException as error:
        return [str(error), "torch" in sys.modules]

said = {}
# compare's further keywords are columns of the user's own, and the callback subclasses one of transformers'.
for name in set(dir(memlab)) - {"compare", "AuditCallback"}:
    value = getattr(memlab, name)
    is_method = inspect.isclass(value) and issubclass(value, Method) and not inspect.isabstract(value)
    if is_method or inspect.isfunction(value):
        own = [p for p in inspect.signature(value).parameters.values() if not p.kind.name.startswith("VAR")]
        needed = {p.name: sys.argv[1] if p.name == "run" else "x" for p in own if p.default is p.empty}
        right = {"load_model": "dtype", "check_model": "dtype", "replay": "dtype"}.get(name, own[-1].name)
        said[name] = [right, *refusal(lambda: value(**needed, **{right + right[-1]: 1}))]
said["atacker"] = ["attacker", *refusal(lambda: memlab.audit_text("x", ["A text."], atacker="x"))]
typed = [("rounds", "--set", "ronds=2"), ("judge", "--role", "jugde=x"), ("dtype", "--model-option", "dtyp=x")]
for right, flag, value in typed:
    sys.argv = ["memlab", "audit-text", "mine.txt", "--model", "x", "--out", "run", flag, value]
    said[flag] = [right, *refusal(main)]
print(json.dumps(said))
"""


@pytest.mark.long
def test_a_misspelt_name_is_refused_with_the_right_one_before_torch_is_imported(tmp_path):
    (tmp_path / "mine.txt").write_text(LINES[0])
    done = subprocess.run(
        [sys.executable, "-c", MISSPELLING, ROOT / "tests/stored/format-2/text"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    said = json.loads(done.stdout)
    assert {"audit_text", "plant", "GCG", "--set"} <= set(said)
    assert not {name: own for name, own in said.items() if f"Did you mean {own[0]!r}?" not in own[1] or own[2]}


def test_a_misspelt_flag_is_refused_with_the_right_one(capsys, monkeypatch):
    from memlab.cli import main

    monkeypatch.setattr(
        sys, "argv", ["memlab", "audit-text", "mine.txt", "--model", "x", "--out", "run", "--atacker", "x"]
    )
    with pytest.raises(SystemExit):
        main()
    assert "--attacker" in capsys.readouterr().err
