"""Finding a CSV's or sheet's header below any title lines, and aligning the rows with it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from snugfit.data import limits
from snugfit.data.columns import USUAL_NAMES, is_prose, plain_name
from snugfit.data.schema import NAMES_IN_PAIRS
from snugfit.data.table import Cells, Record, Table, Unreadable, peek

_MAX_TITLE_ROWS = 20


def filled(cells: Cells) -> int:
    return sum(1 for cell in cells if cell is not None and str(cell).strip())


def is_blank(cells: Cells) -> bool:
    return not any(cell is not None and str(cell).strip() for cell in cells)


def count_names(cells: Cells, expected: set[str]) -> int:
    names = list(map(plain_name, cells))
    paired = {name for pair in NAMES_IN_PAIRS if set(pair).issubset(names) for name in pair}
    return sum(name in expected or name in USUAL_NAMES or name in paired for name in names)


def table_of_grid(format: str, records: Iterable[Record], expected: set[str]) -> Table:
    """`expected` holds the column names given by the user or by the trained model."""
    sample, records = peek(records)
    rows = [(n, row) for n, row in sample if not isinstance(row, Unreadable) and filled(row)]
    header = _find_header([cells for _, cells in rows], expected)
    if header is None:
        line, names = 0, None
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 1
        columns = [str(number) for number in range(width)]
    else:
        line, names = rows[header]
        columns = ["" if name is None else str(name).strip() for name in names]
    limits.check_width(len(columns))
    details = {"header_line": line or None, "title_lines": header or 0}
    body = _aligned((record for record in records if record[0] > line), len(columns), names)
    return Table(format, columns, body, named=names is not None, details=details)


def _find_header(rows: list[Cells], expected: set[str]) -> int | None:
    top = rows[:_MAX_TITLE_ROWS]
    for number, cells in enumerate(top):
        if count_names(cells, expected) >= 2:
            return number
    wide = sum(filled(cells) > 1 for cells in rows) > len(rows) / 2
    first = next((n for n, cells in enumerate(top) if filled(cells) > wide), None)
    if first is None:
        return None
    return first if _reads_as_header(rows[first], rows[first + 1 :], expected) else None


def _reads_as_header(cells: Cells, below: list[Cells], expected: set[str]) -> bool:
    names = ["" if cell is None else str(cell).strip() for cell in cells]
    columns = [[str(row[n]).strip() for row in below if n < len(row)] for n in range(len(names))]
    if any(name and name in column for name, column in zip(names, columns, strict=True)):
        return False
    if not all(len(name) <= 40 and len(name.split()) <= 4 for name in names):
        return count_names(names, expected) > 0 and len(names) > 2
    if count_names(names, expected):
        return True
    # pandas numbers the columns of a frame that has no names.
    if [name for name in names if name] == [str(n) for n in range(filled(names))]:
        return len(names) > 1
    if any(re.fullmatch(r"[-+.,\d]+", name) for name in names):
        return False
    # Single words above several columns of sentences, such as "english,french".
    sentences = [column for column in columns if column and is_prose(column)]
    if len(sentences) > 1 and all(re.fullmatch(r"\w*", name) for name in names):
        return True
    # Unknown words are a header if a column below repeats its values, as labels do.
    return any(len(set(column)) <= 0.75 * len(column) for column in columns if column)


def _aligned(records: Iterable[Record], width: int, header: Cells | None) -> Iterator[Record]:
    for line, cells in records:
        if isinstance(cells, Unreadable) or not cells:
            yield line, cells
        elif cells == header:
            yield line, Unreadable("repeats the header")
        elif len(cells) <= width:
            yield line, cells if len(cells) == width else [*cells, *[None] * (width - len(cells))]
        elif filled(cells[width:]):
            yield line, Unreadable("has more cells than there are columns (a missing quote?)")
        else:
            yield line, cells[:width]
