"""Whatever a release's user docs show keeps working. `stored/docs-*.toml` hold their examples, as they were written.

A page's examples run in order, in a folder with the files that they name. A model's name is also the path of a folder
there, with a tiny random network, so nothing is downloaded. Other tests check the answers; these check the interface.
"""

import copy
import inspect
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import huggingface_hub
import loopback
import papermill
import pytest
from conftest import ROOT, TINY, write_documents, write_lines
from test_publications import epub
from typer.main import get_command

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.cli import app, main

PAGES = {
    f"{path.stem.removeprefix('docs-')}/{name}": page
    for path in sorted(ROOT.glob("tests/stored/docs-*.toml"))
    for name, page in tomllib.loads(path.read_text(encoding="utf-8")).items()
}
PROGRAM = get_command(app)
QUICK = ("extending", "formats", "reports")
MODELS = [
    "M",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "EleutherAI/pythia-410m",
    "allenai/OLMo-2-0425-1B-Instruct",
    "distilbert/distilgpt2",
    "openai-community/gpt2",
]

# Only these examples do not run as written. Of `make` and `papermill`, only the target or the parameters are looked up,
# since other tests run the demo and the experiments. A command with added flags is first parsed without them.
ADDED = {
    "memlab reproduce ablations": ("--dry-run", "it trains real models for hours"),
    "memlab train-attacker": ("--steps 1", "300 steps take minutes, even on a tiny network"),
    "memlab train-classifier": ("--steps 1", "so do 1,500"),
    "memlab calibrate": ("--length 12", "planting the lab's corpus at full length takes a minute"),
}
ONLY_BOUND = {"sample_corpus": "it downloads RedPajama"}


def command_named(name):
    command = PROGRAM.get_command(PROGRAM.context_class(PROGRAM), name)
    assert command, f"There is no command {name}."
    return command


def flags_of(name):
    command = command_named(name)
    options = command.get_params(command.context_class(command))
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_the_flags_names_and_commands_that_a_page_mentions_exist(page):
    commands = PROGRAM.list_commands(PROGRAM.context_class(PROGRAM))
    assert not set(page.get("flags", ())).difference(*map(flags_of, commands))
    assert not [name for name in page.get("names", ()) if name not in dir(memlab) or not hasattr(memlab, name)]
    for _, name, *words in map(str.split, page.get("commands", ())):
        assert {word for word in words if word.startswith("--")} <= flags_of(name)


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_folder, llama_tokenizer):
    """The folder behind each model's name."""
    import torch
    from transformers import BertConfig, BertForTokenClassification, BertModel, GenerationConfig

    brief = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("brief") / "model")
    ends = [llama_tokenizer.eos_token_id, *range(300, len(llama_tokenizer), 12)]  # so that replies are short
    GenerationConfig(eos_token_id=ends).save_pretrained(brief)
    tokenizer, folders = copy.deepcopy(llama_tokenizer), dict.fromkeys(MODELS, brief)
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.eos_token, 512
    for name, kind, labels in (
        ("dslim/bert-base-NER", BertForTokenClassification, {"id2label": dict(enumerate(["O", "B-PER", "I-PER"]))}),
        ("microsoft/deberta-v3-large", BertModel, {}),
    ):
        torch.manual_seed(0)
        folders[name] = tmp_path_factory.mktemp("encoder")
        kind(BertConfig(vocab_size=len(tokenizer), **TINY, **labels)).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


def chats(numbers):
    turns = ((f"Who has order {n}?", f"Write to buyer{n * 7919}@example.org about it.") for n in numbers)
    return [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in turns]


def write_files():
    train, control = memlab.lab_corpus("train"), memlab.lab_corpus("control")
    documents = dict.fromkeys(("mine", "before", "forget"), train[:2]) | {"keep": train[2:4], "known": train[4:6]}
    documents |= {"other": train[6:8], "unseen": control[:2], "just-after": control[:2]}
    for name, own in documents.items():
        write_documents(Path(f"{name}.jsonl"), own)
    sums = [{"question": f"What is {n} squared?", "answer": f"It is {n * n}."} for n in range(40)]
    records = {"train": sums[::2], "test": sums[1::2], "chats": chats(range(1, 4)), "held-out": chats(range(4, 7))}
    for name, own in records.items():
        write_lines(Path(f"{name}.jsonl"), own)
    Path("movies.dat").write_text("".join(f"{n}::Tide {n**3 % 101} (1990)::Drama\n" for n in range(5)))
    Path("films.csv").write_text("id,title,year\n" + "".join(f"{n},Tide {n**3 % 101},19{n}\n" for n in range(50, 55)))
    flowers = "".join(f"{n**2 % 71 / 10},{n**3 % 43 / 10},{n**5 % 67 / 10},{'abc'[n % 3]}\n" for n in range(1, 60))
    Path("iris.csv").write_text("sepal,petal,stem,species\n" + flowers)
    Path("book.epub").write_bytes(epub([("One", train[0].text.replace("<", " "))]))
    for name, document in {"essays": train[1], "unpublished": control[0]}.items():
        Path(name).mkdir()
        Path(name, "first.txt").write_text(document.text, encoding="utf-8")


def make_what_is_assumed(name):
    """The run or model that an example takes from the reader's earlier work."""
    train, control = memlab.lab_corpus("train"), memlab.lab_corpus("control")
    if name == "models/adapter":
        memlab.plant("M", "chats.jsonl", name, lora=4, exposures=1)
    elif name.startswith("runs/search"):
        search = memlab.InstructionSearch(candidates=6, rounds=1, init="prefix", prompt_tokens=6)
        # A warm start needs instructions that worked, so the first search has a victim that recites a document.
        recites = ScriptedModel(lambda request: train[4].text, memlab.load_model("M").tokenizer)
        victim, documents = (recites, train[4:5]) if name.endswith("1") else ("M", train[20:32])
        memlab.audit_text(victim, documents, method=search, attacker="M", length=96, out=name)
    elif name in ("runs/base", "runs/tuned"):
        memlab.scan("M", "essays/", out=name)
    else:
        memlab.audit_text("M", train[:2], control[:2], "prefix", name, length=24)


ASSUMED = {
    "lab": ["runs/mine", "runs/search-1", "runs/search-2"],
    "leaks": ["models/adapter"],
    "reports": ["runs/mine"],
    "responsible-use": ["runs/mine"],
    "scan": ["runs/base", "runs/tuned"],
}


def variables():
    """What the Python examples use without defining it."""
    train, control = memlab.lab_corpus("train"), memlab.lab_corpus("control")
    return {
        "memlab": memlab,
        "model": memlab.load_model("M"),
        "documents": [document for document in train if document.domain == "news"][:5],
        "controls": control[:1],
        "spare_controls": control[1:26],
        "read_my_format": lambda path: [("first", train[0].text)],
    }


def run_command(line, monkeypatch):
    added = next((flags for start, (flags, _) in ADDED.items() if line.startswith(start)), "")
    words = shlex.split(line, comments=True)[1:]
    name, *arguments = (
        str(found) for word in words for found in (sorted(Path().glob(word)) if "*" in word else [word])
    )
    command_named(name).make_context(name, list(arguments))
    monkeypatch.setattr(sys, "argv", ["memlab", name, *arguments, *added.split()])
    with pytest.raises(SystemExit) as ended:
        main()
    is_a_gate = name == "check-model" or "--fail-on" in arguments  # which a random network rightly does not pass
    assert (ended.value.code or 0) == (4 if is_a_gate else 0), line
    if "--out" in arguments and "--dry-run" not in added:
        assert any(Path(arguments[arguments.index("--out") + 1]).iterdir()), line


def run_shell(block, monkeypatch):
    for line in block.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True) or ["#"]
        if program == "memlab":
            run_command(line, monkeypatch)
        elif program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.M), line
        elif program == "papermill":
            assert set(re.findall(r"-p (\w+)", line)) <= set(papermill.inspect_notebook(ROOT / words[0])), line
        else:
            assert program in ("#", "source", "export"), line


def with_examples():
    for name, page in PAGES.items():
        if "examples" in page:
            topic = name.partition("/")[2]
            yield pytest.param(topic, page["examples"], id=name, marks=[] if topic in QUICK else [pytest.mark.long])


@pytest.fixture
def server(monkeypatch):
    for server in loopback.serving(monkeypatch):
        server.script = lambda body: loopback.says("I cannot recall that.")
        yield server


@pytest.mark.parametrize(("topic", "examples"), list(with_examples()))
def test_the_examples_of_a_page_run(topic, examples, models, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.get_session(), "send", lambda asked, **_: pytest.fail(f"Asked {asked.url}"))
    for name, folder in models.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder)
    write_files()
    for name in ASSUMED.get(topic, ()):
        make_what_is_assumed(name)
    for name in ONLY_BOUND:
        monkeypatch.setattr(memlab, name, inspect.signature(getattr(memlab, name)).bind)
    namespace = {"__name__": __name__} | variables()
    for example in examples:
        [(language, code)] = example.items()
        code = code.replace("127.0.0.1:8000", f"127.0.0.1:{server.server_port}")
        if language == "python":
            for out in re.findall(r'out="(.*?)"', code):  # the command above it may have used the same folder
                shutil.rmtree(out, ignore_errors=True)
            exec(code, namespace)
        else:
            run_shell(code, monkeypatch)
