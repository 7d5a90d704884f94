"""What earlier releases stored must open, and resume to the weights that they would have reached.

Each folder under `released` holds rows, a run that the release stopped after its second step, and
the weights that it finished with.
"""

import shutil
from pathlib import Path

import pytest

import snugfit
from tests import tiny


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.name
)
def test_a_stopped_run_predicts_and_resumes(release, tmp_path):
    out = shutil.copytree(release / "stopped", tmp_path / "out")
    assert snugfit.load(out).predict(["w1 w2"])[0].label in tiny.LABELS
    assert snugfit.evaluate(out, release / "rows.jsonl").skipped == 1
    assert snugfit.train(release / "rows.jsonl", out=out).finished
    weights = map(tiny.weights, (out, release, release / "stopped"))
    assert tiny.update_error(*weights) < 1e-3
