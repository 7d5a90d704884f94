"""Encoding a text or a pair of texts, truncated to the maximum length."""

from collections.abc import Sequence

from snugfit.config.options import Long
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.tokenizer import Tokenizer, truncate
from snugfit.data.row import Row


class TextEncoder(Encoder):
    def __init__(self, tokenizer: Tokenizer, long: Long | None = None) -> None:
        self._tokenizer, self._long = tokenizer, long or "start"
        self.tokenizer = tokenizer

    def identity(self) -> str:
        return self._tokenizer.identity("texts", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        tokenizer, long = self._tokenizer, self._long
        bodies = tokenizer.encode_to_truncate([row.text for row in rows], long)
        if any(row.pair is not None for row in rows):
            seconds = tokenizer.encode_to_truncate([row.pair or "" for row in rows], long)
            return list(map(self._pair, rows, bodies, seconds))
        before, after, limit = tokenizer.before, tokenizer.after, tokenizer.max_text_tokens
        return [
            Example(
                row,
                before + truncate(body, limit, long) + after or [tokenizer.empty_id],
                full_length=len(before) + len(body) + len(after),
            )
            for row, body in zip(rows, bodies, strict=True)
        ]

    def _pair(self, row: Row, first: list[int], second: list[int]) -> Example:
        (before, _, between, _, after), type_ids = self._tokenizer.pair_template()
        special = len(before) + len(between) + len(after)
        full_length, limit = special + len(first) + len(second), self._tokenizer.text_limit(special)
        # Like `longest_first` truncation: the shorter text stays whole if it fits in half.
        shorter = min(len(first), len(second), limit // 2)
        limits = (shorter, limit - shorter)[:: 1 if len(first) <= len(second) else -1]
        first = truncate(first, limits[0], self._long)
        second = truncate(second, limits[1], self._long)
        ids = before + first + between + second + after or [self._tokenizer.empty_id]
        if not type_ids:
            return Example(row, ids, full_length=full_length)
        types = type_ids[0] + type_ids[1][:1] * len(first) + type_ids[2]
        types += type_ids[3][:1] * len(second) + type_ids[4]
        return Example(row, ids, type_ids=types, full_length=full_length)


class BackwardEncoder(TextEncoder):
    """For a model that reads from right to left."""

    def identity(self) -> str:
        return self._tokenizer.identity("backward texts", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = super().encode(rows)
        for example in examples:
            example.ids.reverse()
        return examples
