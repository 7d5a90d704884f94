"""Encoding each of a row's texts by itself, for an embedding model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snugfit.config.options import Long
from snugfit.data.batch import keys_of
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import in_batches, truncate
from snugfit.data.row import Row


class Prompts(NamedTuple):
    """What goes in front of a text."""

    query: str = ""
    """For the first text of a pair or a triplet."""
    document: str = ""
    """For its other texts."""
    default: str = ""
    """For texts that play the same part: scored pairs, and texts with labels."""


class _Side(NamedTuple):
    prompt: str
    max_length: int


class MatchEncoder(Encoder):
    """`ids` are a row's texts end to end. `lengths` and `prompt_lengths` have one for each."""

    def __init__(
        self,
        tokens: HubTokenizer,
        long: Long | None,
        prompts: Prompts,
        *,
        lower_case: bool,
        query_length: int | None = None,
        document_length: int | None = None,
    ) -> None:
        self._tokens, self._long, self._prompts = tokens, long or "start", prompts
        self.tokenizer = tokens
        self._lower_case, self._lengths = lower_case, (query_length, document_length)
        most = tokens.max_length
        self._query = _Side(prompts.query, min(query_length or most, most))
        self._document = _Side(prompts.document, min(document_length or most, most))
        # As sentence-transformers counts them: with the special tokens in front.
        self._prompt_lengths = {
            prompt: len(tokens.before) + len(tokens.encode([prompt])[0]) if prompt else 0
            for prompt in prompts
        }
        tokens.text_limit(max(self._prompt_lengths.values()) + len(tokens.after))

    def identity(self) -> str:
        settings = self._long, self._prompts, self._lower_case, self._lengths
        return self._tokens.identity("matches", *settings)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def for_queries(self) -> "SideEncoder":
        return SideEncoder(self, self._query, self._prompt_lengths[self._query.prompt])

    def for_documents(self) -> "SideEncoder":
        return SideEncoder(self, self._document, self._prompt_lengths[self._document.prompt])

    def _example(self, row: Row) -> Example:
        texts, most = [row.text, *filter(None, [row.pair]), *row.negatives], self._tokens.max_length
        query = document = _Side(self._prompts.default, most)
        if row.pair and row.value is None:
            query, document = self._query, self._document
        sides = [query] + [document] * (len(texts) - 1)
        sequences, full_lengths = self.sequences(texts, sides)
        as_document = sequences if query == document else self.sequences(texts[:1], [document])[0]
        keyed = sequences[0], sequences[bool(row.pair)], as_document[0]
        prompt_lengths = [self._prompt_lengths[side.prompt] for side in sides]
        return Example(
            row,
            [token for sequence in sequences for token in sequence],
            fields={"lengths": list(map(len, sequences)), "prompt_lengths": prompt_lengths},
            text_keys=keys_of(list(map(np.array, keyed))).tolist(),
            full_length=sum(full_lengths),
        )

    def sequences(self, texts: list[str], sides: list[_Side]) -> tuple[list[list[int]], list[int]]:
        """Each text's tokens, and how many it had before it was cut."""
        tokens = self._tokens
        texts = [side.prompt + text for side, text in zip(sides, texts, strict=True)]
        texts = [text.lower() for text in texts] if self._lower_case else texts
        bodies = (
            ids for some in in_batches(texts) for ids in tokens.encode_to_truncate(some, self._long)
        )
        special = len(tokens.before) + len(tokens.after)
        full_lengths, sequences = [], []
        for body, (prompt, limit) in zip(bodies, sides, strict=True):
            full_lengths.append(len(body) + special)
            room = max(limit - special, 0)
            kept = min(max(self._prompt_lengths[prompt] - len(tokens.before), 0), room)
            # A tokenizer that keeps a text's end cuts the prompt off, so the saved model will.
            kept = 0 if self._long == "end" else kept
            body = body[:kept] + truncate(body[kept:], room - kept, self._long)
            sequences.append(tokens.before + body + tokens.after or [tokens.empty_id])
        return sequences, full_lengths


class SideEncoder(Encoder):
    """For rows of one text, which all are queries or all are documents."""

    def __init__(self, matches: MatchEncoder, side: _Side, prompt_length: int) -> None:
        self._matches, self._side, self.prompt_length = matches, side, prompt_length

    def identity(self) -> str:
        return repr((self._matches.identity(), self._side))

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        encoded = self._matches.sequences([row.text for row in rows], [self._side] * len(rows))
        return [
            Example(row, ids, full_length=n) for row, ids, n in zip(rows, *encoded, strict=True)
        ]
