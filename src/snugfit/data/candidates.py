"""The first stage of a search. BM25 picks the passages of a corpus that a reranker is scored on."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from snugfit.data import bm25
from snugfit.data.derived import DerivedRows
from snugfit.data.reader import Reader
from snugfit.data.row import Row

USUAL_DEPTH = 100
# The corpus is read once for so many queries, which bounds what BM25 holds.
_QUERIES_AT_ONCE = 8192


class Candidates(DerivedRows):
    """A row for each query and each of its candidates, in BM25's order. Unjudged means grade 0."""

    def __init__(
        self,
        judged: Reader,
        query_ids: Sequence[str],
        require: Callable[[int, str], None] = lambda nbytes, use: None,
    ) -> None:
        """`judged` reads qrels. `require` may raise, if there is no room for so many bytes."""
        assert judged.qrels
        self._qrels, self._query_ids, corpus = judged.qrels, query_ids, judged.qrels.corpus
        self.depth = min(judged.options.candidates or USUAL_DEPTH, len(corpus))
        parts = []
        for start in range(0, len(query_ids), _QUERIES_AT_ONCE):
            texts = list(map(self._query, query_ids[start : start + _QUERIES_AT_ONCE]))
            require(bm25.search_bytes(texts, self.depth), f"Searching {corpus.name}")
            parts.append(bm25.search(texts, corpus, self.depth).astype(np.int32))
        self._numbers = np.concatenate(parts)
        super().__init__(self._pairs(), judged)

    @property
    def description(self) -> str:
        return (
            f"The first stage is BM25. For each of {len(self._query_ids):,} queries, the model "
            f"reranks its best {self.depth:,} of {len(self._qrels.corpus):,} passages."
        )

    @property
    def roles(self) -> Collection[str]:
        return "text", "text-pair", "label"

    def place(self, source: int, number: int) -> str:
        passage = self._qrels.corpus.id_at(self._numbers[source, number])
        return f"query {self._query_ids[source]}, passage {passage}"

    def by_query(self) -> Iterator[tuple[list[str], dict[str, float]]]:
        """The ids of each query's candidates, and all of its grades, also those BM25 missed."""
        for id, numbers in zip(self._query_ids, self._numbers, strict=True):
            yield list(map(self._qrels.corpus.id_at, numbers)), self._qrels.grades(id)

    def _query(self, id: str) -> str:
        return self._qrels.queries.text(id) or ""

    def _pairs(self) -> Iterator[Row]:
        indices = itertools.count()
        for source, (passages, grades) in enumerate(self.by_query()):
            query = self._query(self._query_ids[source])
            for rank, id in enumerate(passages):
                passage, grade = self._qrels.corpus.text(id) or "", max(grades.get(id, 0.0), 0.0)
                yield Row(source, rank, query, passage, value=grade, index=next(indices))
