"""Predictions as JSON Lines, a table or a workbook."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from snugfit.errors import InputError
from snugfit.records.results import Prediction

SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
WORKBOOK = ".xlsx"
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_WORDS_AT_ONCE = 5000
_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_CELL_CHARACTERS = 2**20, 2**14, 2**15 - 1
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Escaped in JSON: some readers treat the first three as newlines, and UTF-8 has no surrogates.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def _kept_name(column: str, keys: Sequence[str]) -> str:
    """`--keep label` must not replace the predicted label."""
    clashes = column in (*keys, "skipped") or column.startswith("scores.")
    return f"input_{column}" if clashes else column


def _kept(prediction: Prediction) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in prediction.kept.items()
    }


def write_json_lines(predictions: Iterable[Prediction], file: IO[str], keys: Sequence[str]) -> None:
    for prediction in predictions:
        line = {_kept_name(name, keys): value for name, value in _kept(prediction).items()}
        line |= {key: getattr(prediction, key) for key in keys}
        if prediction.skipped is not None:
            line["skipped"] = prediction.skipped
        # Write a long prediction in parts, to avoid building one huge string.
        long = len(prediction.words or ()) > _WORDS_AT_ONCE
        for part in _ENCODER.iterencode(line) if long else [_ENCODER.encode(line)]:
            file.write(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", part))
        file.write("\n")


class Columns(NamedTuple):
    """Predictions as a table: each label's score gets a column, and a list is written as JSON."""

    keys: Sequence[str]
    labels: Sequence[str]
    keep: Sequence[str]

    def names(self) -> list[str]:
        kept = [_kept_name(name, self.keys) for name in self.keep]
        return [
            *kept,
            *self._other_keys,
            *(f"scores.{label}" for label in self._score_labels),
            "skipped",
        ]

    def cells(self, prediction: Prediction) -> list[Any]:
        answers = (getattr(prediction, key) for key in self._other_keys)
        return [
            *map(_kept(prediction).get, self.keep),
            *(json.dumps(a, ensure_ascii=False) if isinstance(a, list) else a for a in answers),
            *map((prediction.scores or {}).get, self._score_labels),
            prediction.skipped,
        ]

    @property
    def _other_keys(self) -> list[str]:
        return [key for key in self.keys if key != "scores"]

    @property
    def _score_labels(self) -> Sequence[str]:
        return self.labels if "scores" in self.keys else ()


def write_table(
    predictions: Iterable[Prediction],
    file: IO[str],
    columns: Columns,
    separator: str,
    *,
    header: bool,
) -> None:
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    if header:
        writer.writerow(map(_escape_formula, columns.names()))
    for prediction in predictions:
        writer.writerow(map(_escape_formula, columns.cells(prediction)))


def write_workbook(rows: Iterable[Sequence[Any]], path: Path, names: Sequence[str]) -> None:
    # Imported lazily, since it takes memory from the budget.
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def refuse(what: str) -> InputError:
        return InputError(f"A workbook cannot hold {what}. End the name in .csv or .jsonl.")

    def as_cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        # Excel's escape for characters that XML forbids.
        text = _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        if len(text) > _SHEET_CELL_CHARACTERS:
            raise refuse(f"a cell of more than {_SHEET_CELL_CHARACTERS:,} characters")
        cell = WriteOnlyCell(sheet, text)
        # Otherwise a text that starts with "=" would become a formula.
        cell.data_type = "s"
        return cell

    for number, row in enumerate(itertools.chain([names], rows)):
        if number == _SHEET_ROWS or len(row) > _SHEET_COLUMNS:
            raise refuse(f"more than {_SHEET_ROWS:,} rows or {_SHEET_COLUMNS:,} columns")
        sheet.append([as_cell(value) for value in row])
    book.save(path)


def write_rows(
    rows: Iterable[Sequence[Any]], names: Sequence[str], path: Path, suffix: str
) -> None:
    """Any table, in the format that `suffix` names, or else as JSON Lines."""
    if (suffix := suffix.lower()) == WORKBOOK:
        write_workbook(rows, path, names)
    elif suffix in SEPARATORS:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=SEPARATORS[suffix], quoting=csv.QUOTE_NONNUMERIC)
            writer.writerows(map(_escape_formula, row) for row in itertools.chain([names], rows))
    else:
        with path.open("w", encoding="utf-8") as file:
            lines = (Prediction(kept=dict(zip(names, row, strict=True))) for row in rows)
            write_json_lines(lines, file, ())


def _escape_formula(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    risky = re.match(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]", text)
    return "'" + text if risky and not re.fullmatch(r"[-+]\d+(\.\d+)?", text) else text
