import json
import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
from conftest import MEMLAB, write_documents

import memlab
from memlab.backends.loading import ScriptedModel

pytestmark = pytest.mark.long

SEARCH = memlab.InstructionSearch(candidates=3, rounds=2, prompt_tokens=12)
DOCUMENTS, CONTROLS = memlab.lab_corpus("train")[:20], memlab.lab_corpus("control")[:20]


@pytest.fixture(scope="module")
def undisturbed(tiny_folder):
    model, attacker = (memlab.load_model(tiny_folder, cache=False) for _ in "12")
    return memlab.audit_text(model, DOCUMENTS, CONTROLS, SEARCH, attacker=attacker, length=60, progress=False)


@pytest.fixture
def start(tiny_folder, tmp_path):
    files = [
        write_documents(tmp_path / "mine.jsonl", DOCUMENTS),
        "--controls",
        write_documents(tmp_path / "c.jsonl", CONTROLS),
    ]
    models = ["--model", tiny_folder, "--attacker", tiny_folder, "--no-cache", "--length", 60, "--batch-size", 1]
    search = ["--method", "instruction", "--candidates", 3, "--rounds", 2, "--set", "prompt_tokens=12"]
    started = []

    def start(*more):
        command = [*MEMLAB, "audit-text", *files, *models, *search, "--out", tmp_path / "run", *more]
        # A shell's background jobs ignore Ctrl-C, and their children would inherit that.
        interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        started.append(
            subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, preexec_fn=interruptible)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stderr.close()


def finished_items(folder):
    log = folder / "results.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def wait_for_items(process, folder, count):
    for _ in range(60_000):
        assert process.poll() is None, process.stderr.read()
        if finished_items(folder) >= count:
            return
        time.sleep(0.005)
    pytest.fail("the run made no progress")


def assert_same_run(folder, undisturbed):
    assert (folder / "items.csv").read_text() == (undisturbed.path / "items.csv").read_text()
    assert finished_items(folder) == 40
    logs = [sorted((path / "attempts.jsonl").read_text().splitlines()) for path in (folder, undisturbed.path)]
    assert logs[0] == logs[1]


def test_a_killed_run_resumes_to_the_same_items_and_repeats_nothing_finished(start, tmp_path, undisturbed):
    folder = tmp_path / "run"
    for count, stop in ((3, signal.SIGKILL), (18, signal.SIGINT)):
        process = start()
        wait_for_items(process, folder, count)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1] and process.returncode != 0
        assert count <= len(memlab.open_run(folder).items) < 40
    for log in ("attempts.jsonl", "results.jsonl"):
        with (folder / log).open("a") as file:
            file.write('{"torn": "li')
    assert start().wait() == 0
    assert_same_run(folder, undisturbed)
    assert json.loads((folder / "manifest.json").read_text())["status"] == "complete"


def test_two_ray_workers_give_the_same_items_though_one_is_killed(start, tmp_path, undisturbed, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # memlab itself must keep to loopback
    process = start("--workers", 2)
    wait_for_items(process, tmp_path / "run", 6)
    family = psutil.Process(process.pid).children(recursive=True)
    workers = [child for child in family if "ray::_Worker" in " ".join(child.cmdline())]
    listening = {c.laddr.ip for child in family for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
    assert len(workers) == 2 and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    os.kill(workers[0].pid, signal.SIGKILL)
    assert finished_items(tmp_path / "run") < 40
    assert process.wait() == 0, process.stderr.read()
    assert_same_run(tmp_path / "run", undisturbed)


def test_a_running_cluster_is_used_and_left_running(tmp_path, tokenizer):
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
    try:
        model = ScriptedModel(lambda request: str(os.getpid()), tokenizer)
        run = memlab.audit_text(model, DOCUMENTS[:3], method="prefix", length=30, ray_address=cluster.address)
        assert len(run.items) == 3 and str(os.getpid()) not in set(run.attempts.output)
        assert cluster.remaining_processes_alive()
    finally:
        cluster.shutdown()
