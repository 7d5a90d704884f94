"""Parsing a cell as a text, a list, a label, a score or a flag."""

import ast
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from snugfit.data import limits
from snugfit.data.words import within_limit
from snugfit.errors import InputError, listing

_INTEGER_AS_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0{1,2}")
_ITEM = re.compile(
    r""" '(?:[^'\\\n]|\\.)*+' | "(?:[^"\\\n]|\\.)*+" | -?\d+(?:\.\d*)? """, re.VERBOSE
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# "1,234" is excluded, because its comma could also separate thousands.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")
_GROUPED_BY_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*['"\]]""")
_LARGEST_SCORE = 1e15
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_HELD_OUT = {"true", "1", "yes", "valid", "validation", "val", "dev", "test", "eval"}
_TRAINED_ON = {"false", "0", "no", "train", "training", ""}


class Unusable(Exception):
    """Skip this row. `reason` follows "Skipped a row that", and `found` is the bad value."""

    def __init__(self, reason: str, found: str = "") -> None:
        super().__init__(reason)
        self.found = found


class LeftOut(Unusable):
    """The row is skipped on purpose, so it does not count towards --max-skipped."""


class Malformed(Unusable):
    """A value is wrong, not just missing. This stops training unless --max-skipped is given."""

    option = "--label"
    """The option that names the value's column."""


def as_text(cell: Any) -> str:
    if not isinstance(cell, str):
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        if isinstance(cell, Mapping):
            raise Unusable("has an object where one value is expected (name its key as COLUMN.KEY)")
        if hasattr(cell, "__len__"):
            raise Unusable(f"has a {type(cell).__name__} where one value is expected")
        return str(cell)
    if len(cell) > limits.CELL_CHARACTERS:
        raise limits.exceeded("A cell", limits.CELL_CHARACTERS, "characters")
    if cell.isascii():
        return cell
    # Replace lone surrogates (half an emoji in a truncated tweet), which tokenizers reject.
    return cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_list(cell: Any) -> list[Any] | None:
    """Parse a list, including one that pandas or numpy saved as text. None for anything else."""
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, list | tuple | set | np.ndarray) else None
    text = cell.strip()
    if text[:1] != "[" or text[-1] != "]" or _ITEM.sub("", text[1:-1]).replace(",", "").strip():
        return None
    try:
        return [ast.literal_eval(i) if "\\" in i else _unquoted(i) for i in _ITEM.findall(text)]
    except (SyntaxError, ValueError):
        return None


def _unquoted(item: str) -> str:
    return item[1:-1] if item[0] in "'\"" else item.removesuffix(".")


def is_list_of_texts(cell: Any) -> bool:
    """Whether it is a text such as "['a', 'b']". "[1]" is more likely meant as it stands."""
    return isinstance(cell, str) and bool(_LIST_OF_TEXTS.match(cell)) and as_list(cell) is not None


def as_texts(cell: Any, *, parse: bool = True) -> list[str]:
    """A cell holds one text, or a list of them. With `parse`, that list may be written as text."""
    is_list = not isinstance(cell, str) or (parse and is_list_of_texts(cell))
    items = as_list(cell) if is_list else None
    return [text for text in map(as_text, [cell] if items is None else items) if text.strip()]


def as_words(cell: Any) -> list[str]:
    words = as_list(cell)
    if words is None:
        words = as_text(cell).split(maxsplit=limits.SENTENCE_WORDS)
    return within_limit(map(as_text, words))


def as_labels(cell: Any, separator: str | None) -> list[str] | None:
    """The cell's labels, or None if the cell is not a list and there is no `separator`."""
    parts = as_list(cell)
    if parts is None and separator:
        parts = as_text(cell).split(separator)
    if parts is None:
        return None
    return list(dict.fromkeys(as_label(part) for part in parts if as_text(part).strip()))


def as_flag(cell: Any) -> bool:
    value = as_text(cell).strip().casefold().removesuffix(".0")
    if value not in _FLAGS:
        raise Malformed("has neither 0 nor 1 for one of its labels", value)
    return _FLAGS[value]


def as_number(cell: Any) -> float | None:
    """For judging a column by its values. Flags count as 1 and 0, and anything else is None."""
    if not isinstance(cell, str) and hasattr(cell, "__len__"):
        return None
    text = str(cell).strip().casefold()
    if text in _FLAGS:
        return float(_FLAGS[text]) if text else None
    return float(text) if len(text) < 40 and _NUMBER.fullmatch(text) else None


class ScoreReader:
    """Reads a column's numbers. Its other cells show whether "2,615" has a decimal comma."""

    def __init__(self, sample: Iterable[Any], *, flags: bool = False, wide: bool = False) -> None:
        """With `flags`, true and yes are 1, and false and no are 0.

        A `wide` column may hold thousands even if its other numbers are small.
        """
        self._flags = flags
        self._decimal_commas = self._thousands_commas = self._decimal_points = False
        self._largest = _LARGEST_SCORE if wide else 0.0
        for cell in sample:
            self._learn_from(str(cell).strip().replace("−", "-"))

    def _learn_from(self, text: str) -> None:
        if "," not in text:
            is_clear = "." in text and not _GROUPED_BY_POINTS.fullmatch(text)
            self._decimal_points |= is_clear and bool(_NUMBER.fullmatch(text))
        elif _DECIMAL_COMMA.fullmatch(text) or _GROUPED_BY_POINTS.fullmatch(text):
            self._decimal_commas = True
            self._largest = max(self._largest, abs(float(_with_decimal_point(text))))
        elif _GROUPED_BY_COMMAS.fullmatch(text):
            self._thousands_commas |= "." in text or text.count(",") > 1

    def read(self, cell: Any) -> float:
        text = as_text(cell).strip().replace("−", "-")
        if not text:
            raise Unusable("has no score")
        if self._flags and text.casefold() in _FLAGS:
            return float(_FLAGS[text.casefold()])
        self._learn_from(text)
        commas_are_decimal = self._decimal_commas and not self._thousands_commas
        if _DECIMAL_COMMA.fullmatch(text):
            text = _with_decimal_point(text)
        elif commas_are_decimal and _GROUPED_BY_POINTS.fullmatch(text):
            if "," in text or text.count(".") > 1:
                text = _with_decimal_point(text)
            elif self._largest >= 100 and not self._decimal_points:
                raise Malformed("has a score whose point may separate thousands", text)
        elif commas_are_decimal and re.fullmatch(r"[-+]?\d+,\d{3}", text):
            text = _with_decimal_point(text)
        if not _NUMBER.fullmatch(text):
            raise Malformed("has a score that is not a number", text)
        if abs(float(text)) > _LARGEST_SCORE:
            raise Malformed(f"has a score beyond {_LARGEST_SCORE:g}", text)
        return float(text)


def _with_decimal_point(text: str) -> str:
    return text.replace(".", "").replace(",", ".")


def as_label(cell: Any) -> str:
    text = as_text(cell).strip()
    if not text:
        raise Unusable("has no label")
    if len(text) > limits.LABEL_CHARACTERS:
        raise limits.exceeded("A label", limits.LABEL_CHARACTERS, "characters", limits.NOT_LABELS)
    return _normalized_label(text)


@functools.lru_cache(maxsize=1024)
def _normalized_label(label: str) -> str:
    label = unicodedata.normalize("NFC", label)
    # One missing value makes pandas write a column of integers as floats, so "1.0" means "1".
    return match[1] if (match := _INTEGER_AS_FLOAT.fullmatch(label)) else label


def as_declared_labels(given: Sequence[str]) -> dict[str, None]:
    """`--labels` in their order, each spelt as it would be read from a cell."""
    labels = dict.fromkeys(as_label(label) for label in given if label.strip())
    if len(labels) < max(len(given), 2):
        raise InputError(f"--labels needs two or more different labels, not {listing(given)}.")
    return labels


def as_group(cell: Any) -> str:
    items = as_list(cell)
    if items is not None or isinstance(cell, Mapping | bytes):
        return str(items or cell) if items != [] else ""
    text = as_text(cell).strip()
    return match[1] if (match := _INTEGER_AS_FLOAT.fullmatch(text)) else text


def as_held_out(cell: Any) -> bool:
    value = as_text(cell).strip().casefold().removesuffix(".0")
    if value not in _HELD_OUT and value not in _TRAINED_ON:
        raise InputError(
            f"--valid-column holds {value[:40]!r}. Mark validation rows with true, 1, valid, dev "
            "or test, and the others with false, 0 or train."
        )
    return value in _HELD_OUT


def is_missing(cell: Any) -> bool:
    """An empty list is not: as spans, it says that the text has none."""
    return (isinstance(cell, str) or not hasattr(cell, "__len__")) and not as_text(cell).strip()
