"""A corpus or a file of queries: texts that are found by id, however many there are."""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import Any

from snugfit.data.database import Database
from snugfit.data.formats.retrieval import read_texts
from snugfit.data.sources import digest_of_files, paths_in, reading
from snugfit.errors import InputError, listing

_TABLES = """
    CREATE TABLE texts (id TEXT PRIMARY KEY, source INTEGER, line INTEGER, text TEXT);
    CREATE TABLE numbers (number INTEGER PRIMARY KEY, id TEXT UNIQUE);
    CREATE TABLE about (size INTEGER, repeats INTEGER, empty INTEGER, unread TEXT, digest TEXT);
"""
_IN_ORDER = "SELECT id, text FROM texts ORDER BY id"


class TextCollection:
    """The texts are numbered from 0 in the order of their ids, by which trec_eval breaks ties."""

    def __init__(self, data: Any, encoding: str | None, *, queries: bool = False) -> None:
        paths = paths_in(data)
        assert paths
        self.paths, self.name = paths, paths.sources[0].address or str(paths[0])
        self._encoding, self._are_queries = encoding, queries
        key = digest_of_files(paths, repr((_TABLES, encoding, queries)))
        self._database = Database(key, self._fill)
        about = next(self._database.rows("SELECT * FROM about"))
        self._size, self._repeats, self._empty, self._unread = about[:4]
        self.digest: str = about[4]
        """The same for the same ids and texts, whatever files they come from."""

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        return (text for _, text in self.items())

    def items(self) -> Iterator[tuple[str, str]]:
        """Each id with its text."""
        return self._database.rows(_IN_ORDER)

    def text(self, id: str) -> str | None:
        return self._database.value("SELECT text FROM texts WHERE id = ?", id)

    def number(self, id: str) -> int | None:
        return self._database.value("SELECT number FROM numbers WHERE id = ?", id)

    def id_at(self, number: int) -> str:
        return self._database.value("SELECT id FROM numbers WHERE number = ?", int(number))

    def text_at(self, number: int) -> str:
        return self.text(self.id_at(number)) or ""

    def warnings(self) -> list[str]:
        counts = {"repeat an earlier id and its text": self._repeats, "have no text": self._empty}
        found = [f"Rows of {self.name} that {what}: {n:,}." for what, n in counts.items() if n]
        unread = f"A passage is its title and one text, so {self.name} loses {self._unread}."
        return found + [unread] * bool(self._unread)

    def _fill(self, database: sqlite3.Connection) -> None:
        database.executescript(_TABLES)
        size = repeats = empty = 0
        unread: set[str] = set()
        for source, path in enumerate(self.paths):
            with reading(path):
                texts = read_texts(path, self._encoding, unread, queries=self._are_queries)
                for line, name, text in texts:
                    row = name, source, line, text
                    if database.execute(
                        "INSERT OR IGNORE INTO texts VALUES (?,?,?,?)", row
                    ).rowcount:
                        size, empty = size + 1, empty + (not text)
                        continue
                    first = database.execute("SELECT * FROM texts WHERE id = ?", [name]).fetchone()
                    if first[3] != text:
                        file = f" of {self.paths[first[1]].name}" * (first[1] != source)
                        raise InputError(
                            f"The id {name[:60]!r} has one text on line {first[2]}{file} and "
                            f"another on line {line}. Give each text an id of its own."
                        )
                    repeats += 1
        if not size:
            raise InputError(f"{self.name} is empty: it has no rows.")
        digest = hashlib.sha256()
        for number, (name, text) in enumerate(database.execute(_IN_ORDER)):
            database.execute("INSERT INTO numbers VALUES (?,?)", (number, name))
            digest.update(f"{name}\0{text}\0".encode())
        about = size, repeats, empty, listing(sorted(unread)), digest.hexdigest()
        database.execute("INSERT INTO about VALUES (?,?,?,?,?)", about)
