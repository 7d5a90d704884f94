import errno
import json
import os
import random
import re
import shutil
import signal
import sys
import time

import filelock
import pytest

import snugfit
from benchmarks.outside import SNUGFIT, logged_steps, measure
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.optimizer_state import OptimizerState
from snugfit.training.learner import Learner
from tests import tiny
from tests.sampling import exhaustive

RECIPE = ["--batch-size", 8, "--lr", 2e-4, "--valid-size", 6, "--valid-every", 4, "--device", "cpu"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def job(model_folder, write_csv):
    return [
        "train",
        write_csv(tiny.records()),
        "--model",
        model_folder(),
        *RECIPE,
        "--max-steps",
        9,
    ]


@pytest.fixture
def undisturbed(command, job, tmp_path):
    assert command(*job, "--out", tmp_path / "calm").status == 0
    return tmp_path / "calm"


def assert_same_run(found, expected):
    def log(folder):
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [line | {"seconds": 0, "ram_bytes": 0} for line in lines]

    assert tiny.same_bits(tiny.weights(found), tiny.weights(expected))
    assert log(found) == log(expected)
    assert not (found / "snugfit-checkpoint").exists()


def at_step(monkeypatch, number, action):
    step = Learner.step

    def hooked(learner, batch, lr, progress, position):
        if progress.step == number:
            monkeypatch.setattr(Learner, "step", step)
            action()
        return step(learner, batch, lr, progress, position)

    monkeypatch.setattr(Learner, "step", hooked)


def test_a_run_stopped_after_every_step_ends_with_the_same_bits(
    command, job, undisturbed, tmp_path
):
    out = tmp_path / "out"
    statuses = [command(*job, "--out", out, "--time-limit", "0s").status]
    assert snugfit.load(out).predict(["w1 w2"])[0].label in tiny.LABELS
    while statuses[-1] == 4:
        assert len(list(out.glob("snugfit-checkpoint/*/"))) == 1
        statuses.append(command("train", "--out", out, "--time-limit", "0s").status)
    assert statuses == [4] * 10 + [0]
    assert_same_run(out, undisturbed)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_with_4(command, job, undisturbed, monkeypatch, tmp_path, number):
    at_step(monkeypatch, 3, lambda: signal.raise_signal(number))
    stopped = command(*job, "--out", tmp_path / "out")
    assert stopped.status == 4 and "3 of 9 steps" in stopped.out
    assert "after step 3" in command(*job, "--out", tmp_path / "out").err
    assert_same_run(tmp_path / "out", undisturbed)


def test_ctrl_c_in_python_saves_and_then_interrupts(model_folder, monkeypatch, tmp_path, request):
    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        snugfit.train(tiny.records(), model=model_folder(), out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["step"] == 2
    assert snugfit.train(tiny.records(), out=tmp_path).finished


def test_a_run_resumes_in_another_budget(
    command, job, force_settings, monkeypatch, model_folder, tmp_path
):
    job += ["--dropout", 0, "--eps", 1e-5, "--precision", "fp32"]
    command(*job, "--out", tmp_path / "calm")
    command(*job, "--out", tmp_path / "out", "--time-limit", "0s")
    force_settings(tight := MemorySettings(32, 0, "disk"))
    monkeypatch.setattr(
        "snugfit.engine.footprint.Footprint.fits", lambda _, settings, *slack: settings == tight
    )
    resumed = command(*job, "--out", tmp_path / "out", "--ram", "90%")
    assert resumed.status == 0 and "optimizer state on disk" in resumed.err
    found, expected = (tiny.weights(tmp_path / name) for name in ("out", "calm"))
    assert tiny.update_error(found, expected, tiny.weights(model_folder())) < 1e-3


def test_a_changed_recipe_or_data_is_named_and_refused(command, job, write_csv, tmp_path):
    job += ["--out", tmp_path / "out"]
    command(*job, "--time-limit", "0s")
    before = (tmp_path / "out" / "run.json").read_bytes()
    changed = command(*job, "--weight-decay", 0.5)
    assert changed.status == 2 and "--weight-decay 0.5 (it was 0.1)" in changed.err
    write_csv(tiny.records(49))
    changed = command(*job)
    assert changed.status == 2 and "training data has changed" in changed.err
    assert (tmp_path / "out" / "run.json").read_bytes() == before
    assert command(*job, "--overwrite").status == 0


def test_a_finished_command_can_be_repeated(command, job, undisturbed):
    written = (undisturbed / "model.safetensors").stat().st_mtime_ns
    for again in (command(*job, "--out", undisturbed), command("train", "--out", undisturbed)):
        assert again.status == 0 and "already finished" in again.err
    assert (undisturbed / "model.safetensors").stat().st_mtime_ns == written


def test_two_runs_cannot_share_a_folder(command, job, tmp_path):
    with filelock.FileLock(tmp_path / "out" / ".snugfit.lock"):
        second = command(*job, "--out", tmp_path / "out", "--overwrite")
    assert second.status == 2 and "Another run" in second.err


def test_a_full_disk_leaves_the_last_checkpoint_whole(
    command, job, undisturbed, monkeypatch, tmp_path
):
    def no_room(store, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job += ["--out", tmp_path / "out", "--checkpoint-every", "0s"]
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda: patch.setattr(OptimizerState, "save", no_room))
        full = command(*job)
    assert full.status == 4 and "No space left" in full.err
    assert "after step 2" in command(*job).err
    assert_same_run(tmp_path / "out", undisturbed)


def test_a_damaged_checkpoint_is_named(command, job, tmp_path):
    command(*job, "--out", tmp_path / "out", "--time-limit", "0s")
    (moments,) = tmp_path.glob("out/*/*/moments.bin")
    os.truncate(moments, 100)
    resumed = command("train", "--out", tmp_path / "out")
    assert resumed.status == 2 and "moments.bin is cut short" in resumed.err


@posix_only
@pytest.mark.parametrize("streamed", [False, *exhaustive([True])], ids=["resident", "streamed"])
def test_kills_lose_nothing(job, model_folder, tmp_path, streamed):
    """Every other kill lands in a save. SNUGFIT_KILLS sets their number."""
    kills, draw = int(os.environ.get("SNUGFIT_KILLS", 2)), random.Random(0)
    stride, out = 4 if streamed else 20, tmp_path / "out"
    job = [*SNUGFIT, *job[:-1], steps := (stride + stride // 4) * kills]
    if streamed:
        job[job.index("--model") + 1] = model_folder(
            hidden_size=256, intermediate_size=4096, num_hidden_layers=3
        )
        least = re.search(
            r"works is --ram (\w+)", measure([*job, "--ram", "1MiB", "--out", out]).stderr
        )[1]
        job += ["--ram", least]
    # Both runs go on from one plan. Near the least budget, two new plans can differ.
    assert measure([*job, "--out", out, "--time-limit", "0s"]).status == 4
    measure([*job, "--out", shutil.copytree(out, tmp_path / "calm")]).checked()
    for turn in range(kills):
        goal = stride * turn + draw.randint(1, stride // 2)

        def kill(process, goal=goal, in_a_save=turn % 2 == 0):
            while (out / "metrics.jsonl").read_text().count('"tokens"') < goal:
                assert process.poll() is None
                time.sleep(0.001)
            while in_a_save and not any(out.glob("snugfit-checkpoint/draft/*")):
                assert process.poll() is None
                time.sleep(0.001)
            time.sleep(0 if in_a_save else draw.uniform(0, 0.03))
            process.kill()

        killed = measure([*job, "--out", out, "--checkpoint-every", "0.05s"], meanwhile=kill)
        assert killed.status == -signal.SIGKILL
    measure([*job, "--out", out]).checked()
    assert bool(json.loads((out / "run.json").read_text())["plan"]["offloaded"]["disk"]) == streamed
    assert [line["step"] for line in logged_steps(out)] == list(range(1, steps + 1))
    assert_same_run(out, tmp_path / "calm")
