"""A text, or a pair of them, cut to the model's length."""

import functools
from collections.abc import Sequence

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.tokens import SAMPLE, Tokens, find, kept
from snugfit.data.roles import Row
from snugfit.options import Long


class TextEncoder(Encoder):
    def __init__(self, tokens: Tokens, long: Long | None = None) -> None:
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

    @functools.cached_property
    def _template(self) -> tuple[list[list[int]], list[list[int]] | None]:
        """A sample pair's ids and types in five parts, of which the texts are the odd ones."""
        whole = self._tokens.tokenizer(SAMPLE, SAMPLE)
        ids, types = whole["input_ids"], whole.get("token_type_ids")
        (body,) = self._tokens.bare([SAMPLE])
        first = find(body, ids)
        second = find(body, ids, first + len(body))
        edges = [0, first, first + len(body), second, second + len(body), len(ids)]
        parts = list(map(slice, edges, edges[1:]))
        return [ids[p] for p in parts], [types[p] for p in parts] if any(types or ()) else None

    def _pair(self, row: Row, first: list[int], second: list[int]) -> Example:
        (before, _, between, _, after), types = self._template
        special = len(before) + len(between) + len(after)
        uncut, room = special + len(first) + len(second), self._tokens.room_beside(special)
        # As tokenizers do it: the shorter text stays whole if it takes no more than half.
        shorter = min(len(first), len(second), room // 2)
        rooms = (shorter, room - shorter)[:: 1 if len(first) <= len(second) else -1]
        first, second = kept(first, rooms[0], self._long), kept(second, rooms[1], self._long)
        ids = before + first + between + second + after or [self._tokens.filler]
        if not types:
            return Example(row, ids, uncut=uncut)
        own = types[0] + types[1][:1] * len(first) + types[2] + types[3][:1] * len(second)
        return Example(row, ids, types=own + types[4], uncut=uncut)
