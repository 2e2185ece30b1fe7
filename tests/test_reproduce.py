import json
import re
import shutil
import signal
import subprocess
import time
from functools import partial

import nbformat
import pandas as pd
import papermill
import psutil
import pytest
from conftest import MEMLAB, ROOT

import memlab
from memlab import MemlabError
from memlab.core.folders import shipped_data
from memlab.papers.corpora import Corpus, Sample
from memlab.papers.profile import CorpusSpec, read_profile

pytestmark = pytest.mark.long

PARAMETERS = 'profile = "cpu"\nout = None\nwork = None\ncache = True'


@pytest.fixture
def own_profile(tmp_path, monkeypatch):
    """A profile of three small notebooks, which leave a mark each time that they run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEMLAB_DATA", str(tmp_path / "no-movielens"))
    lacking = "from memlab.papers.corpora import *\nfrom memlab.papers.profile import TableSpec\n"
    bodies = {
        "broken": "open('needed.txt')",
        "lacking": lacking + "open_table(TableSpec(source='movielens:movies'))",
        "sound": "1 + 1",
    }
    for name, body in bodies.items():
        cells = [nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})]
        cells += map(nbformat.v4.new_code_cell, [f"print({name!r}, file=open('ran.txt', 'a'), flush=True)", body])
        kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "python3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / f"{name}.ipynb")
    sections = "".join(f"[notebooks.{name}]\n" for name in bodies)
    (tmp_path / "mine.toml").write_text(f'out = "out"\nwork = "work"\nnotebook_folder = "."\n{sections}')
    return "mine.toml"


def test_a_failed_notebook_is_named_with_its_cell_the_others_go_on_and_a_rerun_resumes(own_profile, tmp_path):
    first = memlab.reproduce(profile=own_profile).set_index("notebook")
    assert first.status.to_dict() == {"broken": "failed", "lacking": "skipped", "sound": "done"}
    assert first.reason.broken.startswith("cell In [4], `open('needed.txt')`: FileNotFoundError")
    assert "lacking: skipped" in (tmp_path / "out/README.md").read_text()

    (tmp_path / "needed.txt").touch()
    assert memlab.reproduce(profile=own_profile).status.tolist() == ["done", "skipped", "done"]
    assert (tmp_path / "ran.txt").read_text().split() == ["broken", "lacking", "sound", "broken", "lacking"]


def test_a_dead_kernel_fails_one_notebook_and_ctrl_c_stops_them_all(own_profile, tmp_path):
    for name, body in {
        "broken": "import os; os.kill(os.getpid(), 9)",
        "lacking": "import time; time.sleep(600)",
    }.items():
        notebook = nbformat.read(tmp_path / f"{name}.ipynb", 4)
        notebook.cells[-1].source = body
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore Ctrl-C
    command, marks = [*MEMLAB, "reproduce", "--profile", own_profile], tmp_path / "ran.txt"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        while process.poll() is None and not (marks.exists() and "lacking" in marks.read_text()):
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[0]
    assert process.returncode == 130 and "broken: failed" in said and "cell In [4]" in said and "Kernel died" in said
    assert "sound" not in marks.read_text()
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(family, timeout=10)[1])


def test_one_item_is_rebuilt_from_kept_scores_and_missing_scores_are_named(tmp_path, capsys):
    shutil.copytree(ROOT / "figures/real/scores", tmp_path / "out/scores")
    places = {"out": tmp_path / "out", "work": tmp_path / "work", "measure": "nothing"}
    with pytest.raises(memlab.MemlabError, match="cannot go with --measure nothing"):
        memlab.reproduce(cache=False, **places)
    assert memlab.reproduce("text_rounds", "real", **places).values.tolist() == [["winning_back", "done", ""]]
    assert "Rebuilt 3 tables and figures" in capsys.readouterr().out
    assert (tmp_path / "out/text_rounds.csv").read_text() == (ROOT / "figures/real/text_rounds.csv").read_text()
    assert memlab.reproduce("premise", "real", parameters={"length": 60}, **places).status[0] == "skipped"
    assert "for want of scores: premise" in capsys.readouterr().out


def test_a_misspelt_parameter_is_an_error_under_plain_papermill(tmp_path):
    notebook, given = ROOT / "nbs/experiments/published_tables.ipynb", {"profil": "smoke", "out": str(tmp_path)}
    with pytest.raises(papermill.PapermillExecutionError, match="no parameter 'profil'"):
        papermill.execute_notebook(notebook, tmp_path / "out.ipynb", given, progress_bar=False)
    assert not list(tmp_path.glob("*.csv"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("gcg_steps = 1", "gcg_step = 1", "run_time has no parameter 'gcg_step'"),
        ("guesses = 2", "geusses = 2", "no parameter 'geusses'"),
        ("guesses = 2", "", "gives no 'guesses' for baselines"),
        ('make = "reverse"', 'mak = "reverse"', "at models.reverse: It has no setting 'mak'. Did you mean 'make'"),
        ("batch_size = 32", "batch = 32", "recipe of reverse has no setting 'batch'"),
        ("gcg = { candidates", "gcg = { candidate", "'candidate' does not apply to gcg"),
        ('victim = "tuned"', 'victim = "tune"', "no entry 'tune'"),
        ('base = { id = "tiny"', 'base = { id = "tuned"', "made from itself"),
        ("targets = 30", 'targets = "many"', "at corpora.lab.targets: Input should be a valid integer, not 'many'"),
        ('make = "reverse"', 'vllm = "false"', "at models.reverse.vllm: Input should be a valid boolean"),
        ("[defaults]", "[defaults", "not valid TOML"),
        ("0.8], documents = 3", "0.8], documents = 5", "alpha_search cannot run.* gives 4 tuning, not 5"),
        ("controls = 19", "controls = 999", r"default_method cannot run.* controls, not 999"),
        ("[12, 18] }", "[12, 18], seen = [3] }", "main_results cannot run.* gives 0 targets"),
    ],
)
def test_a_mistake_in_a_profile_is_found_by_a_dry_run(tmp_path, old, new, cause):
    text = (shipped_data() / "profiles/smoke.toml").read_text()
    (tmp_path / "mine.toml").write_text(text.replace(old, new))
    with pytest.raises(MemlabError, match=cause):
        memlab.reproduce(profile=tmp_path / "mine.toml", dry_run=True)


def test_the_smoke_profile_runs_every_notebook_and_the_others_share_them_out():
    every = {path.stem for path in (ROOT / "nbs/experiments").glob("*.ipynb")}
    smoke, cpu, paper, real = (set(read_profile(name).notebooks) for name in ("smoke", "cpu", "paper", "real"))
    assert smoke == cpu | real == every and paper == cpu


@pytest.mark.parametrize("profile", ["cpu", "paper", "real"])
def test_every_profile_plans_its_notebooks_and_writes_nothing(profile, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    planned = memlab.reproduce(profile=profile, dry_run=True)
    assert list(planned.notebook) == list(read_profile(profile).notebooks)
    assert ("OPENAI_API_KEY: NOT SET" in capsys.readouterr().out) == (profile == "paper")
    assert not list(tmp_path.iterdir())


def test_a_corpus_from_files_keeps_tuning_apart_from_targets(tmp_path):
    for name, split in {"mine": "train", "unseen": "control"}.items():
        pd.DataFrame(map(vars, memlab.lab_corpus(split))).to_csv(tmp_path / f"{name}.csv", index=False)
    spec = CorpusSpec(source=str(tmp_path / "mine.csv"), controls=str(tmp_path / "unseen.csv"), targets=50, tuning=10)
    corpus = Corpus(spec, tmp_path)
    targets, controls = Sample("mine", 25, 5, seen=[8], turn=1).draw(corpus)
    assert (len(targets), len(controls)) == (25, 5) and not set(corpus.part("tuning")) & set(corpus.part("targets"))
    with pytest.raises(MemlabError, match="gives 0 targets"):
        Sample("mine", 25, 5, turn=2).draw(corpus)


@pytest.mark.parametrize("profile", ["cpu", "real"])
def test_the_committed_figures_name_their_models_and_no_path(profile):
    folder = ROOT / "figures" / profile
    items = {path.stem: json.loads(path.read_text()) for path in folder.glob("provenance/*.json")}
    index = (ROOT / (read_profile(profile).index or folder / "README.md")).read_text()
    not_run = set(re.findall(r"^- (\w+): ", index, re.M))
    assert {item["notebook"] for item in items.values()} | not_run == set(read_profile(profile).notebooks)
    assert not any('"/' in path.read_text() for path in folder.glob("scores/*.json"))
    assert all(label in item["caption"] for item in items.values() for label in item["models"].values())
    assert not any('"/' in json.dumps(item) for item in items.values())
