"""A Hugging Face tokenizer, taken apart into bare tokens and the special ones around them."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from snugfit.errors import InputError
from snugfit.options import Long

T = TypeVar("T")

SAMPLE = "A snug fit holds: rows of any length, one update, and not a byte too many."
_PART_CHARACTERS = 50_000
_LONE_SPACE = re.compile(r"(?<=\S) (?=\S)")


class Tokens:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        whole = tokenizer(SAMPLE)["input_ids"]
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
        (body,) = self.bare([SAMPLE])
        start = find(body, whole)
        self.before: list[int] = whole[:start]
        self.after: list[int] = whole[start + len(body) :]
        self.room = self.room_beside(len(whole) - len(body))
        self.sample = np.array(whole)
        self.filler: int = tokenizer.pad_token_id or 0
        self._reach = max(20_000, 16 * max_length)

    def room_beside(self, special: int) -> int:
        if self.max_length <= special:
            raise InputError(
                f"--max-length {self.max_length} leaves no room beside special tokens."
            )
        return self.max_length - special

    def identity(self, *settings: object) -> str:
        if self.backend:
            rules = self.backend.to_str()
        else:
            own = {k: str(v) for k, v in self.tokenizer.init_kwargs.items()}
            rules = repr((own, sorted(self.tokenizer.get_vocab().items())))
        named = self.tokenizer.special_tokens_map
        whole = f"{rules}{self.sample}{self.max_length}{named}{settings}"
        return hashlib.sha256(whole.encode()).hexdigest()

    def bare(self, texts: list[str]) -> list[list[int]]:
        if self.backend:
            return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        """All the bare tokens of texts of any size."""
        short = iter(self.bare([text for text in texts if len(text) <= _PART_CHARACTERS] or [""]))
        return [
            next(short)
            if len(text) <= _PART_CHARACTERS
            else [token for part in parts_of(text) for token in self.bare([part])[0]]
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

        bodies = self.bare([end(text, self._reach) for text in texts])
        for number, text in enumerate(texts):
            reach = self._reach
            # The margin keeps a word that `reach` splits out of the tokens that are kept.
            while reach < len(text) and len(bodies[number]) < self.room + 128:
                reach *= 2
                (bodies[number],) = self.bare([end(text, reach)])
        return bodies


def find(part: list[int], whole: list[int], start: int = 0) -> int:
    return next(n for n in range(start, len(whole)) if whole[n : n + len(part)] == part)


def kept(tokens: list[T], room: int, long: Long) -> list[T]:
    if len(tokens) <= room:
        return tokens
    # A quarter and three quarters did best on long documents in Sun et al. 2019.
    first = {"start": room, "end": 0, "both": room // 4}[long]
    return tokens[:first] + tokens[len(tokens) - (room - first) :]


def parts_of(text: str) -> Iterator[str]:
    """Parts that are small enough to tokenize, cut before a space so that no token changes."""
    start = 0
    while (stop := start + _PART_CHARACTERS) < len(text):
        space = _LONE_SPACE.search(text, stop - _PART_CHARACTERS // 2, stop)
        stop = space.start() if space else stop
        yield text[start:stop]
        start = stop
    yield text[start:]
