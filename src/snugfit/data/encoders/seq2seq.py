"""Encoding a source text and its target for an encoder-decoder."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from snugfit.config.options import Long
from snugfit.data.batch import texts_as_field
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import in_batches, truncate
from snugfit.data.row import Row
from snugfit.errors import InputError

# No token is longer, so the rest of a huge target need not be tokenized.
_CHARACTERS_A_TOKEN = 64


class Seq2SeqEncoder(Encoder):
    """`ids` are the source and then the target. A row gives an example for each of its references.

    The field `reference` of the first has all their texts, for scoring. In the others it is empty.
    """

    def __init__(
        self, tokens: HubTokenizer, long: Long | None, prefix: str, max_target_length: int
    ) -> None:
        if hasattr(tokens.tokenizer, "tgt_lang"):
            raise InputError(
                "This model's tokenizer needs language codes, as mBART's and NLLB's do, and "
                "snugfit cannot set them. Choose a T5, mT5, BART or Marian model."
            )
        self._tokens, self._long, self._prefix = tokens, long or "start", prefix
        self.tokenizer = tokens
        self._max_target_length = max_target_length
        self._prefix_length = len(tokens.encode([prefix.strip()])[0])
        tokens.text_limit(len(tokens.before) + self._prefix_length + len(tokens.after))
        self._target_ends = len(tokens.after)
        if max_target_length <= len(next(self._targets([""]))):
            raise InputError(
                f"Special tokens leave no room in --max-target-length {max_target_length}."
            )

    def identity(self) -> str:
        return self._tokens.identity("seq2seq", self._long, self._prefix, self._max_target_length)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        sources = list(map(self._source, rows, self._bodies(rows)))
        if all(row.target is None for row in rows):
            return sources
        references = [row.references or [row.target or ""] for row in rows]
        targets, examples = self._targets([*itertools.chain(*references)]), []
        for source, texts in zip(sources, references, strict=True):
            first, *others = (self._with_target(source, next(targets)) for _ in texts)
            first.fields = {**first.fields, "reference": texts_as_field(texts)}
            # A row is counted and reported once.
            first.notes = list(dict.fromkeys(n for one in (first, *others) for n in one.notes))
            examples += [first, *(replace(other, full_length=0, notes=()) for other in others)]
        return examples

    def _bodies(self, rows: Sequence[Row]) -> list[list[int]]:
        texts = [self._prefix + row.text for row in rows]
        # With "both", the start of a huge text is tokenized too, and the prefix is there.
        long: Long = "both" if self._prefix and self._long == "end" else self._long
        return self._tokens.encode_to_truncate(texts, long)

    def _source(self, row: Row, body: list[int]) -> Example:
        tokens, kept = self._tokens, self._prefix_length
        ids = body[:kept] + truncate(body[kept:], tokens.max_text_tokens - kept, self._long)
        full_length = len(tokens.before) + len(body) + len(tokens.after)
        ids = tokens.before + ids + tokens.after or [tokens.empty_id]
        return Example(row, ids, full_length=full_length)

    def _targets(self, texts: list[str]) -> Iterator[list[int]]:
        """By the tokenizer's own call, since Marian has another vocabulary for targets."""
        starts = (text[: _CHARACTERS_A_TOKEN * self._max_target_length] for text in texts)
        for batch in in_batches(starts):
            yield from self._tokens.tokenizer(text_target=batch, verbose=False)["input_ids"]

    def _with_target(self, source: Example, whole: list[int]) -> Example:
        target, notes = whole, []
        if len(whole) > self._max_target_length:
            ending = whole[len(whole) - self._target_ends :]
            target = whole[: self._max_target_length - len(ending)] + ending
            notes.append(f"target was cut to --max-target-length {self._max_target_length}")
        if self._tokens.tokenizer.unk_token_id in target[: len(target) - self._target_ends]:
            notes.append("target has characters that the tokenizer lacks, and cannot be written")
        return replace(
            source,
            ids=source.ids + target,
            fields={"source_length": [len(source.ids)], "reference": ()},
            full_length=source.full_length + len(target),
            notes=notes,
        )
