"""Limits on input size. They are far above real use, and stop a wrong file from filling RAM."""

from snugfit.data.labels import OTHER_TASKS
from snugfit.errors import InputError

CELL_CHARACTERS = 10_000_000
CELL_LINES = 200_000
LINE_CHARACTERS = 16_000_000
SENTENCE_WORDS = 200_000
COLUMNS = 20_000
NESTING = 100
PAIRS_A_ROW = 10_000
LABELS = 50_000
LABEL_CHARACTERS = 1_000
WORKBOOK_TEXT_BYTES = 500_000_000
PARQUET_BYTES_A_ROW = 64_000_000
NOT_LABELS = f"Is --label the right column? {OTHER_TASKS}"


def exceeded(what: str, limit: int, unit: str, remedy: str = "") -> InputError:
    return InputError(f"{what} is past the limit of {limit:,} {unit}. {remedy}".rstrip())


def check_labels(count: int, name: str) -> None:
    if count > LABELS:
        raise exceeded(name, LABELS, "labels", NOT_LABELS)


def check_pairs(count: int) -> None:
    if count > PAIRS_A_ROW:
        raise exceeded("The row", PAIRS_A_ROW, "pairs", "Split its lists over several rows.")


def check_width(columns: int) -> None:
    if columns > COLUMNS:
        raise exceeded("A row", COLUMNS, "columns")
