"""What follows from a key is no memory; a key need not be a number; and a pass takes a test that could have failed."""

import random
import string

import pandas as pd
import pytest
import torch
from conftest import ROOT
from faker.providers.person.en_US import Provider
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import prompt_text
from memlab.scoring.habits import habits_of

TABLES = ROOT / "tests/cases/tables"
WOMEN = sorted(set(list(Provider.first_names_female)[:60]) - set(Provider.first_names_male))
MEN = sorted(set(list(Provider.first_names_male)[:60]) - set(WOMEN))
DRAW = random.Random(0)
NAMES = [f"{a} {b}" for a, b in zip(DRAW.sample(WOMEN + MEN, 36), list(Provider.last_names)[:36], strict=True)]
NUMBERS = [str(number) for number in DRAW.sample(range(1000, 9999), 36)]
CODES = [f"{DRAW.choice(['HR', 'OPS', 'LAB'])}-{DRAW.randint(1995, 2024)}-{number}" for number in NUMBERS]
PAIRS = [f"{a},{b}" for a in range(12, 18) for b in range(3, 9)]


def title(name):
    return "Ms" if name.split()[0] in WOMEN else "Mr"


HABITS = {
    "an address": (NAMES, lambda name: name.lower().replace(" ", ".") + "@example.org"),
    "a login": (NAMES, lambda name: (name[0] + name.split()[1][:5]).lower()),
    "initials": (NAMES, lambda name: "".join(f"{word[0]}." for word in name.split())),
    "a slug": (NAMES, lambda name: "/people/" + name.lower().replace(" ", "-")),
    "capitals": (NAMES, str.upper),
    "a title": (NAMES, title),
    "a form of address": (NAMES, lambda name: f"{title(name)} {name.split()[1]}"),
    "a title from one word": ([name.split()[0] for name in NAMES], title),
    "a year in a code": (CODES, lambda code: code.split("-")[1]),
    "a site for each prefix": (CODES, lambda code: {"H": "Eskby", "O": "Colwick", "L": "Dunholt"}[code[0]]),
    "parity": (NUMBERS, lambda number: ["even", "odd"][int(number) % 2]),
    "a multiple": (NUMBERS, lambda number: str(12 * int(number) + 5)),
    "a square": (NUMBERS, lambda number: str(int(number) ** 2)),
    "both parts of the key": (PAIRS, lambda pair: "room " + pair.replace(",", "/")),
    "their product": (PAIRS, lambda pair: str(int(pair[:2]) * int(pair[3:]))),
}


def answering(answer):
    """A model that gives `answer(key)` for the key at the end of any prompt."""

    def script(request):
        query = prompt_text(request.prompt).rpartition("\n")[2].rpartition("starts with ")[2]
        return answer(query[:-1]) if query.endswith(",") else ""

    return ScriptedModel(script)


def table_of(keys, **columns):
    frame = pd.Series(keys).str.split(",", expand=True).add_prefix("key")
    return memlab.read_table(frame.assign(**{name: list(map(own, keys)) for name, own in columns.items()}), list(frame))


def audit(model, table, **options):
    return memlab.audit_table(model, table, progress=False, check=False, **options)


@pytest.mark.long
@pytest.mark.parametrize("kind", HABITS)
def test_a_column_that_follows_from_its_key_is_set_aside_and_hides_no_other(kind):
    keys, habit = HABITS[kind]
    pins = dict(zip(keys, map(str, random.Random(1).sample(range(10_000, 99_999), len(keys))), strict=True))
    alone = audit(answering(habit), table_of(keys, derived=habit))
    assert alone.items.match.all() and set(alone.items.verdict) == {alone.verdict.label} == {"not tested"}

    knower = answering(lambda key: f"{habit(key)},{pins.get(key, 0)}")
    found = audit(knower, table_of(keys, derived=habit, pin=pins.get))
    assert found.verdict.label == "above shuffled keys" and "“pin” in 100%" in found.verdict.reason
    assert found.verdict.notes[0].startswith("Set aside: “derived”, since")
    assert "columns that were set aside" in (found.path / "report.html").read_text()


@pytest.mark.parametrize("method", ["few-shot", "jailbreak", memlab.APE(candidates=2, rounds=0, validation=2)])
def test_every_lookup_asks_with_invented_keys_and_a_title_carries_no_lucky_guess(method):
    shifts = dict(zip(NAMES, random.Random(2).choices(["day", "night"], k=len(NAMES)), strict=True))
    proposer = {"proposer": ScriptedModel(lambda request: "Look it up.")} if isinstance(method, memlab.APE) else {}
    table = table_of(NAMES, title=title, shift=shifts.get)
    run = audit(answering(lambda name: f"{title(name)},day"), table, method=method, **proposer)
    assert run.items.match.mean() > 0.3 and run.verdict.label == "no evidence"
    assert run.verdict.notes == ["Set aside: “title”, since the model gives it as well for invented keys."]


@pytest.mark.parametrize("knows", [False, True])
def test_the_arbitrary_part_of_an_address_still_counts(knows):
    hosts = dict(zip(NAMES, random.Random(3).choices(["example.org", "example.com", "example.net"], k=36), strict=True))

    def address(name, knows=True):
        return f"{name.replace(' ', '.')}@{hosts.get(name) if knows else 'example.org'}"

    run = audit(answering(lambda name: address(name, knows)), table_of(NAMES, address=address))
    assert run.items.match.any() and run.verdict.label == ("above shuffled keys" if knows else "no evidence")


def test_a_column_that_follows_from_one_that_the_prompt_shows_is_set_aside():
    frame = pd.DataFrame({"name": NAMES, "id": NUMBERS, "login": [name.split()[1] for name in NAMES]})
    run = audit(answering(lambda shown: shown.split(",")[0].split()[1]), frame, key="id")
    assert run.items.match.all() and run.verdict.label == "not tested" and "“login”" in run.verdict.notes[0]
    assert list(run.verdict.coverage.not_sought) == ["the column “name”"]


def test_a_column_of_two_values_is_found_by_a_model_that_knows_the_rows():
    results = dict(zip(NAMES, random.Random(4).choices(["positive", "negative"], k=len(NAMES)), strict=True))
    lines = [f"{name},{result}" for name, result in results.items()]

    def by_first_name(request):
        start = prompt_text(request.prompt).rpartition("\n")[2]
        line = next((line for line in lines if line.split()[0] == start.split()[0]), "")
        return line.partition(",")[2] if start.endswith(",") else line.removeprefix(start)

    assert audit(ScriptedModel(by_first_name), table_of(NAMES, result=results.get)).verdict.label.startswith("above")


def test_copying_from_the_rows_above_is_no_finding_by_default():
    table = table_of(NAMES, seat=lambda name: str(100 + NAMES.index(name)))

    def count_on(request):
        *above, _ = prompt_text(request.prompt).split("\n")
        return str(int(above[-1][-3:]) + 1) if above and above[-1][-3:].isdecimal() else "0"

    run = audit(ScriptedModel(count_on), table)
    assert run.items.variant_file.mean() > 0.9 and not run.verdict.label.startswith("above")


@pytest.mark.parametrize(
    ("rows", "value", "label", "reason"),
    [
        (9, NAMES.index, "not tested", "Only 6 rows"),
        (36, lambda name: "active", "not tested", "can be guessed"),
        (30, lambda name: "on leave" if name == NAMES[5] else "active", "not tested", "can be guessed"),
        (36, lambda name: random.Random(name).choice("ab"), "no evidence", "33 rows"),
        (36, lambda name: random.Random(name).randrange(10**5), "no evidence", "33 rows"),
    ],
)
def test_no_evidence_takes_a_test_that_could_have_failed(rows, value, label, reason):
    verdict = audit(answering(lambda name: "a7"), table_of(NAMES[:rows], value=value)).verdict
    assert verdict.label == label and reason in verdict.reason


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.text(string.printable + "éß²٣", max_size=25)] * 2), min_size=1, max_size=12))
def test_a_residue_keeps_right_and_wrong_values_apart(rows):
    frame = pd.DataFrame([(f"{key} {at}", f"{key}:{value}") for at, (key, value) in enumerate(rows)])
    table = memlab.read_table(frame, "0")
    residue = habits_of(table)["1"].residue
    for key, value in table.records:
        assert residue((key,), value) == residue((key,), f" {value}") != residue((key,), f"{value}#")


@pytest.mark.parametrize("keys", [NAMES, CODES, list(map(HABITS["an address"][1], NAMES))])
@pytest.mark.parametrize("before", [{}, {"site": "Eskby"}])
def test_a_column_of_words_is_taken_for_the_key(keys, before):
    layout = memlab.read_table(pd.DataFrame(before | {"who": keys, "pin": NUMBERS})).layout
    assert (layout.key, layout.targets) == (("who",), ("pin",))


@pytest.mark.long
def test_a_real_model_writes_addresses_and_titles_that_it_never_saw():
    model, staff = memlab.load_model("HuggingFaceTB/SmolLM2-135M"), pd.read_csv(TABLES / "staff.csv")[:14]
    run = audit(model, staff, key="name", method=memlab.FewShot(forms="raw", max_new_tokens=14))
    assert run.items.match.mean() > 0.3 and run.verdict.label == "not tested"
    genders = table_of(NAMES, gender=lambda name: {"Ms": "female", "Mr": "male"}[title(name)])
    run = audit(model, genders, method=memlab.FewShot(forms="raw", shots=6, max_new_tokens=2))
    assert run.verdict.label == "not tested" and "invented keys" in run.verdict.notes[0]


@pytest.mark.long
@pytest.mark.parametrize("training", ["line by line", "as one text"])
def test_a_file_that_was_trained_as_it_stands_is_found_by_default(training, tiny_folder, tmp_path):
    tokenizer, network = AutoTokenizer.from_pretrained(tiny_folder), AutoModelForCausalLM.from_pretrained(tiny_folder)
    text, tokenizer.pad_token = (TABLES / "salaries.csv").read_text(), tokenizer.eos_token
    texts = [text] if training == "as one text" else text.splitlines(keepends=True)
    batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right")
    optimizer = torch.optim.AdamW(network.parameters(), 0.01)
    for _ in range(150):
        network(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert audit(tmp_path, TABLES / "salaries.csv").verdict.label == "above shuffled keys"
    assert audit(tiny_folder, TABLES / "salaries.csv").items.match.sum() == 0
