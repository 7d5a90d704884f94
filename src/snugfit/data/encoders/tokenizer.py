"""What encoders ask of any vocabulary: a text's bare tokens, and the special ones around them."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

import numpy as np

from snugfit.errors import InputError
from snugfit.options import Long

T = TypeVar("T")
PairTemplate = tuple[list[list[int]], list[list[int]] | None]
"""A pair's ids, and any token types, in five parts of which the texts are the odd ones."""

SAMPLE = "A snug fit holds: rows of any length, one update, and not a byte too many."
_PART_CHARACTERS = 50_000
_LONE_SPACE = re.compile(r"(?<=\S) (?=\S)")


class Tokenizer(ABC):
    filler = 0
    """Stands for a row that has no tokens."""
    end: Sequence[int] = ()
    """What closes a document."""
    model_limit: int | None = None
    """The most tokens that the model can read."""
    has_chat_template = False
    backward = False
    """Whether the model reads from right to left."""

    def __init__(self, max_length: int, before: list[int], after: list[int]) -> None:
        self.max_length, self.before, self.after = max_length, before, after
        self.room_beside(len(before) + len(after))
        self.sample = np.array(before + self.encode([SAMPLE])[0] + after)

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _rules(self) -> str:
        """All that decides a text's tokens."""

    def pair_template(self) -> PairTemplate:
        raise InputError("This model reads one text a row, not a pair.")

    @property
    def room(self) -> int:
        return self.room_beside(len(self.before) + len(self.after))

    @property
    def _reach(self) -> int:
        return max(20_000, 16 * self.max_length)

    def limited_to(self, max_length: int) -> Self:
        limited = copy.copy(self)
        limited.max_length = max_length
        return limited

    def room_beside(self, special: int) -> int:
        if self.max_length <= special:
            raise InputError(
                f"--max-length {self.max_length} leaves no room beside special tokens."
            )
        return self.max_length - special

    def identity(self, *settings: object) -> str:
        whole = f"{self._rules()}{self.sample}{self.max_length}{settings}"
        return hashlib.sha256(whole.encode()).hexdigest()

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        """All the bare tokens of texts of any size."""
        short = iter(self.encode([text for text in texts if len(text) <= _PART_CHARACTERS] or [""]))
        return [
            next(short)
            if len(text) <= _PART_CHARACTERS
            else [token for part in parts_of(text) for token in self.encode([part])[0]]
            for text in texts
        ]

    def enough(self, texts: Sequence[str], long: Long) -> list[list[int]]:
        """Bare tokens for `kept` to cut. Of a huge text, only the ends that it may keep."""
        if long != "both":
            return self._ends(texts, long)
        bodies = self._ends(texts, "start")
        for text, body in zip(texts, bodies, strict=True):
            if len(text) > self._reach and len(body) > self.room:
                body += self._ends([text], "end")[0]
        return bodies

    def _ends(self, texts: Sequence[str], long: Long) -> list[list[int]]:
        def end(text: str, reach: int) -> str:
            return text[:reach] if long == "start" else text[-reach:]

        bodies = self.encode([end(text, self._reach) for text in texts])
        # The margin keeps a word that the reach splits out of the tokens that are kept.
        wanted = self.room + 128
        for number, text in enumerate(texts):
            if self._reach < len(text) and len(bodies[number]) < wanted:
                # Part by part, since a tokenizer takes a hundred times the size of its input.
                body: list[int] = []
                for part in list(parts_of(text))[:: 1 if long == "start" else -1]:
                    if len(body) < wanted:
                        (own,) = self.encode([part])
                        body = body + own if long == "start" else own + body
                bodies[number] = body
        return bodies


def kept(tokens: list[T], room: int, long: Long) -> list[T]:
    if len(tokens) <= room:
        return tokens
    # A quarter and three quarters did best on long documents in Sun et al. 2019.
    first = {"start": room, "end": 0, "both": room // 4}[long]
    return tokens[:first] + tokens[len(tokens) - (room - first) :]


def common_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items they have in common before they differ."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def parts_of(text: str) -> Iterator[str]:
    """Parts that are small enough to tokenize, cut before a space so that no token changes."""
    start = 0
    while (stop := start + _PART_CHARACTERS) < len(text):
        space = _LONE_SPACE.search(text, stop - _PART_CHARACTERS // 2, stop)
        stop = space.start() if space else stop
        yield text[start:stop]
        start = stop
    yield text[start:]
