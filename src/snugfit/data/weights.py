"""The column that says how many times a chat counts in the loss."""

from collections.abc import Sequence

from snugfit.data.cells import LeftOut, Malformed, ScoreReader, Unusable, as_text
from snugfit.data.columns import by_name, plain_name, values_of
from snugfit.data.table import Cells, Table, extra_keys

_NAMES = ("weight", "sample_weight", "loss_weight", "example_weight")
_SMALLEST = 1e-30  # The store holds weights as float32.


class WeightColumn:
    def __init__(self, table: Table, sample: Sequence[Cells], free: list[int]) -> None:
        found = by_name(table, free, [{name} for name in _NAMES])
        self._column = found[0] if found else None
        self.names = {"weight": table.columns[found[0]]} if found else {}
        self.keys = set(map(plain_name, self.names.values())) or set(_NAMES) - table.ignored
        """Without a column, a later row may have any of the names."""
        self._numbers = ScoreReader(values_of(sample, found[0]) if found else (), flags=True)

    def read(self, cells: Cells) -> float:
        """A row without a weight has 1."""
        late = (cell for key, cell in extra_keys(cells).items() if plain_name(key) in self.keys)
        cell = next(late, None) if self._column is None else cells[self._column]
        try:
            weight = self._numbers.read(cell) if as_text(cell).strip() else 1.0
        except Unusable:
            weight = -1.0
        if weight < 0:
            reason = "has a weight that is not a number of 0 or more (--ignore leaves it unread)"
            raise Malformed(reason, str(cell))
        if weight < _SMALLEST:
            raise LeftOut("has a weight of 0")
        return weight
