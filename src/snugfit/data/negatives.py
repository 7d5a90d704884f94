"""Which passages may be a query's hard negatives, and the rows that get them."""

import hashlib
import itertools
import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from snugfit.data import bm25
from snugfit.data.batch import Batch
from snugfit.data.collection import TextCollection
from snugfit.data.database import Database
from snugfit.data.groups import key_of
from snugfit.data.row import Row
from snugfit.data.splits import Split
from snugfit.data.text_tokens import TextTokens
from snugfit.system.units import MIB

# A passage's `content` is its id if there is a corpus, and otherwise its text.
_TABLES = """
    CREATE TABLE queries (number INTEGER PRIMARY KEY, key INTEGER UNIQUE, text TEXT);
    CREATE TABLE passages (number INTEGER PRIMARY KEY, key INTEGER UNIQUE, content TEXT);
    CREATE TABLE known (query INTEGER, passage INTEGER, PRIMARY KEY (query, passage)) WITHOUT ROWID;
"""
_ADD_KNOWN = """
    INSERT OR IGNORE INTO known SELECT queries.number, passages.number FROM queries, passages
    WHERE queries.key = ? AND passages.key = ?
"""
_USUAL_DEPTH, _BM25_BYTES = 100, 48 * MIB


class NegativePool:
    """Distinct queries and distinct passages, each numbered from 0. Their texts stay on disk.

    The mined negatives are one array of passage numbers: those of query 0, then of query 1, ….
    """

    def __init__(
        self,
        rows: Iterable[Row],
        passages: TextCollection | Iterable[Row],
        all_rows: Iterable[Row],
        per_row: int,
    ) -> None:
        """Each positive among `rows` is to get `per_row` negatives from the `passages`.

        No two texts that share one of `all_rows` are paired again.
        """
        self._corpus = passages if isinstance(passages, TextCollection) else None
        # For each row: its query, or -1 if it is no positive, and which of that query's rows it is.
        row_queries, row_turns = array("i"), array("i")
        digest, positives = hashlib.sha256(), array("i")

        def fill(database: sqlite3.Connection) -> None:
            database.executescript(_TABLES)
            for row in rows:
                query = -1 if row.value == 0 else _number_of_query(database, row.text, positives)
                row_queries.append(query)
                row_turns.append(positives[query] - 1 if query >= 0 else 0)
            self.size = 0
            for content, text in _contents(passages):
                entry = self.size, _key(text), content
                insert = "INSERT OR IGNORE INTO passages VALUES (?,?,?)"
                if text.strip() and database.execute(insert, entry).rowcount:
                    self.size += 1
                    digest.update(ascii(text).encode())
            database.executemany(_ADD_KNOWN, itertools.chain.from_iterable(map(_pairs, all_rows)))

        self._database = Database(None, fill)
        self.passages_digest = digest.hexdigest()
        known_counts = np.zeros(len(positives), dtype=np.int32)
        for query, text in enumerate(self.queries()):
            known_counts[query] = len(known := self._known(query))
            digest.update(ascii((text, known, per_row * positives[query])).encode())
        self.digest = digest.hexdigest()
        """Equal if the mined numbers mean the same. A stopped run compares it in later releases."""
        self.per_row, self._row_queries, self._row_turns = per_row, row_queries, row_turns
        self.counts = np.minimum(per_row * np.array(positives, np.int64), self.size - known_counts)
        """How many negatives each query gets."""
        drawn_from = np.maximum(4 * self.counts, min(_USUAL_DEPTH, self.size // 10))
        self._depths = (drawn_from + known_counts).clip(max=self.size)
        self._starts = self.counts.cumsum() - self.counts

    def queries(self) -> Iterator[str]:
        return (text for (text,) in self._database.rows("SELECT text FROM queries ORDER BY number"))

    def passages(self) -> Iterator[str]:
        return map(self.passage, range(self.size))

    def passage(self, number: int) -> str:
        content = self._database.value("SELECT content FROM passages WHERE number = ?", int(number))
        return (self._corpus.text(content) or "") if self._corpus else content

    def _known(self, query: int) -> list[int]:
        select = "SELECT passage FROM known WHERE query = ? ORDER BY passage"
        return [passage for (passage,) in self._database.rows(select, query)]

    @property
    def depth(self) -> int:
        """How long the rankings for `drawn_from` must be."""
        return int(self._depths.max())

    def drawn_from(self, rankings: Iterable[np.ndarray], seed: int) -> np.ndarray:
        """Each query's negatives, at random from the best passages that it may have.

        The very best are often relevant, though no row says so, and rank above most positives.
        Training on only those makes a model worse.
        """
        mined = array("i")
        for query, ranking in enumerate(rankings):
            known = self._known(query)
            best = ranking[~np.isin(ranking, known)][: self._depths[query] - len(known)]
            random = np.random.default_rng([seed, 7, query])
            mined.extend(random.permutation(best)[: self.counts[query]].tolist())
        return np.array(mined)

    def bm25_rankings(self) -> Iterator[np.ndarray]:
        for queries, depth in _blocks(self.queries(), self._depths.tolist()):
            yield from bm25.search(queries, self.passages(), depth)

    @property
    def row_counts(self) -> np.ndarray:
        """How many negatives `of_row` gives to each row."""
        queries = np.array(self._row_queries)
        return np.where(queries < 0, 0, self.counts[queries].clip(max=self.per_row))

    def of_row(self, row: int, mined: np.ndarray, *, may_repeat: bool) -> np.ndarray:
        """A query's rows take its negatives in turn. If they run out, they `may_repeat`."""
        if (query := self._row_queries[row]) < 0:
            return mined[:0]
        count, first = self.counts[query], self._row_turns[row] * self.per_row
        places = first + np.arange(min(self.per_row, count))
        return mined[
            self._starts[query] + (places % count if may_repeat else places[places < count])
        ]

    def graded_rows(
        self, rows: Iterable[Row], mined: np.ndarray, grade: float | None = 0.0
    ) -> Iterator[Row]:
        """For a reranker: the rows again, each followed by its negatives as rows of that grade."""
        for number, row in enumerate(rows):
            yield row
            for passage in self.of_row(number, mined, may_repeat=False):
                yield replace(row, pair=self.passage(passage), value=grade)


def _key(text: str) -> int:
    """Texts that differ only in case or white space count as the same."""
    return key_of([text.casefold()])


def _number_of_query(database: sqlite3.Connection, text: str, positives: "array[int]") -> int:
    """Adds the query if it is new, and counts one more of its positives."""
    key = _key(text)
    entry = len(positives), key, text
    if database.execute("INSERT OR IGNORE INTO queries VALUES (?,?,?)", entry).rowcount:
        positives.append(0)
    (number,) = database.execute("SELECT number FROM queries WHERE key = ?", [key]).fetchone()
    positives[number] += 1
    return number


def _contents(passages: TextCollection | Iterable[Row]) -> Iterator[tuple[str, str]]:
    if isinstance(passages, TextCollection):
        return passages.items()
    return ((text, text) for row in passages for text in (row.pair or "", *row.negatives))


def _pairs(row: Row) -> list[tuple[int, int]]:
    """The keys of queries and of passages that are not to be mined for them."""
    query, passage = _key(row.text), _key(row.pair or "")
    # Where the pairs are paraphrases, either text may be the query of another row.
    both_ways = [(query, query), (query, passage), (passage, query)]
    return both_ways + [(query, _key(text)) for text in row.negatives]


def _blocks(queries: Iterator[str], depths: list[int]) -> Iterator[tuple[list[str], int]]:
    """As many queries as one pass over the passages has room for, and their greatest depth."""
    block: list[str] = []
    fixed, size, deepest = bm25.search_bytes([], 0), 0, 0
    for text, depth in zip(queries, depths, strict=True):
        block.append(text)
        size, deepest = size + bm25.search_bytes([text], 0) - fixed, max(deepest, depth)
        if size + bm25.search_bytes([""], deepest * len(block)) > _BM25_BYTES:
            yield block, deepest
            block, size, deepest = [], 0, 0
    if block:
        yield block, deepest


class SplitWithNegatives(Split):
    """An embedding model's rows, each with its mined negatives after its other texts.

    Only the loaded model can mine them. Until then, the first passages stand in, for the plan.
    """

    def __init__(self, split: Split, pool: NegativePool, passages: TextTokens) -> None:
        super().__init__(split.store, split.rows, (), shares=split.shares)
        self.pool, self.passages = pool, passages
        self.mined = np.arange(pool.counts.sum(), dtype=np.int32) % pool.size
        # An estimate, since a resumed run must make the same plan.
        self.lengths = self._lengths_with(passages.tokens // len(passages))

    def _lengths_with(self, negative_length: int) -> np.ndarray:
        added = self.pool.row_counts * negative_length
        return (self.store.lengths[self.rows] + added).astype(np.int32)

    @property
    def most_lengths(self) -> np.ndarray:
        return self._lengths_with(self.passages.longest)

    @property
    def field_sizes(self) -> np.ndarray:
        return super().field_sizes + len(self.store.field_ranges) * self.pool.row_counts

    def distinct_ids(self) -> np.ndarray:
        distinct = super().distinct_ids()
        for batch in self.passages.in_order(512):
            distinct = np.union1d(distinct, np.bincount(np.concatenate(batch.ids)).nonzero()[0])
        return distinct

    def batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        batch = super().batch(indices)
        ids, lengths, prompts = [], [], []
        for n, row in enumerate(indices):
            texts = list(map(self.passages.ids, self.pool.of_row(row, self.mined, may_repeat=True)))
            ids.append(np.concatenate([batch.ids[n], *texts]))
            lengths.append(np.array([*batch.extras["lengths"][n], *map(len, texts)]))
            # Each negative has the positive's prompt.
            query, document, *_ = batch.extras["prompt_lengths"][n]
            prompts.append(np.array([query] + [document] * (len(lengths[-1]) - 1)))
        return replace(batch, ids=ids).with_extras(lengths=lengths, prompt_lengths=prompts)
