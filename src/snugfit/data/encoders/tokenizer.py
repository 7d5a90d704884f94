"""The interface of all tokenizers: a text's tokens, and the special tokens around them."""

import copy
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, TypeVar

import numpy as np

from snugfit.config.options import Long
from snugfit.errors import InputError

T = TypeVar("T")
PairTemplate = tuple[list[list[int]], list[list[int]] | None]
"""A pair's ids and optional type ids, each as [prefix, first, separator, second, suffix]."""

SAMPLE = "A snug fit holds: rows of any length, one update, and not a byte too many."
_PART_CHARACTERS, _PART_TEXTS = 50_000, 2048
_SINGLE_SPACE = re.compile(r"(?<=\S) (?=\S)")


class Tokenizer(ABC):
    empty_id = 0
    """The token that represents an empty row."""
    unknown_id: int | None = None
    has_whole_words = False
    """Whether its tokens are whole words, so that any word outside its vocabulary is unknown."""
    end: Sequence[int] = ()
    """The tokens that end a document."""
    model_limit: int | None = None
    """The most tokens that the model can read."""
    has_chat_template = False
    backward = False
    """Whether the model reads from right to left."""

    def __init__(self, max_length: int, before: list[int], after: list[int]) -> None:
        self.max_length, self.before, self.after = max_length, before, after
        self.text_limit(len(before) + len(after))
        self.sample = np.array(before + self.encode([SAMPLE])[0] + after)

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _definition(self) -> str:
        """Everything that affects tokenization, for the cache key."""

    def pair_template(self) -> PairTemplate:
        raise InputError("This model takes one text per row, not a pair.")

    @property
    def max_text_tokens(self) -> int:
        return self.text_limit(len(self.before) + len(self.after))

    @property
    def _max_characters(self) -> int:
        return max(20_000, 16 * self.max_length)

    def limited_to(self, max_length: int) -> Self:
        limited = copy.copy(self)
        limited.max_length = max_length
        return limited

    def without_vocabulary(self) -> Self:
        """Small enough to keep while training. It describes a model to load, but may not encode."""
        return self

    def text_limit(self, special: int) -> int:
        if self.max_length <= special:
            raise InputError(f"Special tokens leave no room in --max-length {self.max_length}.")
        return self.max_length - special

    def identity(self, *settings: object) -> str:
        key = f"{self._definition()}{self.sample}{self.max_length}{settings}"
        return hashlib.sha256(key.encode()).hexdigest()

    def encode_full(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts of any size in bounded memory, without special tokens."""
        short = iter(self.encode([text for text in texts if len(text) <= _PART_CHARACTERS] or [""]))
        return [
            next(short)
            if len(text) <= _PART_CHARACTERS
            else [token for part in split_long_text(text) for token in self.encode([part])[0]]
            for text in texts
        ]

    def encode_to_truncate(self, texts: Sequence[str], long: Long) -> list[list[int]]:
        """Tokenize without special tokens. Of a huge text, only the ends that `truncate` keeps."""
        if long != "both":
            return self._encode_ends(texts, long)
        bodies = self._encode_ends(texts, "start")
        for text, body in zip(texts, bodies, strict=True):
            if len(text) > self._max_characters and len(body) > self.max_text_tokens:
                body += self._encode_ends([text], "end")[0]
        return bodies

    def _encode_ends(self, texts: Sequence[str], long: Long) -> list[list[int]]:
        def end(text: str, size: int) -> str:
            return text[:size] if long == "start" else text[-size:]

        bodies = self.encode([end(text, self._max_characters) for text in texts])
        # Slicing the text may split a word. The margin ensures that its tokens are truncated.
        wanted = self.max_text_tokens + 128
        for number, text in enumerate(texts):
            if self._max_characters < len(text) and len(bodies[number]) < wanted:
                # In parts: a tokenizer needs 100 times its input's size in memory.
                body: list[int] = []
                for part in list(split_long_text(text))[:: 1 if long == "start" else -1]:
                    if len(body) < wanted:
                        (ids,) = self.encode([part])
                        body = body + ids if long == "start" else ids + body
                bodies[number] = body
        return bodies


def truncate(tokens: list[T], limit: int, long: Long) -> list[T]:
    if len(tokens) <= limit:
        return tokens
    # Keeping 1/4 from the start and 3/4 from the end did best in Sun et al. 2019.
    first = {"start": limit, "end": 0, "both": limit // 4}[long]
    return tokens[:first] + tokens[len(tokens) - (limit - first) :]


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Lists that are small enough to tokenize at once, for a row with very many texts."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _PART_CHARACTERS or len(batch) == _PART_TEXTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def split_long_text(text: str) -> Iterator[str]:
    """Split into parts small enough to tokenize. Cutting before a space changes no token."""
    start = 0
    while (stop := start + _PART_CHARACTERS) < len(text):
        space = _SINGLE_SPACE.search(text, stop - _PART_CHARACTERS // 2, stop)
        stop = space.start() if space else stop
        yield text[start:stop]
        start = stop
    yield text[start:]
