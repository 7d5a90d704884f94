"""A sentence that is longer than a model reads, as overlapping windows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Windows:
    max_length: int
    before: int
    """With `after`, how many special tokens stand at a row's ends. Each window has them too."""
    after: int

    def over(
        self, ids: np.ndarray, positions: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        """Each window's ids, its places, and which words those are. Every word is in just one.

        Windows overlap, so that a word has some of its context to either side.
        """
        room, end = self.max_length - self.before - self.after, len(ids) - self.after
        if len(ids) <= self.max_length:
            yield ids, positions, slice(None)
            return
        margin, done = room // 8, 0
        while done < len(positions):
            start = positions[np.searchsorted(positions, positions[done] - margin)]
            stop = min(start + room, end)
            until = int(np.searchsorted(positions, stop if stop == end else stop - margin))
            own = np.concatenate([ids[: self.before], ids[start:stop], ids[end:]])
            yield own, positions[done:until] - start + self.before, slice(done, until)
            done = until
