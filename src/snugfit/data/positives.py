"""Which texts are known to belong together, and so must never be each other's negatives."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from snugfit.data.splits import Split

_Keys = np.ndarray | Sequence[int]


class KnownPositives:
    """Every text is given by its key, from `keys_of`."""

    def __init__(self, anchors: _Keys = (), positives: _Keys = ()) -> None:
        """Anchor n has the positive n."""
        anchors, positives = np.asarray(anchors, np.int64), np.asarray(positives, np.int64)
        order = np.lexsort((positives, anchors))
        anchors, positives = anchors[order], positives[order]
        is_new = np.ones(len(order), dtype=bool)
        is_new[1:] = (anchors[1:] != anchors[:-1]) | (positives[1:] != positives[:-1])
        self._anchors, self._positives = anchors[is_new], positives[is_new]

    @classmethod
    def of(cls, train: Split) -> Self:
        """An anchor's positives in all the training rows, and its own text as a document."""
        keys = train.store.text_keys()[train.rows]
        return cls(keys[:, 0].repeat(2), keys[:, 1:].ravel())

    def pairs_of(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each positive of these anchors: its anchor's index among them, and its key."""
        starts = self._anchors.searchsorted(anchors, "left")
        counts = self._anchors.searchsorted(anchors, "right") - starts
        offsets = np.repeat(starts - (counts.cumsum() - counts), counts)
        owners = np.arange(len(anchors)).repeat(counts)
        return owners, self._positives[np.arange(len(owners)) + offsets]

    def among(self, anchors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """[anchors, candidates]: whether the candidate is a positive of the anchor."""
        anchors, rows = np.unique(anchors, return_inverse=True)
        candidates, columns = np.unique(candidates, return_inverse=True)
        owners, positives = self.pairs_of(anchors)
        present = np.isin(positives, candidates)
        found = np.zeros((len(anchors), len(candidates)), dtype=bool)
        found[owners[present], candidates.searchsorted(positives[present])] = True
        return found[rows][:, columns]


class SharedLabels(KnownPositives):
    """Texts belong together if they share a label. A text may have another in each of its rows."""

    @classmethod
    def of(cls, train: Split) -> Self:
        # With a teacher, a row may have no label.
        rows = train.rows[train.store.labels[train.rows] >= 0]
        return cls(train.store.text_keys()[rows, 0], train.store.labels[rows])

    def among(self, anchors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        owners, labels = self.pairs_of(candidates)
        rows, columns = super().among(anchors, labels).nonzero()
        found = np.zeros((len(anchors), len(candidates)), dtype=bool)
        found[rows, owners[columns]] = True
        return found
