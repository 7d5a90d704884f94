"""Encoding a query and a passage as one sequence, for a reranker."""

from array import array
from collections.abc import Sequence

from snugfit.data.encoders.encoder import Example
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.groups import key_of
from snugfit.data.row import Row


class RelevanceEncoder(TextEncoder):
    """The field `keys` has a 64-bit key for the query and one for the passage, in halves."""

    def identity(self) -> str:
        return self._tokenizer.identity("relevance", self._long)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = super().encode(rows)
        for example in examples:
            keys = array("q", [key_of([example.row.text]), key_of([example.row.pair or ""])])
            example.fields = {"keys": array("i", keys.tobytes())}
        return examples
