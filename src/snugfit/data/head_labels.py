"""Which labels a head has after training on other rows, and which learnt row each starts from."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from snugfit.data.labels import low_and_high, match_labels, normalize_label
from snugfit.errors import listing

_OUTSIDE_TAG = "O"
_INTEGER = re.compile(r"-?\d+")
_TAG = re.compile(r"([BIESLU][-_])(.+)")


class HeadLabels(NamedTuple):
    labels: list[str]
    rows: dict[int, int]
    """A label's number in the trained head, by its number in `labels`."""


def fit_labels(learnt: Sequence[str], found: Sequence[str], *, declared: bool) -> HeadLabels:
    """The `learnt` labels in their order, spelt as in the data, and then the data's new ones.

    The head has only the `found` labels if the user `declared` them, or if they are another task's.
    """
    rows = _by_position(learnt, found, declared=declared) or match_labels(learnt, found)
    rows = rows or _by_meaning(learnt, found)
    names = {old: found[new] for new, old in rows.items()}
    # Every tag set has O, so sharing that one alone does not make it the same task.
    if declared or set(names.values()) <= {_OUTSIDE_TAG}:
        return HeadLabels(list(found), rows)
    added = [label for new, label in enumerate(found) if new not in rows]
    labels = [names.get(old) or _respelt(learnt, old, names) for old in range(len(learnt))]
    if len({*labels, *added}) < len(labels) + len(added):
        labels = [names.get(old, label) for old, label in enumerate(learnt)]
    return HeadLabels(labels + added, {old: old for old in range(len(learnt))})


def _is_unnamed(learnt: Sequence[str]) -> bool:
    return all(label == f"LABEL_{number}" for number, label in enumerate(learnt))


def _integers(labels: Sequence[str]) -> list[int]:
    """None of them, unless all are."""
    return list(map(int, labels)) if all(map(_INTEGER.fullmatch, labels)) else []


def _are_consecutive(numbers: list[int]) -> bool:
    return len(numbers) > 1 and max(numbers) - min(numbers) + 1 == len(set(numbers))


def _by_position(learnt: Sequence[str], found: Sequence[str], *, declared: bool) -> dict[int, int]:
    """As many labels as outputs, where one side has only numbers and no names."""
    numbers = _integers(found)
    if len(found) != len(learnt) or any(map(_INTEGER.fullmatch, learnt)):
        return {}
    if declared and bool(numbers) != _is_unnamed(learnt):
        return {number: number for number in range(len(found))}
    if _are_consecutive(numbers):
        return {new: number - min(numbers) for new, number in enumerate(numbers)}
    return {}


def _by_meaning(learnt: Sequence[str], found: Sequence[str]) -> dict[int, int]:
    """Where no name is the same. It matches every label of the data, or none."""
    if numbers := _integers(found):
        # Such as "1 star" to "5 stars".
        leading = _integers([label.partition(" ")[0] for label in learnt])
        outputs = leading or list(range(len(learnt)))
        # The labels 0 and 1 may well be the whole of another task, but 0 and 2 lack one.
        is_whole = not leading and _are_consecutive(numbers) and min(numbers) <= 1
        if is_whole or not set(numbers) <= set(outputs):
            return {}
        return dict(enumerate(map(outputs.index, numbers)))
    if (pair := low_and_high(found)) and len(learnt) == 2:
        is_flag = normalize_label(pair[1]) in ("true", "yes")
        theirs = learnt if _is_unnamed(learnt) else low_and_high(learnt)
        if theirs and (is_flag or _is_unnamed(learnt) or _integers(learnt)):
            return dict(zip(map(found.index, pair), map(learnt.index, theirs), strict=True))
    matches = [[n for n, old in enumerate(learnt) if _abbreviates(new, old)] for new in found]
    distinct = {match[0] for match in matches if len(match) == 1}
    return dict(enumerate(match[0] for match in matches)) if len(distinct) == len(found) else {}


def _abbreviates(one: str, other: str) -> bool:
    short, long = sorted(map(normalize_label, (one, other)), key=len)
    return len(short) >= 3 and short.isalpha() and long.startswith(short)


def _respelt(learnt: Sequence[str], absent: int, names: dict[int, str]) -> str:
    """A label that the data lacks, written as the data writes the others."""
    numbers, label = _integers(list(names.values())), learnt[absent]
    shifts = {number - old for number, old in zip(numbers, names, strict=False)}
    if len(shifts) == 1 and not _INTEGER.fullmatch(label):
        return str(absent + shifts.pop())
    # I-PER must become I-per beside B-per, or it would end that span.
    for old, name in names.items() if (tag := _TAG.fullmatch(label)) else ():
        if tag and learnt[old][2:] == tag[2] and (renamed := _TAG.fullmatch(name)):
            return tag[1] + renamed[2]
    return label


def describe_change(learnt: Sequence[str], found: Sequence[str], head: HeadLabels) -> str:
    labels, rows = head
    if not rows:
        text = f"The model's head is for {listing(learnt)}, so these labels get a new one."
        if len(found) <= len(learnt) and (_is_unnamed(learnt) or _integers(found)):
            text += f" To keep it, give --labels with yours for those {len(learnt):,}, in order."
        return text
    pairs = [(learnt[old], labels[new]) for new, old in sorted(rows.items())]
    renamed = [f"{old} as {new}" for old, new in pairs if old != new]
    parts = [f"keeps its weights for {len(rows):,} of its {len(learnt):,} labels"]
    parts[0] += f" ({listing(renamed, 4)})" if renamed else ""
    if added := [label for new, label in enumerate(labels) if new not in rows]:
        parts.append(f"adds {listing(added)}")
    if dropped := [learnt[old] for old in sorted(set(range(len(learnt))) - set(rows.values()))]:
        parts.append(f"drops {listing(dropped)}")
    text = f"The model's head {'; '.join(parts)}."
    if absent := sorted(set(labels) - set(found)):
        text += f" No training row has {listing(absent)}. --labels can leave labels out."
    if renamed and _integers(found) and not _is_unnamed(learnt):
        text += " If your numbers mean otherwise, list them in the head's order with --labels."
    return text
