"""A cell's value as a text, a label or a mark."""

import math
import re
import unicodedata
from typing import Any

from snugfit.data import limits
from snugfit.errors import InputError

_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0{1,2}")
_HELD_OUT = {"true", "1", "yes", "valid", "validation", "val", "dev", "test", "eval"}
_TRAINED_ON = {"false", "0", "no", "train", "training", ""}


class Unusable(Exception):
    """The row is skipped. The message completes "a row that"."""


def as_text(cell: Any) -> str:
    if not isinstance(cell, str):
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        if hasattr(cell, "__len__"):
            raise Unusable(f"has a {type(cell).__name__} where one value is expected")
        return str(cell)
    if len(cell) > limits.CELL_CHARACTERS:
        raise InputError(
            f"A cell is longer than the limit of {limits.CELL_CHARACTERS:,} characters."
        )
    if cell.isascii():
        return cell
    # JSON can spell half of an emoji, as in a tweet cut short, and tokenizers refuse that.
    return cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_label(cell: Any) -> str:
    label = unicodedata.normalize("NFC", as_text(cell).strip())
    if not label:
        raise Unusable("has no label")
    if len(label) > limits.LABEL_CHARACTERS:
        raise InputError(
            f"A label is longer than the limit of {limits.LABEL_CHARACTERS:,} characters. "
            "Is --label the right column?"
        )
    # One gap in a column of whole numbers makes pandas write them all as floats.
    return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(label)) else label


def as_held_out(cell: Any) -> bool:
    mark = as_text(cell).strip().casefold().removesuffix(".0")
    if mark not in _HELD_OUT and mark not in _TRAINED_ON:
        raise InputError(
            f"--valid-column holds {mark[:40]!r}. Mark validation rows with true, 1, valid, dev or "
            "test, and the others with false, 0 or train."
        )
    return mark in _HELD_OUT


def label_order(label: str) -> tuple[float, str]:
    """Numbers by value, then words."""
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else math.inf, label
