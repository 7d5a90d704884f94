"""Training and validation splits, and the order of their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from snugfit.data.batch import EVAL_STREAMS, Batch, eval_batches, unless_empty
from snugfit.data.mix import Cycle, apportion
from snugfit.data.store import Store


class Split:
    """A subset of a store's rows. Indices are relative to the subset."""

    def __init__(
        self,
        store: Store,
        rows: np.ndarray,
        labels: Sequence[str],
        *,
        streamed: bool = False,
        shares: Sequence[Fraction] = (),
    ) -> None:
        """If `streamed`, each row continues the one before, so the rows are never shuffled.

        Without `labels`, a row's label keeps the number that the store gave it. `shares` are each
        source's part of a shuffled batch.
        """
        self.store, self.rows, self._streamed = store, rows.astype(np.int32), streamed
        self.lengths, self.shares = store.lengths[rows], shares
        label_ids = {label: number for number, label in enumerate(labels)}
        self._label_ids = np.array([label_ids.get(label, -1) for label in store.label_places])
        self._has_labels = bool(labels and store.label_places)
        self.computed: dict[str, Any] = {}
        """More `Batch.extras`, with an entry for each row, that are known only after loading.

        Each is an array, or anything else that an array of indices can index.
        """

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def field_sizes(self) -> np.ndarray:
        return self.store.field_sizes()[self.rows]

    @property
    def most_lengths(self) -> np.ndarray:
        """What the plan must allow for, if `lengths` is only an estimate."""
        return self.lengths

    def distinct_ids(self) -> np.ndarray:
        return self.store.distinct_ids(self.rows)

    def batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        store, rows = self.store, self.rows[indices]
        type_ids, positions, targets, weights = zip(*map(store.extras, rows), strict=True)
        if self._has_labels:
            targets = tuple(self._label_ids[row.astype(np.int64)] for row in targets)
        ids, extras = [store.ids(row, row + 1) for row in rows], {}
        if store.characters:
            extras["characters"] = [store.characters(row, row + 1) for row in rows]
        if store.weighted:
            extras["weights"] = list(weights)
        fields = list(map(store.fields, rows))
        extras |= {name: [of_row[name] for of_row in fields] for name in fields[0]}
        extras |= {name: list(values[indices]) for name, values in self.computed.items()}
        return Batch(ids, unless_empty(type_ids), positions, targets, extras)

    def by_source(self) -> list[np.ndarray]:
        """The indices of the rows of each source that has a share."""
        sources = self.store.mix_sources()[self.rows]
        return [np.flatnonzero(sources == n).astype(np.int32) for n in range(len(self.shares))]

    def order(self, batch_size: int, seed: int) -> "Order":
        if self.shares:
            return Mix(self.by_source(), self.shares, batch_size, seed)
        return (Streams if self._streamed else Order)(len(self), batch_size, seed)

    def label_counts(self, labels: int) -> np.ndarray:
        targets = (np.concatenate(batch.targets) for batch in self.in_order())
        return sum((np.bincount(part, minlength=labels) for part in targets), np.zeros(labels))

    def in_order(self, most_rows: int = 512, *, like: "Split | None" = None) -> Iterator[Batch]:
        """Unshuffled batches of at most `most_rows` rows, or cut where those of `like` are."""
        if self._streamed:
            streams = self.order(min(max(len(self) // 8, 1), EVAL_STREAMS), 0)
            yield from (streams.batch(self, step) for step in range(streams.steps_per_epoch))
            return
        like = like or self
        for rows in eval_batches(like.lengths, like.field_sizes, most_rows):
            yield self.batch(np.arange(rows.start, rows.stop))


class Order:
    """A step's rows depend only on the seed and the step, so a run can resume at any step."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self.steps_per_epoch = -(-rows // batch_size)
        self._epoch = -1
        self._shuffled = np.empty(0, dtype=np.int32)

    def indices(self, step: int) -> np.ndarray:
        """`step` counts from 0."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._shuffled = epoch, np.arange(self._rows, dtype=np.int32)
            np.random.default_rng([self._seed, 1, epoch]).shuffle(self._shuffled)
        return self._shuffled[number * self._batch_size : (number + 1) * self._batch_size]

    def batch(self, split: Split, step: int) -> Batch:
        return split.batch(self.indices(step))

    def used(self, steps: int) -> np.ndarray:
        """Each index that the first `steps` steps draw, once."""
        return np.concatenate([self.indices(n) for n in range(min(steps, self.steps_per_epoch))])

    def longest_batch(self, lengths: np.ndarray) -> np.ndarray:
        """The rows' lengths, ascending, in the costliest batch that could be drawn."""
        return np.sort(lengths)[-self._batch_size :]


class Mix(Order):
    """Every batch takes each source's share. A source that runs out starts again.

    What is left of a share after rounding carries over to the next batch.
    """

    def __init__(
        self, sources: Sequence[np.ndarray], shares: Sequence[Fraction], batch_size: int, seed: int
    ) -> None:
        rows = sum(map(len, sources))
        super().__init__(rows, min(batch_size, rows), seed)
        self._shares = shares
        self._cycles = [Cycle(indices, [seed, 6, n]) for n, indices in enumerate(sources)]

    def drawn(self, steps: int) -> list[int]:
        """How many rows each source gives to the first `steps` steps."""
        return apportion(steps * self._batch_size, self._shares)

    def indices(self, step: int) -> np.ndarray:
        parts = zip(self._cycles, self.drawn(step), self.drawn(step + 1), strict=True)
        return np.concatenate([cycle.between(start, stop) for cycle, start, stop in parts])

    def used(self, steps: int) -> np.ndarray:
        parts = zip(self._cycles, self.drawn(steps), strict=True)
        return np.concatenate([cycle.between(0, min(n, len(cycle.rows))) for cycle, n in parts])

    def longest_batch(self, lengths: np.ndarray) -> np.ndarray:
        """A batch can have a row again from each pass over its source that the batch touches."""
        parts = []
        for cycle, share in zip(self._cycles, self.drawn(1), strict=True):
            most = share + len(self._shares)
            longest = np.sort(lengths[cycle.rows])[-most:]
            parts.append(longest.repeat(-(-(most - 1) // len(cycle.rows)) + 1)[-most:])
        return super().longest_batch(np.concatenate(parts))


class Streams(Order):
    """Order for truncated BPTT: each step takes the next row of each of `batch_size` streams."""

    def indices(self, step: int) -> np.ndarray:
        return np.arange(step % self.steps_per_epoch, self._rows, self.steps_per_epoch)

    def batch(self, split: Split, step: int) -> Batch:
        indices = self.indices(step)
        streams = np.column_stack(np.divmod(indices, self.steps_per_epoch))
        batch = split.batch(indices)
        # Each row gets (stream index, position in that stream).
        return replace(batch, extras={**batch.extras, "streams": list(streams)})


def hold_out_contiguous(rows: int, size: int) -> np.ndarray:
    """A validation mask for continuous text: `size` rows, from the end of each eighth of it."""
    held = np.zeros(rows, dtype=bool)
    held[np.argsort(np.arange(rows) * 8 % rows, kind="stable")[rows - size :]] = True
    return held


def hold_out(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """A stratified validation mask of up to `size` rows. Every label keeps a training row."""
    counts = np.bincount(labels)
    size = min(size, int((counts - 1).clip(min=0).sum()))
    exact = counts * size / len(labels)
    quotas = exact.astype(np.int64)
    for _ in range(size - int(quotas.sum())):
        quotas[np.where(quotas < counts - 1, exact - quotas, -np.inf).argmax()] += 1
    random = np.random.default_rng([seed, 0])
    held = np.zeros(len(labels), dtype=bool)
    for label in np.flatnonzero(quotas):
        held[random.choice(np.flatnonzero(labels == label), quotas[label], replace=False)] = True
    return held


def assign_folds(labels: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each row's fold, from 1. The folds' sizes differ by at most one, also within each label."""
    shuffled = np.random.default_rng([seed, 0]).permutation(len(labels))
    assigned = np.empty(len(labels), dtype=np.int32)
    assigned[shuffled[labels[shuffled].argsort(kind="stable")]] = np.arange(len(labels)) % folds + 1
    return assigned
