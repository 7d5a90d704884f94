"""The common form of every file format: columns, and a stream of numbered records."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snugfit.data import limits
from snugfit.data.messages import is_turn
from snugfit.data.schema import LABELLED_TEXTS, Schema

SAMPLE_RECORDS = 1000
_SAMPLE_CHARACTERS = 2_000_000


class Unreadable(NamedTuple):
    reason: str
    """Follows "Skipped a row that" in a warning."""


Cells = Sequence[Any]
Record = tuple[int, Cells | Unreadable]
"""A line number and its cells, one for each column. A blank line has none."""


class CellsWithExtraKeys(list[Any]):
    """The cells of an object with keys that first appear after the columns were sampled."""

    extra_keys: dict[Any, Any]


def extra_keys(cells: Cells) -> dict[Any, Any]:
    return getattr(cells, "extra_keys", {})


def with_extra_keys(cells: list[Any], extra: dict[Any, Any]) -> Cells:
    if not extra:
        return cells
    row = CellsWithExtraKeys(cells)
    row.extra_keys = extra
    return row


@dataclass
class Table:
    format: str
    columns: list[str]
    """"0", "1", ... if there is no header."""
    records: Iterator[Record]
    named: bool = True
    unit: str = "line"
    names: Sequence[str] = ()
    """Record names, such as file names, to show in messages instead of numbers."""
    schema: Schema = LABELLED_TEXTS
    """What the format usually holds."""
    roles: dict[str, int] = field(default_factory=dict)
    """Roles that the format fixes, such as CoNLL-U's word and tag columns."""
    details: dict[str, Any] = field(default_factory=dict)
    from_arrow: bool = False
    """Arrow adds nulls to objects, so that all in a column have the same keys."""
    bytes_read: Callable[[], int] | None = None
    nested: Sequence[str] = ()
    """The keys inside the first rows' objects, such as `meta.source`."""
    hidden: set[int] = field(default_factory=set)
    """The columns that are read only if an option names them."""
    group: int | None = None
    """The column of `--group`."""
    weight: int | None = None
    """The column of `--weight`."""
    verdict: int | None = None
    """The column in which an annotator accepted or rejected each row."""
    ignored: set[str] = field(default_factory=set)
    """The plain names that `--ignore` gives."""

    @property
    def all_names(self) -> list[str]:
        """What an option may name, for an error message."""
        outer = {name.partition(".")[0] for name in self.nested}
        return list(dict.fromkeys(n for n in (*self.columns, *self.nested) if n not in outer))


def peek(records: Iterable[tuple[int, Any]]) -> tuple[list[Any], Iterator[Any]]:
    """Return the first records, and a stream that still includes them."""
    stream, sample, size = iter(records), [], 0
    for record in stream:
        sample.append(record)
        size += len(str(record[1]))
        if len(sample) == SAMPLE_RECORDS or size > _SAMPLE_CHARACTERS:
            break
    return sample, itertools.chain(sample, stream)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(map(is_turn, item))


def table_of_objects(format: str, objects: Iterable[tuple[int, Any]], unit: str = "line") -> Table:
    """Mappings, sequences or bare strings as a table. None stands for a blank line."""
    sample, objects = peek(objects)
    if any(_is_chat(item) for _, item in sample):
        objects = ((n, {"messages": item} if _is_chat(item) else item) for n, item in objects)
        sample, objects = peek(objects)
    found = [item for _, item in sample if item is not None and not isinstance(item, Unreadable)]
    keys: list[Any] = list(dict.fromkeys(k for m in found if isinstance(m, Mapping) for k in m))
    width = 0 if keys else max((len(s) for s in found if isinstance(s, list | tuple)), default=0)
    limits.check_width(len(keys) + width)
    known = set(keys)

    def cells(item: Any) -> Cells | Unreadable:
        if item is None or isinstance(item, Unreadable):
            return item or []
        if keys and isinstance(item, Mapping):
            row = [item.get(key) for key in keys]
            if known.issuperset(item):
                return row
            return with_extra_keys(row, {k: value for k, value in item.items() if k not in known})
        if isinstance(item, list | tuple) and 0 < len(item) <= width:
            return [*item, *[None] * (width - len(item))]
        if not keys and not width and isinstance(item, str | float):
            return [item]
        return Unreadable("has a different structure from the other rows")

    columns = [str(key) for key in keys or range(width)] or ["text"]
    records = ((number, cells(item)) for number, item in objects)
    return Table(format, columns, records, named=not width, unit=unit)
