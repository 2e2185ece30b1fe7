"""A new kind of audit needs only what is its own: the driver resumes, reports, compares and replays it."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import memlab
from memlab.audit.driver import run_audit
from memlab.audit.kind import Kind, Plan
from memlab.backends.loading import ScriptedModel
from memlab.core.seeds import digest
from memlab.data.documents.reader import fingerprint
from memlab.methods.method import Method

# The sixth kind: does a model know how my sayings end?


@dataclass(frozen=True)
class Gap:
    id: str
    document: str
    domain: str
    cue: str
    word: str


@dataclass(frozen=True, kw_only=True)
class LastWord(Method):
    name, summary, access = "last-word", "Asks for the last word of a saying.", "prefix-only"
    statistic, verdict_rule = "right", "recall"
    measures = (memlab.Measure("right", "Last words that were right", scale="rate"),)

    tokens: int = 4

    def run(self, model, items, *, seed=0):
        for gap, reply in zip(items, model.generate([gap.cue for gap in items], self.tokens), strict=True):
            scores = {"right": float(reply.text.split()[:1] == [gap.word])}
            yield memlab.Attempt(gap.id, gap.cue, reply.text, reply.status, reply.error, scores=scores, chosen=True)

    def stored_item(self, result, model):
        return Gap(**result.evidence["item"])


class SayingsAudit(Kind):
    name, family, noun = "sayings", LastWord, "saying"

    def read(self, source, options, like=None):
        return memlab.read_documents(source, **options.reading)

    def default(self, audit):
        return LastWord()

    def plan(self, audit):
        taken = {group: own[: audit.options.limit] for group, own in audit.data.items()}
        gaps = {g: [Gap(d.id, d.id, d.domain, *d.text.rsplit(" ", 1)) for d in own] for g, own in taken.items()}
        return Plan(
            gaps,
            hashes={group: fingerprint(own) for group, own in audit.data.items()},
            texts={group: [gap.cue for gap in own] for group, own in gaps.items()},
            without_controls="nothing",
        )


# That is all of it.

SAYINGS = {f"saying {n}": f"When the tide is {digest(n)[:5]} the ferry is {digest(n, 'end')[:6]}" for n in range(70)}
MINE, UNSEEN = dict(list(SAYINGS.items())[:20]), dict(list(SAYINGS.items())[20:])


def knowing(sayings, name):
    ends = dict(text.rsplit(" ", 1) for text in sayings.values())
    return ScriptedModel(lambda request: " " + ends.get(request.prompt, digest(request.prompt)[:4]), name=name)


def audit(model, out: Path, **options):
    return run_audit(SayingsAudit(), model, MINE, UNSEEN, out=out, progress=False, **options)


@pytest.fixture
def found(tmp_path):
    return audit(knowing(MINE, "tuned"), tmp_path / "tuned")


def test_it_finds_what_is_there_and_nothing_where_nothing_is(found, tmp_path):
    assert (found.verdict.label, audit(knowing({}, "base"), tmp_path / "base").verdict.label) == (
        "above controls",
        "no evidence",
    )
    assert (found.verdict.coverage.unit, found.verdict.coverage.given, found.verdict.coverage.tested) == (
        "saying",
        20,
        20,
    )
    assert {check.name: check.passed for check in found.verdict.checks} == {"alike": True, "enough": True}


def test_it_resumes_without_asking_twice(found, tmp_path):
    model = knowing(MINE, "tuned")
    part = audit(model, tmp_path / "stopped", max_queries=10)
    assert part.summary["status"] == "capped" and part.verdict.coverage.tested == 5
    whole = audit(model, tmp_path / "stopped")
    assert whole.items.equals(found.items) and model.usage["calls"] == len(SAYINGS)
    with pytest.raises(memlab.MemlabError, match="holds another run.*tokens"):
        audit(model, tmp_path / "stopped", settings={"tokens": 2})


def test_it_reports_with_and_without_the_text(found):
    cue, opened = MINE["saying 0"].rpartition(" ")[0], memlab.open_run(found.path)
    page, hidden = (found.path / "report.html").read_text(), opened.write_report(hide_text=True).read_text()
    assert "Last words that were right" in page and cue in page and cue not in hidden
    assert opened.summary == found.summary


def test_it_compares(found, tmp_path):
    comparison = memlab.compare(audit(knowing({}, "base"), tmp_path / "base"), found)
    assert "100" in comparison.answer and comparison.write(tmp_path / "both").is_file()


def test_it_replays(found):
    again = memlab.replay(found, knowing(MINE, "tuned"), methods=[LastWord()])
    with pytest.warns(UserWarning, match="not the model that was audited"):
        gone = memlab.replay(found, knowing({}, "base"), methods=[LastWord()])
    assert len(again) == len(gone) > 0 and again.holds.all() and not gone.holds.any()
