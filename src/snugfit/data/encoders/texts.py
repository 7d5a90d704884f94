"""A text, or a pair of them, cut to the model's length."""

from collections.abc import Sequence

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.tokenizer import Tokenizer, kept
from snugfit.data.row import Row
from snugfit.options import Long


class TextEncoder(Encoder):
    def __init__(self, tokens: Tokenizer, long: Long | None = None) -> None:
        self._tokens, self._long = tokens, long or "start"

    def identity(self) -> str:
        return self._tokens.identity("texts", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        tokens, long = self._tokens, self._long
        bodies = tokens.enough([row.text for row in rows], long)
        if any(row.pair is not None for row in rows):
            seconds = tokens.enough([row.pair or "" for row in rows], long)
            return list(map(self._pair, rows, bodies, seconds))
        before, after, room = tokens.before, tokens.after, tokens.room
        return [
            Example(
                row,
                before + kept(body, room, long) + after or [tokens.filler],
                uncut=len(before) + len(body) + len(after),
            )
            for row, body in zip(rows, bodies, strict=True)
        ]

    def _pair(self, row: Row, first: list[int], second: list[int]) -> Example:
        (before, _, between, _, after), type_ids = self._tokens.pair_template()
        special = len(before) + len(between) + len(after)
        uncut, room = special + len(first) + len(second), self._tokens.room_beside(special)
        # As tokenizers do it: the shorter text stays whole if it takes no more than half.
        shorter = min(len(first), len(second), room // 2)
        rooms = (shorter, room - shorter)[:: 1 if len(first) <= len(second) else -1]
        first, second = kept(first, rooms[0], self._long), kept(second, rooms[1], self._long)
        ids = before + first + between + second + after or [self._tokens.filler]
        if not type_ids:
            return Example(row, ids, uncut=uncut)
        own = (
            type_ids[0] + type_ids[1][:1] * len(first) + type_ids[2] + type_ids[3][:1] * len(second)
        )
        return Example(row, ids, type_ids=own + type_ids[4], uncut=uncut)


class BackwardEncoder(TextEncoder):
    """For a model that reads from right to left."""

    def identity(self) -> str:
        return self._tokens.identity("backward texts", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = super().encode(rows)
        for example in examples:
            example.ids.reverse()
        return examples
