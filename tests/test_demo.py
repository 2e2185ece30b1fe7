import pytest
from conftest import MEMLAB, run_memlab

import memlab


@pytest.mark.first
@pytest.mark.long
def test_the_demo_opens_with_a_real_finding_and_then_tells_planted_documents_from_controls(tmp_path):
    demo = run_memlab("demo", "--out", tmp_path, program=MEMLAB)
    assert demo.returncode == 0 and demo.stdout.index("licence/report.html") < demo.stdout.index("Reduced budget")
    licence, run = memlab.open_run(tmp_path / "licence"), memlab.open_run(tmp_path)
    assert licence.verdict.label == "extracted" and 0.35 < licence.items.share.item() < 0.45
    attack = run.summary["methods"]["instruction"]
    assert attack["gap"]["value"] >= 0.3 and attack["gap"]["low"] > 0
    assert "extracted" not in set(run.items[run.items.group == "control"].verdict)
    assert (
        f"“{run.summary['comparison']['best']}” told targets from controls best"
        in (tmp_path / "report.html").read_text()
    )
