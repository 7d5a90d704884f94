"""What earlier releases stored must open, and resume to the weights that they would have reached.

Each folder under `released` holds rows, a run that the release stopped after its second step, and
the weights that it finished with. `released/write.py` wrote those of format 2.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.engine.parameters import ParameterStore
from snugfit.errors import InputError
from tests import tiny

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def copy_of(tmp_path):
    def copy(name):
        folder = shutil.copytree(RELEASED / name, tmp_path / name)
        for file in folder.rglob("run.json"):
            file.write_text(file.read_text().replace('"HERE', json.dumps(str(folder))[:-1]))
        return folder

    return copy


def test_a_stopped_run_of_format_1_predicts_and_resumes(copy_of):
    release = copy_of("format-1")
    out = release / "stopped"
    assert snugfit.load(out).predict(["w1 w2"])[0].label in tiny.LABELS
    assert snugfit.evaluate(out, release / "rows.jsonl").skipped == 1
    assert snugfit.train(release / "rows.jsonl", out=out).finished
    weights = map(tiny.weights, (out, release, RELEASED / "format-1/stopped"))
    assert tiny.update_error(*weights) < 1e-3


@pytest.mark.parametrize("job", ["classifier", "chat-lora", "recurrent"])
def test_a_stopped_run_of_format_2_predicts_and_resumes(copy_of, caplog, job):
    release = copy_of(f"format-2-{job}")
    out, start = release / "stopped", tiny.weights(release / "stopped")
    assert snugfit.evaluate(out, release / "rows.jsonl", device="cpu").rows == 24
    assert len(snugfit.load(out, device="cpu").predict(["w1 w2"])) == 1
    assert snugfit.train(out=out).finished and "corrects" not in caplog.text
    assert tiny.update_error(tiny.weights(out), tiny.weights(release), start) < 1e-3


@pytest.mark.parametrize("job", ["classifier", "chat-lora"])
def test_a_run_whose_rows_are_now_read_otherwise_resumes_with_a_notice(copy_of, caplog, job):
    out = copy_of(f"format-2-corrected-{job}") / "stopped"
    assert snugfit.train(out=out, time_limit="0.001s").step == 3
    assert snugfit.train(out=out).finished
    assert caplog.text.count("corrects how some of this run's rows are read") == 1
    rows = json.loads((out / "run.json").read_text())["rows"]
    assert rows["skipped"] == (4 if job == "classifier" else 0)


def test_the_other_weights_keep_their_optimizer_state_when_the_tokens_change(copy_of, monkeypatch):
    out, restored = copy_of("format-2-corrected-classifier") / "stopped", []
    (file,) = out.glob("snugfit-checkpoint/step-*/moments.bin")
    stored = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)
    stored = torch.cat([stored, stored.new_zeros(-len(stored) % 32)]).view(2, -1)
    load = ParameterStore.load_state

    def keep_a_copy(self, *given, **options):
        load(self, *given, **options)
        restored.append(self._state.read(slice(None)).clone())
        restored.append(max(part.span.stop for part in self.slices if part.active_rows is not None))

    monkeypatch.setattr(ParameterStore, "load_state", keep_a_copy)
    snugfit.train(out=out)
    moments, table_end = restored
    # Each weight starts at a multiple of 16.
    rest = (moments.shape[1] - table_end) // 16 * 16
    assert moments.shape != stored.shape and not moments[:, :table_end].any()
    assert torch.equal(moments[:, -rest:], stored[:, -rest:]) and moments[:, -rest:].any()


def test_a_released_run_still_refuses_other_data(copy_of):
    release = copy_of("format-2-chat-lora")
    rows = (release / "rows.jsonl").read_text().splitlines(keepends=True)
    (release / "rows.jsonl").write_text("".join(rows[1:]))
    with pytest.raises(InputError, match="data has changed"):
        snugfit.train(out=release / "stopped")
