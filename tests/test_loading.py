"""What every backend gives its callers: checked options, a size for batches, and a tokenizer that threads can share."""

import copy
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.backends.vllm import model as vllm
from memlab.data.tokens import tokenize

SERVER = {"base_url": "http://127.0.0.1:1/v1"}  # making a model sends nothing
MISSPELT = """
import sys, memlab
for source, option in [("x", "dtyp"), ("vllm:x", "max_querys"), ("openai:x", "concurency")]:
    try:
        memlab.load_model(source, **{option: 1})
    except memlab.MemlabError as error:
        print(error)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def test_a_misspelt_option_is_refused_before_torch_is_imported():
    said = subprocess.run([sys.executable, "-c", MISSPELT], capture_output=True, text=True, check=True).stdout
    assert [line.partition("Did you mean ")[2] for line in said.splitlines()] == [
        "'dtype'?",
        "'max_queries'?",
        "'concurrency'?",
    ]


def test_each_backend_asks_for_as_many_requests_as_keep_it_busy(tiny_folder, monkeypatch):
    def in_flight(source, **options):
        return memlab.load_model(source, **options).in_flight

    monkeypatch.setattr(vllm, "find_spec", bool)
    assert (in_flight("openai:x", **SERVER), in_flight("openai:x", **SERVER, concurrency=32)) == (192, 768)
    assert [in_flight(tiny_folder, device="cpu", batch_size=size) for size in (None, 512, 1)] == [256, 512, 64]
    assert [in_flight(f"vllm:{tiny_folder}", engine=own) for own in (None, {"max_num_seqs": 16})] == [8192, 128]


class Interrupted:
    """Stands between a tokenizer and its Rust core, and lets `other` run after the settings are made for a text."""

    def __init__(self, core, other):
        vars(self).update(core=core, other=other, first=threading.current_thread())

    def __getattr__(self, name):
        return getattr(self.core, name)

    def __setattr__(self, name, value):
        setattr(self.core, name, value)

    def encode_batch(self, *texts, **settings):
        if threading.current_thread() is self.first:
            self.other()
        return self.core.encode_batch(*texts, **settings)


def reads_plain_text_beside(work, tokenizer):
    """Whether a text that spells a special token stays plain, if `work` runs in another thread at the worst moment."""
    core, started = tokenizer._tokenizer, []
    with ThreadPoolExecutor(1) as pool:

        def other():
            started.append(pool.submit(work))
            wait(started, timeout=0.3)

        tokenizer._tokenizer = Interrupted(core, other)
        ids = tokenize(f"It ends with {tokenizer.eos_token}", tokenizer).ids
    tokenizer._tokenizer = core
    started[0].result()
    return tokenizer.eos_token_id not in ids


def test_two_threads_spoil_an_ordinary_tokenizer(llama_tokenizer):
    own = copy.deepcopy(llama_tokenizer)
    assert not reads_plain_text_beside(lambda: own.encode("The tide"), own)


@pytest.mark.parametrize("kind", ["local", "hosted", "scripted", "on a worker"])
def test_a_models_tokenizer_can_be_used_while_the_model_works(kind, tiny_folder, llama_tokenizer):
    model = {
        "local": lambda: memlab.load_model(tiny_folder),
        "hosted": lambda: memlab.load_model("openai:x", **SERVER, tokenizer=str(tiny_folder)),
        "scripted": lambda: ScriptedModel(str, llama_tokenizer),
        "on a worker": lambda: pickle.loads(pickle.dumps(ScriptedModel(str, llama_tokenizer))),
    }[kind]()
    encode = model.tokenization.trained_ids if hasattr(model, "tokenization") else model.tokenizer
    assert reads_plain_text_beside(lambda: encode(["The tide"]), model.tokenizer)
    assert "_encode_plus" not in vars(llama_tokenizer)
