"""The trial that decides which kernel attends to packed rows: `pytest -m gpu`."""

import pytest
import torch

from snugfit.engine.devices import find_device
from snugfit.models.huggingface.packed.varlen import AttentionKind, find_kernel
from snugfit.system import internals

pytestmark = pytest.mark.gpu
ENCODER, GROUPED = AttentionKind(4, 4, 16), AttentionKind(4, 2, 16, causal=True)
CROSS = ENCODER._replace(cross=True)


def kernel_for(kind, dtype=torch.float16, *, dropout=False):
    return find_kernel.__wrapped__(
        find_device("cuda").torch, dtype, frozenset([kind]), dropout=dropout
    )


@pytest.mark.parametrize("kind", [ENCODER, GROUPED, CROSS], ids=str)
def test_ampere_takes_flash_attention_and_turing_the_efficient_kernel(kind):
    has_flash = torch.cuda.get_device_capability() >= (8, 0)
    assert kernel_for(kind) == ("flash" if has_flash else "efficient")
    assert kernel_for(kind, torch.float32) == "efficient"


@pytest.mark.parametrize(
    ("kind", "dropout"),
    [(ENCODER, True), (GROUPED._replace(window=9), False), (ENCODER._replace(window=9), True)],
    ids=str,
)
def test_only_ampere_has_a_kernel_for_dropout_and_windows(simulator, kind, dropout):
    """The simulator has the efficient kernel's two faults, and the trial must find them."""
    expected = "flash" if simulator.architecture == "ampere" else None
    assert kernel_for(kind, dropout=dropout) == expected


@pytest.mark.parametrize("fault", ["ignores causality", "is missing", "never drops"])
def test_a_kernel_that_is_wrong_on_ampere_or_turing_is_not_used(monkeypatch, fault):
    def planted(kernel, dropout_at):
        def faulty(*arguments, **options):
            arguments = list(arguments)
            if fault == "is missing":
                raise AttributeError
            place, value = (dropout_at, 0.0) if fault == "never drops" else (dropout_at + 1, False)
            arguments[place] = value
            return kernel(*arguments, **options)

        return faulty

    monkeypatch.setattr(internals, "flash_attention", planted(internals.flash_attention, 7))
    monkeypatch.setattr(internals, "efficient_attention", planted(internals.efficient_attention, 8))
    assert kernel_for(GROUPED, dropout=fault == "never drops") is None


def test_the_trial_leaves_the_random_state_as_it_was():
    before = torch.cuda.get_rng_state(), torch.get_rng_state()
    kernel_for(ENCODER, dropout=True)
    assert all(map(torch.equal, before, (torch.cuda.get_rng_state(), torch.get_rng_state())))
