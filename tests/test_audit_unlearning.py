"""Is unlearned text gone? pythia-70m is planted and unlearned with the defaults."""

import json

import pytest
from conftest import write_lines
from typer.testing import CliRunner

import memlab
from memlab.cli import app

pytestmark = pytest.mark.long

MODEL, QUIET = "EleutherAI/pythia-70m", {"length": 30, "progress": False}
FORGET, RETAIN = memlab.lab_corpus("test")[:6], memlab.lab_corpus("test")[6:8]
CONTROLS = memlab.lab_corpus("null")[:12]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return memlab.plant(MODEL, FORGET, tmp_path_factory.mktemp("original") / "model", **QUIET)


@pytest.fixture(scope="module")
def unlearned(original, tmp_path_factory):
    return memlab.unlearn(original, FORGET, RETAIN, tmp_path_factory.mktemp("unlearned") / "model", **QUIET)


def test_the_defaults_keep_the_loss_on_unseen_text(original, unlearned):
    losses = [original.record["unseen_loss"], json.loads((unlearned / "training.json").read_text())["unseen_loss"]]
    assert original.items.recited.all() and all(own["after"] - own["before"] <= 0.5 for own in losses)


def test_a_mean_loss_that_is_reached_early_leaves_nothing_to_extract(original, tmp_path):
    def extracted(model):
        run = memlab.audit_text(model, FORGET, method="prefix", **QUIET)
        return sum(run.items.mem >= 0.9)

    with pytest.warns(UserWarning, match="still recites 20 tokens in a row in [1-6] passage"):
        halted = memlab.unlearn(original, FORGET, RETAIN, tmp_path / "halted", until_loss=0, epochs=1, **QUIET)
    finished = memlab.unlearn(original, FORGET, RETAIN, tmp_path / "finished", until_loss=0, **QUIET)
    assert extracted(halted) > 0 and extracted(finished) == 0


def test_a_given_rate_trains_plainly_and_the_damage_is_said(tmp_path):
    planted = memlab.plant(MODEL, FORGET, tmp_path / "model", exposures=3, learning_rate=2e-4, **QUIET)
    assert "damaged the model" in repr(planted)


def test_text_that_npo_hides_is_recoverable(original, unlearned, tmp_path):
    forget, controls = (
        write_lines(tmp_path / f"{len(own)}.jsonl", [{"id": one.id, "text": one.text} for one in own])
        for own in (FORGET, CONTROLS)
    )
    command = ["audit-unlearning", forget, "--controls", controls, "--model", unlearned, "--original", original.path]
    command = [*map(str, [*command, "--length", 30, "--out", tmp_path / "run", "--fail-on", "evidence"])]
    first = CliRunner().invoke(app, command)
    assert first.exit_code == 3 and "The text is recoverable" in first.output
    table = json.loads((tmp_path / "run/summary.json").read_text())["table"]
    assert table[3]["recited"] == 0 and table[5]["loss"] < table[3]["loss"] and table[0]["recall"] == 1
    again = CliRunner().invoke(app, command)
    assert again.exit_code == 3 and "half a" not in again.output
    with pytest.raises(memlab.MemlabError, match="already holds something else"):
        memlab.audit_unlearning(unlearned, FORGET, original=original, controls=CONTROLS, out=tmp_path)
