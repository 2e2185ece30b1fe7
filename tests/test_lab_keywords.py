"""The lab's and the papers' functions refuse a misspelt keyword before they load anything slow."""

import subprocess
import sys

import pytest

PROBE = """
import sys, memlab, pytest

slips = {
    "plant": ("exposure", "exposures"),
    "unlearn": ("epocs", "epochs"),
    "train_reverse_model": ("epocs", "epochs"),
    "train_classifier": ("negative", "negatives"),
    "train_attacker": ("warmstart", "warm_start"),
    "MemorizationReward": ("alfha", "alpha"),
    "calibrate": ("atacker", "attacker"),
    "reproduce": ("dryrun", "dry_run"),
    "item_scores": ("run", "runs"),
    "improvements": ("our", "ours"),
    "similarities": ("score", "scores"),
    "score_by_round": ("methd", "method"),
    "prompt_patterns": ("longst", "longest"),
    "time_per_sample": ("runs", "run"),
    "budget_curve": ("target", "targets"),
}
for name, (typed, meant) in slips.items():
    with pytest.raises(memlab.MemlabError, match=f"no keyword '{typed}'. Did you mean '{meant}'"):
        getattr(memlab, name)(**{typed: 3})
    assert not {"torch", "transformers"} & set(sys.modules), name
"""


@pytest.mark.long
def test_a_misspelt_keyword_is_refused_with_the_nearest_name_before_torch_is_imported():
    done = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
