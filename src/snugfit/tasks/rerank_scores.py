"""A reranker's scores: each query's passages are put in order, and the queries are averaged."""

import numpy as np

from snugfit.data.batch import Batch
from snugfit.tasks.ranking import Ranking
from snugfit.tasks.task import Scorer

_DEPTH = 10
_LEAST_RELEVANT_GRADE = 0.5
"""trec_eval's is 1, for whole grades. A probability counts if it rounds to that."""


def relevance_loss(logits: np.ndarray, grades: np.ndarray) -> float:
    logits = logits.astype(np.float64)
    return float(np.mean(np.logaddexp(0, logits) - logits * grades / max(grades.max(), 1)))


class GradedPairScorer(Scorer):
    """Ranks the passages that a file lists for each query. Its rows may come in any order."""

    ROW_BYTES = 160

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._ranking = Ranking()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        keys = np.stack(batch.extras["keys"]).astype(np.int32).view(np.int64)
        grades = np.concatenate(batch.targets)
        self._parts.append((keys, predictions[:, 0], grades))
        self._ranking.add(predictions, grades[:, None] >= _LEAST_RELEVANT_GRADE)

    def scores(self) -> dict[str, float | None]:
        keys, logits, grades = map(np.concatenate, zip(*self._parts, strict=True))
        # Triplets repeat a query's positive. It is ranked once, with its highest grade.
        order = np.lexsort((-grades, keys[:, 1], keys[:, 0]))
        distinct = order[np.append(True, (keys[order[1:]] != keys[order[:-1]]).any(1))]
        queries = np.unique(keys[distinct, 0], return_inverse=True)[1]
        return _by_query(queries, logits[distinct], grades[distinct]) | {
            "roc_auc": self._ranking.roc_auc(),
            "loss": relevance_loss(logits, grades),
        }


def _by_query(
    queries: np.ndarray, logits: np.ndarray, grades: np.ndarray
) -> dict[str, float | None]:
    """trec_eval's definitions. `queries` are in order, and numbered from 0."""
    if not ((queries[1:] == queries[:-1]) & (grades[1:] != grades[:-1])).any():
        # Any order of the passages would score the same.
        return dict.fromkeys(("ndcg_at_10", "mrr", "recall_at_10"))
    ranks = np.arange(len(queries)) - np.searchsorted(queries, queries) + 1
    # A tie goes to the lower grade, so that a model that gives one score to all gains nothing.
    found, ideal = (
        grades[np.lexsort(by)] for by in ((grades, -logits, queries), (-grades, queries))
    )
    discounts, relevant = (ranks <= _DEPTH) / np.log2(ranks + 1), found >= _LEAST_RELEVANT_GRADE

    def mean_share(parts: np.ndarray, wholes: np.ndarray) -> float:
        parts, wholes = np.bincount(queries, parts), np.bincount(queries, wholes)
        return float(np.mean(parts / np.where(wholes > 0, wholes, 1)))

    reciprocals = np.maximum.reduceat(relevant / ranks, np.flatnonzero(ranks == 1))
    return {
        "ndcg_at_10": mean_share(found * discounts, ideal * discounts),
        "mrr": float(reciprocals.mean()),
        "recall_at_10": mean_share(relevant & (ranks <= _DEPTH), relevant),
    }
