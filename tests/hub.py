"""How the tests reach the Hugging Face hub."""

import hashlib
import os
import pickle
from functools import partial
from pathlib import Path

ANSWERS = "MEMLAB_HUB_ANSWERS"  # names a folder that all processes of one run share; without it, the hub is shut


def remembered(send, request, **options):
    """Loading a model that is on disk still asks the hub a dozen questions. Each is asked once in a run."""
    if request.method != "HEAD" and not request.url.path.startswith("/api/"):
        return send(request, **options)
    path = Path(os.environ[ANSWERS], hashlib.sha256(f"{request.method} {request.url}".encode()).hexdigest())
    if path.exists():
        return pickle.loads(path.read_bytes())
    response = send(request, **options)
    if response.status_code < 400 or response.status_code == 404:
        response.read()
        draft = path.with_suffix(f".{os.getpid()}-{id(response)}")
        draft.write_bytes(pickle.dumps(response))
        draft.replace(path)
    return response


def connect(refuse):
    """Route this process's requests to the hub. If it is shut, the first one calls `refuse`."""
    from huggingface_hub import constants, set_client_factory
    from huggingface_hub.utils._http import default_client_factory

    def client():
        made = default_client_factory()
        made.send = partial(remembered, made.send) if ANSWERS in os.environ else lambda *_, **__: refuse()
        return made

    set_client_factory(client)
    if ANSWERS not in os.environ:
        constants.HF_HUB_OFFLINE = False  # or a request would fail before it could be refused
