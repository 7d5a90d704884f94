"""The hardware's limit for a workload: its necessary matrix operations at the best matrix rate."""

import functools
import multiprocessing
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import stock
from benchmarks.workloads import Workload
from snugfit.engine.devices import DTYPES, find_device

_SHAPES = ((512, 768, 3072), (2048, 768, 3072), (2048, 3072, 768))
# A GPU finishes the smaller products in less time than it takes to launch one and wait for it.
_GPU_SHAPES = ((8192, 8192, 8192),)


def matrix_rate() -> float:
    """Operations a second: the best of a few shapes, each over a third of a second."""
    return _gpu_rate() if find_device(None).separate_memory else _best_rate(_SHAPES)


@functools.cache
def _gpu_rate() -> float:
    """Measured in another process, so that this one holds no CUDA context beside the timed runs."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_best_rate, [_GPU_SHAPES])


def _best_rate(shapes: tuple[tuple[int, int, int], ...]) -> float:
    device = find_device(None)
    how, best = {"dtype": DTYPES[device.best_precision()], "device": device.torch}, 0.0
    for rows, inner, columns in shapes:
        left, right = torch.randn(rows, inner, **how), torch.randn(inner, columns, **how)
        out, began, count = left @ right, time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < 1 / 3:
            torch.mm(left, right, out=out)
            device.synchronize()
            count += 1
        best = max(best, 2 * rows * inner * columns * count / seconds)
    return best


def operations_a_token(workload: Workload, data: Path) -> float | None:
    """6 for each weight and token that the loss depends on, and attention's products.

    It is worked out only for training every weight of one stack of layers.
    """
    if workload.lora or workload.kind in ("seq2seq", "embed", "preference"):
        return None
    config = transformers.AutoConfig.from_pretrained(workload.model)
    rows = stock.read_rows(workload, data / workload.file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    features = stock.features(workload, rows, tokenizer, stock.labels_of(workload, rows))
    lengths = np.array([len(row["input_ids"]) for row in features], dtype=float)
    if workload.kind == "tag":
        read = np.array([sum(tag >= 0 for tag in row["labels"]) for row in features])
    else:
        read = {"masked": 0.15 * (lengths - 2), "causal": lengths - 1}.get(
            workload.kind, lengths**0
        )
    width, below = config.hidden_size, config.num_hidden_layers - 1
    head = width * config.vocab_size * (workload.kind in ("masked", "causal"))
    head += width**2 * (workload.kind in ("masked", "classify"))
    # The last layer needs every token's key and value, unless just one token looks at them.
    keyed = read if workload.kind == "classify" else lengths
    weights = width**2 * (12 * below * lengths + 2 * keyed + 10 * read) + head * read
    pairs = (below * lengths + read) * lengths / (2 if workload.kind == "causal" else 1)
    return float((6 * weights + 12 * width * pairs).sum() / lengths.sum())
