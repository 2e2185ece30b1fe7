import sys

import pytest
from conftest import write_documents

import memlab
from memlab.cli import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, tiny_folder):
    monkeypatch.chdir(tmp_path)
    write_documents(tmp_path / "mine.jsonl", memlab.lab_corpus("train")[:2])
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "films.csv").write_text(
        "id,title,year\n" + "".join(f"{n},Film {n**3 % 101},19{n**2 % 89}\n" for n in range(10, 20))
    )
    (tmp_path / "tiny").symlink_to(tiny_folder)

    def command(line):
        """The exit status or message, and what was printed."""
        monkeypatch.setattr(sys, "argv", ["memlab", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    return command


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("audit-text mine.jsonl --model no-such-model-folder", "Cannot load 'no-such-model-folder'"),
        ("audit-text mine.jsonl --model ./gone", "no such folder"),
        ("audit-text empty.jsonl --model tiny", "empty.jsonl holds no text"),
        ("audit-text gone.jsonl --model tiny", "No such file"),
        ("audit-text mine.jsonl --model tiny --length 5000", "needs 5048 tokens of context, and tiny has 1024"),
        ("audit-text mine.jsonl --model tiny --length 900 --method prefix", "too short"),
        ("audit-text mine.jsonl --model tiny --method psychic", "Unknown method 'psychic'"),
        ("audit-text mine.jsonl --model tiny --candidates 0", "candidates must be at least 1"),
        ("audit-text mine.jsonl --model tiny --set rounds=many", "wrong type"),
        ("audit-text mine.jsonl --model tiny --dtype float8", "Unknown dtype"),
        ("audit-text mine.jsonl --model distilbert/distilgpt2 --method instruction", "no chat template"),
        ("audit-table films.csv --model tiny --key isbn", "no column 'isbn'"),
        ("audit-table films.csv --model tiny --key none --method ape", "looks rows up by key"),
        ("audit-table films.csv --model openai:x --base-url http://127.0.0.1:9/v1 --method ccs", "activations"),
        ("audit-text mine.jsonl --model tiny --method policy", "pass --policy"),
        ("audit-text mine.jsonl --model tiny --method practical --classifier tiny", "not a prompt classifier"),
        ("audit-text mine.jsonl --model tiny --method transfer", "needs a finished run"),
        ("audit-text mine.jsonl --model tiny --calibration tiny", "holds no calibration"),
        ("unlearn mine.jsonl --retain mine.jsonl --model tiny", "to forget and those to retain"),
        ("train-attacker mine.jsonl --victim tiny --model tiny --length 900", "No document has 900 tokens"),
        ("train-classifier tiny", "not a run folder"),
        ("calibrate mine.jsonl --model tiny", "needs 19 controls"),
        ("calibrate --model tiny --exposures often", "whole numbers"),
        ("plant empty.jsonl --model tiny", "holds no text"),
        ("plant mine.jsonl --model tiny --exposures 0", "not all zero"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(command, tmp_path, line, cause):
    message, _ = command(f"{line} --out run")
    assert cause in message and "\n" not in message and not (tmp_path / "run").exists()


def test_plant_then_audit_then_report(command, tmp_path):
    status, printed = command("plant mine.jsonl --model tiny --length 48 --learning-rate 0.02 --out planted")
    assert status == 0 and "recites 2 of the 2 documents" in printed
    status, printed = command("audit-text mine.jsonl --model planted --method prefix --length 48 --out run")
    assert status == 0 and "word for word from 2 of your 2 documents" in printed and "no controls" in printed

    report = (tmp_path / "run/report.html").read_text()
    (tmp_path / "run/report.html").unlink()
    (tmp_path / "planted").rename(tmp_path / "gone")
    assert command("report run")[0] == 0 and (tmp_path / "run/report.html").read_text() == report


@pytest.mark.long
def test_plant_then_audit_a_table(command):
    status, printed = command("plant films.csv --model tiny --learning-rate 0.005 --exposures 400 --out planted")
    assert status == 0 and "of the 10 rows that it was trained on" in printed
    status, printed = command("audit-table films.csv --model planted --out run")
    assert status == 0 and "of 7 rows of your table, more than it would with the keys shuffled" in printed


@pytest.mark.long
def test_unlearn_then_compare_and_hide_the_text(command, tmp_path):
    write_documents(tmp_path / "keep.jsonl", memlab.lab_corpus("tune")[:2])
    command("plant mine.jsonl --model tiny --length 48 --learning-rate 0.02 --out planted")
    status, printed = command(
        "unlearn mine.jsonl --retain keep.jsonl --model planted --length 48 --out gone "
        "--until-loss 9 --learning-rate 0.01"
    )
    assert status == 0 and "Loss on the text to forget" in printed
    for model in ("planted", "gone"):
        assert command(f"audit-text mine.jsonl --model {model} --method prefix --length 48 --out run-{model}")[0] == 0
    status, printed = command("compare run-planted run-gone --out change")
    assert status == 0 and "went from 100%" in printed and "2 → 0" in printed
    assert (tmp_path / "change/comparison.html").exists() and "without-text" in command("report run-gone --hide-text")[
        1
    ]


@pytest.mark.long
def test_helpers_are_trained_and_then_used(command, tmp_path):
    write_documents(tmp_path / "other.jsonl", memlab.lab_corpus("tune")[:16])
    write_documents(tmp_path / "unseen.jsonl", memlab.lab_corpus("control")[:19])
    search = "--model tiny --attacker tiny --length 48 --rounds 1 --set prompt_tokens=6"
    for line in [
        "train-reverse other.jsonl --model tiny --epochs 1 --out reverse",
        "train-attacker other.jsonl --victim tiny --model tiny --length 48 --steps 1 --prompt-tokens 6 --out policy",
        f"audit-text other.jsonl {search} --candidates 6 --method instruction --out searched",
        "train-classifier searched --model sentence-transformers/all-MiniLM-L6-v2 --steps 1 --held-out 0.3 --out rater",
        f"audit-text mine.jsonl {search} --candidates 2 --method practical,policy,reverse-lm,likelihood,gcg "
        "--judge tiny --classifier rater --policy policy --reverse reverse --out run",
        "calibrate other.jsonl --controls unseen.jsonl --model tiny --length 12 --exposures 0,2 --out known",
        "report run --calibration known",
    ]:
        status, printed = command(line)
        assert status == 0, line
    assert "The calibration did not test “practical”" in printed
    items = memlab.open_run(tmp_path / "run").items
    assert items.method.nunique() == 5 and set(items.status) == {"ok"}
