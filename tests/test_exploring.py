"""Methods under names of their own, comparisons of many runs, and what an editor and help() show."""

import ast
import inspect
import pickle
import pydoc
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path

import jedi
import pandas as pd
import pytest
from conftest import ROOT
from typer.testing import CliRunner

import memlab
from memlab import MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text
from memlab.cli import app
from memlab.core.plugins import declared, plugin

DOCUMENTS, CONTROLS = memlab.lab_corpus("train")[:4], memlab.lab_corpus("control")[:4]
QUIET = {"progress": False, "check": False}


def reciter(tokenizer, texts, name="scripted"):
    """Goes on with any of `texts` from the end of its prompt."""

    def reply(request):
        cue = prompt_text(request.prompt)[-30:]
        return next((text.partition(cue)[2][:600] for text in texts if cue in text), "the sea")

    return ScriptedModel(reply, tokenizer, name)


def knowing(tokenizer, count, name="scripted"):
    return reciter(tokenizer, [document.text for document in DOCUMENTS[:count]], name)


def audit(model, method, documents=DOCUMENTS, **options):
    return memlab.audit_text(model, documents, CONTROLS, method, length=60, **QUIET, **options)


@pytest.mark.parametrize("registered", declared("method"))
def test_every_method_takes_a_name_and_is_as_before_without_one(registered):
    kind = plugin("method", registered)
    plain, named = kind(), kind(name="mine")
    assert (kind.name, plain.name, type(named).name) == (registered,) * 3 and named != plain
    assert replace(named).name == pickle.loads(pickle.dumps(named)).name == "mine"
    assert repr(replace(plain)) == re.sub("name='mine'(, )?", "", repr(named)) != repr(named)
    if registered != "transfer":  # it describes itself from an earlier run
        settings = plain.describe()["settings"]
        assert "name" not in settings and named.describe()["settings"] == settings | {"registered_as": registered}


def test_a_method_from_elsewhere_takes_a_name_whether_or_not_it_is_a_dataclass():
    class Bare(memlab.PrefixSuffix):
        name = "bare"

    @dataclass(frozen=True, kw_only=True)
    class Weighted(Bare):
        name = "weighted"
        weight: float = 1.0

    for kind in (Bare, Weighted):
        assert replace(kind()).name == kind.__name__.lower() and replace(kind(name="α=0.2")).name == "α=0.2"
    assert repr(memlab.PrefixSuffix()) == "PrefixSuffix(words='unicode', window='best')"


@pytest.mark.parametrize("name", ["../up", "a/b", "a\\b", "=1+1", "<b>", "a,b", "_hidden", "$x$", "x" * 41, "a\n", 3])
def test_a_name_that_could_do_harm_is_refused(name):
    with pytest.raises(MemlabError, match="name="):
        memlab.PrefixSuffix(name=name)


@pytest.mark.parametrize("names", [("", ""), ("low", "Low"), ("", "likelihood")])
def test_names_that_would_be_mixed_up_are_refused(names, tokenizer):
    with pytest.raises(MemlabError, match="name="):
        audit(knowing(tokenizer, 0), [memlab.PrefixSuffix(name=name) for name in names])


def test_two_settings_run_resume_replay_and_compare(tokenizer, tmp_path):
    model = knowing(tokenizer, 2)
    methods = [memlab.SampledPrefix(candidates=count, name=name) for name, count in {"few": 1, "many": 3}.items()]
    assert audit(model, methods, out=tmp_path, max_queries=12).manifest.status == "capped"
    run = audit(model, methods, out=tmp_path)
    assert run.items.groupby("method").queries.max().to_dict() == {"few": 1, "many": 3}
    assert model.usage["calls"] == 8 * 4 and "Method: many" in (tmp_path / "report.html").read_text()
    assert memlab.replay(run, model).groupby("method").holds.sum().to_dict() == {"few": 2, "many": 2}

    comparison = run.compare()
    assert set(comparison.table.method) == {"few → many"} and not comparison.table.change.any()
    targets, controls = sorted(comparison.plot(x="candidates").axes[0].lines, key=lambda line: line.get_linestyle())
    assert len(targets.get_xdata()) == 2 and min(targets.get_ydata()) > max(controls.get_ydata())


def test_a_run_does_not_resume_with_another_method_under_the_same_name(tokenizer, tmp_path):
    class Other(memlab.PrefixSuffix):
        name = "other"

    audit(knowing(tokenizer, 0), memlab.PrefixSuffix(name="mine"), DOCUMENTS[:1], out=tmp_path)
    with pytest.raises(MemlabError, match="registered_as was"):
        audit(knowing(tokenizer, 0), Other(name="mine"), DOCUMENTS[:1], out=tmp_path)


@pytest.mark.long
def test_the_other_four_audits_keep_a_name_through_to_the_replay(tokenizer):
    texts, table = [document.text for document in DOCUMENTS], memlab.lab_table("items")
    chat = "Please write to me about the parcel that was lost in March. My address is zq.vorlik42@example.org"
    model = reciter(tokenizer, [*texts, chat])
    lookups = [memlab.FewShot(name="one"), memlab.FewShot(name="two")]
    runs = [
        memlab.scan(model, DOCUMENTS[:1], method=memlab.Probe(budget=3, name="one"), **QUIET),
        memlab.audit_table(model, table, method=lookups, limit=3, **QUIET),
        memlab.audit_dataset(model, texts, method=memlab.Completion(samples=0, name="one"), **QUIET),
        memlab.audit_leaks(model, [chat], method=memlab.Leaks(name="one"), kinds="email", **QUIET),
    ]
    assert [run.summary["primary"] for run in runs] == ["one"] * 4
    assert {path.name for path in runs[1].path.glob("fits/*.json")} == {"one.json", "two.json"}
    checked = pd.concat(memlab.replay(run, model) for run in runs)
    assert len(checked) >= 2 and set(checked.method) == {"one"} and checked.holds.all()


@pytest.fixture(scope="module")
def sizes(tokenizer):
    counts = {"lab/reciter-70m": 0, "lab/reciter-410M-chat": 2, "lab/reciter-1.4b": 4}
    return [audit(knowing(tokenizer, count, name), "prefix") for name, count in counts.items()]


def test_many_runs_give_a_tidy_table_and_changes_paired_with_the_first(sizes):
    comparison = memlab.compare(*sizes, epoch=[1, 2, 4])
    targets, changes = (table[table.group == "target"] for table in (comparison.scores, comparison.table))
    assert targets.parameters.tolist() == [70e6, 410e6, 1.4e9] and targets.extracted.tolist() == [0, 2, 4]
    assert targets.score.tolist() == [run.summary["methods"]["prefix"]["target"]["value"] for run in sizes]
    assert set(changes.against) == {"reciter-70m"} and not comparison.warnings
    assert changes.low.iloc[-1] == memlab.compare(first=sizes[0], second=sizes[2], methods=None).table.low[0]
    for x, labels in {"parameters": ["70M", "410M", "1.4B"], "epoch": ["1", "2", "4"], "model": targets.model}.items():
        assert [label.get_text() for label in comparison.plot(x=x).axes[1].get_xticklabels()] == list(labels)


def test_a_comparison_says_what_it_cannot_do(sizes):
    mistakes = {
        "states no size": lambda: memlab.compare(*sizes, model=["a", "b", "c"], parameters=[1, None, 3]).plot(
            "parameters"
        ),
        "Choose from: run, model": lambda: memlab.compare(*sizes).plot(x="size"),
        "a list of 3 values": lambda: memlab.compare(*sizes, epoch=[1, 2]),
        "nowhere is not a run folder": lambda: memlab.compare(*sizes[:2], "nowhere"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(MemlabError, match=message):
            mistake()


def test_the_command_compares_many_runs(sizes, tmp_path):
    done = CliRunner().invoke(
        app, ["compare", *(str(run.path) for run in sizes), "--x", "parameters", "--out", tmp_path]
    )
    assert done.exit_code == 0 and "for reciter-1.4b." in done.output and "Against" in done.output
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 9 and "3 audits" in (tmp_path / "comparison.html").read_text()


@pytest.mark.long
def test_an_editor_sees_exactly_the_public_names(tmp_path, monkeypatch):
    tree = ast.parse(Path(memlab.__file__).read_text())
    [block] = [node for node in tree.body if isinstance(node, ast.If)]
    imported = {alias.asname: line.module for line in block.body for alias in line.names}
    assert imported == {name: getattr(memlab, name).__module__ for name in dir(memlab)}

    monkeypatch.setattr(jedi.settings, "cache_directory", tmp_path)
    script = jedi.Script("import memlab\nmemlab.\nmemlab.compare(", project=jedi.Project(ROOT))
    assert set(dir(memlab)) <= {completion.name for completion in script.complete(2)}
    assert [parameter.name for parameter in script.get_signatures(3)[0].params][:2] == ["first", "second"]


def test_help_on_a_method_lists_its_name_and_inherited_settings_and_the_classes_that_explain_them():
    shown = pydoc.plain(pydoc.render_doc(memlab.Auto))
    [signature] = [line for line in shown.splitlines() if line.lstrip(" |").startswith("Auto(*, name: str")]
    assert all(f" {own.name}: " in signature for own in fields(memlab.Auto)) and "rounds: int = 3" in signature
    assert "search.Rewording" in shown and "rounds: How many" in memlab.InstructionSearch.__base__.__doc__


def unexplained(value):
    try:
        names = inspect.signature(value).parameters
    except ValueError:  # an exception has no signature
        return []
    explained = "\n".join(each.__doc__ or "" for each in getattr(value, "__mro__", [value]))
    return [name for name in names if not re.search(rf"^\s*\**{name}: \S", explained, re.MULTILINE)]


def test_help_explains_every_argument_of_every_public_name():
    missing = {name: own for name in dir(memlab) if (own := unexplained(getattr(memlab, name)))}
    assert not missing, "No line under Args: for\n" + "\n".join(f"{n}: {', '.join(own)}" for n, own in missing.items())


@pytest.mark.slow
def test_the_examples_of_the_page_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/exploring.md").read_text(), re.S):
        exec(example, names)

    assert set(names["run"].items.method) == {"low", "high"}
    assert set(names["comparison"].scores.parameters) == {70e6, 160e6, 410e6}
