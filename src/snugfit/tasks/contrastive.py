"""The losses of an embedding model. Each is sentence-transformers' own, at its default scale."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.engine.tensors import to_device

SCALE = 20.0
CHUNK_SCORES = 2**19


class Texts(NamedTuple):
    """An entry for each vector. Equal texts have equal `keys`."""

    rows: np.ndarray
    places: np.ndarray
    """In its row: 0 for the anchor, 1 for the positive, and more for a hard negative."""
    keys: np.ndarray

    def at(self, place: int) -> np.ndarray:
        """Each row's vector in that place, in the rows' order."""
        found = np.flatnonzero(self.places == place)
        return found[self.rows[found].argsort()]


class Matches:
    """Which candidates belong with each anchor, and so must not count as its negatives."""

    def __init__(self, anchors: np.ndarray, positives: np.ndarray, candidates: np.ndarray) -> None:
        """All are keys. Anchor n has the positive n."""
        self._anchors, self._positives, self._candidates = anchors, positives, candidates

    def positives_of(self, span: slice) -> np.ndarray:
        """[anchors, candidates]: whether it is a positive of that anchor's text in any row."""
        found = self._positives[span, None] == self._candidates
        own = self._anchors[span, None] == self._anchors
        for row in np.flatnonzero(own.sum(1) > 1):
            found[row] = np.isin(self._candidates, self._positives[own[row]])
        return found

    def of(self, span: slice) -> np.ndarray:
        """Those, and the anchor's own text."""
        return self.positives_of(span) | (self._anchors[span, None] == self._candidates)


def chunks(anchors: int, candidates: int) -> list[slice]:
    size = max(1, CHUNK_SCORES // candidates)
    return [slice(start, min(start + size, anchors)) for start in range(0, anchors, size)]


def in_batch_backward(vectors: torch.Tensor, texts: Texts, scale: float) -> torch.Tensor:
    """MultipleNegativesRankingLoss: each anchor picks its positive from all rows' other texts.

    It backpropagates `scale` times the summed loss, a few anchors at a time, and returns that sum.
    """
    device, anchors, positives = vectors.device, texts.at(0), texts.at(1)
    candidates = np.concatenate([positives, np.flatnonzero(texts.places > 1)])
    matches = Matches(texts.keys[anchors], texts.keys[positives], texts.keys[candidates])
    sides = [F.normalize(vectors[to_device(device, own)]) for own in (anchors, candidates)]
    queries, documents = (side.detach().requires_grad_() for side in sides)
    total = vectors.new_zeros(())
    for span in chunks(len(anchors), len(candidates)):
        own, hidden = np.arange(span.start, span.stop), matches.of(span)
        hidden[own - span.start, own] = False
        scores = SCALE * queries[span] @ documents.T
        scores = scores.masked_fill(to_device(device, hidden, torch.bool), -math.inf)
        loss = F.cross_entropy(scores, to_device(device, own), reduction="sum")
        (loss * scale).backward()
        total += loss.detach()
    if vectors.requires_grad:
        torch.autograd.backward(sides, [queries.grad, documents.grad])
    return total


def cosent(similarities: torch.Tensor, scores: np.ndarray) -> torch.Tensor:
    """CoSENTLoss: log(1 + Σ exp(s_i − s_j)) over all pairs i that are scored below a pair j.

    Sorted by score, that is a running sum, so it needs no matrix of pairs × pairs.
    """
    order = scores.argsort(kind="stable")
    below = np.searchsorted(scores[order], scores[order])
    scaled = SCALE * similarities[to_device(similarities.device, order)]
    # The similarities are within ±20, so fp32 holds these sums.
    sums = F.pad(scaled.exp().cumsum(0), (1, 0))[to_device(scaled.device, below)]
    return (sums * (-scaled).exp()).sum().log1p()
