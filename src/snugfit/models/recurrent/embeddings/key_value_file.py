"""A key-value store in an SQLite file. Only a few of its pages are in RAM at a time."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePath

from snugfit.errors import DiskError, InputError

_WAIT_SECONDS = 600


def sqlite_uri(path: PurePath) -> str:
    """`as_uri` makes the server of a UNC path into the URI's host, which SQLite refuses."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)


class KeyValueFile:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path = path
        with self._translate_errors():
            self._connection = self._connect(read_only)
            weakref.finalize(self, self._connection.close)
            if not read_only:
                self.execute("PRAGMA page_size = 16384")
                self.execute("CREATE TABLE IF NOT EXISTS cells (key BLOB PRIMARY KEY, value BLOB)")

    def _connect(self, read_only: bool) -> sqlite3.Connection:
        address = sqlite_uri(self.path.resolve()) + ("?immutable=1" if read_only else "")
        connection = sqlite3.connect(
            address, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.execute("PRAGMA trusted_schema = OFF")
        return connection

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise DiskError(
                    f"Cannot use {self.path}: {error}.\nMake room there (SNUGFIT_CACHE moves "
                    "snugfit's cache), and `snugfit train --out DIR` resumes the run."
                ) from error
            raise InputError(f"{self.path} is damaged or missing: {error}.") from error

    def execute(self, statement: str, *parameters: bytes) -> tuple[bytes, ...] | None:
        with self._translate_errors():
            return self._connection.execute(statement, parameters).fetchone()

    def get(self, key: bytes) -> bytes | None:
        row = self.execute("SELECT value FROM cells WHERE key = ?", key)
        return row[0] if row else None

    def has(self, key: bytes) -> bool:
        return bool(self.execute("SELECT 1 FROM cells WHERE key = ?", key))

    def put(self, pairs: Iterable[tuple[bytes, bytes]], *, replace: bool = True) -> None:
        """The writes are permanent only after `commit`."""
        action = "UPDATE SET value = excluded.value" if replace else "NOTHING"
        statement = f"INSERT INTO cells VALUES (?, ?) ON CONFLICT DO {action}"
        self._begin()
        with self._translate_errors():
            self._connection.executemany(statement, pairs)

    def clear(self) -> None:
        self._begin()
        self.execute("DELETE FROM cells")

    def _begin(self) -> None:
        if not self._connection.in_transaction:
            self.execute("BEGIN IMMEDIATE")

    def commit(self) -> None:
        with self._translate_errors():
            self._connection.commit()

    def rollback(self) -> None:
        with self._translate_errors():
            self._connection.rollback()

    def copy_committed(self, target: Path) -> None:
        with (
            self._translate_errors(),
            closing(self._connect(read_only=False)) as source,
            closing(sqlite3.connect(target)) as copy,
        ):
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
