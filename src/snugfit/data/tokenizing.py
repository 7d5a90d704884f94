"""Texts to rows of token ids."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.roles import Row
from snugfit.errors import InputError

# A tokenizer takes about a hundred times the size of the text that it is given at once.
_CHUNK_CHARACTERS = 100_000
_CHUNK_ROWS = 2048
_SAMPLE = "A snug fit holds: rows of any length, one update, and not a byte too many."


class Encoded(NamedTuple):
    ids: list[list[int]]
    uncut: list[int]
    """Each row's length before cutting. For a huge text, only as far as it was tokenized."""


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self.max_length = tokenizer, max_length
        whole = tokenizer(_SAMPLE)["input_ids"]
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        (body,) = self._bare([_SAMPLE])
        start = next(n for n in range(len(whole)) if whole[n : n + len(body)] == body)
        self._before, self._after = whole[:start], whole[start + len(body) :]
        self._room = max_length - len(whole) + len(body)
        if self._room < 1:
            raise InputError(f"--max-length {max_length} leaves no room beside special tokens.")
        self.sample = np.array(whole)
        self._reach = max(20_000, 16 * max_length)

    def identity(self) -> str:
        if self._backend:
            rules = self._backend.to_str()
        else:
            settings = {k: str(v) for k, v in self._tokenizer.init_kwargs.items()}
            rules = repr((settings, sorted(self._tokenizer.get_vocab().items())))
        return hashlib.sha256(f"{rules}{self.sample}{self.max_length}".encode()).hexdigest()

    def _bare(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(self, texts: Sequence[str]) -> Encoded:
        encoded = Encoded([], [])
        special = len(self._before) + len(self._after)
        for text, body in zip(texts, self._bare([t[: self._reach] for t in texts]), strict=True):
            reach = self._reach
            # The margin keeps a word that `reach` splits out of the tokens that are kept.
            while reach < len(text) and len(body) < self._room + 128:
                reach *= 2
                (body,) = self._bare([text[:reach]])
            ids = self._before + body[: self._room] + self._after
            encoded.ids.append(ids or [self._tokenizer.pad_token_id or 0])
            encoded.uncut.append(len(body) + special)
        return encoded

    def stream(
        self, rows: Iterable[Row], most_rows: int = _CHUNK_ROWS
    ) -> Iterator[tuple[list[Row], Encoded]]:
        """One chunk is tokenized, on all cores, while the next is read."""
        with ThreadPoolExecutor(1) as worker:
            ahead: tuple[list[Row], Future[Encoded]] | None = None
            for chunk in chunks(rows, min(most_rows, _CHUNK_ROWS)):
                started = chunk, worker.submit(self.encode, [row.text for row in chunk])
                if ahead:
                    yield ahead[0], ahead[1].result()
                ahead = started
            if ahead:
                yield ahead[0], ahead[1].result()


def chunks(rows: Iterable[Row], most_rows: int = _CHUNK_ROWS) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += len(row.text)
        if size >= _CHUNK_CHARACTERS or len(chunk) == most_rows:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
