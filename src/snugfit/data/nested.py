"""Keys inside a cell's object, which are named with dots: `translation.en`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from snugfit.data.cells import Unusable, as_list
from snugfit.data.columns import plain_name
from snugfit.data.messages import parsed
from snugfit.data.table import Cells, Table, Unreadable, extra_keys, with_extra_keys

# OpenAI's preference files hold their prompt here.
_USUAL = ("input.messages", "input.tools")
_SERIALIZED = re.compile(r"""\s*\{\s*["']""")
_ROWS_LISTED = 20


def as_object(cell: Any) -> Mapping[Any, Any] | None:
    """Also one that a CSV holds as text. None for anything else."""
    if isinstance(cell, str) and _SERIALIZED.match(cell):
        with suppress(Unusable):
            cell = parsed(cell, "an object")
    return cell if isinstance(cell, Mapping) else None


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each innermost key's full name and value. A list counts as one value."""
    if isinstance(value, Mapping) and value:
        for key, inner in value.items():
            yield from leaves(f"{name}.{key}", inner)
    else:
        yield name, value


def _value_at(cell: Any, path: str) -> Any:
    if (found := as_object(cell)) is None:
        found = dict(enumerate(as_list(cell) or ()))
    # A key may itself have a dot in it, so the path cannot just be split.
    for key, value in found.items():
        if path == str(key):
            return value
        if path.startswith(f"{key}."):
            return _value_at(value, path.removeprefix(f"{key}."))
    return None


def add_nested_columns(table: Table, sample: Sequence[Cells], names: Iterable[str]) -> list[Cells]:
    """Add a column for each of `names` that is a nested key, and return the sample with them."""
    inner = (
        name
        for cells in sample[:_ROWS_LISTED]
        for column, cell in zip(table.columns, cells, strict=False)
        for name, _ in leaves(column, as_object(cell))
    )
    table.nested = [name for name in dict.fromkeys(inner) if name not in table.columns]
    added: dict[str, tuple[int, str]] = {}
    for name in (*_USUAL, *names):
        if name not in table.columns and (source := _source_of(name, table, sample)):
            added[name] = source
    if not added:
        return list(sample)

    def widened(cells: Cells) -> Cells:
        values = (_value_at(cells[column], path) for column, path in added.values())
        return with_extra_keys([*cells, *values], extra_keys(cells))

    for number, (name, (column, _)) in enumerate(added.items(), start=len(table.columns)):
        table.hidden.add(column if name in _USUAL else number)
    table.columns = [*table.columns, *added]
    table.records = (
        (number, widened(cells) if cells and not isinstance(cells, Unreadable) else cells)
        for number, cells in table.records
    )
    return list(map(widened, sample))


def _source_of(name: str, table: Table, sample: Sequence[Cells]) -> tuple[int, str] | None:
    """The column that holds a nested key, and the key's path inside it."""
    for dot in re.finditer(r"\.", name):
        outer, path = plain_name(name[: dot.start()]), name[dot.end() :]
        for column in (n for n, other in enumerate(table.columns) if plain_name(other) == outer):
            if any(_value_at(cells[column], path) is not None for cells in sample):
                return column, path
    return None
