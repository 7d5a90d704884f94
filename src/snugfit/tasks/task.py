"""What the loop asks of any task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from snugfit.data.batches import SCORED_TOKENS, Batch, Rows
from snugfit.data.encoders.encoder import Example
from snugfit.memory.devices import sent_to
from snugfit.results import Prediction
from snugfit.tasks.review import Verdicts
from snugfit.units import MIB

Spell = Callable[[Sequence[int]], str]
TOKEN_BYTES = 96
"""In RAM for each token of a batch: its id, position, target and readings, and their copies."""
_SCORING_BYTES = 8 * MIB


class Scorer(Protocol):
    def add(self, readings: np.ndarray, batch: Batch) -> None: ...

    def scores(self) -> dict[str, float | None]: ...


class Task(ABC):
    metrics: Sequence[str]
    """The first is the default."""
    answer_keys: Sequence[str]
    """The fields of a Prediction that it writes out."""
    labels: Sequence[str] = ()

    @property
    def row_bytes(self) -> int:
        """The RAM that scoring one row's outputs takes for a moment, beside its tokens'."""
        return 1024

    @property
    def rows_at_once(self) -> int:
        """For scoring. With 20,000 labels, 512 rows of logits and their softmax take 300 MiB."""
        return max(1, min(512, _SCORING_BYTES // self.row_bytes))

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        """The RAM that scoring rows of these lengths takes, outside the network."""
        tokens = max(min(int(lengths.sum()), SCORED_TOKENS), int(lengths.max()))
        return self.row_bytes * min(len(lengths), self.rows_at_once) + TOKEN_BYTES * tokens

    def answer_bytes(self, readings: np.ndarray) -> int:
        """The RAM that one row's Prediction takes while it is made and written out."""
        return self.row_bytes

    def pose(self, batch: Batch, step: int | None) -> Batch:
        """Stored rows as the network gets them. This comes before any split into pieces.

        Without a `step` it is for scoring, and always the same.
        """
        return batch

    def ask(self, batch: Batch) -> Batch:
        """As `pose`, for rows that have no targets."""
        return self.pose(batch, None)

    def posed_lengths(self, lengths: np.ndarray) -> np.ndarray:
        return lengths

    def output_counts(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch.ids), dtype=np.int64)

    def probe(self, rows: Rows) -> Batch:
        """Made-up rows as a posed batch, as costly as any of their lengths."""
        return Batch(rows, targets=[np.zeros(1, dtype=np.int64)] * len(rows))

    def count(self, batch: Batch) -> float:
        """What the batch's summed loss is divided by."""
        return float(self.output_counts(batch).sum())

    @abstractmethod
    def backward(self, outputs: Any, batch: Batch, scale: float) -> torch.Tensor:
        """Add `scale` times the gradient of the summed loss to the weights', and return the sum."""

    def read(self, outputs: Any, batch: Batch) -> torch.Tensor:
        """What scores and answers are made from: a few numbers for each output."""
        return outputs

    def average(self, readings: Sequence[np.ndarray]) -> np.ndarray:
        """What several models read of the same rows, as if it were one's."""
        raise NotImplementedError

    def verdicts(self, readings: np.ndarray, batch: Batch) -> Verdicts | None:
        """For the report, in the order of the rows."""
        return None

    @abstractmethod
    def scorer(self) -> Scorer: ...

    @abstractmethod
    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction: ...


class TokenTask(Task):
    """One whose outputs are at a row's places."""

    def output_counts(self, batch: Batch) -> np.ndarray:
        return np.array([len(places) for places in batch.places])

    def probe(self, rows: Rows) -> Batch:
        places = [np.arange(len(row)) for row in rows]
        return Batch(rows, places=places, targets=[np.zeros_like(row) for row in places])


def joined(rows: Rows, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return sent_to(device, np.concatenate(rows), dtype)


def sent_back(loss: torch.Tensor, scale: float) -> torch.Tensor:
    (loss * scale).backward()
    return loss.detach()
