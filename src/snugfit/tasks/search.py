"""An embedding model's scores against a corpus: every passage is ranked for every query."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from snugfit.data.batch import EVAL_BATCH_TOKENS, Batch
from snugfit.data.encoders.matches import MatchEncoder
from snugfit.data.qrels import Qrels
from snugfit.data.store import OnProgress
from snugfit.data.text_tokens import TextTokens
from snugfit.tasks.nearest import nearest, nearest_bytes
from snugfit.tasks.scoring_memory import TOKEN_BYTES, ScoringMemory
from snugfit.tasks.search_scores import ranking_scores
from snugfit.tasks.similarity import Similarity

RANKING_LENGTH = 1000
"""That of a TREC run. A query whose first relevant passage comes later has an `mrr` of 0."""


class CorpusSearch:
    def __init__(
        self,
        qrels: Qrels,
        query_ids: Sequence[str],
        encoder: MatchEncoder,
        similarity: Similarity,
        memory: ScoringMemory,
        on_progress: OnProgress,
    ) -> None:
        """The texts are tokenized now, so that the tokenizer can be freed."""
        self._qrels, self._query_ids = qrels, query_ids
        self._similarity, self._memory = similarity, memory
        corpus, self.digest = qrels.corpus, qrels.digest(query_ids)
        texts = (qrels.queries.text(id) or "" for id in query_ids)
        self.queries = TextTokens(texts, self.digest, encoder.for_queries())
        self.passages = TextTokens(
            *(corpus, corpus.digest, encoder.for_documents()),
            on_progress=lambda done, _: on_progress(done, done / len(corpus)),
        )
        self.longest = max(self.queries.longest, self.passages.longest)
        self.tokens = self.queries.tokens + self.passages.tokens

    @property
    def nbytes(self) -> int:
        """The RAM that `scores` takes outside the model."""
        batch = self._memory.batch_bytes + TOKEN_BYTES * max(EVAL_BATCH_TOKENS, self.longest)
        return batch + nearest_bytes(self._similarity.settings.width, RANKING_LENGTH)

    def warnings(self) -> list[str]:
        return [
            f"{texts.cut:,} of {len(texts):,} {what} are longer than the model reads."
            for what, texts in (("queries", self.queries), ("passages of --corpus", self.passages))
            if texts.cut
        ]

    def scores(
        self,
        predict: Callable[[Batch], np.ndarray],
        on_progress: OnProgress = lambda done, fraction: None,
    ) -> dict[str, float | None]:
        """`predict` gives the vectors of a batch that has no targets yet."""

        def passages() -> Iterator[np.ndarray]:
            done = 0
            for batch in self.passages.in_order(self._memory.rows_at_once):
                yield predict(batch)
                on_progress(done := done + len(batch.ids), done / len(self.passages))

        queries = map(predict, self.queries.in_order(self._memory.rows_at_once))
        rankings = nearest(queries, passages(), self._similarity, RANKING_LENGTH)
        return ranking_scores(
            (ranking.tolist(), self._grades(id))
            for ranking, id in zip(rankings, self._query_ids, strict=True)
        )

    def _grades(self, query: str) -> dict[int | str, float]:
        """By the passages' numbers. One that the corpus lacks keeps its id, and is never found."""
        number = self._qrels.corpus.number
        grades = self._qrels.grades(query).items()
        return {id if (n := number(id)) is None else n: grade for id, grade in grades}
