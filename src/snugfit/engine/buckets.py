"""Rounding a micro-batch's sizes up, so that its shapes recur and a CUDA graph can replay it."""

from typing import NamedTuple

import numpy as np

_TOKENS_STEP, _ROWS_STEP = 64, 16
# Where attention pads the rows, each one costs as much as the longest.
_PADDED_ROWS_STEP, _WIDTH_STEP = 4, 32
MOST_PADDING = 4
"""There, a bucket has at most this many places for each of its tokens."""
_OUTPUT_PARTS = 4


def round_up(size: int, least_step: int = _TOKENS_STEP) -> int:
    """To one of eight sizes between two powers of two, so that under an eighth is added."""
    step = max(least_step, 2 ** ((size - 1).bit_length() - 4))
    return int(-(-size // step) * step)


class Bucket(NamedTuple):
    """Every size in a padded micro-batch follows from these."""

    tokens: int
    rows: int
    longest: int
    """No row is longer."""

    @classmethod
    def of(cls, lengths: np.ndarray, longest_in_job: int) -> "Bucket":
        """For a variable-length attention kernel, which spends next to nothing on empty rows."""
        return cls._with_rows_for_padding(
            lengths, max(longest_in_job, lengths.max()), _ROWS_STEP, 1
        )

    @classmethod
    def of_padded(cls, lengths: np.ndarray, longest_in_job: int) -> "Bucket | None":
        """For attention that pads every row to `longest`. None if that would waste too much."""
        longest = int(lengths.max())
        width = min(round_up(longest, _WIDTH_STEP), max(longest_in_job, longest))
        bucket = cls._with_rows_for_padding(lengths, width, _PADDED_ROWS_STEP, 0)
        return bucket if bucket.rows * bucket.longest <= MOST_PADDING * bucket.tokens else None

    @classmethod
    def _with_rows_for_padding(
        cls, lengths: np.ndarray, longest: int, rows_step: int, least_dummies: int
    ) -> "Bucket":
        """Attention needs every token to be in a row."""
        tokens = round_up(int(lengths.sum()))
        longest = min(int(longest), tokens)
        dummies = max(least_dummies, -(-(tokens - int(lengths.sum())) // longest))
        return cls(tokens, round_up(len(lengths) + dummies, rows_step), longest)

    def dummy_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Of the rows that fill the bucket up. Most of them are empty."""
        starts = self.longest * np.arange(self.rows - len(lengths))
        return (self.tokens - lengths.sum() - starts).clip(0, self.longest)

    def outputs(self, count: int) -> int:
        """For a head that reads only `count` of the tokens: a whole number of quarters of them."""
        part = self.tokens // _OUTPUT_PARTS
        return -(-count // part) * part
