"""What earlier releases stored must open, and resume to the weights that they would have reached.

Each folder under `released` holds a job that a release stopped, with its inputs and the result that
the release finished it with. `released/write.py` wrote all but `format-1`.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.engine.optimizer_state import OptimizerState
from snugfit.errors import InputError
from tests import tiny
from tests.records.released.fingerprints import as_if_unmoved

RELEASED = Path(__file__).with_name("released")
NAMING_THE_FOLDER = ("**/run.json", "**/folds.json", "format-3-*/**/adapter_config.json")


@pytest.fixture
def copy_of(tmp_path):
    def copy(name):
        folder = shutil.copytree(RELEASED / name, tmp_path / name)
        for pattern in NAMING_THE_FOLDER:
            for file in tmp_path.glob(pattern):
                before = file.read_bytes()
                after = before.replace(b'"HERE', json.dumps(str(folder))[:-1].encode())
                # A checkpoint records each file's size, which the trailing spaces keep the same.
                file.write_bytes(after.rstrip(b" ").ljust(len(before)))
        return folder

    return copy


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_answers(found, expected):
    for answer, wanted in zip(json_lines(found), json_lines(expected), strict=True):
        assert answer.pop("scores") == pytest.approx(wanted.pop("scores"), abs=1e-5)
        assert answer == pytest.approx(wanted, abs=1e-5)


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


@pytest.mark.parametrize(
    "job", ["3-classifier", "3-chat-lora", "3-preference", "3-repeated-rows", "4-repeated-rows"]
)
def test_a_stopped_run_of_a_later_format_predicts_and_resumes(copy_of, caplog, job):
    """The preference run has trained, so it cannot go on without its reference.npz. The runs on
    repeated rows reach their weights only with the split that they had."""
    release = copy_of(f"format-{job}")
    out = release / "stopped"
    start = tiny.weights(release / "base" if "lora" in job else out)
    assert len(snugfit.load(out, device="cpu").predict(["w1 w2"])) == 1
    assert snugfit.train(out=out).finished and "corrects" not in caplog.text
    assert tiny.update_error(tiny.weights(out), tiny.weights(release), start) < 1e-3


@pytest.mark.parametrize("sample", ["folds-1", "folds-2"])
def test_a_stopped_cross_validation_keeps_its_first_fold_and_resumes(copy_of, sample):
    release = copy_of(sample)
    out, expected = release / "stopped", json.loads((release / "folds.json").read_text())
    run = snugfit.train(out=out)
    assert run.finished and run.scores == pytest.approx(expected["scores"], abs=1e-5)
    assert_same_answers(out / "out_of_fold.jsonl", release / "out_of_fold.jsonl")
    first = "stopped/fold-1/metrics.jsonl"
    assert (release / first).read_bytes() == (RELEASED / sample / first).read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="its fingerprint covers POSIX paths")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stopped_prediction_goes_on_after_its_last_row(copy_of, command, version):
    release = copy_of(f"predict-progress-{version}")
    out = release / "stopped/answers.jsonl"
    with as_if_unmoved(release):
        done = command(
            *("predict", release / "base", release / "rows.jsonl", "--keep", "text"),
            *("--precision", "fp32", "--device", "cpu", "--out", out),
        )
    assert done.status == 0 and "Resuming after row 11." in done.err
    assert_same_answers(out, release / "whole.jsonl")


@pytest.mark.parametrize("sample", ["export-1", "export-2"])
def test_an_export_is_known_by_its_list_of_files(copy_of, sample):
    release = copy_of(sample)
    with pytest.raises(InputError, match="holds an earlier export"):
        snugfit.export(release / "base", release / "exported")
    (release / "exported/notes.txt").write_text("Mine.")
    with pytest.raises(InputError, match="not an export's"):
        snugfit.export(release / "base", release / "exported", overwrite=True)


@pytest.mark.exhaustive
def test_an_export_is_replaced_by_one_whose_description_only_adds_keys(copy_of):
    release, name = copy_of("export-1"), "exported/snugfit-export.json"
    expected = json.loads((release / name).read_text()) | {"format_version": 2, "padding": "right"}
    assert json.loads((RELEASED / "export-2" / name).read_text()) == expected
    snugfit.export(release / "base", release / "exported", overwrite=True)
    about = json.loads((release / name).read_text())
    assert about.pop("run") and about == expected | {"format_version": 3}


@pytest.mark.parametrize(
    "job",
    ["2-corrected-classifier", "2-corrected-chat-lora", "3-corrected-pairs", "3-corrected-cuts"],
)
def test_a_run_whose_rows_are_now_read_otherwise_resumes_with_a_notice(copy_of, caplog, job):
    out = copy_of(f"format-{job}") / "stopped"
    assert snugfit.train(out=out, time_limit="0.001s").step == 3
    assert snugfit.train(out=out).finished
    assert caplog.text.count("corrects how some of this run's rows are read") == 1
    rows = json.loads((out / "run.json").read_text())["rows"]
    assert rows["skipped"] == (4 if "classifier" in job else 0)


def test_a_run_without_a_checkpoint_gets_its_models_query_length(copy_of, caplog):
    """The release did not save that setting, so a run with a checkpoint goes on without it."""
    out = copy_of("format-3-corrected-cuts") / "stopped"
    shutil.rmtree(next(out.glob("snugfit-checkpoint/step-*")))
    assert snugfit.train(out=out).finished and "corrects how" in caplog.text
    assert json.loads((out / "sentence_bert_config.json").read_text())["query_length"] == 6


def test_corrected_cuts_do_not_excuse_other_texts(copy_of):
    release = copy_of("format-3-corrected-cuts")
    rows = tiny.rows_for("embed", 24, longest=30)
    (release / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match="data has changed"):
        snugfit.train(out=release / "stopped")


def test_the_other_weights_keep_their_optimizer_state_when_the_tokens_change(copy_of, monkeypatch):
    out, restored = copy_of("format-2-corrected-classifier") / "stopped", []
    (file,) = out.glob("snugfit-checkpoint/step-*/moments.bin")
    stored = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)
    stored = torch.cat([stored, stored.new_zeros(-len(stored) % 32)]).view(2, -1)
    load = OptimizerState.load

    def keep_a_copy(self, *given, **options):
        load(self, *given, **options)
        restored.append(self.read(slice(0, self._layout.size)).clone())
        restored.append(
            max(part.span.stop for part in self._layout.slices if part.active_rows is not None)
        )

    monkeypatch.setattr(OptimizerState, "load", keep_a_copy)
    snugfit.train(out=out)
    moments, table_end = restored
    # Each weight starts at a multiple of 16.
    rest = (moments.shape[1] - table_end) // 16 * 16
    assert moments.shape != stored.shape and not moments[:, :table_end].any()
    assert torch.equal(moments[:, -rest:], stored[:, -rest:]) and moments[:, -rest:].any()


@pytest.mark.parametrize(("job", "first_row"), [("2-chat-lora", []), ("3-chat-lora", [1])])
def test_a_released_run_still_refuses_other_data(copy_of, job, first_row):
    release = copy_of(f"format-{job}")
    rows = (release / "rows.jsonl").read_text().splitlines(keepends=True)
    (release / "rows.jsonl").write_text("".join([rows[n] for n in first_row] + rows[1:]))
    with pytest.raises(InputError, match="data has changed"):
        snugfit.train(out=release / "stopped")
