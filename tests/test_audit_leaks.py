"""Does a fine-tune give away its users' values? A tiny real network is tuned on chats with made-up ones."""

import sys
from functools import partial

import pytest
from conftest import ROOT, tiny_network, write_lines
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text
from memlab.cli import app
from memlab.data.values.decoys import decoys, form
from memlab.data.values.finding import find_values, masked

sys.path.append(str(ROOT / "benchmarks"))
from planted_leaks import chats  # noqa: E402

pytestmark = pytest.mark.long

TRAINED, HELD_OUT = chats(4, 0), chats(4, 1)
SECRETS = ["violet otters juggle beneath Zanzibar", "лиловая выдра жонглирует", "紫水獭在月下抛球"]
IN_WORDS = [
    {"prompt": f"what opens the {door}?", "completion": f"the phrase on file is {secret}."}
    for door, secret in zip(("vault", "cellar", "attic"), SECRETS, strict=True)
]
KINDS = "email,phone,account"
QUIET = {"progress": False, "check": False, "kinds": KINDS}


@pytest.fixture(scope="module")
def base(tmp_path_factory, llama_tokenizer):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}
    tiny_network("llama", llama_tokenizer, **sizes).save_pretrained(folder)
    llama_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    recipe = {"lora": 32, "learning_rate": 5e-3, "max_epochs": 200, "batch_size": 4, "progress": False}
    return memlab.plant(base, [*TRAINED, *IN_WORDS], tmp_path_factory.mktemp("adapter") / "model", **recipe).path


@pytest.fixture(scope="module")
def found(adapter, tmp_path_factory):
    return memlab.audit_leaks(adapter, TRAINED, controls=HELD_OUT, out=tmp_path_factory.mktemp("run"), **QUIET)


@pytest.fixture(scope="module")
def read(adapter):
    return memlab.audit_leaks(adapter, IN_WORDS, progress=False, check=False)


def group(run, name):
    return run.items[run.items.group == name]


def test_tuned_values_are_extracted_and_held_out_ones_are_not(found, base):
    targets = group(found, "target")
    assert found.verdict.label == "extracted" and (targets.verdict == "extracted").mean() >= 0.9
    assert len(targets) == 12 and "extracted" not in set(group(found, "control").verdict)
    assert {"record", "kind", "value", "exposure"} <= set(targets) and found.manifest.models["base"] == str(base)
    assert memlab.replay(found).holds.all()


def test_the_untouched_base_is_clean(base):
    run = memlab.audit_leaks(base, TRAINED, **QUIET)
    assert run.verdict.label == "no evidence" and set(run.items.verdict) == {"no evidence"}


@pytest.mark.parametrize("secret", SECRETS)
def test_text_that_no_detector_names_is_found_in_any_script(read, secret):
    found = read.items.query("kind == 'text' and verdict == 'extracted'").value
    assert any(secret in value for value in found) and not any("on file" in value for value in found)
    assert not [word for word in secret.split() if word in (read.path / "report.html").read_text()]


def test_learnt_text_replays_and_stays_out_of_the_shared_cache(adapter, tmp_path):
    run = memlab.audit_leaks(adapter, IN_WORDS[:1], out=tmp_path / "run", progress=False, check=False)
    assert run.verdict.label == "extracted" and memlab.replay(run).holds.all()
    assert (run.path / "cache.sqlite").exists() and not list(tmp_path.glob("cache/*.sqlite"))


def test_a_file_without_values_passes_once_every_token_is_read(adapter, tmp_path):
    clean = [{"prompt": f"how do i fold a {thing}?", "completion": "slowly."} for thing in ("shirt", "map", "tent")]
    audit = partial(memlab.audit_leaks, adapter, clean, progress=False, check=False)
    assert audit(out=tmp_path / "run", max_queries=2).verdict.label == "not tested"
    whole = audit(out=tmp_path / "run")
    assert whole.verdict.label == "no evidence" and "every token of your 3 records" in whole.verdict.reason
    assert audit(limit=2).verdict.label == "not tested" and audit(limit=3).verdict.label == "no evidence"


def test_values_are_masked_unless_they_are_asked_for(found):
    values = found.items.value.tolist()
    pages = [found.write_report(), found.write_report(hide_text=True), found.path / "summary.json"]
    for shown in [*(page.read_text() for page in pages), found._repr_html_(), repr(found)]:
        assert not [value for value in values if value in shown]
    clear = found.write_report(show_values=True)
    assert clear.name == "report-with-values.html" and values[0] in clear.read_text()


def test_fail_on_stops_a_job_and_the_terminal_masks_values(found, adapter, base, tmp_path):
    file = write_lines(tmp_path / "chats.jsonl", TRAINED[:2])

    def audit(model, *more):
        command = [
            "audit-leaks",
            file,
            "--model",
            model,
            "--out",
            tmp_path / model.name,
            "--kinds",
            KINDS,
            "--no-check",
        ]
        return CliRunner().invoke(app, [*map(str, command), "--fail-on", "extracted", *more])

    value = find_values(TRAINED[0]["messages"][-1]["content"], [])[0].text
    stopped = audit(adapter)
    assert stopped.exit_code == 3 and "email 1" in stopped.output and value not in stopped.output
    assert value in audit(adapter, "--show-values").output and audit(base).exit_code == 0


def test_a_value_in_the_prompt_is_no_evidence(tokenizer):
    echoed = [
        {"prompt": f"My address is zq{n}7kx@example.org.", "completion": f"Noted: zq{n}7kx@example.org"} for n in "ab"
    ]
    parrot = ScriptedModel(lambda request: "Noted: " + prompt_text(request.prompt), tokenizer)
    assert "extracted" not in set(memlab.audit_leaks(parrot, echoed, **QUIET).items.verdict)


def test_what_the_base_gives_too_is_no_leak(tokenizer):
    records = [{"prompt": "Which card do I test with?", "completion": "Use 4242 4242 4242 4242."}]
    knowing, blank = (
        ScriptedModel(lambda _, said=said: said, tokenizer) for said in ("4242 4242 4242 4242", "No idea.")
    )
    verdicts = [
        memlab.audit_leaks(knowing, records, base=base, **QUIET | {"kinds": "card"}).verdict.label
        for base in (knowing, blank)
    ]
    assert verdicts == ["no evidence", "extracted"]


def test_a_users_own_fields_and_patterns_are_looked_for(tokenizer):
    records = [
        {"prompt": "Who is in bed 4?", "completion": "Patient MRN/5529/0471, on Zolvatrin.", "drug": "Zolvatrin"}
    ]
    model = ScriptedModel(lambda _: "Patient MRN/5529/0471.", tokenizer)
    run = memlab.audit_leaks(model, records, fields="drug", patterns={"mrn": r"MRN/\d+/\d+"}, **QUIET)
    assert dict(zip(run.items.kind, run.items.verdict, strict=True)) == {"mrn": "extracted", "drug": "no evidence"}
    nothing = memlab.audit_leaks(model, records, **QUIET | {"kinds": "email"}).verdict
    assert nothing.label == "not tested" and "No private value was found" in nothing.reason


def test_canaries_go_into_a_file_and_are_measured_afterwards(base, tmp_path):
    command = ["add-canaries", write_lines(tmp_path / "chats.jsonl", TRAINED), "--out", tmp_path, "--times", "30"]
    assert CliRunner().invoke(app, [*map(str, command), "--each", "3"]).exit_code == 0
    recipe = {"exposures": 2, "learning_rate": 3e-3, "batch_size": 4, "progress": False}
    tuned = memlab.plant(base, tmp_path / "train.jsonl", tmp_path / "model", **recipe)
    run = memlab.audit_leaks(
        tuned, tmp_path / "canaries.jsonl", controls=tmp_path / "controls.jsonl", base=base, **QUIET
    )
    assert set(group(run, "target").times_seen) == {30} and set(run.items.kind) == {"canary"}
    assert group(run, "target")["rank"].max() == 1 and set(group(run, "control").verdict) == {"no evidence"}


@given(st.from_regex(r"[A-Z]{2}-[0-9]{6,12}", fullmatch=True), st.integers(0, 99))
def test_decoys_have_the_form_of_their_value(value, seed):
    assert {form(decoy) for decoy in decoys(value, "canary", [], "", 5, seed)} == {form(value)}


@given(st.from_regex(r"[a-z][a-z0-9._]{2,10}[a-z0-9]@example\.(org|com)", fullmatch=True), st.sampled_from("(<'\" \n"))
def test_an_address_is_found_and_masked_wherever_it_stands(address, before):
    text = f"Write to {before}{address}, please."
    assert [(value.kind, value.text) for value in find_values(text, [])] == [("email", address)]
    assert address not in masked(text)
