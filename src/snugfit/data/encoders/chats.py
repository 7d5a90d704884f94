"""Encoding chats with the model's chat template, for training and as prompts for generation."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from snugfit.config.options import Long
from snugfit.data.cells import Unusable
from snugfit.data.encoders.chat_template import PLAIN_TEMPLATE, ChatTemplate
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.loss_mask import mask_answers
from snugfit.data.encoders.tokenizer import Tokenizer, truncate
from snugfit.data.row import Row
from snugfit.errors import InputError


def template_of(tokens: HubTokenizer) -> ChatTemplate:
    """A model that has no chat template is given a plain one, which is then saved with it."""
    if not tokens.tokenizer.chat_template:
        start = "".join(tokens.tokenizer.convert_ids_to_tokens(tokens.before))
        tokens.tokenizer.chat_template = f"{{{{- {json.dumps(start)} }}}}\n{PLAIN_TEMPLATE}"
    return ChatTemplate(tokens.tokenizer)


def stop_ids(tokens: HubTokenizer, stops: Sequence[str]) -> tuple[list[int], list[str]]:
    """Split stop strings into the ids of single-token ones, and the multi-token strings."""
    encoded = dict(zip(stops, tokens.encode(list(stops)) if stops else [], strict=True))
    single = {stop: ids[0] for stop, ids in encoded.items() if len(ids) == 1}
    return list(single.values()), [stop for stop in stops if stop not in single]


class ChatEncoder(Encoder):
    def __init__(self, tokens: HubTokenizer, long: Long | None) -> None:
        self._tokens, self._long = tokens, long or "start"
        self.tokenizer = tokens
        self._template = template_of(tokens)
        self.stop_ids, self.stop_strings = stop_ids(tokens, self._template.stop_tokens)

    def identity(self) -> str:
        return self._tokens.identity("chats", self._long, self._tokens.tokenizer.chat_template)

    def warnings(self) -> list[str]:
        if not self._tokens.has_chat_template:
            return [
                "This model has no chat template, so it gets a plain one, which marks no speakers. "
                "--chat-template names a Jinja file, or a model whose template to take."
            ]
        return [
            f"The chat template ends an answer with {stop}, which is not a single token. "
            "`snugfit predict` stops there, but other programs need it as a stop string."
            for stop in self.stop_strings
        ]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def masked(self, row: Row) -> tuple[list[int], list[bool], list[str]]:
        """A whole chat's tokens, whether each is trained on, and any `Example.notes`."""
        assert row.messages
        rendered = mask_answers(self._template, row.messages, row.tools, row.trained_turns)
        return *self._tokens.encode_with_mask(rendered.text, rendered.spans), rendered.notes

    def _example(self, row: Row) -> Example:
        if row.messages is None:
            raise InputError("Some files hold chats and others plain text. Train on one kind.")
        try:
            ids, mask, notes = self.masked(row)
        except Unusable as reason:
            return Example(row, [], left_out=str(reason))
        size = self._tokens.max_length
        mask = truncate(mask, size, self._long)
        positions = [n for n, trained in enumerate(mask) if trained and n > 0]
        example = Example(
            row, truncate(ids, size, self._long), positions=positions, full_length=len(ids)
        )
        example.notes = notes
        if not positions:
            remedy = "raise it" if self._long == "end" else "raise it, or give --long end"
            example.left_out = f"has no answer within --max-length {size} ({remedy})"
        return example

    def stretches(self, example: Example) -> list[tuple[str, bool]]:
        """Decode the example into consecutive (text, whether the loss covers it) segments."""
        mask = np.isin(np.arange(len(example.ids)), example.positions)
        bounds = np.flatnonzero(np.diff(mask)) + 1
        decode = self._tokens.tokenizer.decode
        return [
            (decode(ids.tolist(), clean_up_tokenization_spaces=False), bool(part[0]))
            for ids, part in zip(np.split(example.ids, bounds), np.split(mask, bounds), strict=True)
            if len(ids)
        ]


class PromptEncoder(Encoder):
    """Encodes prompts for generation. A long prompt is truncated from the left."""

    def __init__(self, tokens: Tokenizer, *, as_chat: bool) -> None:
        self._tokens, self._as_chat = tokens, as_chat
        self._template = template_of(tokens) if isinstance(tokens, HubTokenizer) else None
        self.stop_ids: list[int] = []
        self.stop_strings: list[str] = []
        # A template whose answers cannot be located still works for generation.
        with suppress(InputError):
            if self._template and isinstance(tokens, HubTokenizer):
                self.stop_ids, self.stop_strings = stop_ids(tokens, self._template.stop_tokens)

    def identity(self) -> str:
        return self._tokens.identity("prompts", self._as_chat)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def is_chat(self, row: Row) -> bool:
        return bool(self._template and (self._as_chat or row.messages))

    def _example(self, row: Row) -> Example:
        tokens, text, before = self._tokens, row.text, self._tokens.before
        if self._template and self.is_chat(row):
            if not self._template.shows_prompts:
                raise InputError(
                    "The model's chat template leaves out the text of a user's turn. Name another "
                    "with --chat-template."
                )
            messages = row.messages or [{"role": "user", "content": row.text}]
            if len(messages) > 1 and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
            text, before = self._template.render(messages, row.tools, prompt=True), []
        (body,) = tokens.encode_to_truncate([text], "end")
        ids = before + truncate(body, tokens.max_length - len(before), "end")
        if not ids and isinstance(tokens, HubTokenizer):
            bos = tokens.tokenizer.bos_token_id
            ids = [tokens.empty_id if bos is None else bos]
        return Example(row, ids, full_length=len(before) + len(body))
