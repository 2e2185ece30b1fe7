"""The header, row completion, feature completion and first-token tests."""

import sys
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text

sys.path.append(str(ROOT / "benchmarks"))
from beside_tabmemcheck import TESTS, invented_table  # noqa: E402


def verdicts(model, table, **options):
    run = memlab.audit_table(model, table, method=TESTS, key=(), limit=24, progress=False, check=False, **options)
    return run, {name: own["test"]["verdict"] for name, own in run.summary["methods"].items()}


def knowing(text):
    def recite(request):
        shown = prompt_text(request.prompt).rpartition("\n\n")[2]
        return text.partition(shown)[2] or "0,Nowhere"

    return ScriptedModel(recite)


@pytest.fixture
def file(tmp_path):
    invented_table().to_csv(tmp_path / "ships.csv", index=False)
    return tmp_path / "ships.csv"


def test_a_known_file_passes_all_four_and_replays(file):
    run, found = verdicts(model := knowing(file.read_text()), file)
    assert found == dict.fromkeys(TESTS, "above the floor") and memlab.replay(run, model).holds.all()
    assert "The file goes on" in (run.path / "report.html").read_text()


def test_a_model_that_knows_only_the_first_rows_is_found_by_the_header_test(file):
    _, found = verdicts(knowing("".join(file.read_text().splitlines(keepends=True)[:7])), file)
    assert found["header"] == "above the floor" and found["feature-completion"] == "no evidence"


def test_a_file_that_anyone_could_continue_is_no_finding(tmp_path):
    pd.DataFrame({"n": range(100, 160), "twice": range(200, 320, 2), "shift": "day"}).to_csv(
        tmp_path / "t.csv", index=False
    )
    found = verdicts(knowing((tmp_path / "t.csv").read_text()), tmp_path / "t.csv")[1]
    assert "above the floor" not in found.values()


@pytest.mark.parametrize("formula", ["a + b + c + d + e", "a * b / 4", "(a + b + c) / 3"])
def test_a_model_that_can_work_out_a_column_has_not_memorized_it(formula, tmp_path):
    orders = pd.DataFrame(np.random.default_rng(0).integers(1, 90, (60, 5)), columns=list("abcde"))
    orders.assign(total=orders.eval(formula).round(2)).to_csv(path := tmp_path / "orders.csv", index=False)
    method = memlab.FeatureCompletion(feature="total")
    run = memlab.audit_table(knowing(path.read_text()), path, method=method, key=[], progress=False)
    assert run.items.match.all() and run.verdict.label == "not tested"


def test_a_real_model_that_never_saw_the_file_gives_no_evidence(file):
    methods = [memlab.HeaderTest(context=8), *TESTS[1:]]
    run = memlab.audit_table(
        "EleutherAI/pythia-160m", file, method=methods, key=(), limit=5, progress=False, check=False
    )
    assert {own["test"]["verdict"] for own in run.summary["methods"].values()} == {"no evidence"}


@pytest.mark.parametrize(("name", "rows"), [("iris", 150), ("wine_data", 178), ("breast_cancer", 569)])
def test_a_line_of_metadata_is_no_row(name, rows):
    table = memlab.read_table(files("sklearn.datasets.data") / f"{name}.csv")
    assert len(table) == rows and "line 2 was taken as the first row" in table.notes[0]
