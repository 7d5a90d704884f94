"""The RAM that a task takes outside the model to score rows and answer them, for the planner."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snugfit.data.batch import EVAL_BATCH_TOKENS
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
    decoded_bytes: Callable[[np.ndarray], int] | None = None
    """What a row's Prediction takes, if that depends on the row's predictions."""

    @property
    def _row_bytes(self) -> int:
        return _LEAST_ROW_BYTES + self.output_bytes

    @property
    def rows_at_once(self) -> int:
        """With 20,000 labels, 512 rows of logits and their softmax would take 300 MiB."""
        return max(1, min(512, _BATCH_BYTES // self._row_bytes))

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        tokens = max(min(int(lengths.sum()), EVAL_BATCH_TOKENS), int(lengths.max()))
        batch = self._row_bytes * min(len(lengths), self.rows_at_once) + TOKEN_BYTES * tokens
        return batch + self.scorer_bytes(lengths)

    def answer_bytes(self, predictions: np.ndarray) -> int:
        """What one row's Prediction takes while it is made and written out."""
        return self.decoded_bytes(predictions) if self.decoded_bytes else self._row_bytes
