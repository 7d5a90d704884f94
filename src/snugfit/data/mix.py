"""Dealing out rows among several sources by their shares, for `--mix`."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np


def apportion(rows: int, shares: Sequence[Fraction]) -> list[int]:
    """Each source's part of `rows`. No part shrinks as `rows` grows."""
    parts = []
    for number, share in enumerate(shares):
        parts.append(math.floor(rows * share / sum(shares[number:]) + Fraction(1, 2)))
        rows -= parts[-1]
    return parts


def sample_sizes(rows: int, shares: Sequence[Fraction], sizes: Sequence[int]) -> list[int]:
    """As `apportion`, but what a small source cannot give comes from the others."""
    taken = [0] * len(sizes)
    while (left := rows - sum(taken)) and (
        unspent := [n for n, size in enumerate(sizes) if taken[n] < size]
    ):
        for n, part in zip(unspent, apportion(left, [shares[n] for n in unspent]), strict=True):
            taken[n] = min(taken[n] + part, sizes[n])
    return taken


class Cycle:
    """A source's rows without end, shuffled anew for each pass."""

    def __init__(self, rows: np.ndarray, seed: Sequence[int]) -> None:
        self.rows, self._seed = rows, seed
        self._pass, self._shuffled = -1, rows

    def between(self, start: int, stop: int) -> np.ndarray:
        parts = [self.rows[:0]]
        while start < stop:
            number, offset = divmod(start, len(self.rows))
            if number != self._pass:
                random = np.random.default_rng([*self._seed, number])
                self._pass, self._shuffled = number, random.permutation(self.rows)
            parts.append(self._shuffled[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)
