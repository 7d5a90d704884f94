"""The RAM that a task takes outside the model to score rows and answer them, for the planner."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snugfit.data.batch import EVAL_BATCH_TOKENS, eval_batches
from snugfit.data.splits import Split
from snugfit.system.units import MIB

TOKEN_BYTES = 96
"""The RAM for each token of a batch: its id, position, target and predictions, and their copies."""
_LEAST_ROW_BYTES = 1024
_BATCH_BYTES = 8 * MIB


@dataclass(frozen=True, kw_only=True)
class ScoringMemory:
    output_bytes: int = 0
    """What a row's outputs take for a moment, if they are more than a few numbers."""
    scorer_bytes: Callable[[np.ndarray], int] = lambda lengths: 0
    """What the scorer and the review gather over rows of these lengths."""
    field_bytes: int = 12
    """For each number in the fields of a batch's rows, which grow with their texts."""
    text_bytes: Callable[[np.ndarray], int] = lambda field_sizes: 0
    """What the scorer takes for the texts of rows whose fields hold so many numbers."""
    decoded_bytes: Callable[[np.ndarray], int] | None = None
    """What a row's Prediction takes, if that depends on the row's predictions."""

    @property
    def _row_bytes(self) -> int:
        return _LEAST_ROW_BYTES + self.output_bytes

    @property
    def rows_at_once(self) -> int:
        """With 20,000 labels, 512 rows of logits and their softmax would take 300 MiB."""
        return max(1, min(512, _BATCH_BYTES // self._row_bytes))

    @property
    def batch_bytes(self) -> int:
        """What the rows of a full batch take, without their tokens."""
        return self._row_bytes * self.rows_at_once

    def scoring_bytes(self, split: Split) -> int:
        lengths, sizes = split.lengths, split.field_sizes
        tokens = max(min(int(lengths.sum()), EVAL_BATCH_TOKENS), int(lengths.max()))
        batches = eval_batches(lengths, sizes, self.rows_at_once)
        rows = max(
            self._row_bytes * min(len(lengths), self.rows_at_once),
            self.field_bytes * max(int(sizes[batch].sum()) for batch in batches),
        )
        return rows + TOKEN_BYTES * tokens + self.scorer_bytes(lengths) + self.text_bytes(sizes)

    def answer_bytes(self, predictions: np.ndarray) -> int:
        """What one row's Prediction takes while it is made and written out."""
        return self.decoded_bytes(predictions) if self.decoded_bytes else self._row_bytes
