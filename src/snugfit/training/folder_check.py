"""A run's last act: opening its folder as a user would, and comparing the model's outputs.

The trained model is gone by then, since the budget has no room for both. What it gave for a few
rows is kept as a sketch of some hundred numbers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.engine.budget import Budget
from snugfit.errors import FolderError, InputError
from snugfit.inference.loader import explaining_oom
from snugfit.models.head import Head
from snugfit.models.lm_head import ChunkedLogits
from snugfit.models.network import EpochPosition, FastPaths, Network
from snugfit.models.registry import open_model
from snugfit.training.job import Job

_ROWS, _ROWS_TO_CHOOSE_FROM, _LM_TOKENS = 3, 32, 4
_MOST_TOKENS, _SKETCH_SIZE = 64, 256
# Both models run in fp32. Streamed matrices are multiplied by tiles, which rounds differently.
_TOLERANCE, _MERGED_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-3, 1e-4, 1e-5
_SHARE_OF_ADAPTER = 0.1
"""How much of what an adapter does to the outputs its merge may lose to rounding."""


def rows_to_compare(job: Job, *, cuts: bool) -> list[Batch]:
    """A few of the shortest among the first training rows, each as a batch of its own.

    With `cuts` only a long row's start is taken, since the plan may have no room for it whole.
    """
    first = job.train.lengths[:_ROWS_TO_CHOOSE_FROM]
    batch = job.task.with_targets(job.train.batch(first.argsort(kind="stable")[::2][:_ROWS]), None)
    with_outputs = np.flatnonzero(job.task.output_counts(batch))
    rows = [batch.take(with_outputs[n : n + 1]) for n in range(min(_ROWS, len(with_outputs)))]
    return [
        job.task.dummy_batch([row.ids[0][:_MOST_TOKENS]])
        if cuts and row.lengths[0] > _MOST_TOKENS
        else row
        for row in rows
    ]


@torch.no_grad()
def sketch_of_outputs(network: Network, head: Head, rows: list[Batch]) -> list[float]:
    """Sums of the outputs with fixed random signs. Sketches are as far apart as the outputs are."""
    network.module.eval()
    parts = [np.zeros(0, dtype=np.float32)]
    with network.weights.in_fp32(), network.running():
        for row in rows:
            network.begin_batch(row, EpochPosition())
            parts += [part.flatten().cpu().numpy() for part in _tensors(network(row), head)]
    values = np.concatenate(parts)
    values = np.pad(values, (0, -len(values) % _SKETCH_SIZE))
    values *= np.random.default_rng(0).choice(np.array([-1, 1], dtype=np.int8), len(values))
    return values.reshape(-1, _SKETCH_SIZE).sum(0, dtype=np.float64).tolist()


def _tensors(outputs: Any, head: Head) -> list[torch.Tensor]:
    if isinstance(outputs, tuple):
        return [part for part in outputs if isinstance(part, torch.Tensor)]
    if not head.is_lm:
        return [outputs]
    if isinstance(outputs, ChunkedLogits):
        chunks = outputs.head.logits(outputs.hidden[-_LM_TOKENS:])
        logits = torch.cat([chunk.clone() for _, chunk in chunks])
    else:
        logits = outputs[-_LM_TOKENS:]
    # A token that the model may not write has -inf. A constant in all the logits changes nothing.
    logits = logits.nan_to_num(nan=torch.nan, neginf=0.0)
    return [logits - logits.mean(1, keepdim=True)]


@dataclass(frozen=True, kw_only=True)
class FolderCheck:
    """What a folder must hold and give. It refers to no weights."""

    head: Head
    tokenizer: Tokenizer
    fixed_files: list[str]
    fast_paths: FastPaths
    rows: list[Batch]
    expected: list[float]
    """Empty if the kept weights are from before a resume, and their sketch is not known."""
    without_adapter: list[float] | None
    """For a merged model."""

    def run(self, folder: Path, budget: Budget) -> None:
        """Raises FolderError, or BudgetError if there is no room to find out."""
        try:
            with explaining_oom("loading it"):
                network = self._load(folder, budget)
                found = np.array(sketch_of_outputs(network, self.head, self.rows))
        except InputError as error:
            raise FolderError(folder, f"it does not load: {error}") from error
        expected = np.array(self.expected or found)
        off, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
        allowed = _TOLERANCE * size
        if self.without_adapter is not None and self.expected:
            by_adapter = np.linalg.norm(expected - self.without_adapter)
            allowed = _MERGED_TOLERANCE * size + _SHARE_OF_ADAPTER * by_adapter
        # Written this way round so that NaN fails.
        if not off <= allowed + _ABSOLUTE_TOLERANCE:
            difference = f"{off / (size or 1):.2%}"
            raise FolderError(folder, f"its outputs are {difference} off the trained model's")

    def _load(self, folder: Path, budget: Budget) -> Network:
        if missing := [name for name in self.fixed_files if not (folder / name).exists()]:
            raise InputError(f"{missing[0]} is missing")
        base = open_model(str(folder.resolve()))
        head = base.saved_head
        if not head or (head.type, head.labels) != (self.head.type, self.head.labels):
            raise InputError("it has another head or other labels than the trained model")
        spec = base.spec(head, self.tokenizer, None).with_files()
        how = budget.device.torch, torch.float32, self.fast_paths
        # Every matrix stays in its file, which takes less memory than any plan for training.
        matrices = spec.build_without_weights(*how).weights.offloadable()
        spec = spec.with_places({matrix.name: "disk" for matrix in matrices}, half_copies=False)
        budget.require(spec.loading_bytes(0), "Loading it")
        return spec.build(*how)
