import os
import random

import pytest

import snugfit
from benchmarks.outside import logged_steps
from snugfit.engine import host
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.huggingface.saver import TransformerSaver
from snugfit.training import run as training_run
from snugfit.training import setup
from snugfit.training.learner import Learner
from snugfit.training.signals import StopRequest
from tests import faults, oracle, tiny

TWO_STEPS = oracle.RECIPE | {"max_steps": 2, "warmup": 0, "batch_size": 4, "valid_size": 3}


@pytest.fixture
def train(model_folder, tmp_path):
    def run(**options):
        given = TWO_STEPS | {"overwrite": True} | options
        return snugfit.train(tiny.records(24), model=model_folder(), out=tmp_path / "out", **given)

    return run


@pytest.mark.parametrize("place", ["device", "disk"])
def test_any_operation_may_run_out_of_memory(
    train, model_folder, force_settings, monkeypatch, place
):
    """A sample of the run's operations. SNUGFIT_EVERY_FAULT=1 takes each one in turn."""
    force_settings(MemorySettings(2048, optimizer_state=place))
    follow, measure, demands = training_run._run_to_the_end, setup.training_needs, []

    def measure_once(*arguments):
        demands[:] = demands or [measure(*arguments)]
        return demands[0]

    monkeypatch.setattr(setup, "training_needs", measure_once)

    def disturbed(fault):
        def follow_with_fault(*arguments):
            with fault:
                return follow(*arguments)

        monkeypatch.setattr(training_run, "_run_to_the_end", follow_with_fault)
        return train(checkpoint_every="0s")

    expected = tiny.weights((undisturbed := disturbed(count := faults.FailingOperation())).out)
    expected = {name: value.clone() for name, value in expected.items()}
    numbers = range(count.seen)
    if not os.environ.get("SNUGFIT_EVERY_FAULT"):
        numbers = random.Random(place).sample(numbers, 27)
    for turn, number in enumerate(numbers):
        run = disturbed(faults.FailingOperation(number, spelling=turn))
        error = tiny.update_error(tiny.weights(run.out), expected, tiny.weights(model_folder()))
        assert (run.recoveries, run.step) == (1, 2), number
        assert error < 1e-3, number
        assert run.scores == pytest.approx(undisturbed.scores, rel=1e-4), number


@pytest.mark.parametrize("spelling", faults.SPELLINGS, ids=lambda spelling: spelling[1][:24])
def test_saving_may_run_out_of_memory_half_way(train, monkeypatch, spelling):
    expected = {name: value.clone() for name, value in tiny.weights(train().out).items()}
    save, calls = TransformerSaver.save, []

    def save_every_other_time(saver, folder):
        calls.append(folder)
        if len(calls) % 2:
            (folder / "model.safetensors").write_bytes(b"half")
            raise spelling[0](spelling[1])
        save(saver, folder)

    monkeypatch.setattr(TransformerSaver, "save", save_every_other_time)
    run = train(checkpoint_every="0s")
    assert run.recoveries == 3
    assert tiny.same_bits(tiny.weights(run.out), expected)


def test_micro_batches_shrink_and_grow_back(train, monkeypatch):
    call, failures = TransformerNetwork.prepare, [MemoryError()] * 2

    def failing(network, rows, **how):
        if len(rows.ids) > 4 and failures:
            raise failures.pop()
        return call(network, rows, **how)

    monkeypatch.setattr(TransformerNetwork, "prepare", failing)
    run = train(batch_size=21, max_steps=24)
    micro_batches = [line["pieces"] for line in logged_steps(run.out)]
    assert run.recoveries == 2
    assert (
        micro_batches[0] >= 4
        and micro_batches[-1] == 1
        and micro_batches == sorted(micro_batches, reverse=True)
    )


def test_a_run_waits_while_another_program_holds_the_memory(
    train, model_folder, monkeypatch, caplog
):
    expected = {name: value.clone() for name, value in tiny.weights(train().out).items()}
    plenty, step, pauses = host.available, Learner.step, []

    def crowded_second_step(learner, batch, lr, progress, position):
        if progress.step == 1:
            monkeypatch.setattr(host, "available", lambda: 0)
            learner.runner.monitor.refresh()
        return step(learner, batch, lr, progress, position)

    def pause(stop, seconds):
        pauses.append(seconds)
        if len(pauses) == 3:
            monkeypatch.setattr(host, "available", plenty)

    monkeypatch.setattr(Learner, "step", crowded_second_step)
    monkeypatch.setattr(StopRequest, "sleep", pause)
    run = train()
    assert len(pauses) == 3 and "Waiting" in caplog.text
    assert tiny.update_error(tiny.weights(run.out), expected, tiny.weights(model_folder())) < 1e-3


def test_running_out_of_memory_that_nothing_cures_saves_the_run(train, monkeypatch, tmp_path):
    step = Learner.step

    def hopeless_second_step(learner, batch, lr, progress, position):
        if progress.step == 1:
            learner.runner.budget.ram.limit = 1
            learner.runner.monitor.refresh()
        return step(learner, batch, lr, progress, position)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", hopeless_second_step)
        with pytest.raises(snugfit.BudgetError, match="nothing left to shrink"):
            train()
    assert len(list(tmp_path.glob("out/*/step-0000000001-*"))) == 1
    assert train(overwrite=None).finished


def test_other_errors_are_not_taken_for_running_out_of_memory(train, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("shapes cannot be multiplied")

    monkeypatch.setattr("snugfit.engine.optimizer.Optimizer.gradient_squares", broken)
    with pytest.raises(RuntimeError, match="shapes"):
        train()


@pytest.mark.parametrize("lr", [1e20, 1e39])
def test_numbers_that_are_not_finite_are_never_saved(train, tmp_path, lr):
    with pytest.raises(snugfit.DivergedError, match="lower --lr"):
        train(lr=lr, max_steps=6, checkpoint_every="0s")
    saved = list(tmp_path.glob("out/**/model.safetensors"))
    assert saved
    for file in saved:
        assert all(value.isfinite().all() for value in tiny.weights(file.parent).values())
    assert "NaN" not in (tmp_path / "out" / "metrics.jsonl").read_text()
