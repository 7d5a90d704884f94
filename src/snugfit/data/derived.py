"""Rows that snugfit puts together itself, such as a query with each passage that a search found."""

from collections.abc import Iterable, Iterator

from snugfit.config.options import ReadOptions
from snugfit.data.reader import Reader
from snugfit.data.row import LONG_ROW_CHARACTERS, Row


class DerivedRows(Reader):
    """Lets `open_store` tokenize them. That store is removed after use."""

    def __init__(self, rows: Iterable[Row], origin: Reader) -> None:
        super().__init__(iter(()), ReadOptions(), origin.schema, on_long_row=origin._on_long_row)
        self.name, self._derived = origin.name, rows

    def _all_rows(self) -> Iterator[Row]:
        for row in self._derived:
            if row.size > LONG_ROW_CHARACTERS:
                self._on_long_row(row, self.place(row.source, row.number))
            yield row

    def place(self, source: int, number: int) -> str:
        return "a search result"
