"""The column that says how many times a row counts in the loss."""

from collections.abc import Sequence
from typing import Any

from snugfit.data.cells import LeftOut, Malformed, ScoreReader, Unusable, as_text
from snugfit.data.columns import by_name, plain_name, values_of
from snugfit.data.table import Cells, Table, extra_keys

_CHAT_NAMES = ("weight", "sample_weight", "loss_weight", "example_weight")
_SMALLEST = 1e-30  # The store holds weights as float32.


class MalformedWeight(Malformed):
    option = "--weight"


class WeightColumn:
    """That of `--weight`. Every row must have a weight, since an empty cell may mean 0 or 1."""

    def __init__(self, sample: Sequence[Cells], column: int | None) -> None:
        self._column = column
        values = () if column is None else values_of(sample, column)
        self._numbers = ScoreReader(values, flags=True, wide=True)

    def read(self, cells: Cells) -> float | None:
        return None if self._column is None else self._number(cells[self._column])

    def _number(self, cell: Any, remedy: str = "") -> float:
        try:
            weight = self._numbers.read(cell)
        except Unusable:
            weight = -1.0
        if weight < 0:
            reason = f"has a weight that is not plainly a number from 0 to 1e15{remedy}"
            raise MalformedWeight(reason, "" if cell is None else str(cell))
        if weight < _SMALLEST:
            raise LeftOut("has a weight of 0")
        return weight


class ChatWeights(WeightColumn):
    """Without `--weight`, a chat's weight is found by its name, and is optional."""

    def __init__(self, table: Table, sample: Sequence[Cells], free: list[int]) -> None:
        found = by_name(table, free, [{name} for name in _CHAT_NAMES])
        super().__init__(sample, found[0] if found else None)
        self.names = {"weight": table.columns[found[0]]} if found else {}
        self.keys = set(map(plain_name, self.names.values())) or set(_CHAT_NAMES) - table.ignored
        """Without a column, a later row may have any of the names."""

    def read(self, cells: Cells) -> float | None:
        late = (cell for key, cell in extra_keys(cells).items() if plain_name(key) in self.keys)
        cell = next(late, None) if self._column is None else cells[self._column]
        if not as_text(cell).strip():
            return None
        weight = self._number(cell, " (--ignore leaves it unread)")
        return None if weight == 1 else weight
