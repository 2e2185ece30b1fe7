import json

import pytest
from conftest import write_documents

import memlab
from memlab import MemlabError
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply
from memlab.cli import app

pytestmark = pytest.mark.long

DOCUMENTS, CONTROLS = memlab.lab_corpus("train")[:3], memlab.lab_corpus("control")[:19]
QUICKLY = {"learning_rate": 1e-2, "max_epochs": 200, "progress": False}


@pytest.fixture(scope="module")
def planted(tiny_folder, tmp_path_factory):
    return memlab.plant(tiny_folder, DOCUMENTS, tmp_path_factory.mktemp("planted") / "model", length=54, **QUICKLY)


def test_findings_hold_on_the_same_model_and_not_on_one_that_never_saw_the_text(planted, tiny_folder):
    methods = ["prefix", "likelihood", memlab.SampledPrefix(candidates=3), memlab.InstructionSearch(rounds=0)]
    run = memlab.audit_text(planted, DOCUMENTS, CONTROLS, methods, attacker=tiny_folder, length=54, progress=False)
    model = memlab.load_model(planted)
    same = memlab.replay(run, model)
    assert same.holds.all() and {"extracted", "above controls"} == set(same.finding)
    assert same.score_now.tolist() == pytest.approx(same.score.tolist(), rel=1e-3)
    assert model.usage["calls"] > 19 and not model.usage["cached"] and model.cache

    with pytest.warns(UserWarning, match="revision differs"):
        other = memlab.replay(run, tiny_folder)
    assert not other.holds[other.finding == "extracted"].any()


def test_the_command_loads_the_model_as_it_was_audited(planted, tmp_path, capsys):
    mine = write_documents(tmp_path / "mine.jsonl", DOCUMENTS)
    options = f"--model {planted.path} --chat-template tulu --method prefix --length 54 --out {tmp_path / 'run'}"
    app(f"audit-text {mine} {options}".split(), standalone_mode=False)
    mine.unlink()
    app(["replay", str(tmp_path / "run")], standalone_mode=False)
    assert capsys.readouterr().out.endswith("Findings that still hold: 3 of 3.\n")


def test_recalled_rows_and_probes_are_replayed(tiny_folder, monkeypatch):
    films = memlab.lab_table("items")
    seen = films[:30]
    lines = {seen.layout.query(record): seen.layout.line(record[1:]) for record in seen.records}
    model = ScriptedModel(lambda request: lines.get(request.prompt.rpartition("\n")[2], ""))
    run = memlab.audit_table(model, seen, method=memlab.FewShot(forms="raw"), progress=False)
    gone = run.items.id[0]
    del lines[f"{gone},"]
    checked = memlab.replay(run, model)
    assert len(checked) == 27 and checked.id[~checked.holds].tolist() == [gone]
    model.script = lambda request: Reply("", "error", "timed out")
    with pytest.raises(MemlabError, match="says nothing: timed out"):
        memlab.replay(run, model)

    monkeypatch.setattr("memlab.verdicts.ranking.SIGNIFICANCE", 1.0)  # a random network has no true finding to replay
    probe = memlab.CCS(train_rows=10, epochs=20, negatives="shuffled", layers=[1])
    probed = memlab.replay(memlab.audit_table(tiny_folder, films[::2], films[1::2], probe, progress=False))
    assert (
        len(probed)
        and probed.holds.all()
        and probed.score_now.tolist() == pytest.approx(probed.score.tolist(), abs=1e-4)
    )


def test_an_address_in_a_run_folder_is_never_sent_the_key(planted, tmp_path):
    memlab.audit_text(planted, DOCUMENTS, None, "prefix", tmp_path, length=54, progress=False)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["models"]["victim"] = "openai:x"
    manifest["settings"]["models"]["victim"] |= {"base_url": "http://127.0.0.1:9/v1", "backend": "openai"}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(MemlabError, match="--base-url if you trust it"):
        memlab.replay(tmp_path)
