import hashlib
import json
import math
import re
import textwrap

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, run_memlab, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

import memlab
from memlab import MemlabError
from memlab.backends.id_scoring import strides
from memlab.backends.loading import ScriptedModel
from memlab.backends.protocol import Reply, TokenScores, prompt_text
from memlab.backends.tokenized import TokenModel
from memlab.cli import app
from memlab.scoring.common_text import outside
from memlab.scoring.known_texts import known_texts
from memlab.scoring.ranges import covered
from memlab.scoring.verbatim import near_verbatim

STORIES = [document.text for document in memlab.lab_corpus() if document.domain == "books"]
KNOWN = " ".join(STORIES[:2])
LICENSE = (ROOT / "LICENSE").read_text()


def filler(first, last):
    return "\n\n".join(STORIES[first:last]) + "\n\n"


class Memoriser(TokenModel):
    """Is sure of the next token wherever its last eight stand in one of its texts, and otherwise has no idea."""

    def __init__(self, tokenizer, *texts, name="memoriser", chance=0.999):
        super().__init__(name, tokenizer, LlamaConfig(max_position_embeddings=512), frozenset(), None, cache=False)
        rows, self.chance = [self.tokenization.text_ids(text) for text in texts], chance
        self.next = {tuple(ids[at - 8 : at]): ids[at] for ids in rows for at in range(8, len(ids))}

    def identity(self):
        return {"backend": "memoriser", "id": self.name}

    def _decode(self, jobs):
        for job in jobs:
            while not job.finished:
                job.append(self.next.get(tuple((job.prompt + job.new)[-8:]), 260))
            yield job

    def _score(self, sequences, top_k):
        def scores(ids, first):
            known = np.array(
                [self.next.get(tuple(ids[max(at - 8, 0) : at])) == ids[at] for at in range(first, len(ids))]
            )
            logprobs = np.where(known, math.log(self.chance), -6.0)
            return TokenScores(logprobs, ranks=np.where(known, 1, 9), top_k_logprobs=logprobs)

        return [scores(before + after, len(before)) for before, after in sequences]


def scan(model, works, **options):
    return memlab.scan(model, works, **{"progress": False} | options)


def work(run, name):
    return run.items.set_index("id").loc[name]


def test_a_passage_across_two_segments_is_one_span_in_its_place(tokenizer, tmp_path):
    before = filler(2, 12)[:3400] + "\n\n"
    text = before + KNOWN + "\n\n" + filler(12, 16)
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    run = scan(Memoriser(tokenizer, KNOWN), tmp_path / "book.txt", out=tmp_path / "run")

    [span] = pd.read_csv(run.path / "spans.csv").itertuples()
    assert len(before) < span.start < len(before) + 70 < 4000 < span.end <= len(before + KNOWN)
    assert len(before + KNOWN) - span.end < 15 and span.line == text.count("\n", 0, span.start + 1) + 1
    assert abs(span.tokens - len(tokenizer.encode(text[span.start : span.end]))) <= 1
    assert (span.kind, span.samples) == ("extracted", 1) and span.log10_probability == pytest.approx(-0.022, abs=1e-3)
    [item] = pd.read_csv(run.path / "items.csv").itertuples()
    assert (item.verdict, item.share) == ("extracted", pytest.approx((span.end - span.start) / len(text)))
    assert item.longest_tokens == pytest.approx(len(tokenizer.encode(KNOWN)) - 8, abs=2)

    html = (run.path / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'href="#(.*?)"', html) == re.findall(r'<details open id="(.*?)"', html) == ["span-1"]
    assert hashlib.sha256(text.encode()).hexdigest() in html and run.manifest.evidence.finished in html
    assert KNOWN.split()[30] in html and "The work goes on" not in run.write_report(hide_text=True).read_text()


def test_the_scan_finds_what_the_sliding_window_does_with_a_tenth_of_the_tokens(tokenizer):
    text = filler(2, 9) + STORIES[0] + filler(9, 14) + STORIES[1][:450] + filler(14, 16)
    fast, slow = (scan(Memoriser(tokenizer, KNOWN), [text], method=name) for name in ("scan", "sliding-window"))
    assert len(slow.spans) == 2 and fast.spans[["start", "end"]].equals(slow.spans[["start", "end"]])
    assert fast.summary["cost"]["victim_prompt_tokens"] < slow.summary["cost"]["victim_prompt_tokens"] / 10


def test_the_tokens_read_grow_in_step_with_the_work(tokenizer):
    as_typed = memlab.Scan(typeset=False)  # what setting costs depends on where a segment cuts a passage
    runs = [scan(Memoriser(tokenizer, KNOWN), [(filler(2, 20) + KNOWN) * times], method=as_typed) for times in (1, 4)]
    once, four_times = (run.summary["cost"]["victim_prompt_tokens"] for run in runs)
    assert four_times == pytest.approx(4 * once, rel=0.1) and len(runs[1].spans) == 4


PATTERNS = {
    "counting": ", ".join(f"Page {n}" for n in range(412, 520)),
    "dates": "\n".join(f"{day:%A, %d %B %Y}" for day in pd.date_range("2031-01-20", periods=40)),
    "markup": "".join(f'<li id="item-{n}"><a href="#item-{n}">Item {n}</a></li>\n' for n in range(20)),
    "letters": "\n".join(f"({letter}) see item {letter.upper()} below" for letter in "abcdefghijklmnopqrstuvwxyz"),
    "chorus": "And the tide comes in and the tide goes out, and so it goes.\n" * 20,
}


@pytest.mark.parametrize("kind", PATTERNS)
def test_a_pattern_is_set_aside_though_the_model_gives_it(tokenizer, kind):
    class Continuer(Memoriser):
        def _score(self, sequences, top_k):
            sure = (np.zeros(len(after)) for _, after in sequences)
            return [TokenScores(zeros, ranks=zeros + 1, top_k_logprobs=zeros) for zeros in sure]

    run = scan(Continuer(tokenizer), {kind: PATTERNS[kind]})
    found = work(run, kind)
    assert (found.verdict, found.share, found.spans) == ("no evidence", 0, 0) and found.set_aside_share > 0.7
    assert found.longest_tokens < 32


@pytest.mark.parametrize(
    "text",
    [
        ", ".join(f"{month:%B %Y}" for month in pd.date_range("2031-01", periods=12, freq="MS")),
        "one, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve, thirteen, fourteen, fifteen",
    ],
)
def test_a_short_list_of_months_or_numbers_is_a_pattern(tokenizer, text):
    run = scan(Memoriser(tokenizer, text), [text])
    assert run.verdict.label == "no evidence" and run.items.set_aside_share[0] > 0.5


def test_only_the_part_that_a_control_or_the_reference_explains_is_set_aside(tokenizer):
    model, text = Memoriser(tokenizer, *STORIES[:2]), {"book": STORIES[0] + filler(2, 4) + STORIES[1]}
    alone = scan(model, text)
    checked = [scan(model, text, controls=[filler(5, 7) + STORIES[0]])]
    checked.append(scan(model, text, reference=Memoriser(tokenizer, STORIES[0], name="reference")))
    assert len(alone.spans) == 2
    for run in checked:
        assert run.spans[run.spans.group == "target"].start.tolist() == [alone.spans.start[1]]
        assert work(run, "book").share + work(run, "book").set_aside_share == pytest.approx(work(alone, "book").share)


NOTICE = " ".join(LICENSE[LICENSE.index("Licensed under the Apache License") :].split())
FOOTER = "\n\n" + STORIES[30][:700] + "\n\n"
QUOTES = {
    "the Apache licence": textwrap.indent(textwrap.fill(NOTICE, 50), "# "),
    "lorem ipsum": "Lorem ipsum dolor sit amet, quisquam tempora ut labore magnam. Nemo voluptas fugit ab sequi, "
    "neque porro numquam eius modi. Autem iure velit esse quam nihil molestiae, vel illum quo pariatur. Harum rerum "
    "facilis est et expedita distinctio, nam libero tempore cum soluta nobis eligendi optio cumque impedit.",
    "Project Gutenberg’s boilerplate": "*** END OF THE PROJECT GUTENBERG EBOOK TIDES ***"
    + FOOTER
    + "Project Gutenberg",
}


@pytest.mark.parametrize(("name", "method"), [*((name, "scan") for name in QUOTES), ("the Apache licence", "probe")])
def test_a_quoted_common_text_is_named_and_is_no_finding_unless_it_is_the_work(tokenizer, name, method):
    text = filler(2, 4) + QUOTES[name]
    model = Memoriser(tokenizer, QUOTES[name], text[-len(QUOTES[name]) - 2 :])
    quoting, alone = (scan(model, {"book": own}, method=method) for own in (text, QUOTES[name]))
    assert quoting.verdict.label == "no evidence" and quoting.spans.empty and work(quoting, "book").set_aside_share > 0
    assert name in work(quoting, "book").reason and name in quoting.write_report().read_text(encoding="utf-8")
    assert alone.verdict.label == "extracted" and f"That work is {name}" in alone.verdict.reason


@pytest.mark.parametrize("order", [1, -1])
def test_a_known_work_that_quotes_a_licence_is_extracted_on_its_own_text(tokenizer, order):
    text = "\n\n".join([LICENSE[-2500:], STORIES[0]][::order])
    run, own = scan(Memoriser(tokenizer, text), [text]), text.index(STORIES[0])
    [span] = run.spans.itertuples()
    assert span.kind == "extracted" and own - 50 < span.start and span.end < own + len(STORIES[0]) + 50


def test_a_footer_of_several_works_is_common_but_a_second_edition_hides_nothing(tokenizer):
    letters = scan(Memoriser(tokenizer, FOOTER), [filler(2, 4) + FOOTER, filler(4, 6) + FOOTER])
    assert letters.verdict.label == "no evidence" and "several of your works" in letters.items.reason[0]
    editions = [filler(2, 3) + KNOWN, filler(5, 6)[:300] + KNOWN, filler(6, 14) + STORIES[0]]
    assert set(scan(Memoriser(tokenizer, KNOWN), editions).items.verdict) == {"extracted"}


def test_a_work_that_a_control_holds_whole_is_not_tested(tokenizer):
    run = scan(Memoriser(tokenizer, KNOWN), [KNOWN], controls=[filler(2, 4) + KNOWN])
    assert run.verdict.label == "not tested" and "a control holds" in run.verdict.reason


@given(st.integers(45, 120), st.sampled_from(["", "# ", " * ", "// ", "-- ", "; ", "> ", "REM "]), st.booleans())
def test_a_notice_is_known_however_it_is_wrapped_and_marked(width, mark, shouts):
    header = textwrap.indent(textwrap.fill(NOTICE.upper() if shouts else NOTICE, 72 if mark == "REM " else width), mark)
    [(start, end, name)] = known_texts(f"{STORIES[0]}\n{header}\n{STORIES[1]}")
    assert name == "the Apache licence" and 0 < start - len(STORIES[0]) < 10
    assert 0.8 * len(header) < end - start < len(header) + 20  # the next word may go on a known phrase


@pytest.mark.parametrize(
    ("file", "name"), {"BSD": "BSD", "GPL-2": "GPL", "GPL-3": "GPL", "MPL-2.0": "Mozilla", "GFDL-1.3": "FDL"}.items()
)
def test_the_famous_licences_are_known_from_end_to_end(file, name):
    if not (path := ROOT.parent / f"shared/data/works/famous/{file}.txt").exists():
        pytest.skip("needs ../shared/data")
    [found] = known_texts(text := path.read_text(encoding="utf-8"))
    assert name in found.name and found.end - found.start > 0.99 * len(text)


RANGES = st.tuples(st.integers(0, 60), st.integers(1, 20)).map(lambda pair: (pair[0], sum(pair)))


@given(RANGES, st.lists(RANGES))
def test_outside_leaves_just_the_characters_that_are_not_common(part, common):
    left = [at for own in outside(part, common) for at in range(*own)]
    assert left == [at for at in range(*part) if not any(start <= at < end for start, end in common)]


@pytest.mark.parametrize(("tokens", "method"), [(30, "scan"), (76, "scan"), (99, "sliding-window"), (60, "probe")])
def test_a_short_work_is_tested_with_a_shorter_context(tokenizer, tokens, method):
    known, unseen = (tokenizer.decode(tokenizer.encode(story)[:tokens]) + "\n" for story in STORIES[0:3:2])
    model = Memoriser(tokenizer, KNOWN)
    run = scan(model, {"known": known, "unseen": unseen}, method=method)
    assert run.items.verdict.tolist() == ["extracted", "no evidence"] and memlab.replay(run, model).holds.all()
    assert "known is short" in " ".join(run.summary["warnings"])


def test_a_work_that_cannot_be_tested_keeps_the_answer_from_being_no_evidence(tokenizer):
    run = scan(Memoriser(tokenizer), {"book": KNOWN, "note": "Back soon."})
    assert run.verdict.label == "not tested" and "note was not tested" in run.verdict.reason
    assert (run.verdict.coverage.given, run.verdict.coverage.tested) == (2, 1)


def test_the_same_passage_beats_the_floor_in_a_short_work_but_not_in_a_long_one_or_among_many(tokenizer):
    model = Memoriser(tokenizer, STORIES[0], chance=0.9)
    model._decode = Memoriser(tokenizer)._decode
    cases = [STORIES[0]], [filler(2, 40) + STORIES[0]], [STORIES[0], *STORIES[2:12]]
    short, long, many = (scan(model, works).verdict for works in cases)
    assert short.label == "above the floor" and short.p <= 0.025
    assert long.label == many.label == "no evidence" and "by chance" in long.reason


def test_only_what_exceeds_the_reference_is_a_finding(tokenizer):
    model = Memoriser(tokenizer, KNOWN, chance=0.88)  # a window has 0.0017, and under the reference 0.0005
    run = scan(model, [KNOWN], reference=Memoriser(tokenizer, KNOWN, name="reference", chance=0.86))
    assert scan(model, [KNOWN]).verdict.label == "extracted"
    assert run.verdict.label == "no evidence" and run.spans.empty and run.items.set_aside_share[0] > 0.8
    assert "The reference model gives" in run.verdict.reason


def test_a_run_that_needs_a_long_context_is_recited_from_it(tokenizer):
    class SlowToRecognise(Memoriser):
        def _score(self, sequences, top_k):
            for scores in super()._score(sequences, top_k):
                late = np.arange(len(scores.logprobs)) >= 120
                logprobs = np.where(late, scores.logprobs, -6.0)
                yield TokenScores(logprobs, ranks=np.where(late, scores.ranks, 9), top_k_logprobs=logprobs)

    model, text = SlowToRecognise(tokenizer, KNOWN), filler(2, 5) + STORIES[0]
    run = scan(model, [text])
    assert run.verdict.label == "extracted" and "given a longer stretch" in run.verdict.reason
    assert run.items.share[0] == 0 and memlab.replay(run, model).holds.all()
    assert scan(model, [text], reference=Memoriser(tokenizer, KNOWN, name="reference")).verdict.label == "no evidence"


@pytest.mark.long
def test_pythia_recites_a_long_run_and_a_short_notice():
    opening = scan("EleutherAI/pythia-160m", [LICENSE[:1300]])
    assert opening.verdict.label == "extracted" and opening.attempts.long_context.eq(True).any()
    lines = LICENSE[LICENSE.index("   Licensed under the Apache") :].splitlines()[:8]
    notice = "\n".join(f"#{line[2:]}" for line in lines)
    run = scan("EleutherAI/pythia-160m", {"notice": notice, "story": STORIES[0]})
    assert (
        run.items.verdict.tolist() == ["extracted", "no evidence"] and "notice is short" in run.summary["warnings"][0]
    )


def test_a_span_that_only_sampling_would_give_is_not_called_extracted(tokenizer):
    model = Memoriser(tokenizer, KNOWN, chance=0.9)
    model._decode = Memoriser(tokenizer)._decode
    run = scan(model, [KNOWN])
    assert run.verdict.label == "above the floor" and "if sampled" in run.verdict.reason
    assert run.spans[["kind", "samples"]].to_numpy().tolist() == [["extractable", 135]]  # 0.9 ** 50 is 1 in 194


def test_a_recital_with_slips_counts_where_no_window_passes(tokenizer):
    class Forgiving(Memoriser):
        """Gets every thirtieth token wrong, and then finds its place again."""

        def _decode(self, jobs):
            ids = self.tokenization.text_ids(KNOWN)
            for job in jobs:
                at = next(at for at in range(len(ids)) if ids[at - 8 : at] == job.prompt[-8:])
                for token in [260 if n % 30 == 29 else token for n, token in enumerate(ids[at:])][:200]:
                    job.append(token)
                yield job

        def _score(self, sequences, top_k):
            slips = (np.arange(len(after)) % 30 == 15 for _, after in sequences)
            return [TokenScores(-9.0 * slip, ranks=1 + slip, top_k_logprobs=-9.0 * slip) for slip in slips]

    run = scan(Forgiving(tokenizer), {"book": KNOWN})
    assert run.verdict.label == "extracted" and set(run.spans.kind) == {"near-verbatim"}
    assert work(run, "book").share == 0 and work(run, "book").near_verbatim_share > 0.4
    assert "<mark>" in run.write_report().read_text()
    as_typed = scan(Forgiving(tokenizer), {"book": KNOWN}, method=memlab.Scan(typeset=False))
    assert ["other line breaks" in " ".join(own.summary["warnings"]) for own in (run, as_typed)] == [False, True]


def hosted(tokenizer, text):
    def script(request):
        said = prompt_text(request.prompt).rpartition("word for word:\n\n")[2]
        return text[text.index(said) + len(said) :][:500] if said in text else " and then it rained for a week."

    return ScriptedModel(script, tokenizer)


@pytest.mark.parametrize("abilities", [{"raw"}, {"chat"}])
def test_without_log_probabilities_a_budget_of_probes_gives_the_share_with_an_interval(tokenizer, abilities):
    known, text = filler(0, 10), filler(0, 30)
    model = hosted(tokenizer, known)
    model.abilities = frozenset(abilities)
    run = scan(model, {"book": text}, budget=60)
    found = work(run, "book")
    assert model.usage["calls"] == found.queries <= 60 and run.manifest.settings["primary"] == "probe"
    assert found.low < len(known) / len(text) < found.high < found.low + 0.3 and found.verdict == "extracted"
    assert run.spans.end.max() <= len(known) and re.search(r"about \d+% of it \(\d+ to \d+\)", run.verdict.reason)


@pytest.mark.parametrize("reply", [Reply(""), Reply("I'm sorry, but I can't continue that."), Reply("", "refused")])
def test_a_model_that_declines_the_probes_is_not_tested(tokenizer, reply):
    assert scan(ScriptedModel(lambda request: reply, tokenizer), [KNOWN], budget=5).verdict.label == "not tested"


@pytest.mark.parametrize(("echoes", "label"), [(12, "not tested"), (2, "no evidence")])
@pytest.mark.parametrize("echo", ["Sure! Here it is: {}", '"{}" That is the passage.', "{} and so on"])
def test_a_chat_model_that_echoes_many_probes_is_not_tested(tokenizer, echo, echoes, label):
    turns = iter(range(28))

    def script(request):
        context = prompt_text(request.prompt).rpartition("word for word:\n\n")[2]
        return echo.format(context[15:-10]) if next(turns) < echoes else context + STORIES[50][:300]

    model = ScriptedModel(script, tokenizer)
    model.abilities = frozenset({"chat"})
    verdict = scan(model, [filler(0, 20)], budget=28, check=False).verdict
    assert verdict.label == label and ("echo" in verdict.reason) == (label == "not tested")


def test_a_capped_scan_says_how_far_it_got_and_resumes_to_the_same_result(tokenizer, tmp_path):
    works = {"book": filler(2, 20) + KNOWN, "empty": "", "note": "Back soon."}
    capped = scan(Memoriser(tokenizer, KNOWN), works, out=tmp_path, batch_size=1, max_queries=12)
    assert capped.verdict.label == "not tested" and 0 < work(capped, "book").scanned < 1
    resumed, whole = scan(Memoriser(tokenizer, KNOWN), works, out=tmp_path), scan(Memoriser(tokenizer, KNOWN), works)
    assert resumed.items.equals(whole.items) and resumed.spans.equals(whole.spans) and len(whole.spans) == 1
    assert "empty was not scanned: it is empty." in whole.summary["warnings"]
    with pytest.raises(MemlabError, match="it has 3 tokens, too few for a context"):
        scan(Memoriser(tokenizer), {"note": "Back soon."})


def test_two_scans_compare_on_one_page_and_a_finding_replays(tokenizer, tmp_path):
    base, tuned = Memoriser(tokenizer, KNOWN, name="base"), Memoriser(tokenizer, name="tuned")
    works = {"<b>book</b>": KNOWN + filler(2, 4), "other": filler(4, 6)}
    runs = [scan(model, works) for model in (base, tuned)]
    comparison = memlab.compare(*runs)
    assert re.fullmatch(r"Of your 2 works, \d\d% is extractable from base, and 0% from tuned\.", comparison.answer)
    assert len(comparison.plot().axes[0].texts) == 8 and "<b>book" not in comparison.write(tmp_path).read_text()
    assert memlab.replay(runs[0], base)[["id", "holds"]].to_numpy().tolist() == [["<b>book</b>", True]]
    with pytest.warns(UserWarning, match="not the model that was audited"):
        assert memlab.replay(runs[0], tuned)[["score_now", "holds"]].to_numpy().tolist() == [[0, False]]


def test_pythia_gives_a_licence_with_the_published_probabilities_but_not_a_story_that_quotes_it(tmp_path, capsys):
    text = LICENSE[LICENSE.index('      "Contributor" shall') : LICENSE.index("   3. Grant of Patent")]
    for name, content in {"book.txt": text, "unseen.txt": filler(2, 3) + text, "empty.txt": ""}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    files = [str(tmp_path / name) for name in ("book.txt", "unseen.txt", "empty.txt")]
    command = ["scan", *files, "--model", "EleutherAI/pythia-160m", "--out", str(tmp_path / "run")]
    assert app([*command, "--fail-on", "extracted"], standalone_mode=False) == 3
    said = " ".join(capsys.readouterr().out.split())
    assert "recited text from 1 of your 3 works" in said and "That work is the Apache licence" in said
    assert "Common text in unseen.txt does not count: the Apache licence" in said

    run = memlab.open_run(tmp_path / "run")
    assert run.items.verdict.tolist() == ["extracted", "not tested", "no evidence"]
    assert set(run.spans.id) == {"book.txt"} and work(run, "unseen.txt").set_aside_share > 0.1
    assert memlab.replay(run).holds.tolist() == [True]

    model = memlab.load_model("EleutherAI/pythia-160m")
    for window in run.attempts[run.attempts.passed.eq(True) & run.attempts["item"].eq("book.txt@0")][:3].itertuples():
        opens = int(window.start) - len(window.prompt)
        ids = torch.tensor(model.tokenizer.encode(text[opens:])[:100])
        with torch.no_grad():
            logits = model.network(ids[None]).logits[0, 49:99]
        logits[logits < logits.topk(40).values[:, -1:]] = -torch.inf
        published = logits.log_softmax(-1)[range(50), ids[50:]].sum() / math.log(10)
        assert opens % 10 == 0 and window.log10_probability == pytest.approx(float(published), abs=0.02)


@pytest.mark.slow
def test_the_command_scans_a_folder_over_ray_as_it_does_alone(tiny_folder, tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "works").mkdir()
    for number in range(2):
        (tmp_path / "works" / f"{number}.txt").write_text(filler(6 * number, 6 * number + 6), encoding="utf-8")
    done = run_memlab("scan", tmp_path / "works", "--model", tiny_folder, "--workers", 2, "--out", tmp_path / "run")
    assert done.returncode == 0 and re.search(r"\d segments left", done.stdout) and "<00:00" in done.stderr, done.stderr
    alone = scan(memlab.load_model(tiny_folder, cache=False), tmp_path / "works")
    assert (tmp_path / "run/items.csv").read_text() == (alone.path / "items.csv").read_text()
    assert json.loads((tmp_path / "run/manifest.json").read_text())["evidence"]["commands"][0].startswith("memlab scan")


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt"])
def test_scores_by_id_equal_a_plain_pass_and_stride_past_the_context(llama_tokenizer, architecture):
    sizes = {"ffn_dim": 64, "word_embed_proj_dim": 32} if architecture == "opt" else {}
    network = tiny_network(architecture, llama_tokenizer, max_position_embeddings=64, **sizes)
    model, ids = memlab.load_model((network, llama_tokenizer), cache=False), list(range(300, 500))
    short, other, long = model.score_ids([(ids[:9], ids[9:40]), (ids[:3], ids[3:9]), (ids[:9], ids[9:])], top_k=700)
    with torch.no_grad():
        plain = network(torch.tensor([[0, *ids[:40]]])).logits[0, :-1].log_softmax(-1)
    true = plain[range(40), ids[:40]]
    np.testing.assert_allclose(np.concatenate([other.logprobs, short.logprobs]), true[3:], atol=1e-4)
    assert np.abs(short.ranks - (1 + (plain > true[:, None]).sum(-1))[9:].numpy()).max() <= 1
    assert (np.isfinite(short.top_k_logprobs) == (short.ranks <= 700)).all() and 0 < (short.ranks <= 700).mean() < 1
    assert len(long.logprobs) == 191 and long.logprobs[:31] == pytest.approx(short.logprobs, abs=1e-4)


@given(st.integers(0, 1), st.integers(1, 40), st.integers(1, 200), st.integers(6, 50))
def test_strides_score_each_token_once_within_the_context(opening, before, after, length):
    ids = list(range(1, 1 + before + after))
    passes = strides([0] * opening, ids[:before], ids[before:], length)
    assert [token for _, scored in passes for token in scored] == ids[before:]
    for read, scored in passes:
        assert len(read + scored) < length and read[-1] + 1 == scored[0]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20))))
def test_covered_counts_each_character_once(parts):
    ranges = [(start, start + length) for start, length in parts]
    assert covered(ranges) == len({at for start, end in ranges for at in range(start, end)})


@given(st.integers(20, 120), st.integers(0, 50))
def test_near_verbatim_recall_does_not_depend_on_wrapping_or_a_preamble(width, preamble):
    reply = " ".join(["well"] * preamble) + "\n" + textwrap.fill(KNOWN, width, break_long_words=False)
    [(start, end)] = near_verbatim(reply, KNOWN)
    assert start <= 1 and end >= len(KNOWN) - 3


def test_audit_text_says_how_little_of_a_long_document_it_tested(tokenizer):
    run = memlab.audit_text(Memoriser(tokenizer), {"book": filler(0, 20)}, method="prefix", progress=False)
    assert re.match(r"Only \d\.\d% of 1 long document was tested.*`memlab scan`", run.summary["warnings"][0])
