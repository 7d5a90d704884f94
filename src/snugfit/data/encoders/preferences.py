"""Encoding a prompt twice: with its chosen answer, and with its rejected one."""

from collections.abc import Sequence
from dataclasses import replace

from snugfit.config.options import Long
from snugfit.data.cells import Unusable
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import common_prefix_length
from snugfit.data.row import Row
from snugfit.errors import InputError

Masked = tuple[list[int], list[bool]]
"""Token ids, and whether each belongs to the answer."""


class PreferenceEncoder(Encoder):
    """`ids` are the chosen sequence and then the rejected one, and `lengths` has their lengths."""

    def __init__(self, tokens: HubTokenizer, long: Long | None, *, as_chats: bool) -> None:
        if long == "both":
            raise InputError("--task preference takes --long start or --long end.")
        self._tokens, self._long = tokens, long or "start"
        self.tokenizer = tokens
        self._chats = ChatEncoder(tokens, long) if as_chats else None
        self.stop_ids = self._chats.stop_ids if self._chats else ()

    def identity(self) -> str:
        return self._tokens.identity(
            "preferences", self._long, self._chats and self._chats.identity()
        )

    def warnings(self) -> list[str]:
        if self._chats or not self._tokens.has_chat_template:
            return self._chats.warnings() if self._chats else []
        return [
            "These prompts and answers are plain texts, so they do not go through the model's "
            "chat template. To use it, give them as lists of turns."
        ]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def _example(self, row: Row) -> Example:
        if (row.messages is None) != (self._chats is None):
            raise InputError("Some files hold chats and others plain text. Train on one kind.")
        notes: list[str] = []
        try:
            whole = self._from_chats(row, notes) if self._chats else self._from_texts(row)
        except Unusable as reason:
            return Example(row, [], left_out=str(reason))
        size = self._tokens.max_length
        # Both lose the same start, since their answers must follow the same prompt.
        start = max(*(len(ids) - size for ids, _ in whole), 0) if self._long == "end" else 0
        (chosen, first), (rejected, second) = (
            (ids[start : start + size], [False, *mask[start + 1 : start + size]])
            for ids, mask in whole
        )
        example = Example(
            row,
            chosen + rejected,
            positions=[n for n, trained in enumerate(first + second) if trained],
            fields={"lengths": [len(chosen), len(rejected)]},
            full_length=sum(len(ids) for ids, _ in whole),
            notes=list(dict.fromkeys(notes)),
        )
        if chosen == rejected or not (any(first) and any(second)):
            example.left_out = f"has no two different answers within --max-length {size}"
        return example

    def _from_chats(self, row: Row, notes: list[str]) -> list[Masked]:
        assert self._chats
        sides = row, replace(row, messages=row.rejected_messages)
        masked = [self._chats.masked(side) for side in sides]
        notes += [note for *_, side_notes in masked for note in side_notes]
        return [(ids, mask) for ids, mask, _ in masked]

    def _from_texts(self, row: Row) -> list[Masked]:
        tokens, ending = self._tokens, self._tokens.tokenizer.eos_token or ""
        answers = (answer.removesuffix(ending) for answer in (row.target or "", *row.negatives))
        prompt, *bodies = tokens.encode_full([row.text, *(row.text + answer for answer in answers)])
        # If a token joins the prompt's end to an answer's start, it counts as the answer's.
        start = len(tokens.before) + min(common_prefix_length(prompt, body) for body in bodies)
        sequences = ([*tokens.before, *body, *tokens.end] for body in bodies)
        return [(ids, [n >= start for n in range(len(ids))]) for ids in sequences]
