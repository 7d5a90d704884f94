"""Predictions as JSON Lines, a table or a workbook."""

import csv
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from snugfit.records.results import Prediction
from snugfit.reporting.workbook import is_workbook, write_workbook

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_WORDS_AT_ONCE = 5000
# Escaped in JSON: some readers treat the first three as newlines, and UTF-8 has no surrogates.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def kept_name(column: str, keys: Sequence[str], kept: Collection[str]) -> str:
    """`--keep label` must replace neither the predicted label nor a kept `input_label`."""
    if column not in (*keys, "skipped") and not column.startswith("scores."):
        return column
    while (column := f"input_{column}") in kept:
        pass
    return column


def _kept(prediction: Prediction) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in prediction.kept.items()
    }


def write_json_lines(predictions: Iterable[Prediction], file: IO[str], keys: Sequence[str]) -> None:
    for prediction in predictions:
        kept = _kept(prediction)
        line = {kept_name(name, keys, kept): value for name, value in kept.items()}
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
        kept = [kept_name(name, self.keys, self.keep) for name in self.keep]
        return [
            *kept,
            *self._other_keys,
            *(f"scores.{label}" for label in self._score_labels),
            "skipped",
        ]

    def cells(self, prediction: Prediction) -> list[Any]:
        answers = (getattr(prediction, key) for key in self._other_keys)
        cells = [
            *map(_kept(prediction).get, self.keep),
            *answers,
            *map((prediction.scores or {}).get, self._score_labels),
            prediction.skipped,
        ]
        return [_ENCODER.encode(cell) if isinstance(cell, list | dict) else cell for cell in cells]

    @property
    def _other_keys(self) -> list[str]:
        return [key for key in self.keys if key != "scores"]

    @property
    def _score_labels(self) -> Sequence[str]:
        return self.labels if "scores" in self.keys else ()


def open_text(path: Path, mode: str, named: Path) -> IO[str]:
    """For the format of the file that the user `named`, of which `path` is a draft."""
    # Excel reads a table as UTF-8 only if it starts with a byte-order mark.
    encoding = "utf-8-sig" if separator_of(named) else "utf-8"
    # JSON can hold half of a surrogate pair, and UTF-8 cannot.
    return path.open(mode, encoding=encoding, newline="", errors="backslashreplace")


def separator_of(path: Path) -> str | None:
    return _SEPARATORS.get(path.suffix.lower())


def write_table(rows: Iterable[Sequence[Any]], file: IO[str], separator: str) -> None:
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_formula, row) for row in rows)


def write_rows(
    rows: Iterable[Sequence[Any]], names: Sequence[str], path: Path, named: Path
) -> None:
    """Any table, in the format that `named` ends in, or else as JSON Lines."""
    if is_workbook(named):
        write_workbook(rows, path, names)
        return
    with open_text(path, "w", named) as file:
        if separator := separator_of(named):
            write_table(itertools.chain([names], rows), file, separator)
        else:
            lines = (Prediction(kept=dict(zip(names, row, strict=True))) for row in rows)
            write_json_lines(lines, file, ())


def _escape_formula(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    risky = re.match(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]", text)
    return "'" + text if risky and not re.fullmatch(r"[-+]\d+(\.\d+)?", text) else text
