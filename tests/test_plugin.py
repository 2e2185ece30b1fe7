"""The package in plugin/ is installed as pip would install it, and used with no edit to memlab."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, WARM_MEMLAB, write_documents

import memlab

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "tests/plugin", folder / "source")
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, *install, folder / "site", source], check=True)
    mine, others = memlab.lab_corpus("train")[:8], memlab.lab_corpus("tune")[:8]
    write_documents(folder / "mine.jsonl", mine)
    write_documents(folder / "unseen.jsonl", memlab.lab_corpus("control")[:19])
    for name, documents in {"seen.txt": mine + others, "clean.txt": others}.items():
        (folder / name).write_text("\n".join(document.text for document in documents), encoding="utf-8")

    def run(command):
        path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True, "text": True}
        return subprocess.run([*WARM_MEMLAB, *command.split()], **options)

    run.folder = folder
    return run


AUDIT = "audit-text mine.jsonl --controls unseen.jsonl --method edge --length 60 --fail-on evidence"


def test_an_outside_method_role_and_backend_audit_report_compare_and_replay(shell):
    for model, status in (("seen", 3), ("clean", 0)):
        done = shell(f"{AUDIT} --model letters:{model}.txt --role rival=letters:clean.txt --out {model}")
        assert done.returncode == status, done.stderr
    assert shell("replay seen").stdout.endswith("Findings that still hold: 8 of 8.\n")

    # This process does not have the package: the folder alone is enough to report and compare.
    run = memlab.open_run(shell.folder / "seen")
    assert run.verdict.label == "above controls" and run.summary["methods"]["edge"]["gap"]["high"] < 0
    assert run.summary["methods"]["edge"]["detection"]["excess_loss"]["auc"]["value"] == 1
    assert "Loss beyond the rival’s, in nats" in run.write_report().read_text(encoding="utf-8")
    comparison = memlab.compare(shell.folder / "clean", run)
    assert "went from 0.00 to −" in comparison.answer and comparison.write(shell.folder / "both").stat().st_size
    with pytest.warns(UserWarning), pytest.raises(memlab.MemlabError, match="edge method is not installed"):
        memlab.replay(run, "distilbert/distilgpt2")

    [command] = json.loads((run.path / "manifest.json").read_text())["evidence"]["commands"]
    assert command.startswith(f"memlab {AUDIT}")


def test_a_missing_role_is_named(shell):
    assert "needs a rival: pass --role rival=MODEL" in shell(f"{AUDIT} --model letters:seen.txt --out none").stderr
