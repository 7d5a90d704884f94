"""Bytes by key, in an SQLite file, of which RAM holds only a few pages."""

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
        with self._explaining():
            self._file = self._connect(read_only)
            weakref.finalize(self, self._file.close)
            if not read_only:
                self.do("PRAGMA page_size = 16384")
                self.do("CREATE TABLE IF NOT EXISTS cells (key BLOB PRIMARY KEY, value BLOB)")

    def _connect(self, read_only: bool) -> sqlite3.Connection:
        address = sqlite_uri(self.path.resolve()) + ("?immutable=1" if read_only else "")
        file = sqlite3.connect(
            address, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        file.execute("PRAGMA trusted_schema = OFF")
        return file

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise DiskError(
                    f"Cannot use {self.path}: {error}.\nMake room there (SNUGFIT_CACHE moves "
                    "snugfit's cache), and `snugfit train --out DIR` goes on."
                ) from error
            raise InputError(f"{self.path} is damaged or missing: {error}.") from error

    def do(self, statement: str) -> None:
        with self._explaining():
            self._file.execute(statement)

    def get(self, key: bytes) -> bytes | None:
        with self._explaining():
            found = self._file.execute("SELECT value FROM cells WHERE key = ?", [key]).fetchone()
        return found[0] if found else None

    def has(self, key: bytes) -> bool:
        with self._explaining():
            return bool(self._file.execute("SELECT 1 FROM cells WHERE key = ?", [key]).fetchone())

    def put(self, pairs: Iterable[tuple[bytes, bytes]], *, replace: bool = True) -> None:
        """Nothing lasts until `commit`."""
        action = "UPDATE SET value = excluded.value" if replace else "NOTHING"
        with self._explaining():
            self._begin()
            self._file.executemany(
                f"INSERT INTO cells VALUES (?, ?) ON CONFLICT DO {action}", pairs
            )

    def clear(self) -> None:
        self._begin()
        self.do("DELETE FROM cells")

    def _begin(self) -> None:
        if not self._file.in_transaction:
            self.do("BEGIN IMMEDIATE")

    def commit(self) -> None:
        with self._explaining():
            self._file.commit()

    def roll_back(self) -> None:
        with self._explaining():
            self._file.rollback()

    def copy_committed(self, target: Path) -> None:
        with (
            self._explaining(),
            closing(self._connect(read_only=False)) as source,
            closing(sqlite3.connect(target)) as copy,
        ):
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
