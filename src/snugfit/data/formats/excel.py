"""Excel workbooks. Formulas are never evaluated: their saved values are read."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from snugfit.data import limits
from snugfit.data.formats.grid import count_names, filled, table_of_grid
from snugfit.data.table import Record, Table, Unreadable
from snugfit.errors import InputError, listing

_MAX_ROWS = 2**20


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # openpyxl passes on whatever its zip and XML parsers raise.
    except Exception as error:
        raise InputError(f"It is not a valid .xlsx workbook: {error}.") from error


def read_excel(path: Path, sheet_name: str | None, expected: set[str]) -> Table:
    with _parsing(), warnings.catch_warnings():
        # openpyxl warns about styles and extensions, which do not matter here.
        warnings.simplefilter("ignore")
        with zipfile.ZipFile(path) as archive:
            # openpyxl streams sheets, but loads the rest (mostly shared strings) into RAM.
            parts = [p for p in archive.infolist() if "worksheets/" not in p.filename]
        text_bytes = sum(p.file_size for p in parts if p.filename.endswith(".xml"))
        if text_bytes > limits.WORKBOOK_TEXT_BYTES:
            raise limits.exceeded(
                "Its text", limits.WORKBOOK_TEXT_BYTES, "bytes", "Save it as CSV."
            )
        file = path.open("rb")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = _choose_sheet(book.worksheets, sheet_name, expected)

    def records() -> Iterator[Record]:
        with file, _parsing():
            yield from _records(sheet)

    table = table_of_grid("excel", records(), expected)
    table.unit = "row"
    table.details["sheet"] = sheet.title
    return table


def _records(sheet: Any) -> Iterator[Record]:
    # Some programs save wrong sheet dimensions, which would make openpyxl stop early.
    sheet.reset_dimensions()
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), _MAX_ROWS), start=1):
        cells = [unescape(c.value) if isinstance(c.value, str) else c.value for c in row]
        while cells and cells[-1] is None:
            cells.pop()
        if any(cell.data_type == "e" for cell in row):
            yield number, Unreadable("has a cell with an error, such as #NAME?")
        else:
            yield number, cells


def _choose_sheet(sheets: list[Any], name: str | None, expected: set[str]) -> Any:
    if name is not None:
        found = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
    else:
        visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
        tops = {s: [cells for _, cells in itertools.islice(_records(s), 50)] for s in visible}
        used = [sheet for sheet, top in tops.items() if any(map(filled, top))]
        headed = [s for s in used if any(count_names(cells, expected) for cells in tops[s])]
        found = headed or used or sheets[:1]
    if len(found) != 1:
        titles = listing(sheet.title for sheet in found or sheets)
        raise InputError(f"Choose one of its sheets with --sheet: {titles}.")
    return found[0]
