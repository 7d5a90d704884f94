"""The losses of an embedding model. Each is sentence-transformers', with the model's similarity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch
from snugfit.data.positives import KnownPositives
from snugfit.engine.tensors import to_device
from snugfit.tasks.loss import Loss
from snugfit.tasks.similarity import Similarity

CHUNK_SCORES = 2**19


class Texts(NamedTuple):
    """An entry for each vector. Equal texts have equal `keys`."""

    rows: np.ndarray
    places: np.ndarray
    """In its row: 0 for the anchor, 1 for the positive, and more for a hard negative."""
    keys: np.ndarray

    @classmethod
    def of(cls, batch: Batch) -> "Texts":
        return cls(*np.stack(batch.extras["texts"]).T)

    def at(self, place: int) -> np.ndarray:
        """Each row's vector in that place, in the rows' order."""
        found = np.flatnonzero(self.places == place)
        return found[self.rows[found].argsort()]


def chunks(anchors: int, candidates: int) -> list[slice]:
    size = max(1, CHUNK_SCORES // candidates)
    return [slice(start, min(start + size, anchors)) for start in range(0, anchors, size)]


@dataclass(frozen=True)
class _ContrastiveLoss(Loss):
    """The batch stays on the host, since a mask of all anchors × candidates could be too large."""

    couples_rows = True

    similarity: Similarity

    def targets(self, batch: Batch) -> Batch:
        return batch

    def device_bytes(self, rows: int) -> int:
        # The vectors and their gradients, as they are gathered, sorted and normalised.
        vectors = 8 * 4 * rows * self.similarity.settings.width
        return vectors + 24 * min(rows**2 * self._floats_a_score, CHUNK_SCORES)

    @property
    def _floats_a_score(self) -> int:
        """On a GPU, a distance's backward pass holds the difference of each two vectors."""
        return self.similarity.settings.width if self.similarity.is_distance else 1


@dataclass(frozen=True)
class InBatchNegatives(_ContrastiveLoss):
    """MultipleNegativesRankingLoss: each anchor picks its positive from all rows' other texts."""

    known: KnownPositives
    """No anchor has one of these as a negative."""

    def count(self, batch: Batch) -> float:
        return len(Texts.of(batch).at(0))

    def terms(self, outputs: torch.Tensor, targets: Batch) -> torch.Tensor:
        return torch.cat(list(self._by_chunk(*self._sides(outputs, targets), targets)))

    def backward(
        self, outputs: torch.Tensor, targets: Batch, weights: torch.Tensor
    ) -> torch.Tensor:
        """A few anchors at a time, so that the scores of the whole batch are never held."""
        sides = self._sides(outputs, targets)
        queries, documents = (side.detach().requires_grad_() for side in sides)
        total = outputs.new_zeros(())
        for terms in self._by_chunk(queries, documents, targets):
            (loss := terms.sum() * weights).backward()
            total += loss.detach()
        if outputs.requires_grad:
            torch.autograd.backward(sides, [queries.grad, documents.grad])
        return total

    @staticmethod
    def _indices(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        """The anchors and the candidates. Anchor n has candidate n as its positive."""
        return texts.at(0), np.concatenate([texts.at(1), np.flatnonzero(texts.places > 1)])

    def _sides(self, vectors: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        queries, documents = (
            self.similarity.prepared(vectors[to_device(vectors.device, side)])
            for side in self._indices(Texts.of(batch))
        )
        return queries, documents

    def _by_chunk(
        self, queries: torch.Tensor, documents: torch.Tensor, batch: Batch
    ) -> Iterator[torch.Tensor]:
        texts, device = Texts.of(batch), queries.device
        anchors, candidates = (texts.keys[side] for side in self._indices(texts))
        for span in chunks(len(anchors), len(candidates) * self._floats_a_score):
            positives = np.arange(span.start, span.stop)
            hidden = self.known.among(anchors[span], candidates)
            hidden[positives - span.start, positives] = False
            scores = self.similarity.scale * self.similarity.matrix(queries[span], documents)
            scores = scores.masked_fill(to_device(device, hidden, torch.bool), -math.inf)
            yield F.cross_entropy(scores, to_device(device, positives), reduction="none")


class Cosent(_ContrastiveLoss):
    """For pairs with scores. It is one term for the whole batch."""

    def count(self, batch: Batch) -> float:
        return 1.0

    def terms(self, outputs: torch.Tensor, targets: Batch) -> torch.Tensor:
        texts, vectors = Texts.of(targets), self.similarity.prepared(outputs.requires_grad_())
        first, second = (vectors[to_device(vectors.device, texts.at(place))] for place in (0, 1))
        scores = np.concatenate(targets.targets)[texts.at(0)]
        return cosent(self.similarity.scale * self.similarity.of_pairs(first, second), scores)


def cosent(similarities: torch.Tensor, scores: np.ndarray) -> torch.Tensor:
    """CoSENTLoss: log(1 + Σ exp(s_i − s_j)) over all pairs i that are scored below a pair j.

    Sorted by score, that is a running sum, so it needs no matrix of pairs × pairs.
    """
    order = scores.argsort(kind="stable")
    below = np.searchsorted(scores[order], scores[order])
    ordered = similarities[to_device(similarities.device, order)]
    # In logarithms, since the exponential of a dot product can overflow.
    sums = F.pad(ordered.logcumsumexp(0), (1, 0), value=-math.inf)
    return F.pad(sums[to_device(sums.device, below)] - ordered, (1, 0)).logsumexp(0)
