"""An embedding model's scores. Each text is ranked against all the others of the file."""

from collections.abc import Iterator

import numpy as np
import torch

from snugfit.data.batch import Batch, keys_of
from snugfit.tasks.contrastive import SCALE, Matches, chunks, cosent
from snugfit.tasks.regress import ValueScorer
from snugfit.tasks.task import Scorer


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def _ranked(parts: Iterator[tuple[np.ndarray, np.ndarray]]) -> dict[str, float | None]:
    """Each part has similarities of [queries, candidates], and which candidates are right."""
    queries, sums, has_rivals = 0, np.zeros(4), False
    for similarities, right in parts:
        scaled, right = SCALE * similarities[right.any(1)], right[right.any(1)]
        best = np.where(right, scaled, -np.inf).max(1, keepdims=True, initial=-np.inf)
        # A tie counts against the model, or one that gave every text the same vector would win.
        ranks = 1 + ((scaled >= best) & ~right).sum(1)
        weights = np.exp(scaled)
        losses = np.log(weights.sum(1) / (weights * right).sum(1))
        queries += len(ranks)
        has_rivals |= bool((np.isfinite(scaled) & ~right).any())
        sums += [losses.sum(), (1 / ranks).sum(), (ranks == 1).sum(), (ranks <= 10).sum()]
    means = (sums / queries).tolist() if queries else [None] * 4
    # With no wrong candidate, as in a file of one pair, every model would rank perfectly.
    means[1:] = means[1:] if has_rivals else [None] * 3
    return dict(zip(("loss", "mrr", "recall_at_1", "recall_at_10"), means, strict=True))


class PairScorer(Scorer):
    """An anchor is ranked against every distinct positive and hard negative."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._seen: set[int] = set()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        counts = np.array([len(of_row) for of_row in batch.extras["lengths"]])
        vectors, keys, anchors = (
            _unit(predictions),
            keys_of(batch.sequences().ids),
            counts.cumsum() - counts,
        )
        others = {int(keys[n]): n for n in np.setdiff1d(np.arange(len(keys)), anchors)}
        new = np.array([n for key, n in others.items() if key not in self._seen], dtype=np.int64)
        self._seen.update(others)
        self._parts.append(
            (vectors[anchors], keys[anchors], keys[anchors + 1], vectors[new], keys[new])
        )

    def scores(self) -> dict[str, float | None]:
        queries, anchors, positives, documents, keys = map(
            np.concatenate, zip(*self._parts, strict=True)
        )
        matches = Matches(anchors, positives, keys)

        def part(span: slice) -> tuple[np.ndarray, np.ndarray]:
            similarities, right = queries[span] @ documents.T, matches.positives_of(span)
            similarities[(anchors[span, None] == keys) & ~right] = -np.inf
            return similarities, right

        return _ranked(map(part, chunks(len(queries), max(len(queries), len(documents)))))


class LabelScorer(Scorer):
    """A text is ranked against all the others, and any with its label is right."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        self._parts.append((_unit(predictions), np.concatenate(batch.targets)))

    def scores(self) -> dict[str, float | None]:
        vectors, labels = map(np.concatenate, zip(*self._parts, strict=True))

        def part(span: slice) -> tuple[np.ndarray, np.ndarray]:
            similarities, right = vectors[span] @ vectors.T, labels[span, None] == labels
            itself = np.arange(len(right)), np.arange(span.start, span.stop)
            similarities[itself], right[itself] = -np.inf, False
            return similarities, right

        return _ranked(map(part, chunks(len(vectors), len(vectors))))


class SimilarityScorer(Scorer):
    """The correlation between the pairs' cosines and their scores."""

    def __init__(self) -> None:
        self._correlations = ValueScorer()
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        vectors = _unit(predictions)
        cosines = (vectors[::2] * vectors[1::2]).sum(1)
        self._correlations.add(cosines[:, None], batch)
        self._parts.append((cosines, np.concatenate(batch.targets)))

    def scores(self) -> dict[str, float | None]:
        cosines, scores = map(np.concatenate, zip(*self._parts, strict=True))
        found = self._correlations.scores()
        loss = float(cosent(torch.from_numpy(cosines).double(), scores))
        return {"loss": loss, "spearman": found["spearman"], "pearson": found["pearson"]}
