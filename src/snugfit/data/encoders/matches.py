"""Encoding each of a row's texts by itself, for an embedding model."""

from collections.abc import Sequence
from typing import NamedTuple

from snugfit.config.options import Long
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

    def _example(self, row: Row) -> Example:
        tokens, texts = self._tokens, [row.text, *filter(None, [row.pair]), *row.negatives]
        prompts, limits = [self._prompts.default] * len(texts), [tokens.max_length] * len(texts)
        if row.pair and row.value is None:
            prompts = [self._prompts.query] + [self._prompts.document] * (len(texts) - 1)
            query, document = (min(length or limits[0], limits[0]) for length in self._lengths)
            limits = [query] + [document] * (len(texts) - 1)
        texts = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
        texts = [text.lower() for text in texts] if self._lower_case else texts
        bodies = (
            ids for some in in_batches(texts) for ids in tokens.encode_to_truncate(some, self._long)
        )
        special = len(tokens.before) + len(tokens.after)
        full_length = len(texts) * special
        prompt_lengths, sequences = [self._prompt_lengths[prompt] for prompt in prompts], []
        for body, prompt_length, limit in zip(bodies, prompt_lengths, limits, strict=True):
            full_length += len(body)
            room = max(limit - special, 0)
            kept = min(max(prompt_length - len(tokens.before), 0), room)
            # A tokenizer that keeps a text's end cuts the prompt off, so the saved model will.
            kept = 0 if self._long == "end" else kept
            body = body[:kept] + truncate(body[kept:], room - kept, self._long)
            sequences.append(tokens.before + body + tokens.after or [tokens.empty_id])
        return Example(
            row,
            [token for sequence in sequences for token in sequence],
            fields={"lengths": list(map(len, sequences)), "prompt_lengths": prompt_lengths},
            full_length=full_length,
        )
