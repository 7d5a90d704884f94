"""The statistics that `check` collects from streamed rows, using about 20 bytes per row."""

import heapq
import math
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from snugfit.data import limits
from snugfit.data.reader import Reader
from snugfit.data.row import Row

_LONGEST_SHOWN = 5
_BINS = 10


class Repeats(NamedTuple):
    rows: int
    examples: list[tuple[str, str]]
    """The locations of a few of the matching pairs."""


class Survey:
    def __init__(self, reader: Reader, show: int) -> None:
        self.reader, self._show = reader, show
        self.labels: Counter[str] = Counter()
        self.lengths: Counter[int] = Counter()
        self.examples: list[dict[str, Any]] = []
        self.several_labels, self.cut = False, 0
        self.held_out = array("b")
        self._longest_rows: list[tuple[int, int, str]] = []
        self._longest_words: list[tuple[int, int, str]] = []
        self._texts, self._targets = array("q"), array("i")
        self._numbers, self._sources = array("I"), array("I")

    def __len__(self) -> int:
        return len(self._texts)

    def add(self, rows: Sequence[Row], token_counts: Sequence[int] | None) -> None:
        """Without `token_counts`, lengths are in words."""
        for position, row in enumerate(rows):
            words = row.words or row.text.split()
            others = [row.pair or "", row.target or "", *row.negatives]
            length = len(words) + sum(len(text.split()) for text in others)
            length = length if token_counts is None else token_counts[position]
            self.lengths[length] += 1
            word = max(words, key=len, default="")
            self._rank(self._longest_rows, length, row.text)
            self._rank(self._longest_words, len(word), word)
            self._texts.append(hash(" ".join(words + (row.pair or "").split())))
            self._targets.append(hash((row.label, row.value, *row.names, *others[1:])) % 2**31)
            self._numbers.append(row.number)
            self._sources.append(row.source)
            self.held_out.append(row.held_out)
            self.labels.update(row.names)
            self.several_labels |= row.labels is not None
            if len(self.examples) < self._show:
                self.examples.append(_as_example(row))
        limits.check_labels(len(self.labels), self.reader.name)

    def _rank(self, longest: list[tuple[int, int, str]], length: int, text: str) -> None:
        if len(longest) < _LONGEST_SHOWN:
            heapq.heappush(longest, (length, -len(self), text[:60]))
        elif length > longest[0][0]:
            heapq.heapreplace(longest, (length, -len(self), text[:60]))

    def _locate(self, position: int) -> str:
        return self.reader.place(self._sources[position], self._numbers[position])

    def _described(self, longest: list[tuple[int, int, str]]) -> list[dict[str, Any]]:
        return [
            {"length": length, "place": self._locate(-order), "start": start}
            for length, order, start in sorted(longest, reverse=True)
        ]

    def longest_rows(self) -> list[dict[str, Any]]:
        return self._described(self._longest_rows)

    def longest_words(self) -> list[dict[str, Any]]:
        return self._described(self._longest_words)

    def percentile(self, percent: float) -> int:
        lengths = sorted(self.lengths)
        below = np.cumsum([self.lengths[length] for length in lengths])
        return lengths[int(np.searchsorted(below, percent / 100 * len(self)))]

    def histogram(self) -> list[dict[str, int]]:
        """Equal bins up to the 99th percentile, so that one huge row does not flatten the rest."""
        low, high = min(self.lengths), max(self.lengths)
        width = math.ceil((self.percentile(99) - low + 1) / _BINS)
        counts: Counter[int] = Counter()
        for length, rows in self.lengths.items():
            counts[min((length - low) // width, _BINS)] += rows
        starts = [low + number * width for number in range(max(counts) + 1)]
        ends = [start - 1 for start in starts[1:]] + [high]
        bins = enumerate(zip(starts, ends, strict=True))
        return [{"from": start, "to": end, "rows": counts[n]} for n, (start, end) in bins]

    def repeats(self) -> tuple[Repeats, Repeats]:
        """Exact duplicates, and rows with the same text but a different target."""
        texts, targets = np.asarray(self._texts), np.asarray(self._targets)
        order = np.lexsort((targets, texts))
        same_text, same_target = (v[:-1] == v[1:] for v in (texts[order], targets[order]))

        def pairs(mask: np.ndarray) -> Repeats:
            indices = (sorted(order[n : n + 2]) for n in np.flatnonzero(mask)[:1000])
            first = sorted(indices)[:3]
            return Repeats(int(mask.sum()), [(self._locate(a), self._locate(b)) for a, b in first])

        return pairs(same_text & same_target), pairs(same_text & ~same_target)

    def overlap(self, valid: "Survey") -> Repeats:
        """Validation rows whose text is also trained on. With --valid-column, `valid` is `self`."""
        held = np.asarray(valid.held_out, dtype=bool) | (valid is not self)
        ours, theirs = np.asarray(self._texts), np.asarray(valid._texts)
        trained = ~np.asarray(self.held_out, dtype=bool)
        known = np.sort(ours[trained])
        if not len(known):
            return Repeats(0, [])
        nearest = known[np.searchsorted(known, theirs).clip(max=len(known) - 1)]
        shared = np.flatnonzero(held & (nearest == theirs))
        pairs = [(int(((ours == theirs[row]) & trained).argmax()), int(row)) for row in shared[:3]]
        return Repeats(len(shared), [(self._locate(a), valid._locate(b)) for a, b in pairs])


def _as_example(row: Row) -> dict[str, Any]:
    weight = {} if row.weight is None else {"weight": row.weight}
    if row.tags:
        return {"words": row.words, "tags": row.tags} | weight
    more = {key: getattr(row, key) for key in ("label", "labels", "value", "messages", "tools")}
    more |= {"text_pair": row.pair, "target": row.target, "negatives": list(row.negatives) or None}
    more["references"] = list(row.references) or None
    more |= weight
    more["answers"] = row.answers and [answer._asdict() for answer in row.answers]
    return {"text": row.text} | {key: value for key, value in more.items() if value is not None}
