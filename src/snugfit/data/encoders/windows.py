"""Splitting a sentence that exceeds the model's maximum length into overlapping windows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Windows:
    max_length: int
    before: int
    """`before` and `after` count the special tokens at each end. Every window repeats them."""
    after: int

    def over(
        self, ids: np.ndarray, positions: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        """Yield each window's ids, its words' positions in it, and those words' slice of the row.

        Windows overlap to give words context on both sides, but each word is predicted only once.
        """
        size, end = self.max_length - self.before - self.after, len(ids) - self.after
        if len(ids) <= self.max_length:
            yield ids, positions, slice(None)
            return
        margin, done = size // 8, 0
        while done < len(positions):
            start = positions[np.searchsorted(positions, positions[done] - margin)]
            stop = min(start + size, end)
            until = int(np.searchsorted(positions, stop if stop == end else stop - margin))
            window = np.concatenate([ids[: self.before], ids[start:stop], ids[end:]])
            yield window, positions[done:until] - start + self.before, slice(done, until)
            done = until
