"""Writing a table as an Excel workbook, and what a workbook cannot hold."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from snugfit.errors import InputError

_ROWS, _COLUMNS, _CELL_CHARACTERS = 2**20, 2**14, 2**15 - 1
# Excel keeps 15 digits of a number, and would round a longer id.
_EXACT_BELOW = 10**15
# Characters that XML forbids, and the start of any text that Excel would take for their escape.
_TO_ESCAPE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
)


class WorkbookLimitError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(f"A workbook cannot hold {what}. End the name in .csv.")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def checked_row(cells: Sequence[Any], names: Sequence[str], number: int) -> list[Any]:
    """The values to store for the row with this `number`, counted from 1 below the header."""
    if number >= _ROWS:
        raise WorkbookLimitError(f"more than {_ROWS - 1:,} rows")
    if len(names) > _COLUMNS:
        raise WorkbookLimitError(f"more than {_COLUMNS:,} columns, and there are {len(names):,}")
    return checked_cells(cells, names, number)


def checked_cells(cells: Sequence[Any], names: Sequence[str], number: int) -> list[Any]:
    values = list(map(_stored, cells))
    for name, value in zip(names, values, strict=False):
        # Excel counts an emoji as two characters.
        if isinstance(value, str) and (n := len(value.encode("utf-16-le")) // 2) > _CELL_CHARACTERS:
            raise WorkbookLimitError(
                f"a cell of more than {_CELL_CHARACTERS:,} characters, and {name[:40]!r} has "
                f"{n:,} in row {number:,}"
            )
    return values


def _stored(value: Any) -> Any:
    is_exact = isinstance(value, int) and abs(value) < _EXACT_BELOW
    if value is None or is_exact or isinstance(value, float):
        return value
    return _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))


def write_workbook(rows: Iterable[Sequence[Any]], path: Path, names: Sequence[str]) -> None:
    # Imported lazily, since it takes memory from the budget.
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def as_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, value)
        # Otherwise a text that starts with "=" would become a formula.
        cell.data_type = "s"
        return cell

    try:
        for number, row in enumerate(itertools.chain([names], rows)):
            sheet.append([as_cell(value) for value in checked_row(row, names, number)])
    finally:
        # A sheet that is left open prints a traceback when it is collected.
        sheet.close()
    book.save(path)
