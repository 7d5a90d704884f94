"""Between tags and entity spans: BIO, BIOES, BILOU, BMES, IO, and tags without prefixes."""

import re
from collections.abc import Iterable, Iterator, Sequence

_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)")
_OUTSIDE = "O"
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}
# For each place in a span, the prefixes that can mark it, in order of preference.
_SINGLE, _FIRST, _MIDDLE, _LAST = "SBEI", "BISE", "IBES", "EIBS"

Span = tuple[int, int, str]
"""The first word's index, the index after the last word, and the label."""


class Scheme:
    def __init__(self, tags: Sequence[str]) -> None:
        names = set(tags)
        bare = names <= {*"BIESLUM", _OUTSIDE} and ({*"BI"} <= names or {*"BMES"} <= names)
        # Without an O tag, as with parts of speech, each word is a separate span.
        default = "I" if _OUTSIDE in tags else "S"
        self.parts: list[tuple[str, str]] = []
        """Each tag's prefix, one of B, I, E, S and O, and its label."""
        for tag in tags:
            if tag == _OUTSIDE or bare:
                prefix, label = tag, ""
            else:
                prefix, label = m.groups() if (m := _PREFIXED.fullmatch(tag)) else (default, tag)
            if prefix == "M" and f"B{tag[1:]}" not in names:
                prefix, label = default, tag
            self.parts.append((_SYNONYMS.get(prefix, prefix), label))
        self._tag_of = {part: number for number, part in enumerate(self.parts)}
        # In BIO every label has a B tag. In IOB1 a B only separates two spans of one label.
        self._is_iob1 = not self.marks_ends(range(len(tags))) and any(
            prefix == "I" and ("B", label) not in self._tag_of for prefix, label in self.parts
        )

    def marks_ends(self, tags: Iterable[int]) -> bool:
        return any(self.parts[tag][0] in "ES" for tag in tags)

    def can_mark(self, part: tuple[str, str]) -> bool:
        """Whether it has a tag for what this part of another scheme marks."""
        prefixes = _OUTSIDE if part[0] == _OUTSIDE else _SINGLE
        return any((prefix, part[1]) in self._tag_of for prefix in prefixes)

    def tags(self, spans: Iterable[Span], words: int) -> list[int]:
        """The reverse of `spans`. Under IO, two spans of one label that touch become one."""
        tags, before = [self._tag_of.get((_OUTSIDE, ""), 0)] * words, None
        for start, stop, label in spans:
            places = [_FIRST, *[_MIDDLE] * (stop - start - 2), _LAST]
            places = [_SINGLE] if stop - start == 1 else places
            if self._is_iob1 and before != (start, label):
                places[0] = _MIDDLE
            for word, prefixes in enumerate(places, start):
                found = (self._tag_of.get((prefix, label)) for prefix in prefixes)
                tags[word] = next(tag for tag in found if tag is not None)
            before = stop, label
        return tags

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
