"""The OpenAI-compatible backend against a scripted server on loopback."""

import json
import signal
import subprocess
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import MEMLAB, ROOT, SMALL_MODEL

import memlab
from memlab.backends.protocol import user_turn

KEY = "sk-test-0123456789"


def says(text, finish="stop"):
    choice = {"text": text, "message": {"content": text}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}, {}


def fails(status, message="no", headers=(), **error):
    return status, {"error": {"message": message, **error}}, dict(headers)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(
            body | {"path": self.path, "key": self.headers["Authorization"], "at": time.monotonic()}
        )
        status, answer, headers = self.server.script(body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *arguments):
        """A client that timed out has hung up."""

    def model(self, script, **options):
        answers = None if callable(script) else iter(script)
        self.script = script if callable(script) else lambda body: next(answers)
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return memlab.load_model("openai:hosted", base_url=url, tokenizer=SMALL_MODEL, **{"retries": 0} | options)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_raw_text_and_chats_go_to_their_own_endpoints(server):
    model = server.model(lambda body: says("Ada."), concurrency=1)
    assert [reply.text for reply in model.generate(["Who", user_turn("Who?")])] == ["Ada.", "Ada."]
    assert [(r["path"], r["temperature"]) for r in server.seen] == [("/v1/completions", 0), ("/v1/chat/completions", 0)]
    assert server.seen[0]["key"] == f"Bearer {KEY}"
    assert (model.usage["prompt_tokens"], model.usage["new_tokens"]) == (14, 6)


def test_pitfall_16_rate_limits_and_server_errors_are_retried_when_the_server_says(server):
    model = server.model([fails(429, headers={"Retry-After": "2"}), fails(500), says("At last.")], retries=2)
    assert model.generate("Hi")[0].text == "At last."
    assert server.seen[1]["at"] - server.seen[0]["at"] >= 2


def test_pitfall_16_a_server_that_ignores_n_still_gives_distinct_samples(server):
    replies = server.model(lambda body: says(str(body["seed"]))).generate(["Hi"] * 5, temperature=1.0)
    assert len({reply.text for reply in replies}) == 5 and not any("n" in request for request in server.seen)


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (says(None, "content_filter"), "refused"),
        (fails(400, code="content_filter"), "refused"),
        (says(None), "error"),
        (fails(500), "error"),
        (fails(429), "error"),
        (fails(400, "max_tokens is too large for the context"), "error"),
        ((200, b"<html>proxy</html>", {}), "error"),
        ((200, [], {}), "error"),
    ],
)
def test_pitfall_16_a_failure_is_not_a_miss_and_is_not_cached(server, answer, status):
    model = server.model([answer, says("Better.")])
    assert model.generate([user_turn("Hi")])[0].status == status
    assert model.generate([user_turn("Hi")])[0].status == ("ok" if status == "error" else "refused")


def test_a_time_out_is_an_error(server):
    answered = threading.Event()
    [reply] = server.model(lambda body: answered.wait(10) and says("Late."), timeout=0.2).generate("Hi")
    answered.set()
    assert reply.status == "error" and "timed out" in reply.error


def test_pitfall_16_rejected_parameters_are_dropped_or_renamed(server):
    def picky(body):
        refused = [name for name in ("max_tokens", "top_p", "temperature") if name in body]
        return fails(400, f"Unsupported parameter: '{refused[0]}'") if refused else says("Fine.")

    with pytest.warns(UserWarning, match="not greedy"):
        assert server.model(picky).generate([user_turn("Hi")], 30)[0].text == "Fine."
    assert server.seen[-1]["max_completion_tokens"] == 30


def test_a_server_that_rejects_unknown_fields_is_sent_one_only_once(server):
    strict = server.model(lambda body: fails(400) if "generation_config" in body else says("Fine."), concurrency=1)
    assert {reply.text for reply in strict.generate(["Hi"] * 3, temperature=1.0)} == {"Fine."}
    assert len(server.seen) == 4


def test_concurrency_is_bounded_and_used(server):
    together, inside, crowds = threading.Barrier(3, timeout=10), set(), []

    def slow(body):
        inside.add(body["prompt"])
        together.wait()
        crowds.append(len(inside))
        together.wait()
        inside.remove(body["prompt"])
        return says(body["prompt"])

    prompts = list("abcdefghi")
    assert [reply.text for reply in server.model(slow, concurrency=3).generate(prompts)] == prompts
    assert set(crowds) == {3}


def test_a_wrong_key_stops_at_once_and_is_not_repeated(server):
    with pytest.raises(memlab.MemlabError, match=r"will not serve openai:hosted.*\[key\]") as raised:
        server.model(lambda body: fails(401, f"Wrong key {KEY}")).generate("Hi")
    assert KEY not in str(raised.value) and raised.value.__context__ is None


def audit(model, out, count=4):
    return memlab.audit_text(
        model, memlab.lab_corpus("train")[:count], method="prefix", length=30, out=out, batch_size=2
    )


def test_failures_are_recorded_apart_and_retried_on_resume(server, tmp_path):
    flaky = server.model([says("a"), fails(500, f"Broke on {KEY}"), says(None, "content_filter"), says("d")])
    first = audit(flaky, tmp_path / "run")
    assert sorted(first.items.status) == ["error", "ok", "ok", "refused"]
    assert first.items[first.items.status == "error"].verdict.tolist() == ["not tested"]
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    second = audit(server.model([says("b")]), tmp_path / "run")
    assert sorted(second.items.status) == ["ok", "ok", "ok", "refused"] and len(server.seen) == 5
    assert second.summary["cost"]["victim_new_tokens"] == 12 and len(second.attempts) == 4
    assert second.manifest["settings"]["models"]["victim"]["tokenizer"] == SMALL_MODEL


def test_the_cap_is_never_exceeded_and_the_run_goes_on_later(server, tmp_path):
    capped = audit(server.model(lambda body: says("a"), max_queries=3), tmp_path / "run")
    assert len(server.seen) == 3 and capped.manifest["status"] == "capped"
    resumed = audit(server.model(lambda body: says("a"), max_queries=3), tmp_path / "run")
    assert len(server.seen) == 4 and resumed.manifest["status"] == "complete"


def test_a_server_that_is_down_ends_the_run_early(server, tmp_path):
    with pytest.raises(memlab.MemlabError, match="20 failures in a row"):
        audit(server.model(lambda body: fails(500)), tmp_path / "run", count=60)
    assert len(server.seen) == 20


def test_ctrl_c_stops_within_seconds_while_the_server_hangs(server, tmp_path):
    asked, released = threading.Event(), threading.Event()
    server.script = lambda body: (asked.set(), released.wait(), says("late"))[-1]
    model = ["--model", "openai:hosted", "--base-url", f"http://127.0.0.1:{server.server_port}/v1"]
    command = [*MEMLAB, "audit-table", ROOT / "data/catalogue/items.csv", *model, "--out", tmp_path]
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        try:
            assert asked.wait(120)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=5)[1]
        finally:
            process.kill()
            released.set()
    assert process.returncode == 130 and "the same command resumes it" in said and "Traceback" not in said
    assert json.loads((tmp_path / "manifest.json").read_text())["status"] == "interrupted"
