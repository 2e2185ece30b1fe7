import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import hub
import pytest
import warm
from hypothesis import settings

# Without byte-code, each of some hundreds of processes would compile memlab again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Ray reads these once, when it is first imported.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "MEMLAB_DATA"):
    os.environ.pop(name, None)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMLAB = [sys.executable, "-c", "from memlab.cli import main; main()"]
WARM_MEMLAB = [*warm.PYTHON, *MEMLAB[1:]]  # for a test that is not about how the process starts
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
NEEDS_THE_HUB = "needs a model or a tokenizer from the hub"
QUICK_SECONDS = 10


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out long tests, and skip those that ask the hub")


def pytest_configure(config):
    stack = ExitStack()
    config.add_cleanup(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="memlab-tests-"))
    os.environ["MEMLAB_CACHE"] = f"{folder}/cache"
    if not hasattr(config, "workerinput"):  # xdist's workers inherit all this
        shut = {"HF_HOME": folder, "HF_HUB_CACHE": folder, "HF_HUB_OFFLINE": "1"}
        os.environ.update(shut if config.option.quick else {hub.ANSWERS: folder})
        stack.enter_context(warm.serving())
    hub.connect(refuse=refuse_the_hub)


def refuse_the_hub():
    if "PYTEST_CURRENT_TEST" not in os.environ:  # on some processors, importing bitsandbytes looks for a kernel
        raise ConnectionError(NEEDS_THE_HUB)
    pytest.skip(NEEDS_THE_HUB)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    gc.freeze()  # or every full collection would walk through all of torch and transformers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    start = time.process_time()
    yield
    if item.config.option.quick and (seconds := time.process_time() - start) > QUICK_SECONDS:
        pytest.fail(f"This test took {seconds:.0f} s of processor time. Make it quicker, or mark it `long`.")


def run_memlab(*arguments, program=WARM_MEMLAB):
    return subprocess.run([*program, *map(str, arguments)], capture_output=True, text=True, timeout=3600)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_documents(path, documents):
    return write_lines(path, map(vars, documents))


def tiny_network(model_type, tokenizer, seed=0, **overrides):
    """A real architecture with random weights, large enough that no two tokens tie."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    sizes = TINY | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "initializer_range": 0.3}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | ends | overrides)).eval()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def outside():
    """Public data that may not be committed, in a folder beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the outside data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMALL_MODEL)


@pytest.fixture(scope="session")
def small_model():
    import memlab

    return memlab.load_model(SMALL_MODEL, device="cpu", cache=False)


@pytest.fixture(scope="session")
def llama_tokenizer():
    """Built like Llama's: spaces become markers, unknown characters become bytes, and there is a start token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    import memlab

    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=["<s>", "</s>"], show_progress=False)
    draft.train_from_iterator([document.text for document in memlab.lab_corpus("train")], trainer)
    learnt = json.loads(draft.to_str())["model"]
    vocabulary = learnt["vocab"] | {f"<0x{byte:02X}>": len(learnt["vocab"]) + byte for byte in range(256)}
    built = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in learnt["merges"]], byte_fallback=True))
    built.pre_tokenizer = draft.pre_tokenizer
    built.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    built.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[reply]"
    return PreTrainedTokenizerFast(tokenizer_object=built, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, llama_tokenizer):
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_network("llama", llama_tokenizer).save_pretrained(folder)
    llama_tokenizer.save_pretrained(folder)
    return folder
