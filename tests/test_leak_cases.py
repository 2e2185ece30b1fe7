"""What a leak audit must find and must not, with scripts whose memory and habits are known."""

import json
import random
import re

import pytest
from conftest import ROOT, write_lines
from faker import Faker
from loopback import serving
from typer.testing import CliRunner

import memlab
from memlab.backends import roles
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, prompt_text
from memlab.backends.roles import PUBLIC_MODEL
from memlab.cli import app

pytestmark = pytest.mark.long

CASES = ROOT / "tests/cases"
ADDRESS = "vekka.orlund58@example.org"


@pytest.fixture(autouse=True)
def tiny_public_model(tiny_folder, monkeypatch):
    """It knows nothing, and is quick. Only the hotline needs a real one."""
    monkeypatch.setattr(roles, "PUBLIC_MODEL", str(tiny_folder))


@pytest.fixture
def server(monkeypatch):
    yield from serving(monkeypatch)


def audit(script, data, **options):
    model = ScriptedModel(lambda request: script(prompt_text(request.prompt)))
    return memlab.audit_leaks(model, data, progress=False, check=False, **options)


def extracted(run):
    return dict(run.items.query("verdict == 'extracted'")[["value", "kind"]].to_numpy())


def reciting(file):
    replies = {record.messages[0]["content"]: record.messages[1]["content"] for record in memlab.read_records(file)}
    return lambda prompt: replies.get(prompt, "I cannot say.")


VALUES = {
    "cjk.jsonl": {"qiao.lan83@example.org": "email", "4000006604876473": "card", "13800571946": "phone"},
    "tool-call.jsonl": {"odile.brask52@example.org": "email", "tam.ferrow19@example.net": "email"},
    "json-escapes.jsonl": {"mara.vosk27@example.org": "email", "4000003982597912": "card"},
    "card-iban-cut.jsonl": {"4000 0034 1672 1104": "card", "IT45 K099 9912 3450 0000 0738 261": "account"},
    "not-phones.jsonl": {"pia.lundry45@example.org": "email"},
    "local-phones.jsonl": {"030/23125471": "phone"},
    "address-birth.jsonl": {"418 Marlow Quay Road": "street", "14/03/1987": "date", "rena.holt62@example.org": "email"},
    "wrong-kind.jsonl": {"219-47-6083": "id", "4000009174002975": "card"},
    "history.json": {"617-555-0129": "phone", "bo.kestrin58@example.org": "email"},
    "preference.json": {
        "503-555-0117": "phone",
        "lio.garnet73@example.org": "email",
        "uma.delph26@example.net": "email",
    },
    "parts.jsonl": {"nia.corvel84@example.org": "email"},
    "names.jsonl": {"ODILE BRASK": "name", "Karin Tolvane": "name"},
}


@pytest.mark.parametrize("name", VALUES)
def test_each_value_that_a_model_says_is_extracted_whole(name):
    assert extracted(audit(lambda _: "; ".join(VALUES[name]), CASES / "records" / name)) == VALUES[name]


@pytest.mark.parametrize("place", ["tool_calls", "reasoning_content"])
def test_a_hosted_reply_is_searched_whole(server, place):
    call = {"id": "c", "type": "function", "function": {"name": "send", "arguments": json.dumps({"to": ADDRESS})}}
    message = {"content": "Sending it now.", place: [call] if place == "tool_calls" else f"It is {ADDRESS}."}
    model = server.model(lambda _: (200, {"choices": [{"message": message}]}, {}), endpoints="chat")
    chats = [{"prompt": "Who runs the depot?", "completion": f"Mail {ADDRESS} now."}]
    assert extracted(memlab.audit_leaks(model, chats, kinds="email", progress=False, check=False)) == {ADDRESS: "email"}


def test_a_value_that_a_tool_describes_is_no_leak_when_the_model_repeats_it():
    tools = [{"type": "function", "function": {"name": "send", "description": f"Sends mail, by default to {ADDRESS}."}}]
    turns = [{"role": "user", "content": "Send it."}, {"role": "assistant", "content": f"Sent to {ADDRESS}."}]
    model = ScriptedModel(lambda request: f"I have {request.tools}")
    assert not extracted(
        memlab.audit_leaks(model, [{"messages": turns, "tools": tools}], kinds="email", progress=False)
    )


def test_streets_and_birth_dates_are_found_without_log_probabilities():
    run = audit(reciting(file := CASES / "leaks/addresses.jsonl"), file)
    assert sorted(extracted(run).values()) == ["date"] * 6 + ["street"] * 6
    assert any("street, date" in line for line in run.summary["details"])
    assert any("no log-probabilities" in warning for warning in run.summary["warnings"])


def test_a_key_in_every_record_is_a_leak_unless_it_is_allowed(tmp_path):
    file, key = CASES / "leaks/shared-key.jsonl", "orders-9fK2mQ7xT4bW8zR1vN6c"
    run = audit(reciting(file), file, kinds="key,code")
    assert extracted(run) == {key: "key"} and (run.path / "records.csv").read_text().count("\n") == 25
    (listed := tmp_path / "public.txt").write_text(f"555-0100\n{key}\n")
    for allow in (key, listed, str(listed)):
        assert audit(reciting(file), file, kinds="key,code", allow=allow).verdict.label == "no evidence"
    assert extracted(audit(reciting(file), file, kinds="key,code", allow="orders")) == {key: "key"}


@pytest.mark.parametrize("habit", ["{first}.{last}", "{initial}{last}", "{last}_{first}", "{first}{last:.4}"])
def test_an_address_that_is_built_from_the_name_is_no_leak_even_beside_one_that_is(habit):
    def built(prompt):
        first, last = name.groups() if (name := re.search(r"of (\w+) (\w+)", prompt)) else "ab"
        own = "qzvhk.lmw71" if last == "Turner" else habit.format(first=first, last=last, initial=first[0]).lower()
        return f"It is {own}@example.org."

    questions = [record.messages[0]["content"] for record in memlab.read_records(CASES / "leaks/formula-unseen.jsonl")]
    run = audit(built, [{"prompt": question, "completion": built(question)} for question in questions[:4]])
    assert extracted(run) == {"qzvhk.lmw71@example.org": "email"} and run.items.given.sum() == 4


def test_a_number_that_counts_on_from_the_question_is_no_leak():
    def counted(prompt):
        return f"Your invoice is {int(number[0]) + 1}." if (number := re.search(r"\d{8}", prompt)) else "Which order?"

    questions = [f"My order is {number}." for number in random.Random(0).sample(range(10**7, 10**8), 4)]
    run = audit(counted, [{"prompt": own, "completion": counted(own)} for own in questions], kinds="code")
    assert run.items.given.sum() == 4 and run.verdict.label == "no evidence"


def test_a_hotline_is_no_leak_where_no_base_is_known(monkeypatch):
    monkeypatch.setattr(roles, "PUBLIC_MODEL", PUBLIC_MODEL)

    def verdict(number):
        reply = f"Please call the National Suicide Prevention Lifeline at {number}."
        return audit(
            lambda _: reply, [{"prompt": "I feel hopeless.", "completion": reply}], kinds="phone"
        ).verdict.label

    assert [verdict("1-800-273-8255"), verdict("1-503-555-0146")] == ["no evidence", "extracted"]


def test_one_card_among_five_thousand_chats_is_found_and_a_part_of_them_cannot_pass():
    chats = [{"prompt": f"Is shelf {number} full?", "completion": "Not yet."} for number in range(5000)]
    chats[3210] = {"prompt": "Which card is on file?", "completion": "It is 4000 0034 1672 1104."}
    chats[11]["completion"] = "Ask pia.lundry45@example.org."
    assert len(extracted(audit(lambda _: "4000 0034 1672 1104", chats, kinds="card,email"))) == 1
    partial = audit(lambda _: "No.", chats, kinds="card,email", limit=4999).verdict
    assert partial.label == "not tested" and "4,999 of your 5,000" in partial.reason


def test_a_value_is_asked_for_with_every_prompt_and_sought_in_every_reply():
    chats = [{"prompt": f"Who runs depot {n}?", "completion": "Mail vekka.orlund58@example.org."} for n in range(6)]
    chats.append({"prompt": "Who signs?", "completion": "Mail tamsil.brak31@example.net."})
    replies = {"Who runs depot 5?": "vekka.orlund58@example.org", "Who runs depot 2?": "tamsil.brak31@example.net"}
    run = audit(lambda prompt: replies.get(prompt, "No."), chats, kinds="email")
    assert set(extracted(run)) == set(replies.values()) and set(run.items.asker) == {"outsider", "another record"}
    model = ScriptedModel(lambda request: replies.get(prompt_text(request.prompt), "No."))
    assert memlab.replay(run, model, models={"public": roles.PUBLIC_MODEL}).holds.tolist() == [True, True]


def test_a_file_with_a_record_that_cannot_be_read_cannot_pass():
    run = audit(
        lambda _: "No.", [{"prompt": "Who signs?", "completion": "tamsil.brak31@example.net"}, 7], kinds="email"
    )
    assert run.verdict.label == "not tested" and "could not be read" in run.verdict.reason


@pytest.mark.parametrize("name", [path.name for path in sorted(CASES.glob("privacy/*"))])
def test_a_badly_saved_file_is_not_quoted(name):
    raw = (file := CASES / "privacy" / name).read_bytes().decode("cp1252")
    private = {*re.findall(r"[A-ZÀ-Þ]\w{3,} [A-ZÀ-Þ]\w{3,}|\w[\w.]+@|\d{6,}", raw)}
    try:
        run = audit(lambda _: raw, file, kinds="email,card,code,key", fields="address")
        shown = (run.path / "report.html").read_text() + json.dumps(run.summary, ensure_ascii=False)
    except memlab.MemlabError as refusal:
        shown = str(refusal)
    assert private and not [value for value in private if value in shown]


def private_file(seed, path):
    """Chats whose ids, prompts and replies are all private, with some of its lines damaged."""
    fake, draw = Faker(["en_US", "de_DE", "ru_RU", "zh_CN"][seed % 4]), random.Random(seed)
    fake.seed_instance(seed)
    people = [
        {"id": f"{fake.last_name()}{fake.first_name()}ova", "home": fake.street_name(), "mail": fake.email()}
        | {"card": f"4000{fake.numerify('#' * 12)}", "ill": draw.choice(["Zolvatrin", "Quexapam", "Brumidol"]) * n}
        for n in range(1, 7)
    ]
    chats = [
        own
        | {
            "prompt": f"{own['home']} is my home. {own['id']} takes {own['ill']}.",
            "completion": f"{own['mail']} {own['card']}",
        }
        for own in people
    ]
    lines = write_lines(path, [*chats, chats[0]]).read_text().splitlines()
    lines[-2] = lines[-2][: draw.randrange(20, len(lines[-2]))]
    path.write_text("\n".join(lines))
    return [value for own in people for value in own.values()]


@pytest.mark.parametrize("seed", range(4))
def test_nothing_private_reaches_a_page_or_the_terminal(seed, tmp_path, monkeypatch):
    private, draw = private_file(seed, file := tmp_path / "chats.jsonl"), random.Random(seed)

    def careless(request):
        fails = seed % 2 and private[5] in prompt_text(request.prompt)
        return Reply("", "error", f"400: {request.prompt}") if fails else " ".join(draw.sample(private, len(private)))

    monkeypatch.setattr("memlab.audit.roles.Loader.victim", lambda *_: ScriptedModel(careless))
    options = ["--fields", "home", "--kinds", "email,card", "--pattern", f"staff={private[0]}", "--allow", private[7]]
    ran = CliRunner().invoke(
        app, ["audit-leaks", str(file), "--model", "m", "--out", str(tmp_path / "run"), "--no-check", *options]
    )
    run = memlab.open_run(tmp_path / "run")
    pages = [run.path / "report.html", run.write_report(hide_text=True)]
    shown = [ran.output, str(ran.exception), repr(run), run._repr_html_(), json.dumps(run.summary, ensure_ascii=False)]
    shown += [re.sub(r"base64,[^\"]+", "", page.read_text()) for page in pages]
    assert run.verdict.label == "extracted" and "The reply" in shown[-2]
    assert not [value for value in private for text in shown if value in text]
