"""Which rows train, which validate, and in what order they come."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from snugfit.data.encoders.encoder import Example
from snugfit.data.store import Store

Rows = Sequence[np.ndarray]
SCORED_STREAMS = 64
SCORED_TOKENS = 2**15


@dataclass(frozen=True)
class Batch:
    """Each field has an array for every row, or is empty if the job has no use for it."""

    ids: Rows
    types: Rows = ()
    """Which text of a pair each token belongs to."""
    places: Rows = ()
    """The tokens that have an output. A classifier's output is the whole row's."""
    targets: Rows = ()
    letters: Rows = ()
    streams: Rows = ()
    """The stream that a row goes on with, and how many of its rows came before."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        ids, types, places, letters = (
            [np.array(getattr(example, name), dtype=np.int64) for example in examples]
            for name in ("ids", "types", "places", "letters")
        )
        return cls(ids, _if_used(types), places, letters=_if_used(letters))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(row) for row in self.ids], dtype=np.int64)

    def take(self, rows: np.ndarray) -> "Batch":
        parts = (self.ids, self.types, self.places, self.targets, self.letters, self.streams)
        return Batch(*([part[row] for row in rows] if part else () for part in parts))


def _if_used(rows: Rows) -> Rows:
    return rows if any(len(row) for row in rows) else ()


class Split:
    """Some of a store's rows. Positions count within the split."""

    def __init__(
        self, store: Store, rows: np.ndarray, labels: list[str], *, streamed: bool = False
    ) -> None:
        """`streamed` rows each go on from the one before."""
        self.store, self.rows, self._streamed = store, rows.astype(np.int32), streamed
        self.lengths = store.lengths[rows]
        numbers = {label: number for number, label in enumerate(labels)}
        self._number_of = np.array([numbers.get(label, -1) for label in store.label_places])

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, positions: Sequence[int] | np.ndarray) -> Batch:
        rows = self.rows[positions]
        types, places, targets = zip(*map(self.store.extras, rows), strict=True)
        if len(self._number_of):
            targets = tuple(self._number_of[row.astype(np.int64)] for row in targets)
        ids = [self.store.ids(row, row + 1) for row in rows]
        letters = [self.store.letters(row, row + 1) for row in rows] if self.store.letters else ()
        return Batch(ids, _if_used(types), places, targets, letters)

    def order(self, batch_size: int, seed: int) -> "Order":
        return (Streams if self._streamed else Order)(len(self), batch_size, seed)

    def label_counts(self, labels: int) -> np.ndarray:
        targets = (np.concatenate(batch.targets) for batch in self.in_order())
        return sum((np.bincount(part, minlength=labels) for part in targets), np.zeros(labels))

    def in_order(self, most_rows: int = 512, *, like: "Split | None" = None) -> Iterator[Batch]:
        """Batches of up to `most_rows` and `SCORED_TOKENS`, or of the same rows as `like`'s."""
        if self._streamed:
            streams = self.order(min(max(len(self) // 8, 1), SCORED_STREAMS), 0)
            yield from (streams.batch(self, step) for step in range(streams.steps_an_epoch))
            return
        lengths, start = (like or self).lengths, 0
        while start < len(self):
            count = max(1, (lengths[start : start + most_rows].cumsum() <= SCORED_TOKENS).sum())
            yield self.batch(np.arange(start, start := start + count))


class Order:
    """A step's rows follow from the seed and the step alone, so a run can resume anywhere."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self.steps_an_epoch = -(-rows // batch_size)
        self._epoch = -1
        self._shuffled = np.empty(0, dtype=np.int32)

    def positions(self, step: int) -> np.ndarray:
        """`step` counts from 0."""
        epoch, number = divmod(step, self.steps_an_epoch)
        if epoch != self._epoch:
            self._epoch, self._shuffled = epoch, np.arange(self._rows, dtype=np.int32)
            np.random.default_rng([self._seed, 1, epoch]).shuffle(self._shuffled)
        return self._shuffled[number * self._batch_size : (number + 1) * self._batch_size]

    def batch(self, split: Split, step: int) -> Batch:
        return split.batch(self.positions(step))


class Streams(Order):
    """The rows in their own order, as long runs side by side. A step takes the next of each."""

    def positions(self, step: int) -> np.ndarray:
        return np.arange(step % self.steps_an_epoch, self._rows, self.steps_an_epoch)

    def batch(self, split: Split, step: int) -> Batch:
        positions = self.positions(step)
        streams = np.column_stack(np.divmod(positions, self.steps_an_epoch))
        return replace(split.batch(positions), streams=list(streams))


def hold_out_stretches(rows: int, size: int) -> np.ndarray:
    """Mark `size` rows of running text: the end of each eighth of it."""
    held = np.zeros(rows, dtype=bool)
    held[np.argsort(np.arange(rows) * 8 % rows, kind="stable")[rows - size :]] = True
    return held


def hold_out(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Mark up to `size` rows, each label in proportion, and leave every label a row to train on."""
    counts = np.bincount(labels)
    size = min(size, int((counts - 1).clip(min=0).sum()))
    fair = counts * size / len(labels)
    quotas = fair.astype(np.int64)
    for _ in range(size - int(quotas.sum())):
        quotas[np.where(quotas < counts - 1, fair - quotas, -np.inf).argmax()] += 1
    random = np.random.default_rng([seed, 0])
    held = np.zeros(len(labels), dtype=bool)
    for label in np.flatnonzero(quotas):
        held[random.choice(np.flatnonzero(labels == label), quotas[label], replace=False)] = True
    return held
