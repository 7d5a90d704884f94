import pytest
import torch
import transformers

import snugfit
from snugfit.config.recipe import Recipe
from snugfit.engine.devices import Cpu
from snugfit.training.schedule import learning_rate
from tests import oracle, tiny
from tests.oracle import SETTINGS


@pytest.mark.parametrize(
    ("family", "settings"),
    [(family, "small micro-batches") for family in tiny.FAMILIES]
    + [
        (family, settings)
        for family in ("bert", "gpt2")
        for settings in SETTINGS
        if settings != "small micro-batches"
    ],
)
def test_saved_weights_equal_the_plain_loops(
    model_folder, force_settings, monkeypatch, tmp_path, family, settings
):
    monkeypatch.setattr(Cpu, "slice_numel", 1000)
    force_settings(SETTINGS[settings])
    # Qwen2's tokenizer takes four tokens for a word, and the oracle cuts no row.
    rows, folder = tiny.records(40, longest=30 if family == "qwen2" else 40), model_folder(family)
    snugfit.train(rows, model=folder, out=tmp_path / "out", **oracle.RECIPE)
    found, start = tiny.weights(tmp_path / "out"), tiny.weights(folder)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain")
    assert tiny.update_error(found, expected, start) < 1e-3

    table = next(name for name, value in start.items() if value.shape[0] == 200 and value.ndim == 2)
    unused = (weights[table][120:].double() for weights in (found, expected, start))
    ours, theirs, before = unused
    assert torch.allclose(ours, theirs, rtol=1e-6, atol=0)
    assert not torch.allclose(ours, before, rtol=1e-4, atol=0)


def test_fp16_redoes_a_step_that_overflows(model_folder, monkeypatch, tmp_path):
    monkeypatch.setattr("snugfit.training.learner._FIRST_LOSS_SCALE", 2.0**24)
    rows, folder = tiny.records(40), model_folder()
    snugfit.train(rows, model=folder, out=tmp_path / "out", **oracle.RECIPE | {"precision": "fp16"})
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain")
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 0.1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("linear", "linear"), ("cosine", "cosine"), ("constant", "constant_with_warmup")],
)
def test_schedules_agree_with_transformers(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    stock = transformers.get_scheduler(theirs, optimizer, 7, 100)
    for step in range(100):
        rate = learning_rate(Recipe(lr=0.5, schedule=ours, warmup=0.07), step, 100)
        assert rate == pytest.approx(stock.get_last_lr()[0])
        optimizer.step()
        stock.step()


def test_one_cycle_rises_from_a_25th_and_plateau_halves():
    rates = [
        learning_rate(Recipe(lr=1, schedule="one-cycle", warmup=0.3), n, 100) for n in range(100)
    ]
    assert (rates[0], rates[30]) == pytest.approx((1 / 25, 1))
    assert rates[:31] == sorted(rates[:31]) and rates[30:] == sorted(rates[30:], reverse=True)
    assert learning_rate(Recipe(lr=1, schedule="plateau"), 50, 100, halvings=2) == 0.25
