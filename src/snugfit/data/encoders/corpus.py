"""Encoding plain text for language models. Every token is kept unless --long is given."""

from collections.abc import Sequence

from snugfit.config.options import Long
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.tokenizer import Tokenizer, truncate
from snugfit.data.row import Row


class PassageEncoder(Encoder):
    """For a masked LM: rows stay separate, and a long row is split into equal passages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokenizer = tokenizer

    def identity(self) -> str:
        return self._tokenizer.identity("passages")

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        tokenizer, examples = self._tokenizer, []
        for row, body in zip(rows, tokenizer.encode_full([row.text for row in rows]), strict=True):
            passages = max(1, -(-len(body) // tokenizer.max_text_tokens))
            for n in range(passages):
                part = body[n * len(body) // passages : (n + 1) * len(body) // passages]
                ids = tokenizer.before + part + tokenizer.after or [tokenizer.empty_id]
                examples.append(Example(row, ids))
        return examples


class BlockEncoder(Encoder):
    """For a causal LM: rows are packed into full blocks, or with `long` truncated one by one."""

    def __init__(self, tokenizer: Tokenizer, long: Long | None) -> None:
        self._tokenizer, self._long = tokenizer, long
        self.tokenizer = tokenizer
        self._limit = tokenizer.text_limit(len(tokenizer.before) + 1) + 1
        self._end = list(tokenizer.end)
        self.joins_rows = not long
        # Training and validation rows never share a block.
        self._unfinished: dict[bool, Example] = {}

    def identity(self) -> str:
        return self._tokenizer.identity("blocks", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        before, limit = self._tokenizer.before, self._limit
        if long := self._long:
            texts = [row.text for row in rows]
            bodies = (ids + self._end for ids in self._tokenizer.encode_to_truncate(texts, long))
            return [
                Example(
                    row, before + truncate(body, limit, long), full_length=len(before) + len(body)
                )
                for row, body in zip(rows, bodies, strict=True)
            ]
        blocks = []
        texts = [row.text + "\n" * row.is_line for row in rows]
        for row, body in zip(rows, self._tokenizer.encode_full(texts), strict=True):
            body += [] if row.is_line else self._end
            if (last := self._unfinished.get(row.held_out)) and not _may_join(last.row, row):
                blocks.append(self._unfinished.pop(row.held_out))
            start = 0
            while start < len(body):
                block = self._unfinished.setdefault(row.held_out, Example(row, list(before)))
                stop = start + self._tokenizer.max_length - len(block.ids)
                block.ids += body[start:stop]
                start = stop
                if len(block.ids) == self._tokenizer.max_length:
                    blocks.append(self._unfinished.pop(row.held_out))
        return blocks

    def finish(self) -> list[Example]:
        last, self._unfinished = list(self._unfinished.values()), {}
        return last


def _may_join(first: Row, second: Row) -> bool:
    """A block has one value of --group, one weight and one source of --mix."""
    return all(getattr(first, n) == getattr(second, n) for n in ("group", "weight", "mix_source"))


class StreamEncoder(Encoder):
    """For a recurrent LM: rows are joined and cut into blocks that continue each other.

    A block's last token is only a target. It is also the first input of the next block.
    """

    streamed = joins_rows = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._backward = tokenizer, tokenizer.backward
        self.tokenizer = tokenizer
        self._unfinished: dict[bool, Example] = {}

    def identity(self) -> str:
        return self._tokenizer.identity("streams", self._backward)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        tokenizer, length, blocks = self._tokenizer, self._tokenizer.max_length, []
        for row, body in zip(rows, tokenizer.encode_full([row.text for row in rows]), strict=True):
            block = self._unfinished.setdefault(row.held_out, Example(row, []))
            ids = block.ids + (tokenizer.before + body)[:: -1 if self._backward else 1]
            *starts, rest = range(0, len(ids), length)
            blocks += [Example(row, ids[start : start + length + 1]) for start in starts]
            block.ids = ids[rest:]
        return blocks

    def finish(self) -> list[Example]:
        last, self._unfinished = [b for b in self._unfinished.values() if len(b.ids) > 1], {}
        return last
