"""An embedding model's scores. Each text is ranked against all the others of the file."""

from collections.abc import Iterator

import numpy as np
import torch

from snugfit.data.batch import Batch, keys_of
from snugfit.data.positives import KnownPositives
from snugfit.tasks.contrastive import chunks, cosent
from snugfit.tasks.regress import ValueScorer
from snugfit.tasks.similarity import Similarity
from snugfit.tasks.task import Scorer


class _VectorScorer(Scorer):
    def __init__(self, similarity: Similarity) -> None:
        self._similarity, self._vectors = similarity, similarity.of_predictions
        self._parts: list[tuple[np.ndarray, ...]] = []

    def _scaled(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        matrix = self._similarity.matrix(torch.from_numpy(queries), torch.from_numpy(documents))
        return matrix.mul_(self._similarity.scale).numpy()


def _ranked(parts: Iterator[tuple[np.ndarray, np.ndarray]]) -> dict[str, float | None]:
    """Each part has scaled similarities of [queries, candidates], and which of them are right."""
    queries, sums, has_rivals = 0, np.zeros(4), False
    for similarities, right in parts:
        scaled, right = similarities[right.any(1)], right[right.any(1)]
        best = np.where(right, scaled, -np.inf).max(1, keepdims=True, initial=-np.inf)
        # A tie counts against the model, or one that gave every text the same vector would win.
        ranks = 1 + ((scaled >= best) & ~right).sum(1)
        logits = torch.from_numpy(scaled)
        of_right = logits.masked_fill(torch.from_numpy(~right), -np.inf)
        losses = (logits.logsumexp(1) - of_right.logsumexp(1)).numpy()
        queries += len(ranks)
        has_rivals |= bool((np.isfinite(scaled) & ~right).any())
        sums += [losses.sum(), (1 / ranks).sum(), (ranks == 1).sum(), (ranks <= 10).sum()]
    means = (sums / queries).tolist() if queries else [None] * 4
    # With no wrong candidate, as in a file of one pair, every model would rank perfectly.
    means[1:] = means[1:] if has_rivals else [None] * 3
    return dict(zip(("loss", "mrr", "recall_at_1", "recall_at_10"), means, strict=True))


class PairScorer(_VectorScorer):
    """An anchor is ranked against every distinct positive and hard negative."""

    def __init__(self, similarity: Similarity) -> None:
        super().__init__(similarity)
        self._seen: set[int] = set()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        counts = np.array([len(of_row) for of_row in batch.extras["lengths"]])
        vectors, keys = self._vectors(predictions), keys_of(batch.sequences().ids)
        anchors = counts.cumsum() - counts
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
        known = KnownPositives(anchors, positives)

        def part(span: slice) -> tuple[np.ndarray, np.ndarray]:
            similarities = self._scaled(queries[span], documents)
            right = known.among(anchors[span], keys)
            similarities[(anchors[span, None] == keys) & ~right] = -np.inf
            return similarities, right

        return _ranked(map(part, chunks(len(queries), max(len(queries), len(documents)))))


class LabelScorer(_VectorScorer):
    """A text is ranked against all the others, and any with its label is right."""

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        self._parts.append((self._vectors(predictions), np.concatenate(batch.targets)))

    def scores(self) -> dict[str, float | None]:
        vectors, labels = map(np.concatenate, zip(*self._parts, strict=True))

        def part(span: slice) -> tuple[np.ndarray, np.ndarray]:
            similarities, right = self._scaled(vectors[span], vectors), labels[span, None] == labels
            itself = np.arange(len(right)), np.arange(span.start, span.stop)
            similarities[itself], right[itself] = -np.inf, False
            return similarities, right

        return _ranked(map(part, chunks(len(vectors), len(vectors))))


class SimilarityScorer(_VectorScorer):
    """The correlation between the pairs' similarities and their scores."""

    def __init__(self, similarity: Similarity) -> None:
        super().__init__(similarity)
        self._correlations = ValueScorer()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        vectors = torch.from_numpy(self._vectors(predictions))
        similarities = self._similarity.of_pairs(vectors[::2], vectors[1::2]).numpy()
        self._correlations.add(similarities[:, None], batch)
        self._parts.append((similarities, np.concatenate(batch.targets)))

    def scores(self) -> dict[str, float | None]:
        similarities, scores = map(np.concatenate, zip(*self._parts, strict=True))
        found = self._correlations.scores()
        loss = cosent(self._similarity.scale * torch.from_numpy(similarities).double(), scores)
        return {"loss": float(loss), "spearman": found["spearman"], "pearson": found["pearson"]}
