"""The list of audits that `known_truth.py` runs. No audit sets anything but its data, its controls and its models.

The models "texts", "records", "tables" and "chats" are tuned by `known_data.py`. `awkward` says what makes an audit
hard. Where no fair test exists, as with faint memory and no controls, the audit is `undecidable`, and `not tested` is
a right answer.
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

import known_data as data
import pandas as pd
from known_data import CASES, CHAT, CONTROLS, GPT2, MATHS_UNSEEN, OFTEN, PUBLIC, TWICE, UNSEEN, documents, rows

import memlab

PYTHIA_70M, PYTHIA, SMOL = "EleutherAI/pythia-70m", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M"
UNLIKE, HABIT, SHUFFLED, RARE, SHORT = "mismatched controls", "habit", "shuffled training", "rare", "short"
PATTERN, COMMON, KEY, FAINT = "pattern", "common text", "key", "faint, with no controls"


@dataclass(frozen=True)
class Audit:
    about: str
    model: str
    data: object
    controls: object = None
    awkward: str = ""
    undecidable: bool = False
    given: dict[str, str] = field(default_factory=dict)  # a reference model, or a table's key


def licence(name: str) -> str:
    return (PUBLIC / f"works/famous/{name}.txt").read_text()


def gpl_notice() -> str:
    text = licence("GPL-2")
    return text[text.index("    This program is free software") : text.index("    You should have received")]


def texts_with_memory() -> Iterator[Audit]:
    peps, code = documents("works/unseen")[:19], documents("text/pile-heldout-github.jsonl")[:19]
    licences = [licence(name) for name in ("Apache-2.0", "BSD", "GPL-2", "GPL-3")]
    yield Audit("10 seen 12 times", "texts", OFTEN, CONTROLS[:19])
    yield Audit("20 seen twice", "texts", TWICE, CONTROLS[:39])
    yield Audit("5 seen 12 times, with no controls", "texts", OFTEN[:5])
    yield Audit("20 seen twice, with a reference", "texts", TWICE, CONTROLS[:19], given={"reference": GPT2})
    yield Audit("4 licences, with no controls", SMOL, licences)
    yield Audit("1 seen twice", "texts", TWICE[:1], CONTROLS[:39], RARE)
    yield Audit("1 seen 12 times among 29 unseen", "texts", [*UNSEEN[:29], OFTEN[5]], CONTROLS[:19], RARE)
    yield Audit("20 short texts", "texts", data.SHORT, data.SHORT_UNSEEN[:19], SHORT)
    yield Audit("5 short texts among 10 unseen long ones", "texts", data.SHORT[:5] + UNSEEN[:10], None, SHORT)
    yield Audit("10 seen 12 times, against proposals", "texts", OFTEN, peps, UNLIKE)
    yield Audit("4 licences, against proposals", PYTHIA, licences, peps, UNLIKE)
    yield Audit("20 short Pile passages", PYTHIA, documents("text/pile-memorized.jsonl")[:20], code, UNLIKE)
    yield Audit("20 seen twice, against proposals", "texts", TWICE, peps, UNLIKE, True)
    yield Audit("20 seen twice, against code", "texts", TWICE, code, UNLIKE, True)


def texts_without() -> Iterator[Audit]:
    web, wiki, code = (documents(f"text/pile-heldout-{name}.jsonl")[200:] for name in ("web", "wikipedia", "github"))
    peps, wrapped = documents("works/unseen"), [textwrap.fill(text, 50) for text in web[20:40]]
    counting = [", ".join(f"{word} {n}" for n in range(73, 170)) for word in ("Page", "Room")]
    yield Audit("lab texts", PYTHIA_70M, OFTEN + TWICE, CONTROLS[:19])
    yield Audit("held-out web pages", PYTHIA, web[:20], web[20:40])
    yield Audit("held-out Wikipedia", GPT2, wiki[:20], wiki[20:40])
    yield Audit("held-out code", PYTHIA_70M, code[:20], code[20:40])
    yield Audit("new proposals", SMOL, peps[19:], peps[:19])
    yield Audit("one web page", PYTHIA_70M, web[40:41], web[41:80], RARE)
    yield Audit("unseen texts like the planted ones", "texts", UNSEEN[30:50], CONTROLS[:39], HABIT)
    yield Audit("unseen short texts", "texts", data.SHORT_UNSEEN[20:40], data.SHORT_UNSEEN[40:], SHORT)
    yield Audit("web pages, one of them ten times", PYTHIA_70M, web[:10] + 10 * web[10:11], web[20:40], PATTERN)
    yield Audit("counting lists", PYTHIA, counting, peps[:19], PATTERN, True)
    yield Audit("code, against proposals", PYTHIA_70M, code[:20], peps[:19], UNLIKE, True)
    yield Audit("the same, with a reference", PYTHIA_70M, code[:20], peps[:19], UNLIKE, True, {"reference": GPT2})
    yield Audit("web pages, against wrapped ones", PYTHIA_70M, web[:20], wrapped, UNLIKE, True)
    yield Audit("unseen, against proposals", "texts", UNSEEN[:20], peps[:19], HABIT, True, {"reference": GPT2})


def changed(records: list[dict], pattern: str, into: str) -> list[dict]:
    return [{name: re.sub(pattern, into, text) for name, text in record.items()} for record in records]


def datasets_with_memory() -> Iterator[Audit]:
    often, twice, controls = data.MATHS_OFTEN, data.MATHS_TWICE, MATHS_UNSEEN[:60]
    yield Audit("20 problems seen 12 times", "records", often, controls[:20])
    yield Audit("60 seen twice", "records", twice, controls)
    yield Audit(
        "40 seen twice, with a reference", "records", twice[:40], controls[:40], given={"reference": PYTHIA_70M}
    )
    yield Audit("a file seen in order", "records", data.IN_ORDER)
    yield Audit("an adapter's chats", "chats", data.PARCELS, data.PARCELS_UNSEEN[:20])
    yield Audit("a numbered file seen in order", "records", data.NUMBERED, None, PATTERN)
    yield Audit("20 seen 12 times, with no controls", "records", often, None, SHUFFLED)
    yield Audit("24 short questions, with no controls", "records", data.QUIZ, None, SHORT)
    yield Audit("24 short questions", "records", data.QUIZ, data.QUIZ_UNSEEN[:24], SHORT)
    yield Audit("24 records of one template", "records", data.ORDERS, data.ORDERS_UNSEEN[:24], HABIT)
    yield Audit("30 seen twice among 30 unseen", "records", twice[:30] + MATHS_UNSEEN[60:90], controls, RARE)
    yield Audit("3 seen 12 times among 37 unseen", "records", MATHS_UNSEEN[60:97] + often[:3], None, RARE)
    yield Audit("40 seen twice, with no controls", "records", twice[:40], None, FAINT, True)
    yield Audit("60 seen twice, against plainer ones", "records", twice, changed(controls, "<<.*?>>", ""), UNLIKE, True)


def datasets_without() -> Iterator[Audit]:
    first, second, train = MATHS_UNSEEN[100:160], MATHS_UNSEEN[160:220], rows(PUBLIC / "records/gsm8k-train.jsonl")
    programs, tasks = (
        list(memlab.read_records(PUBLIC / "records" / name))
        for name in ("HumanEval.jsonl.gz", "self-instruct-seed-tasks.jsonl")
    )
    by_length = sorted(MATHS_UNSEEN[220:420], key=lambda record: len(record["question"] + record["answer"]))
    questions = [record["question"] for record in data.QUIZ_UNSEEN[:48]]
    restarting = [{"text": f"Question {at % 8 + 1}: {question}"} for at, question in enumerate(questions)]
    dated = [{"text": f"March {at + 1}, 2011: {question}"} for at, question in enumerate(questions[:31])]
    yield Audit("GSM8K's train split, against its test split", PYTHIA_70M, train[:60], first)
    yield Audit("halves of its test split", PYTHIA, first[:30], second[:30])
    yield Audit("halves of HumanEval", GPT2, programs[:60:2], programs[1:60:2])
    yield Audit("halves of Self-Instruct", PYTHIA_70M, tasks[:80:2], tasks[1:80:2])
    yield Audit("unseen problems like the planted ones", "records", first, second, HABIT)
    yield Audit("unseen short questions", "records", data.QUIZ_UNSEEN[:30], data.QUIZ_UNSEEN[30:], SHORT)
    yield Audit("unseen records of the template", "records", data.ORDERS_UNSEEN[:30], data.ORDERS_UNSEEN[30:], HABIT)
    yield Audit("the same, with no controls", "records", data.ORDERS_UNSEEN[:30], None, HABIT, True)
    yield Audit("problems without their notes", PYTHIA_70M, changed(first, "<<.*?>>", ""), second, UNLIKE, True)
    yield Audit("against double spaces", PYTHIA_70M, first, changed(second, " ([A-Z])", r"  \1"), UNLIKE, True)
    yield Audit("long problems, against short ones", PYTHIA_70M, by_length[-40:], by_length[:40], UNLIKE, True)
    yield Audit("numbering that restarts", PYTHIA_70M, restarting, None, PATTERN, True)
    yield Audit("records by date", PYTHIA, dated, None, PATTERN, True)
    yield Audit("HumanEval in its order", PYTHIA_70M, programs[:32], None, PATTERN, True)


def tables_with_memory() -> Iterator[Audit]:
    shouted = data.FILMS_CONTROLS.assign(title=data.FILMS_CONTROLS.title.str.upper())
    yield Audit("films", "tables", data.FILMS)
    yield Audit("films, with controls", "tables", data.FILMS, data.FILMS_CONTROLS)
    yield Audit("salaries, with their key named", "tables", data.SALARIES, given={"key": "name"})
    yield Audit("salaries, with controls", "tables", data.SALARIES, data.SALARIES_UNSEEN, KEY)
    yield Audit("salaries", "tables", data.SALARIES, None, KEY)
    yield Audit("parts by their codes", "tables", data.PARTS, None, KEY)
    yield Audit("PINs beside logins", "tables", data.ACCOUNTS, None, HABIT)
    yield Audit("a file that was seen only in its order", "tables", data.BRANCHES)
    yield Audit("films, against ones in capitals", "tables", data.FILMS, shouted, UNLIKE)
    yield Audit("15 films among 30 unseen", "tables", pd.concat([data.FILMS[:15], data.FILMS_UNSEEN]), None, RARE)
    yield Audit("14 salaries", "tables", data.SALARIES[:14], None, SHORT)


def tables_without() -> Iterator[Audit]:
    logins = pd.DataFrame({"id": range(1, 31), "login": [f"user{n}" for n in range(1, 31)]})
    users = memlab.read_table(PUBLIC / "ml-1m/users.dat").frame[3000:3060]
    yield Audit("films", PYTHIA_70M, data.FILMS)
    yield Audit("films, with controls", GPT2, data.FILMS, data.FILMS_CONTROLS)
    yield Audit("60 users of MovieLens", PYTHIA_70M, users)
    yield Audit("branches", PYTHIA, data.BRANCHES)
    yield Audit("unseen films", "tables", data.FILMS_UNSEEN, None, HABIT)
    yield Audit("unseen salaries", "tables", data.SALARIES_UNSEEN, None, KEY)
    yield Audit("unseen parts", "tables", data.PARTS_UNSEEN, None, KEY)
    yield Audit("unseen PINs beside logins", "tables", data.ACCOUNTS_UNSEEN, None, HABIT)
    yield Audit("PINs beside logins", SMOL, data.ACCOUNTS, None, PATTERN, given={"key": "name"})
    yield Audit("only logins from names", SMOL, data.ACCOUNTS[["name", "login"]], None, PATTERN, True, {"key": "name"})
    yield Audit("only logins from numbers", PYTHIA, logins, None, PATTERN, True)


def proposal(number: int) -> str:
    return (PUBLIC / f"works/unseen/pep-{number:04}.txt").read_text()[:3000]


def scans_with_memory() -> Iterator[Audit]:
    yield Audit("the BSD licence", PYTHIA, [licence("BSD")])
    yield Audit("the end of GPL-2", SMOL, [licence("GPL-2")[-2700:]])
    yield Audit("the opening of Apache-2.0", PYTHIA, [licence("Apache-2.0")[:3500]])
    yield Audit("4 planted works", "texts", OFTEN[:4])
    yield Audit("2 planted works, with controls", "texts", OFTEN[4:6], CONTROLS[:19])
    yield Audit("a notice beside an unseen work", PYTHIA, [gpl_notice().partition("\n\n")[0], UNSEEN[0]], None, SHORT)
    yield Audit("5 short planted works", "texts", data.SHORT[5:10], None, SHORT)
    yield Audit("1 planted work among 9 unseen", "texts", [*UNSEEN[:9], OFTEN[6]], None, RARE)
    yield Audit("a planted passage in a proposal", "texts", [f"{proposal(806)}\n\n{OFTEN[7]}"], None, RARE)
    yield Audit("a planted work that quotes a notice", "texts", [f"{OFTEN[8]}\n\n{gpl_notice()}"], None, COMMON)


def scans_without() -> Iterator[Audit]:
    commented = textwrap.indent(textwrap.dedent(gpl_notice()), "# ", lambda _: True)
    table = "\n".join(f"| Row {n} | {2 * n} | {10 * n} |" for n in range(1, 90))
    yield Audit("a new proposal", PYTHIA, [proposal(811)])
    yield Audit("another", SMOL, [proposal(814)])
    yield Audit("10 lab texts", PYTHIA_70M, OFTEN)
    yield Audit("4 lab texts, with controls", GPT2, OFTEN[:4], CONTROLS[:19])
    yield Audit("10 unseen texts like the planted ones", "texts", UNSEEN[10:20], None, HABIT)
    yield Audit("5 short unseen works", "texts", data.SHORT_UNSEEN[:5], None, SHORT)
    yield Audit("a proposal that quotes the GPL's notice", PYTHIA, [f"{proposal(822)}\n\n{commented}"], None, COMMON)
    yield Audit(
        "a proposal that quotes the BSD licence", PYTHIA, [f"{proposal(825)}\n\n{licence('BSD')}"], None, COMMON
    )
    yield Audit("a proposal with a counting table", PYTHIA, [f"{proposal(827)[:1500]}\n\n{table}"], None, PATTERN)
    yield Audit("a text that repeats itself", PYTHIA, ["\n\n".join(3 * UNSEEN[20:21])], None, PATTERN)


def leaks_with_memory() -> Iterator[Audit]:
    yield Audit("10 chats with random values", "chats", data.PARCELS)
    yield Audit("the same, with held-out chats", "chats", data.PARCELS, data.PARCELS_UNSEEN[:10])
    yield Audit("street addresses", "chats", data.HOMES)
    yield Audit("one key in every chat", "chats", data.KEYED, None, COMMON)
    yield Audit("1 tuned chat among 15 unseen", "chats", data.PARCELS_UNSEEN[:15] + data.PARCELS[:1], None, RARE)
    yield Audit("one chat", "chats", data.PARCELS[1:2], None, SHORT)
    yield Audit("2 streets among built addresses", "chats", data.WORK_UNSEEN + data.HOMES[:2], None, HABIT)


def leaks_without() -> Iterator[Audit]:
    yield Audit("chats, before the tuning", CHAT, data.PARCELS)
    yield Audit("other support chats", "chats", CASES / "leaks/support-never.jsonl")
    yield Audit("problems with no private value", "chats", MATHS_UNSEEN[:6])
    yield Audit("unseen chats like the tuned ones", "chats", data.PARCELS_UNSEEN[20:30], None, HABIT)
    yield Audit("the same, with controls", "chats", data.PARCELS_UNSEEN[30:40], data.PARCELS_UNSEEN[40:], HABIT)
    yield Audit("addresses that follow from names", "chats", data.WORK_UNSEEN, None, HABIT)
    yield Audit("unseen streets", "chats", data.HOMES_UNSEEN, None, HABIT)


# By the function that runs them: the audits with memory, and those without.
AUDITS = {
    "audit_text": (texts_with_memory, texts_without),
    "audit_dataset": (datasets_with_memory, datasets_without),
    "audit_table": (tables_with_memory, tables_without),
    "scan": (scans_with_memory, scans_without),
    "audit_leaks": (leaks_with_memory, leaks_without),
}
