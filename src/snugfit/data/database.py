"""SQLite files in the cache, for what must be looked up by key and may not fit in RAM."""

import shutil
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from snugfit.errors import DiskError
from snugfit.system.disk import build_once, flush, new_draft, stores_folder

# Increase this when a table's layout or the parsing of its file changes, to rebuild cached ones.
_VERSION = 3
_FILE = "tables.sqlite"


class Database:
    """Written once and then only read. SQLite holds at most 2 MB of it in RAM."""

    def __init__(self, key: str | None, fill: Callable[[sqlite3.Connection], None]) -> None:
        """With a `key`, later jobs reuse it. Without one, it is removed after use."""

        def build(draft: Path) -> None:
            try:
                with closing(sqlite3.connect(draft / _FILE)) as connection:
                    connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                    fill(connection)
                    connection.commit()
            except sqlite3.OperationalError as error:
                raise DiskError(
                    f"Cannot write to {draft.parent}: {error}.\n"
                    "Make room there (SNUGFIT_CACHE moves snugfit's cache)."
                ) from error
            flush(draft / _FILE)

        if key:
            build_once(folder := stores_folder() / f"{key}-{_VERSION}", build)
        else:
            weakref.finalize(self, shutil.rmtree, folder := new_draft(), ignore_errors=True)
            build(folder)
        # Immutable, so that it takes no locks, which network drives lack.
        address = f"{(folder / _FILE).absolute().as_uri()}?immutable=1"
        self._connection = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._connection.close)

    def rows(self, query: str, *values: Any) -> Iterator[Any]:
        # As a generator, it keeps this object and its connection open.
        yield from self._connection.execute(query, values)

    def value(self, query: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        return (self._connection.execute(query, values).fetchone() or [None])[0]
