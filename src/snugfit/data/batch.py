"""A batch of tokenized rows, not yet padded or packed."""

import functools
import hashlib
import itertools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from snugfit.data.encoders.encoder import Example

Rows = Sequence[np.ndarray]
EVAL_BATCH_TOKENS = 2**15
"""The most tokens in a batch for evaluation or prediction."""
_EVAL_BATCH_FIELDS = 2**18
"""And the most numbers in its rows' fields. A reference is stored whole, however it is cut."""
EVAL_STREAMS = 64


@dataclass(frozen=True)
class Batch:
    """Each field holds one array per row, or is empty if the task does not use it."""

    ids: Rows
    type_ids: Rows = ()
    """Which text of a pair each token belongs to."""
    positions: Rows = ()
    """The token positions to predict at. Empty for a classifier, which predicts once per row."""
    targets: Rows = ()
    extras: Mapping[str, Rows] = field(default_factory=dict)
    """Fields that only some models use, by name."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        ids, type_ids, positions, characters = (
            [np.array(getattr(example, name), dtype=np.int64) for example in examples]
            for name in ("ids", "type_ids", "positions", "characters")
        )
        extras = {"characters": characters} if unless_empty(characters) else {}
        for name in examples[0].fields if examples else ():
            extras[name] = [np.array(example.fields[name], dtype=np.int64) for example in examples]
        return cls(ids, unless_empty(type_ids), positions, extras=extras)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(row) for row in self.ids], dtype=np.int64)

    def with_extras(self, **extras: Rows) -> "Batch":
        return replace(self, extras={**self.extras, **extras})

    def with_weights_of(self, source: "Batch", rows: Sequence[int] | None = None) -> "Batch":
        """For a batch made from `source`. `rows` says which of its rows each of ours came from."""
        if not (weights := source.extras.get("weights")):
            return self
        return self.with_extras(weights=weights if rows is None else [weights[n] for n in rows])

    def sequences(self) -> "Batch":
        """A row for each sequence, if `extras["lengths"]` says that rows hold several.

        The result's `extras["place"]` is 0 for a row's first sequence, 1 for its second, and so on.
        """
        if "lengths" not in self.extras:
            return self
        ends = [lengths.cumsum() for lengths in self.extras["lengths"]]
        ids = [
            p
            for row, row_ends in zip(self.ids, ends, strict=True)
            for p in np.split(row, row_ends[:-1])
        ]
        positions = [
            row[(start <= row) & (row < end)] - start
            for row, row_ends in zip(self.positions, ends, strict=False)
            for start, end in itertools.pairwise([0, *row_ends])
        ]
        places = [np.array([place]) for row_ends in ends for place in range(len(row_ends))]
        return Batch(ids, positions=positions, extras={"place": places})

    def take(self, rows: np.ndarray) -> "Batch":
        def taken(values: Rows) -> Rows:
            return [values[row] for row in rows] if values else ()

        extras = {name: taken(values) for name, values in self.extras.items()}
        ids, type_ids = taken(self.ids), taken(self.type_ids)
        return Batch(ids, type_ids, taken(self.positions), taken(self.targets), extras)


def unless_empty(rows: Rows) -> Rows:
    return rows if any(len(row) for row in rows) else ()


def eval_batches(lengths: np.ndarray, field_sizes: np.ndarray, most_rows: int) -> Iterator[slice]:
    """The rows of each batch. A row that is too large for any has a batch to itself."""
    start = 0
    while start < len(lengths):
        rows = slice(start, start + most_rows)
        fits = lengths[rows].cumsum() <= EVAL_BATCH_TOKENS
        fits &= field_sizes[rows].cumsum() <= _EVAL_BATCH_FIELDS
        yield slice(start, start := start + max(1, int(fits.sum())))


def texts_as_field(texts: Iterable[str]) -> Sequence[int]:
    """Fields hold 32-bit numbers. UTF-8 never has 0xfe and 0xff, so they separate and pad."""
    content = b"\xfe".join(text.encode() for text in texts)
    return array("i", content + b"\xff" * (-len(content) % 4))


def texts_of_field(numbers: np.ndarray) -> list[str]:
    content = numbers.astype(np.int32, copy=False).tobytes().rstrip(b"\xff")
    return [part.decode() for part in content.split(b"\xfe")]


def keys_of(sequences: Rows) -> np.ndarray:
    """A number for each, which only equal sequences share."""
    digests = (hashlib.blake2b(ids.astype(np.int32).tobytes(), digest_size=8) for ids in sequences)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), dtype=np.int64)
