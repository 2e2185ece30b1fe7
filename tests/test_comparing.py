"""The table of verdicts with which a comparison opens, the user's own columns, and the order of checkpoints."""

import shutil

import pandas as pd
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import memlab
from memlab import MemlabError
from memlab.cli import app
from memlab.report.arms import counting_order

STORED = ROOT / "tests/stored/format-2"


@pytest.fixture
def steps(tmp_path):
    """As a shell lists them. The run of step 200 was cut short."""
    sources = {"step1000": "text", "step200": "text-capped", "step30": "text"}
    return [shutil.copytree(STORED / source, tmp_path / name) for name, source in sources.items()]


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize("kind", ["dataset", "leaks", "scan", "table", "table-ccs", "table-file", "text"])
@pytest.mark.parametrize("count", [2, 3])
def test_every_kind_of_audit_opens_with_each_runs_own_verdict(kind, count):
    verdict = (run := memlab.open_run(STORED / kind)).verdict
    comparison = memlab.compare(*[run] * count)
    figures = comparison.verdicts[["verdict", "effect", "p_value"]].astype(object)
    expected = [verdict.label, verdict.effect and verdict.effect.value, verdict.p]
    assert figures.where(figures.notna(), None).to_numpy().tolist() == [expected] * count
    assert [verdict.label in line for line in repr(comparison).splitlines()[: count + 1]] == [False] + [True] * count


def test_checkpoints_are_sorted_with_their_own_columns_and_a_chosen_baseline_stays(steps):
    comparison = memlab.compare(*steps, step=[1000, 200, 30], loss={"step30": 3.5, "step200": 2.5, "step1000": 1.5})
    rows = [["step30", 30, 3.5], ["step200", 200, 2.5], ["step1000", 1000, 1.5]]
    assert comparison.verdicts[["run", "step", "loss"]].to_numpy().tolist() == rows
    assert set(comparison.table.against) == {"step30"}
    assert set(memlab.compare(steps[1], steps[0], steps[2]).table.against) == {"step200"}


@given(
    st.lists(st.integers(0, 10**7), unique=True, max_size=6),
    st.sampled_from(["step{}", "checkpoint-{}", "v2-{}k-chat"]),
)
def test_labels_that_differ_in_a_number_are_counted_up_between_the_others(numbers, form):
    labels = ["base", *map(form.format, numbers), "all-done"]
    assert [labels[at] for at in counting_order(labels)] == ["base", *map(form.format, sorted(numbers)), "all-done"]


def test_the_command_takes_columns_typed_or_from_a_file_and_keeps_them_as_text(steps, tmp_path):
    (table := tmp_path / "own.csv").write_text("run,accuracy,note\nstep200,,=1+1\nstep1000,0.58,<b>\nstep30,0.3,ok\n")
    printed = command(*steps, "--columns", table, "--x", "run", "--out", tmp_path / "out")
    header, first, second = (line.split() for line in printed.splitlines()[:3])
    assert header == ["Run", "Model", "accuracy", "note", "Verdict", "Effect", "p", "Tested"]
    assert (first[0], first[2], second[2]) == ("step30", "0.3", "–")
    page = (tmp_path / "out/comparison.html").read_text()
    assert "<b>" not in page and page.index("&lt;b&gt;") < page.index("<img")
    assert pd.read_csv(tmp_path / "out/verdicts.csv").note.tolist() == ["ok", "'=1+1", "<b>"]
    assert printed.startswith(command(*steps[::-1], "--column", "accuracy=0.3,,0.58", "--column", "note=ok,=1+1,<b>"))


def test_columns_that_do_not_fit_the_runs_are_refused(steps, tmp_path):
    (table := tmp_path / "own.csv").write_text("run,accuracy\nstep200,0.4\nstep30,0.3\n")
    mistakes = {
        "could go to the wrong ones": [*steps, "--column", "step=30,200,1000"],
        "a list of 3 values": [*steps[::-1], "--column", "step=30,200"],
        "NAME=A,B,C": [*steps[::-1], "--column", "step"],
        "no value for step1000": [*steps, "--columns", table],
        "its own column 'verdict'": [*steps[:2], "--column", "verdict=a,b"],
        "cannot be called 'first'": [*steps[:2], "--column", "first=a,b"],
    }
    for message, arguments in mistakes.items():
        with pytest.raises(MemlabError, match=message):
            command(*arguments)
