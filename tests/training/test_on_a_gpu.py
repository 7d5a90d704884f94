"""Self-contained checks of the CUDA path: `pytest -m gpu`."""

import pytest
import torch

import snugfit
from snugfit.memory.pieces import Rung
from snugfit.units import MIB
from tests import oracle, tiny

pytestmark = pytest.mark.gpu
ON_GPU = oracle.RECIPE | {"device": "cuda"}


@pytest.mark.parametrize("rung", [Rung(4096), Rung(64, 0, "ram"), Rung(64, None, "disk")], ids=str)
@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2"])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 2e-3), ("fp16", 0.1), ("bf16", 0.4)])
def test_the_update_is_the_plain_loops(
    model_folder, force_rung, tmp_path, family, rung, precision, error
):
    force_rung(rung)
    rows, folder = tiny.records(40), model_folder(family)
    snugfit.train(rows, model=folder, out=tmp_path / "out", **ON_GPU | {"precision": precision})
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain")
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < error


def test_the_least_vram_holds(model_folder, tmp_path):
    model = model_folder(hidden_size=512, intermediate_size=8192, num_hidden_layers=4)
    rows = tiny.records(600, longest=200)
    options = {"model": model, "device": "cuda", "batch_size": 256, "max_steps": 3}
    least = snugfit.plan(rows, vram="100MiB", **options).min_vram_bytes
    torch.cuda.reset_peak_memory_stats()
    run = snugfit.train(rows, out=tmp_path, vram=least, **options)
    assert run.finished and run.peak_vram_bytes <= least
    assert torch.cuda.max_memory_reserved() <= least - 100 * MIB
