"""Converting tags to entity spans: BIO, BIOES, BILOU, IO, and tags without prefixes."""

import re
from collections.abc import Iterator, Sequence

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
_OUTSIDE = "O"
_SYNONYMS = {"L": "E", "U": "S"}

Span = tuple[int, int, str]
"""The first word's index, the index after the last word, and the label."""


class Scheme:
    def __init__(self, tags: Sequence[str]) -> None:
        bare = set(tags) <= {*"BIESLU", _OUTSIDE} and {"B", "I"} <= set(tags)
        # Without an O tag, as with parts of speech, each word is a separate span.
        default = "I" if _OUTSIDE in tags else "S"
        self.parts: list[tuple[str, str]] = []
        """Each tag's prefix, one of B, I, E, S and O, and its label."""
        for tag in tags:
            if tag == _OUTSIDE or bare:
                prefix, label = tag, ""
            else:
                prefix, label = m.groups() if (m := _PREFIXED.fullmatch(tag)) else (default, tag)
            self.parts.append((_SYNONYMS.get(prefix, prefix), label))

    def spans(self, tags: Sequence[int]) -> Iterator[Span]:
        """Follows conlleval: an I tag that does not continue a span starts a new one."""
        span: Span | None = None
        open_label = None
        for word, tag in enumerate(tags):
            prefix, label = self.parts[tag]
            if span and prefix in "IE" and label == open_label:
                span = span[0], word + 1, label
            elif prefix != _OUTSIDE:
                if span:
                    yield span
                span = word, word + 1, label
            open_label = label if prefix in "BI" else None
        if span:
            yield span
