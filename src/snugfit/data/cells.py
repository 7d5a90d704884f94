"""A cell's value as a text, a label or a mark."""

import functools
import math
import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from snugfit.data import limits
from snugfit.errors import InputError, listing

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
        raise limits.past("A cell", limits.CELL_CHARACTERS, "characters")
    if cell.isascii():
        return cell
    # JSON can spell half of an emoji, as in a tweet cut short, and tokenizers refuse that.
    return cell.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_words(cell: Any) -> list[str]:
    if isinstance(cell, list | tuple | np.ndarray):
        return [as_text(word) for word in cell]
    return as_text(cell).split()


def as_label(cell: Any) -> str:
    text = as_text(cell).strip()
    if not text:
        raise Unusable("has no label")
    if len(text) > limits.LABEL_CHARACTERS:
        remedy = "Is --label the right column?"
        raise limits.past("A label", limits.LABEL_CHARACTERS, "characters", remedy)
    return _one_spelling(text)


@functools.lru_cache(maxsize=1024)
def _one_spelling(label: str) -> str:
    label = unicodedata.normalize("NFC", label)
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


def label_warnings(labels: list[str], rows: int) -> list[str]:
    warnings = []
    if len(labels) > max(20, 0.9 * rows):
        warnings.append("Nearly every row has a label of its own. Is --label the right column?")
    plain = {label: unicodedata.normalize("NFKC", label).casefold().rstrip(".") for label in labels}
    spellings = Counter(plain.values())
    if alike := [label for label in labels if spellings[plain[label]] > 1]:
        warnings.append(f"These look like one label, but count as several: {listing(alike)}.")
    return warnings


def label_order(label: str) -> tuple[float, str]:
    """Numbers by value, then words."""
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else math.inf, label
