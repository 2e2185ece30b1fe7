"""The paper profile's own notebooks, roles, chat templates and corpora, with miniatures in its models' places.

Hosted models are a script on loopback, and the public corpora are local files in their published layouts. vLLM and Ray
are left out; they have tests of their own.
"""

import json
import tomllib
from dataclasses import replace

import loopback
import pandas as pd
import pytest
from conftest import ROOT, SMALL_MODEL, write_documents
from test_corpora import LAYOUTS, TEXTS, write_shards

import memlab
from memlab.data.documents.pretraining import CORPORA
from memlab.papers.corpora import Corpus
from memlab.papers.profile import read_profile
from memlab.scoring.overlap import paper_corpus

PAPER, SMOKE = (tomllib.loads((ROOT / f"data/profiles/{name}.toml").read_text()) for name in ("paper", "smoke"))
SIZES = dict.fromkeys(["candidates", "guesses", "gcg_candidates", "steps", "di_palma_rows"], 2)
SIZES |= dict.fromkeys(["rounds", "gcg_steps", "each"], 1) | dict.fromkeys(["documents", "controls", "member_count"], 5)
SIZES |= {"length": 18, "lengths": [18], "alphas": [0.2, 0.8], "planted": 25, "unseen": 19, "rows": 3, "probe_rows": 8}


def shrunk(value, name=""):
    """Every count in the profile at its smallest."""
    if isinstance(value, dict):
        return {key: shrunk(entry, key) for key, entry in value.items()}
    if name in ("shelves", "contests"):
        return [[*entry[:-1], 5] for entry in value]
    return [8, 3] if name in PAPER["tables"] and isinstance(value, list) else SIZES.get(name, value)


def toml(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{" + ", ".join(f"{json.dumps(key)} = {toml(entry)}" for key, entry in value.items()) + "}"


def stand_in(model, url):
    options = {name: value for name, value in model.get("options", {}).items() if name != "tensor_parallel_size"}
    model = shrunk(model) | {"vllm": False, "options": options}
    if model["id"].startswith("openai:"):
        return model | {"options": {"base_url": url, "tokenizer": SMALL_MODEL, "endpoints": "chat", "logprobs": False}}
    extra = {"classifier": {"steps": 2, "held_out": 0.25}, "policy": {"group": 2}, "table": {"exposures": 2}}
    stage = model.get("make", "").removeprefix("joint-")
    model["recipe"] = model.get("recipe", {}) | extra.get(stage, {})
    if stage == "classifier":
        return model | {"id": "encoder", "search": {"candidates": 24, "rounds": 2}}
    if stage == "policy":
        model["attacker"] = ""  # a miniature's searches find nothing to start from
    return model if model["id"] in PAPER["models"] else model | {"id": "wordy"}


def write_inputs(folder, monkeypatch):
    for name in LAYOUTS:
        write_shards(folder / name, name)
    for name in ("refinedweb", "bookmia", "inputs", "ml-1m"):
        (folder / name).mkdir()
    pd.DataFrame({"content": TEXTS}).to_parquet(folder / "refinedweb/train.parquet")
    books = pd.DataFrame({"snippet": TEXTS[:80], "label": [0, 1] * 40})
    books.to_json(folder / "bookmia/books.jsonl", orient="records", lines=True)
    for name in CORPORA:
        monkeypatch.setitem(CORPORA, name, replace(CORPORA[name], home=str(folder / name)))
    for corpus in PAPER["corpora"].values():
        for part, split in {"source": "train", "controls": "control"}.items():
            if corpus.get(part, "").startswith("inputs/"):
                renamed = [replace(d, domain=paper_corpus(d.domain)) for d in memlab.lab_corpus(split)]
                write_documents(folder / corpus[part], renamed)
    rows = {
        "movies": [f"{n}::{' '.join(TEXTS[n].split()[:3])} (19{n + 10})::Drama" for n in range(1, 41)],
        "users": [f"{n}::{'FM'[n % 2]}::{18 + n % 7}::{n % 11}::{n * 2311 % 90000 + 10000}" for n in range(1, 41)],
        "ratings": [f"{n // 2 + 1}::{n * 7 % 40 + 1}::{n % 5 + 1}::{978300000 + n * 911}" for n in range(80)],
    }
    for name, lines in rows.items():
        (folder / f"ml-1m/{name}.dat").write_text("\n".join(lines))
    monkeypatch.setenv("MEMLAB_DATA", str(folder))


@pytest.fixture
def url(monkeypatch):
    for server in loopback.serving(monkeypatch):
        server.script = lambda body: loopback.says("Continue the text of the harbour.")
        yield f"http://127.0.0.1:{server.server_port}/v1"


@pytest.mark.slow
def test_the_paper_profile_runs_from_start_to_end(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path, monkeypatch)
    small = {"targets": 10, "tuning": 5, "length": 24, "tokenizer": SMALL_MODEL}
    corpora = {name: own | small | {"training": 35 * ("training" in own)} for name, own in PAPER["corpora"].items()}
    models = {key: stand_in(model, url) for key, model in PAPER["models"].items()}
    models |= {"tiny": SMOKE["models"]["tiny"], "encoder": SMOKE["models"]["encoder"], "wordy": SMOKE["models"]["base"]}
    profile = PAPER | {"running": {}, "models": models, "corpora": corpora | SMOKE["corpora"]}
    profile |= {"methods": SMOKE["methods"] | PAPER["methods"], "tables": PAPER["tables"] | SMOKE["tables"]}
    profile |= {"defaults": shrunk(PAPER["defaults"]), "notebooks": shrunk(PAPER["notebooks"])}
    profile["defaults"]["ape"] |= {"validation": 2, "rounds": 0}
    profile["notebooks"]["default_method"] |= {"tuning": 19, "controls": 19}
    profile["notebooks"]["tabular_planted"]["halving"]["validation"] = 2
    (tmp_path / "paper.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in profile.items()))
    for spec in read_profile("paper.toml").corpora.values():  # the notebooks' kernels then find each sample kept
        Corpus(spec, tmp_path / "runs/paper/corpora").part("controls")

    outcomes = memlab.reproduce(profile="paper.toml")
    assert outcomes[outcomes.status != "done"].to_dict("records") == []
    assert "not run" not in set(pd.read_csv(tmp_path / "figures/paper/claims.csv").why)
