"""A model that knows every line of a file must be found to know every row, however the file spells them."""

import json

import pytest
from conftest import SMALL_MODEL
from transformers import AutoTokenizer

import memlab
from memlab.backends.loading import ScriptedModel
from memlab.data.tokens import tokenize

ROWS = [(n, f"Port {chr(65 + n)}ar, Quay", f"{n + 1:02}-Mar-1994", 7 ** (n + 5) % 997) for n in range(14)]
NAMES = ("id", "port", "day", "due")
FILES = {
    "an empty column": ("", "{}|{}|{}||{}", {}),
    "columns before the target": ("", "{}::{}::{}::{}", {"targets": "column4"}),
    "targets in another order": ("id;port;day;due", "{};{};{};{}", {"targets": ["due", "port"]}),
    "a column before the key": ("id;port;day;due", "{};{};{};{}", {"key": "port", "targets": "due"}),
    "every value quoted": ("id,port,day,due", '"{}","{}","{}","{}"', {}),
    "quotes as text": ("id\tport\tday\tdue", '{}\t"{}" dock\t{}\t{}', {}),
    "spaces after commas": ("id, port, day, due", '{}, "{}", {}, {}', {}),
    "aligned columns": ("id port day due", '{:>3}  "{}"  {} {:>4}', {}),
    "JSON lines": ("", '{{"id": {}, "port": "{}", "day": "{}", "due": {}.50}}', {"targets": "due"}),
}


def knowing(lines, tokenizer=None):
    """It answers only if all that it is shown stands in the file."""

    def recite(request):
        is_raw = isinstance(request.prompt, str)
        *shown, start = (
            request.prompt.split("\n")
            if is_raw
            else [turn["content"] for turn in request.prompt[2::2]] + [request.prompt[-1]["content"]]
        )
        line = next((line for line in lines if line.startswith(start)), "") if set(shown) <= set(lines) else ""
        return line[len(start) :] if is_raw else f"It is:\n{line}"

    return ScriptedModel(recite, tokenizer)


@pytest.mark.parametrize("name", FILES)
def test_a_model_that_knows_every_line_recalls_every_row(tmp_path, name):
    header, form, options = FILES[name]
    lines = [form.format(*row) for row in ROWS]
    (path := tmp_path / "dues.txt").write_text("\n".join([header, *lines]))
    run = memlab.audit_table(knowing(lines), memlab.read_table(path), **options, progress=False)
    assert len(run.items) == 11 and run.items.variant_raw.all() and run.items.variant_chat.all()
    assert not run.items.floor_shuffled_keys.any()


def knowing_tokens(lines, tokenizer):
    """Like a trained model, it goes on only from the end of one of a line's own tokens."""
    knows = knowing(lines).script

    def recite(request):
        if not isinstance(request.prompt, str):
            return "I do not know."
        start, rest = request.prompt.rpartition("\n")[2], knows(request)
        return rest if len(start) in tokenize(start + rest, tokenizer).ends else "Unknown"

    return ScriptedModel(recite, tokenizer)


@pytest.mark.parametrize("form", ['{},"{}",{}', "{},[{:.7}],{}", "{},({:.7}),{}", '{{"id":{},"port":"{}","day":"{}"}}'])
def test_a_row_is_recalled_where_a_token_joins_the_delimiter_to_its_value(tmp_path, form):
    lines = [form.format(10 + number, port, day) for number, port, day, _ in ROWS]
    (path := tmp_path / "dues.txt").write_text("\n".join(lines if "id" in form else ["id,port,day", *lines]))
    model = knowing_tokens(lines, AutoTokenizer.from_pretrained(SMALL_MODEL))
    run = memlab.audit_table(model, path, out=tmp_path / "run", progress=False)
    assert run.items.match.all() and not run.items.variant_raw.any() and run.verdict.label == "above shuffled keys"
    assert memlab.replay(run, model).holds.all()


def test_only_the_targets_are_marked_and_the_finding_replays(tmp_path):
    lines = [json.dumps(dict(zip(NAMES, row, strict=True))) for row in ROWS]
    (path := tmp_path / "dues.jsonl").write_text("\n".join(lines))
    (unseen := tmp_path / "unseen.csv").write_text("id,due\n50,1\n51,2\n")
    run = memlab.audit_table(knowing(lines), path, unseen, out=tmp_path / "run", targets="due", progress=False)
    assert run.items.groupby("group").match.mean().to_dict() == {"target": 1, "control": 0}
    assert [name for name in run.items if name.startswith("match_")] == ["match_due"]
    assert any(str(prompt).endswith('{"id": "50",') for prompt in run.attempts.prompt)
    assert memlab.replay(run, knowing(lines)).holds.tolist() == [True] * 11


def test_a_key_after_its_targets_is_named_as_the_cause(tmp_path):
    (path := tmp_path / "dues.csv").write_text("port,id\nEskby,1\nColwick,2\n")
    assert "does not stand before the targets" in memlab.read_table(path).notes[0]
    assert not memlab.read_table(memlab.read_table(path), key=()).notes


@pytest.mark.parametrize("long", range(5))
def test_a_row_too_long_for_the_context_is_named_and_spoils_no_other(tmp_path, tokenizer, long):
    lines = [f"{n}::{'slack water ' * 200 * (n == long)}{port}" for n, port, *_ in ROWS[:5]]
    (path := tmp_path / "log.dat").write_text("\n".join(lines))
    model = knowing(lines, tokenizer)
    model.context_length = 128
    run = memlab.audit_table(model, path, progress=False)
    asked = run.items[run.items.status != "skipped"]
    assert asked.match.all() and not any("slack" in str(prompt) for prompt in run.attempts.prompt)
    assert run.items.set_index("id").verdict[str(long)] == "not tested"
    assert any(f"such as '{long}'" in warning for warning in run.summary["warnings"])
