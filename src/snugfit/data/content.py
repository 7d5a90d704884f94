"""Telling from a column's first rows whether its texts are texts and its labels are labels."""

import re
from collections.abc import Sequence
from typing import Any

from snugfit.data.cells import as_list, as_number
from snugfit.data.columns import count_words
from snugfit.data.table import SAMPLE_RECORDS

_LEAST_TEXTS, _LEAST_LABELS = 4, 8
_FEW_ROWS = 100
"""So few rows may well have a class each."""
_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["'].*[}\]]\s*""", re.DOTALL)
_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d|\d\d?([./])\d\d?\2\d{4}")
# A number, a date or a time.
_NUMERAL = r"[-+]?\.?\d(?:[\d.,:/Z]|[-T]\d|e[-+]?\d|\+\d\d:)*+"
_NEVER_TEXTS = {
    "numbers": re.compile(rf"\[*+\s*+{_NUMERAL}(?:[\s,\[\]]++{_NUMERAL})*+[\s\]]*+"),
    "flags": re.compile(r"true|false", re.IGNORECASE),
    "ids": re.compile(r"(?=\D*\d)[-\da-fA-F]{16,}"),
    "objects": _OBJECT,
    "lists": re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL),
}
# Under a name such as `text`, these could be product codes to classify.
_SELDOM_TEXTS = {
    "file names": re.compile(r"\S+\.(txt|pdf|docx?|jpe?g|png|wav|mp3|flac)", re.IGNORECASE),
    # Such as doc_7 and D15559, but not the words B12 and mp3.
    "ids": re.compile(r"[a-zA-Z]+[-_:#]\d[-\w]*|(?=(\D*\d){4})[-\w]{5,64}", re.ASCII),
}


def not_texts(values: Sequence[Any], *, called_text: bool) -> str | None:
    """What nearly all of these cells hold if that is not text, such as "numbers"."""
    cells = [item for value in values for item in (value if isinstance(value, list) else [value])]
    texts = [t if len(t := str(cell).strip()) < 400 else t[:200] + t[-200:] for cell in cells]
    if len(texts) < _LEAST_TEXTS or len(set(texts)) < 2:
        return None
    for kind, pattern in (*_NEVER_TEXTS.items(), *(() if called_text else _SELDOM_TEXTS.items())):
        if sum(bool(pattern.fullmatch(text)) for text in texts) >= 0.9 * len(texts):
            return kind
    return None


def are_objects(values: Sequence[Any]) -> bool:
    return sum(bool(_OBJECT.fullmatch(str(value))) for value in values) > len(values) / 2


def are_dates(values: Sequence[Any]) -> bool:
    return sum(bool(_DATE.match(str(value))) for value in values) > len(values) / 2


def are_vectors(values: Sequence[Any]) -> bool:
    """Whether the cells hold a probability or a count for each class, and not a list of labels."""
    vectors = [vector for value in values if (vector := _numbers(value))]
    numbers = {number for vector in vectors for number in vector}
    if len(vectors) <= len(values) / 2 or numbers <= {0, 1} or max(map(len, vectors)) < 2:
        return False
    same_size = len(set(map(len, vectors))) == 1
    if not all(number.is_integer() for number in numbers):
        return same_size or all(0 <= number <= 1 for number in numbers)
    lists = (vector for value in values if as_list(value) and (vector := _numbers(value)))
    return same_size and any(len(set(vector)) < len(vector) for vector in lists)


def _numbers(cell: Any) -> list[float]:
    """Empty unless it holds numbers alone."""
    items = as_list(cell) or re.split(r"[\s,;|]+", str(cell)[:100_000].strip(" []()"))
    numbers = [number for item in items if (number := as_number(item)) is not None]
    return numbers if len(numbers) == len(items) else []


def are_measurements(values: Sequence[Any]) -> bool:
    """Whether these are numbers on a scale that has too many steps for each to be a class."""
    numbers = [number for value in values if (number := as_number(value)) is not None]
    if len(numbers) < 0.9 * len(values) or all(number.is_integer() for number in numbers):
        return False
    return len(set(numbers)) >= min(12, max(_LEAST_LABELS, len(numbers) / 2))


def are_free_texts(values: Sequence[Any], *, called_label: bool, called_text: bool) -> bool:
    """Whether the cells are too different from each other, or too long, to be classes.

    Their column's name decides where the cells leave a doubt.
    """
    lists = [as_list(value) for value in values]
    texts = [str(t) for v, items in zip(values, lists, strict=True) for t in items or [v]]
    if len(texts) < (2 if called_text else _LEAST_LABELS):
        return False
    words = sum(count_words(text[:200]) for text in texts) / len(texts)
    # A large file may have thousands of classes, few of which recur in its first rows.
    may_be_classes = any(lists) or len(values) > 0.9 * SAMPLE_RECORDS
    may_be_classes |= called_label and len(values) < _FEW_ROWS
    if len(set(texts)) > 0.8 * len(texts):
        return words >= 3 or not may_be_classes
    return words >= 12 and not called_label


def are_flags(values: Sequence[Any]) -> bool:
    return {as_number(value) for value in values} in ({0, 1}, {-1, 1})


def are_similarities(values: Sequence[Any]) -> bool:
    numbers = {as_number(value) for value in values}
    on_a_scale = all(number is not None and -1 <= number <= 5 for number in numbers)
    return on_a_scale and sum(bool(number and number % 1) for number in numbers) > 2
