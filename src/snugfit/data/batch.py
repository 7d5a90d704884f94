"""A batch of tokenized rows, not yet padded or packed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from snugfit.data.encoders.encoder import Example

Rows = Sequence[np.ndarray]
EVAL_BATCH_TOKENS = 2**15
"""The most tokens in a batch for evaluation or prediction."""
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
        return cls(ids, unless_empty(type_ids), positions, extras=extras)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(row) for row in self.ids], dtype=np.int64)

    def take(self, rows: np.ndarray) -> "Batch":
        def taken(values: Rows) -> Rows:
            return [values[row] for row in rows] if values else ()

        extras = {name: taken(values) for name, values in self.extras.items()}
        ids, type_ids = taken(self.ids), taken(self.type_ids)
        return Batch(ids, type_ids, taken(self.positions), taken(self.targets), extras)


def unless_empty(rows: Rows) -> Rows:
    return rows if any(len(row) for row in rows) else ()
