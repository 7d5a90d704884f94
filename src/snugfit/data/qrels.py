"""Relevance judgments, which name a query and a passage by id, joined with their texts."""

import functools
import hashlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from snugfit.config.options import ReadOptions
from snugfit.data.collection import TextCollection
from snugfit.data.database import Database
from snugfit.data.formats.objects import read_objects
from snugfit.data.formats.retrieval import Judgment, judgments, open_qrels
from snugfit.data.sources import Files, reading
from snugfit.data.table import Record, Table, Unreadable
from snugfit.errors import InputError

COLUMNS = ("query", "passage", "grade", "query-id", "corpus-id")
"""Those of `Qrels.table`. A text is None if its id is unknown, and so is a repeated grade."""

# `lines` has every line, for the account of what was read. `grades` has each judged pair once.
_TABLES = """
    CREATE TABLE lines (source, line, row_index, query TEXT, passage TEXT, grade, problem);
    CREATE INDEX by_row_index ON lines (row_index);
    CREATE TABLE grades (query TEXT, passage TEXT, grade, PRIMARY KEY (query, passage));
"""


class Qrels:
    def __init__(
        self, data: Any, corpus: TextCollection, queries: TextCollection, options: ReadOptions
    ) -> None:
        """`data` is `Files`, or in-memory rows."""
        self.corpus, self.queries = corpus, queries
        self._tables: list[Table] = []
        self._database = Database(None, functools.partial(self._fill, data, options))

    def grades(self, query: str) -> dict[str, float]:
        """By passage id, also for passages that the corpus lacks. Those above 0 are relevant."""
        return dict(self._database.rows("SELECT passage, grade FROM grades WHERE query = ?", query))

    def at(self, row_index: int) -> tuple[str, str]:
        """The ids of the query and the passage of the row with this `Row.index`."""
        query = "SELECT query, passage FROM lines WHERE row_index = ?"
        return next(self._database.rows(query, int(row_index)))

    def query_ids(self, row_indices: np.ndarray | None = None) -> list[str]:
        """The queries of these rows, or else every judged query that has a text."""
        if row_indices is not None:
            return sorted({self.at(index)[0] for index in row_indices})
        judged = self._database.rows("SELECT DISTINCT query FROM grades ORDER BY query")
        return [query for (query,) in judged if self.queries.text(query)]

    def digest(self, query_ids: Iterable[str]) -> str:
        """Of all that a score on these queries depends on: the texts and the grades."""
        digest = hashlib.sha256(self.corpus.digest.encode())
        for id in query_ids:
            digest.update(ascii((self.queries.text(id), sorted(self.grades(id).items()))).encode())
        return digest.hexdigest()

    def table(self, source: int) -> Table:
        """One file's judgments, with texts in place of ids."""
        read = self._tables[source]
        details = {key: value for key, value in read.details.items() if key.startswith("encoding")}
        details |= {"passages": len(self.corpus), "queries": len(self.queries)}
        return Table("qrels", list(COLUMNS), self._records(source), unit=read.unit, details=details)

    def _records(self, source: int) -> Iterator[Record]:
        select = "SELECT line, query, passage, grade, problem FROM lines WHERE source = ?"
        for line, query, passage, grade, problem in self._database.rows(select, source):
            if problem or not query:
                yield line, Unreadable(problem) if problem else []
            else:
                texts = self.queries.text(query), self.corpus.text(passage)
                yield line, [*texts, grade, query, passage]

    def _fill(self, data: Any, options: ReadOptions, database: sqlite3.Connection) -> None:
        database.executescript(_TABLES)
        indices, how = itertools.count(), ("format", "encoding", "sheet")
        for source, path in enumerate(data if isinstance(data, Files) else [None]):
            with reading(path):
                if path:
                    table = open_qrels(path, **{name: getattr(options, name) for name in how})
                else:
                    table = read_objects(data, None)
                self._tables.append(replace(table, records=iter(())))
                for line, found in judgments(table):
                    cells: tuple[Any, ...] = (None, None, None, found and found[0])
                    if isinstance(found, Judgment):
                        is_new = _add_grade(database, found, f"{table.unit} {line}")
                        cells = found.query, found.passage, found.grade if is_new else None, None
                    row = source, line, next(indices) if found else None, *cells
                    database.execute("INSERT INTO lines VALUES (?,?,?,?,?,?,?)", row)
        self._check_ids(database, data)

    def _check_ids(self, database: sqlite3.Connection, data: Any) -> None:
        """If no id is known, the files do not belong together."""
        name = data.sources[0].name if isinstance(data, Files) else "The data"
        for column, texts in {"query": self.queries, "passage": self.corpus}.items():
            ids = database.execute(f"SELECT {column} FROM lines WHERE query IS NOT NULL")
            if (first := ids.fetchone()) and all(
                texts.number(id) is None for (id,) in itertools.chain([first], ids)
            ):
                raise InputError(
                    f"{name}: No {column} id is in {texts.name}. The first is {first[0][:60]!r}, "
                    f"and the ids there are such as {texts.id_at(0)[:60]!r}.\n"
                    "Check that --corpus and --queries name the files that go with these qrels."
                )


def _add_grade(database: sqlite3.Connection, judgment: Judgment, place: str) -> bool:
    """False if an earlier line has the same judgment."""
    if database.execute("INSERT OR IGNORE INTO grades VALUES (?,?,?)", judgment).rowcount:
        return True
    select = "SELECT grade FROM grades WHERE query = ? AND passage = ?"
    if (earlier := database.execute(select, judgment[:2]).fetchone()[0]) != judgment.grade:
        raise InputError(
            f"The query {judgment.query[:60]!r} and the passage {judgment.passage[:60]!r} have the "
            f"grade {judgment.grade:g} on {place}, and {earlier:g} before that. Keep one."
        )
    return False
