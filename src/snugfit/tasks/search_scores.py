"""The scores of a ranking of passages, as trec_eval defines them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

SEARCH_METRICS = ("ndcg_at_10", "mrr", "recall_at_10")
DEPTH = 10

Grades = Mapping[Any, float]
"""A query's judgments, by passage. A passage is relevant if its grade is above 0."""


def ranked(ids: Iterable[str], scores: Iterable[float]) -> list[str]:
    """The best first. Of two passages with the same score, the one with the later id wins."""
    return [id for _, id in sorted(zip(scores, ids, strict=True), reverse=True)]


def query_scores(ranking: Sequence[Any], grades: Grades) -> dict[str, float]:
    """A grade is the gain. All scores are 0 if no passage is relevant."""
    gains = [max(grades.get(id, 0), 0) for id in ranking]
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    return {
        "ndcg_at_10": _discounted(gains) / (_discounted(ideal) or 1),
        "mrr": next((1 / rank for rank, gain in enumerate(gains, start=1) if gain), 0.0),
        "recall_at_10": sum(gain > 0 for gain in gains[:DEPTH]) / (len(ideal) or 1),
    }


def _discounted(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains[:DEPTH], start=1))


def ranking_scores(rankings: Iterable[tuple[Sequence[Any], Grades]]) -> dict[str, float | None]:
    """The means over the queries."""
    sums, queries = dict.fromkeys(SEARCH_METRICS, 0.0), 0
    for ranking, grades in rankings:
        queries += 1
        for name, value in query_scores(ranking, grades).items():
            sums[name] += value
    return {name: total / queries if queries else None for name, total in sums.items()}
