"""Finding the columns that hold the text and the label."""

import re
from collections.abc import Sequence
from typing import Any

from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, did_you_mean, listing

# A name in the first set settles it. One in the second does if it is the only such name.
_TEXT_NAMES = (
    {"text", "texts"},
    {"sentence", "review", "content", "tweet", "comment", "message", "body", "document"}
    | {"utterance", "comment_text", "review_text", "tweet_text", "full_text"},
)
_LABEL_NAMES = (
    {"label", "labels"},
    {"category", "class", "target", "sentiment", "polarity", "intent", "topic", "emotion", "y"},
)
_TAGGING_NAMES = {"text": {"tokens", "words"}, "label": {"tags", "ner_tags"}}
_INDEX_NAME = re.compile(r"|unnamed:_\d+|index|idx|(.*_)?id")
USUAL_NAMES = set().union(*_TEXT_NAMES, *_LABEL_NAMES)


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def named_column(table: Table, wanted: str, option: str) -> int:
    """A header's name beats a number, and its exact spelling beats another."""
    for spell in (str, plain_name):
        matches = [n for n, name in enumerate(table.columns) if spell(name) == spell(wanted)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"Columns {listing(matches)} are all called {wanted!r}. Give {option} a number."
            )
    if wanted.isdecimal() and int(wanted) < len(table.columns):
        return int(wanted)
    if not table.named:
        known = f"There is no header, so give a number from 0 to {len(table.columns) - 1}."
    else:
        known = f"The columns are {listing(table.columns)}.{did_you_mean(wanted, table.columns)}"
    raise InputError(f"There is no column {wanted!r} for {option}. {known}")


def find_column(
    role: str, table: Table, sample: Sequence[Cells], task: str, taken: set[int]
) -> int:
    """The only sensible column for the role, `text` or `label`: by its name, else its content."""
    if role in table.roles and table.roles[role] not in taken:
        return table.roles[role]
    free = _free_columns(table, taken)
    names = _TEXT_NAMES if role == "text" else _LABEL_NAMES
    found = _by_name(table, free, (_TAGGING_NAMES[role], *names) if task == "tag" else names)
    if not found and role == "text":
        free = [n for n in free if n not in _by_name(table, free, _LABEL_NAMES)]
        found = [n for n in free if _is_prose(_values(sample, n))] or free
    elif not found:
        free = [n for n in free if _values(sample, n)]
        found = [n for n in free if _repeats(_values(sample, n))] or free
    return _the_only(table, sample, found, role)


def _free_columns(table: Table, taken: set[int]) -> list[int]:
    names = enumerate(map(plain_name, table.columns))
    return [n for n, name in names if n not in taken and not _INDEX_NAME.fullmatch(name)]


def _by_name(table: Table, free: list[int], tiers: Sequence[set[str]]) -> list[int]:
    matches = ([n for n in free if plain_name(table.columns[n]) in names] for names in tiers)
    return next(filter(None, matches), [])


def _values(sample: Sequence[Cells], column: int) -> list[Any]:
    return [cells[column] for cells in sample if cells[column] is not None and str(cells[column])]


def _repeats(values: list[Any]) -> bool:
    return len(set(map(str, values))) <= 0.75 * len(values)


def _is_prose(values: list[Any]) -> bool:
    """Several words a cell, mostly of letters: not a date, a name, a link or a label."""
    texts = [value[:200] for value in values if isinstance(value, str)]
    joined = "".join(texts)
    # Chinese and Japanese are written without spaces.
    words = sum(len(text.split()) for text in texts) + sum(c >= "\u2e80" for c in joined) / 2
    lettered = sum(map(str.isalpha, joined)) > 0.5 * len(joined)
    return lettered and words >= 2.5 * len(texts) and len(set(texts)) > 0.2 * len(texts)


def _the_only(table: Table, sample: Sequence[Cells], found: list[int], role: str) -> int:
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(
            f"No column is left for the {role}. Read as {table.format}, it has the columns "
            f"{listing(table.columns)}. Name one with --{role}, or give another --format."
        )
    lines = [f"  {table.columns[n][:40]!r}: {listing(_values(sample, n)[:2])}" for n in found[:8]]
    raise InputError(
        "\n".join([f"Several columns could be the {role}. Choose one with --{role}:", *lines])
    )
