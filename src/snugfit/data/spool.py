"""Buffering rows in a temporary file, so that they can be counted or read again."""

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Generic, TypeVar

import numpy as np

from snugfit.data.mix import sample_sizes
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


def sample_of(
    rows: Iterator[Row], size: int, seed: int, shares: Sequence[Fraction]
) -> Iterator[Row]:
    """A uniform sample in the input's order. With `shares`, each source gives its share of it."""
    shares = shares or [Fraction(1)]
    sizes = [0] * len(shares)

    def counted(row: Row) -> Row:
        sizes[row.mix_source] += 1
        return row

    spool, random = Spool(map(counted, rows)), np.random.default_rng(seed)
    parts = [
        np.arange(n) < k for n, k in zip(sizes, sample_sizes(size, shares, sizes), strict=True)
    ]
    for chosen in parts:
        random.shuffle(chosen)
    yield from itertools.compress(spool, itertools.chain(*parts))
