"""Running text for a language model. Unless it is told to cut rows, no token is lost."""

from collections.abc import Sequence

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.tokenizer import Tokenizer, kept
from snugfit.data.row import Row
from snugfit.options import Long


class PassageEncoder(Encoder):
    """For a masked model: each row by itself, and a long one in even passages."""

    def __init__(self, tokens: Tokenizer) -> None:
        self._tokens = tokens

    def identity(self) -> str:
        return self._tokens.identity("passages")

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        tokens, examples = self._tokens, []
        for row, body in zip(rows, tokens.whole([row.text for row in rows]), strict=True):
            passages = max(1, -(-len(body) // tokens.room))
            for n in range(passages):
                part = body[n * len(body) // passages : (n + 1) * len(body) // passages]
                examples.append(
                    Example(row, tokens.before + part + tokens.after or [tokens.filler])
                )
        return examples


class BlockEncoder(Encoder):
    """For a causal model: rows joined and cut into full blocks, or with `long` each by itself."""

    def __init__(self, tokens: Tokenizer, long: Long | None) -> None:
        self._tokens, self._long = tokens, long
        self._room = tokens.room_beside(len(tokens.before) + 1) + 1
        self._end = list(tokens.end)
        # Training and validation rows never share a block.
        self._begun: dict[bool, Example] = {}

    def identity(self) -> str:
        return self._tokens.identity("blocks", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        before = self._tokens.before
        if long := self._long:
            bodies = (b + self._end for b in self._tokens.enough([row.text for row in rows], long))
            return [
                Example(row, before + kept(body, self._room, long), uncut=len(before) + len(body))
                for row, body in zip(rows, bodies, strict=True)
            ]
        blocks = []
        texts = [row.text + "\n" * row.is_line for row in rows]
        for row, body in zip(rows, self._tokens.whole(texts), strict=True):
            body += [] if row.is_line else self._end
            start = 0
            while start < len(body):
                block = self._begun.setdefault(row.held_out, Example(row, list(before)))
                stop = start + self._tokens.max_length - len(block.ids)
                block.ids += body[start:stop]
                start = stop
                if len(block.ids) == self._tokens.max_length:
                    blocks.append(self._begun.pop(row.held_out))
        return blocks

    def finish(self) -> list[Example]:
        last, self._begun = list(self._begun.values()), {}
        return last


class StreamEncoder(Encoder):
    """For a recurrent model: rows joined and cut into blocks, each going on from the last.

    A block's last token is only guessed, and is read as the first of the next.
    """

    streamed = True

    def __init__(self, tokens: Tokenizer) -> None:
        self._tokens, self._backward = tokens, tokens.backward
        self._begun: dict[bool, Example] = {}

    def identity(self) -> str:
        return self._tokens.identity("streams", self._backward)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        tokens, blocks = self._tokens, []
        for row, body in zip(rows, tokens.whole([row.text for row in rows]), strict=True):
            block = self._begun.setdefault(row.held_out, Example(row, []))
            ids = block.ids + (tokens.before + body)[:: -1 if self._backward else 1]
            *whole, rest = range(0, len(ids), tokens.max_length)
            blocks += [Example(row, ids[start : start + tokens.max_length + 1]) for start in whole]
            block.ids = ids[rest:]
        return blocks

    def finish(self) -> list[Example]:
        last, self._begun = [block for block in self._begun.values() if len(block.ids) > 1], {}
        return last
