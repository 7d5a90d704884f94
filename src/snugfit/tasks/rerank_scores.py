"""A reranker's scores: each query's passages are put in order, and the queries are averaged."""

import itertools
from collections.abc import Iterator

import numpy as np

from snugfit.data.batch import Batch
from snugfit.data.candidates import Candidates
from snugfit.tasks.ranking import Ranking
from snugfit.tasks.search_scores import SEARCH_METRICS, Grades, ranked, ranking_scores
from snugfit.tasks.task import Scorer

LEAST_RELEVANT_GRADE = 0.5
"""trec_eval's is 1, for whole grades. A probability counts if it rounds to that."""


def _loss(logits: np.ndarray, grades: np.ndarray) -> float:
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
        self._ranking.add(predictions, grades[:, None] >= LEAST_RELEVANT_GRADE)

    def scores(self) -> dict[str, float | None]:
        keys, logits, grades = map(np.concatenate, zip(*self._parts, strict=True))
        # Triplets repeat a query's positive. It is ranked once, with its highest grade.
        order = np.lexsort((-grades, keys[:, 1], keys[:, 0]))
        rows = order[np.append(True, (keys[order[1:]] != keys[order[:-1]]).any(1))]
        # A tie goes to the lower grade, so that a model that gives one score to all gains nothing.
        rows = rows[np.lexsort((grades[rows], -logits[rows], keys[rows, 0]))]
        found = _in_order(keys[rows, 0], grades[rows])
        return found | {"roc_auc": self._ranking.roc_auc(), "loss": _loss(logits, grades)}


def _in_order(queries: np.ndarray, grades: np.ndarray) -> dict[str, float | None]:
    """A query's rows are together, with the one that the model likes best first."""
    same_query = queries[1:] == queries[:-1]
    if not (same_query & (grades[1:] != grades[:-1])).any():
        # Any order of the passages would score the same.
        return dict.fromkeys(SEARCH_METRICS)

    def rankings() -> Iterator[tuple[range, Grades]]:
        for start, stop in itertools.pairwise(np.flatnonzero(np.r_[True, ~same_query, True])):
            relevant = np.flatnonzero(grades[start:stop] >= LEAST_RELEVANT_GRADE).tolist()
            yield range(stop - start), {rank: float(grades[start + rank]) for rank in relevant}

    return ranking_scores(rankings())


class CandidateScorer(Scorer):
    """Reranks a first stage's candidates, whose rows come in order.

    A relevant passage that the first stage missed counts as one that the model did not find.
    """

    ROW_BYTES = 48

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        self._parts.append((predictions[:, 0], np.concatenate(batch.targets)))

    def scores(self) -> dict[str, float | None]:
        logits, grades = map(np.concatenate, zip(*self._parts, strict=True))
        by_query = self._candidates.by_query
        scored = zip(by_query(), logits.reshape(-1, self._candidates.depth), strict=True)
        found = ranking_scores((ranked(ids, row.tolist()), judged) for (ids, judged), row in scored)
        return found | {
            "loss": _loss(logits, grades),
            "bm25_ndcg_at_10": ranking_scores(by_query())["ndcg_at_10"],
            "bm25_recall": float(np.mean(list(itertools.starmap(_recall, by_query())))),
        }


def _recall(ids: list[str], grades: Grades) -> float:
    relevant = {id for id, grade in grades.items() if grade > 0}
    return len(relevant.intersection(ids)) / (len(relevant) or 1)
