"""Warning about suspicious labels, sorting labels, and matching them to a trained head's."""

import itertools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from snugfit.errors import listing

OTHER_TASKS = (
    "To generate text, give --task seq2seq or --task lm. To predict numbers, give --task regress."
)
_SEPARATORS = ",;|#/+& "
_OPPOSITES = {
    *(("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"), ("neg", "pos")),
    *(("bad", "good"), ("wrong", "right"), ("low", "high"), ("rejected", "accepted")),
}
_NEGATIONS = ("not", "non", "no", "un", "in", "ir", "dis", "mis")


def normalize_label(label: str) -> str:
    """Drop differences that are easy to miss: case, width, spaces and invisible characters."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    visible = (c for c in plain if not c.isspace() and unicodedata.category(c) not in ("Cf", "Cc"))
    # Variation selectors only choose how an emoji is drawn.
    return re.sub("[\ufe00-\ufe0f]", "", "".join(visible)).rstrip(".")


def hardly_recur(labels: int, rows: int) -> bool:
    return labels > max(7, 0.8 * rows)


def label_warnings(labels: list[str], rows: int, *, single_label: bool) -> list[str]:
    warnings = []
    if single_label and hardly_recur(len(labels), rows):
        warnings.append(
            f"Nearly every row has a label of its own ({len(labels):,} labels in {rows:,} rows), "
            f"so these do not look like classes. {OTHER_TASKS} Or is --label the wrong column?"
        )
    elif single_label and (joined := _joined_labels(labels)):
        separator, examples = joined
        warnings.append(
            f"{len(examples):,} labels look like several joined by {separator!r}, such as "
            f"{listing(examples, 3)}. Each counts as a separate class. To split them, give "
            f"--label-separator {separator!r}."
        )
    spellings = Counter(plain := [normalize_label(label) for label in labels])
    if alike := [label for label, key in zip(labels, plain, strict=True) if spellings[key] > 1]:
        warnings.append(f"These look like one label, but count as several: {listing(alike)}.")
    return warnings


def _joined_labels(labels: list[str]) -> tuple[str, list[str]] | None:
    """Find labels such as "late,lost" that join several labels. Return the separator and them.

    A part counts as a label if it also occurs alone, or is first in one label and later in another.
    That excludes hierarchies such as `food/price`, whose parts keep their positions.
    """
    best: tuple[str, list[str]] | None = None
    for separator in _SEPARATORS:
        joined = (label for label in labels if separator in label)
        split = {label: [part.strip() for part in label.split(separator)] for label in joined}
        positions = defaultdict(set)
        for parts in split.values():
            for index, part in enumerate(parts):
                positions[part].add(bool(index))
        # Spaces are exempt: words change position in names such as "card arrival" and "lost card".
        moving = {part for part, seen in positions.items() if len(seen) > 1 and separator != " "}
        known = set(labels) | moving
        found = [label for label, parts in split.items() if known.issuperset(parts)]
        # In "a, b" both the comma and the space could be the separator. The comma wins a tie.
        if found and len(found) > len(best[1] if best else ()):
            best = separator, found
    return best


def label_order(label: str) -> tuple[float, str]:
    """A sort key: numbers first, by value, then words."""
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else math.inf, label


def match_labels(saved: Sequence[str], labels: Sequence[str]) -> dict[int, int]:
    """Map indices in `labels` to indices in `saved`, the labels that a head was trained on.

    Exact names match first. The rest match after normalization, where that is unambiguous.
    """
    numbers = {label: number for number, label in enumerate(saved)}
    rows = {new: numbers[label] for new, label in enumerate(labels) if label in numbers}

    def by_spelling(names: Sequence[str], taken: set[int]) -> dict[str, int]:
        # transformers' default names for the labels 0 and 1 are LABEL_0 and LABEL_1.
        free = {
            number: re.sub(r"^label_(?=\d+$)|(?<=\w)_(?=\w)", "", normalize_label(name))
            for number, name in enumerate(names)
            if number not in taken
        }
        counts = Counter(free.values())
        return {plain: number for number, plain in free.items() if counts[plain] == 1}

    old, new = by_spelling(saved, set(rows.values())), by_spelling(labels, set(rows))
    return rows | {number: old[plain] for plain, number in new.items() if plain in old}


def low_and_high(labels: Sequence[str]) -> tuple[str, str] | None:
    """Two labels in the order no, yes, if their names tell: 0 and 1, or not_spam and spam."""
    for low, high in itertools.permutations(labels) if len(labels) == 2 else ():
        no, yes = (re.sub("[-_]", "", normalize_label(label)) for label in (low, high))
        if label_order(low)[0] < label_order(high)[0] < math.inf or (no, yes) in _OPPOSITES:
            return low, high
        if no.endswith(yes) and no.removesuffix(yes) in _NEGATIONS:
            return low, high
    return None
