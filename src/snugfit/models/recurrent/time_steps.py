"""Rows laid out for a recurrence: every row's first token, then every second, with no padding."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from snugfit.engine.tensors import to_device


class TimeSteps:
    """A tick is one position, of all the rows that reach it. Rows come longest first.

    A trail is a state for each row to start from, followed by the state after each token.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.rows, self.tokens, self._device = len(lengths), int(lengths.sum()), device
        sizes = np.bincount(lengths)[:0:-1].cumsum()[::-1]
        self.sizes: list[int] = sizes.tolist()
        starts = np.cumsum(sizes) - sizes
        position = np.repeat(np.arange(len(sizes)), sizes)
        row = np.arange(self.tokens) - starts[position]
        self.source = (np.cumsum(lengths) - lengths)[row] + position
        """Where each token is when the rows lie end to end."""
        self.row, self.position = self.tensor(row), self.tensor(position)
        self.by_row = self.tensor(np.argsort(self.source))
        """The reverse of `source`."""
        self.mirrored = self.tensor(starts[lengths[row] - 1 - position] + row)
        """The token that is as far from its row's end as each one is from its start."""
        trail_starts = np.concatenate([[0], self.rows + starts])
        self.before = self.tensor(trail_starts[position] + row)
        """In a trail, the state that each token starts from."""
        self.last = self.tensor(trail_starts[lengths] + np.arange(self.rows))
        """In a trail, each row's last state."""

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return to_device(self._device, values)

    def trail(self, start: torch.Tensor) -> torch.Tensor:
        trail = start.new_empty(self.rows + self.tokens, start.shape[1])
        trail[: self.rows] = start
        return trail

    def __iter__(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each tick's tokens, and in a trail their states before and after."""
        earlier = 0
        for start, size in zip(itertools.accumulate([0, *self.sizes]), self.sizes, strict=False):
            after = slice(self.rows + start, self.rows + start + size)
            yield slice(start, start + size), slice(earlier, earlier + size), after
            earlier = after.start


class Lattice(NamedTuple):
    """What a chain's paths are scored by."""

    scores: torch.Tensor
    """[tokens, states], tick by tick."""
    transitions: torch.Tensor
    """[from, to]. One more state, the last, stands for both edges of a row."""
    steps: TimeSteps
