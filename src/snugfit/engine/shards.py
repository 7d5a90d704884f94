"""Dividing the optimizer state, and the work of the update, among processes.

Gradients are exchanged a bucket at a time, and each process owns an equal part of every bucket. The
buckets do not depend on what is offloaded, since that differs between processes and during a run.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator


def length(span: slice) -> int:
    return span.stop - span.start


def shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def chunks(span: slice, longest: int) -> Iterator[slice]:
    for start in range(span.start, span.stop, longest):
        yield slice(start, min(start + longest, span.stop))


def equal_parts(span: slice, count: int) -> list[slice]:
    bounds = (span.start + length(span) * n // count for n in range(count + 1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class Shard:
    """The spans of a flat array that one process owns. It stores them end to end."""

    def __init__(self, spans: Iterable[slice]) -> None:
        self._spans = list(filter(length, spans))
        *self._positions, self.size = itertools.accumulate(map(length, self._spans), initial=0)

    def within(self, span: slice) -> Iterator[tuple[slice, slice]]:
        """Each part of `span` that this shard owns, and where it stores that part."""
        first = bisect.bisect_right(self._spans, span.start, key=lambda owned: owned.stop)
        last = bisect.bisect_left(self._spans, span.stop, key=lambda owned: owned.start)
        for owned, position in zip(
            self._spans[first:last], self._positions[first:last], strict=True
        ):
            part = slice(max(owned.start, span.start), min(owned.stop, span.stop))
            if length(part):
                yield part, shifted(part, position - owned.start)

    def stored_span(self, span: slice) -> slice:
        """Where it stores all of `within(span)`."""
        stored = [stored for _, stored in self.within(span)]
        return slice(stored[0].start, stored[-1].stop) if stored else slice(0, 0)
