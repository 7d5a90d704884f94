"""Buffering rows in a temporary file, so that they can be counted or read again."""

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from snugfit.data.row import Row
from snugfit.system.disk import cache_folder, writing_to

T = TypeVar("T")


class Spool(Generic[T]):
    def __init__(self, rows: Iterable[T]) -> None:
        self.rows = 0
        with writing_to(folder := cache_folder()):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for row in rows:
                pickle.dump(row, self._file)
                self.rows += 1
            self._file.flush()

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        for _ in range(self.rows):
            yield pickle.load(self._file)


def sample_of(rows: Iterator[Row], size: int, seed: int) -> Iterator[Row]:
    """A uniform sample in the input's order."""
    spool = Spool(rows)
    chosen = np.arange(spool.rows) < size
    np.random.default_rng(seed).shuffle(chosen)
    yield from itertools.compress(spool, chosen)
