"""An OpenAI-compatible server on loopback that answers as a script says."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from conftest import SMALL_MODEL

import memlab

KEY = "sk-test-0123456789"


def says(text, finish="stop"):
    choice = {"text": text, "message": {"content": text}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}, {}


def fails(status, message="no", headers=(), **error):
    return status, {"error": {"message": message, **error}}, dict(headers)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(
            200, {"data": [{"id": "hosted", "max_model_len": self.server.context_length, **self.server.card}]}, {}
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(
            body | {"path": self.path, "key": self.headers["Authorization"], "at": time.monotonic()}
        )
        self.send(*self.server.script(body))

    def send(self, status, answer, headers):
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
    context_length = None
    card = {}  # what else /models says of the model

    def handle_error(self, *arguments):
        """A client that timed out has hung up."""

    def model(self, script, **options):
        answers = None if callable(script) else iter(script)
        self.script = script if callable(script) else lambda body: next(answers)
        url = f"http://127.0.0.1:{self.server_port}/v1"
        usual = {"tokenizer": SMALL_MODEL, "retries": 0, "endpoints": "both", "logprobs": False}
        return memlab.load_model("openai:hosted", base_url=url, **usual | options)


def serving(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
