"""What is suspicious about a set of labels, their order, and how they match a trained head's."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from snugfit.errors import listing

OTHER_TASKS = "For texts to write, give --task lm, and for scores --task regress."
_SEPARATORS = ",;|#/+& "


def plain_label(label: str) -> str:
    """Without what the eye passes over: letter case and width, spaces and invisible characters."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    visible = (c for c in plain if not c.isspace() and unicodedata.category(c) not in ("Cf", "Cc"))
    # Variation selectors only choose how an emoji is drawn.
    return re.sub("[\ufe00-\ufe0f]", "", "".join(visible)).rstrip(".")


def label_warnings(labels: list[str], rows: int, *, one_a_row: bool) -> list[str]:
    warnings = []
    if one_a_row and len(labels) > max(7, 0.8 * rows):
        warnings.append(
            f"Nearly every row has a label of its own ({len(labels):,} labels in {rows:,} rows), "
            f"so these are hardly classes. {OTHER_TASKS} Or is --label the wrong column?"
        )
    elif one_a_row and (joined := _joined_labels(labels)):
        separator, examples = joined
        warnings.append(
            f"{len(examples):,} labels look like several joined by {separator!r}, such as "
            f"{listing(examples, 3)}. Each counts as a class of its own. To split them, give "
            f"--label-separator {separator!r}."
        )
    spellings = Counter(plain := [plain_label(label) for label in labels])
    if alike := [label for label, own in zip(labels, plain, strict=True) if spellings[own] > 1]:
        warnings.append(f"These look like one label, but count as several: {listing(alike)}.")
    return warnings


def _joined_labels(labels: list[str]) -> tuple[str, list[str]] | None:
    """Labels made of parts that are labels too, or that come first in one and later in another.

    The parts of a hierarchy, such as `food/price`, keep their places.
    """
    best: tuple[str, list[str]] | None = None
    for separator in _SEPARATORS:
        split = {
            own: [p.strip() for p in own.split(separator)] for own in labels if separator in own
        }
        places = defaultdict(set)
        for parts in split.values():
            for place, part in enumerate(parts):
                places[part].add(bool(place))
        # Words move about in ordinary names, such as "card arrival" and "lost card".
        moving = {part for part, own in places.items() if len(own) > 1 and separator != " "}
        known = set(labels) | moving
        found = [label for label, parts in split.items() if known.issuperset(parts)]
        # Of "a, b", both the comma and the space could be the separator.
        if found and len(found) > len(best[1] if best else ()):
            best = separator, found
    return best


def label_order(label: str) -> tuple[float, str]:
    """Numbers by value, then words."""
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else math.inf, label


def match_labels(saved: Sequence[str], labels: Sequence[str]) -> dict[int, int]:
    """For each label that a head has learnt, by its number in `labels`, its number in `saved`.

    A name matches as it is, or else in another spelling if that leaves no doubt.
    """
    numbers = {label: number for number, label in enumerate(saved)}
    rows = {new: numbers[label] for new, label in enumerate(labels) if label in numbers}

    def by_spelling(names: Sequence[str], taken: set[int]) -> dict[str, int]:
        # transformers calls the labels 0 and 1 LABEL_0 and LABEL_1 unless it is told their names.
        free = {
            number: re.sub(r"^label_(?=\d+$)|(?<=\w)_(?=\w)", "", plain_label(name))
            for number, name in enumerate(names)
            if number not in taken
        }
        counts = Counter(free.values())
        return {plain: number for number, plain in free.items() if counts[plain] == 1}

    old, new = by_spelling(saved, set(rows.values())), by_spelling(labels, set(rows))
    return rows | {number: old[plain] for plain, number in new.items() if plain in old}


def describe_match(saved: Sequence[str], labels: Sequence[str], rows: dict[int, int]) -> str:
    added = [label for number, label in enumerate(labels) if number not in rows]
    dropped = [saved[number] for number in sorted(set(range(len(saved))) - set(rows.values()))]
    renamed = [
        f"{saved[o]} as {labels[n]}" for n, o in sorted(rows.items()) if saved[o] != labels[n]
    ]
    parts = [f"keeps what it has learnt for {len(rows):,} of its {len(saved):,} labels"]
    parts[0] += f" ({listing(renamed, 4)})" if renamed else ""
    parts += [f"adds {listing(added)}"] if added else []
    parts += [f"drops {listing(dropped)}"] if dropped else []
    return f"The model's head {'; '.join(parts)}."
