"""What is said when the budget does not hold."""

import numpy as np
import pytest

import snugfit
from snugfit.engine import host
from snugfit.errors import BudgetError
from snugfit.system.units import MIB
from snugfit.training.learner import Learner
from tests import oracle, tiny


@pytest.fixture
def ram(model_folder):
    # The first model imports much of transformers.
    model_folder()
    host.trim()
    return host.resident() + 200 * MIB


@pytest.fixture
def after_each_step(monkeypatch):
    def install(action):
        step = Learner.step
        monkeypatch.setattr(Learner, "step", lambda *given: (step(*given), action())[0])

    return install


def test_a_run_that_crosses_its_budget_for_a_moment_says_so_once(
    model_folder, after_each_step, monkeypatch, tmp_path, caplog, ram
):
    # As if no earlier test had taken more.
    mark = [0]
    monkeypatch.setattr(host, "lifetime_peak", lambda: mark[0])
    after_each_step(lambda: mark.insert(0, ram + 5 * MIB))
    run = snugfit.train(
        tiny.records(), model=model_folder(), out=tmp_path, ram=ram, **oracle.RECIPE
    )
    assert run.finished and caplog.text.count("crossed its budget") == 1

    mark[:] = [0]
    model = snugfit.load(tmp_path, ram=ram, device="cpu")
    mark[:] = [ram + 5 * MIB]
    model.predict(["w1"])
    assert caplog.text.count("crossed its budget") == 2


def test_a_row_is_not_blamed_for_memory_that_is_held_elsewhere(
    model_folder, after_each_step, tmp_path, caplog, ram
):
    held = []
    after_each_step(lambda: held.append(np.ones(300 * MIB, dtype=np.uint8)))
    with pytest.raises(BudgetError, match=r"With no row running.*more than was planned") as error:
        snugfit.train(tiny.records(), model=model_folder(), out=tmp_path, ram=ram, **oracle.RECIPE)
    assert "one row of length" not in str(error.value) and "crossed its budget" in caplog.text
