"""Exchanges in a model's chat template, with the places of their answers; and prompts."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from snugfit.data.cells import Unusable
from snugfit.data.encoders.chat_template import PLAIN_TEMPLATE, ChatTemplate
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import Tokenizer, kept
from snugfit.data.row import Row
from snugfit.errors import InputError
from snugfit.options import Long


def template_of(tokens: HubTokenizer) -> ChatTemplate:
    """A model that has no chat template is given a plain one, which is then saved with it."""
    if not tokens.tokenizer.chat_template:
        start = "".join(tokens.tokenizer.convert_ids_to_tokens(tokens.before))
        tokens.tokenizer.chat_template = f"{{{{- {json.dumps(start)} }}}}\n{PLAIN_TEMPLATE}"
    return ChatTemplate(tokens.tokenizer)


def stop_ids(tokens: HubTokenizer, stops: Sequence[str]) -> tuple[list[int], list[str]]:
    """The ids of those stops that are a single token, and the other stops."""
    spelt = dict(zip(stops, tokens.encode(list(stops)) if stops else [], strict=True))
    whole = {stop: ids[0] for stop, ids in spelt.items() if len(ids) == 1}
    return list(whole.values()), [stop for stop in stops if stop not in whole]


class ChatEncoder(Encoder):
    def __init__(self, tokens: HubTokenizer, long: Long | None) -> None:
        self._tokens, self._long = tokens, long or "start"
        self._template = template_of(tokens)
        self.stop_ids, self.split_stops = stop_ids(tokens, self._template.stop_tokens)

    def identity(self) -> str:
        return self._tokens.identity("chats", self._long, self._tokens.tokenizer.chat_template)

    def warnings(self) -> list[str]:
        return [
            f"The chat template ends an answer with {stop}, which is not one of the tokenizer's "
            "tokens. `snugfit predict` stops there, but other programs must be given it as a "
            "stop string."
            for stop in self.split_stops
        ]

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def _example(self, row: Row) -> Example:
        if row.messages is None:
            raise InputError("Some files hold exchanges and others plain text. Train on one kind.")
        try:
            rendered = self._template.mask(row.messages, row.tools, row.learnt_turns)
        except Unusable as reason:
            return Example(row, [], left_out=str(reason))
        ids, learnt = self._tokens.covering(rendered.text, rendered.spans)
        size = self._tokens.max_length
        positions = [n for n, own in enumerate(kept(learnt, size, self._long)) if own and n]
        example = Example(row, kept(ids, size, self._long), positions=positions, uncut=len(ids))
        example.notes = rendered.notes
        if not positions:
            remedy = "raise it" if self._long == "end" else "raise it, or give --long end"
            example.left_out = f"has no answer within --max-length {size} ({remedy})"
        return example

    def stretches(self, example: Example) -> list[tuple[str, bool]]:
        """The example as the model sees it, in stretches that are learnt or are not."""
        learnt = np.isin(np.arange(len(example.ids)), example.positions)
        edges = np.flatnonzero(np.diff(learnt)) + 1
        decode = self._tokens.tokenizer.decode
        return [
            (decode(ids.tolist(), clean_up_tokenization_spaces=False), bool(own[0]))
            for ids, own in zip(np.split(example.ids, edges), np.split(learnt, edges), strict=True)
            if len(ids)
        ]


class PromptEncoder(Encoder):
    """What a causal model goes on from. A long prompt keeps its end."""

    def __init__(self, tokens: Tokenizer, *, as_chat: bool) -> None:
        self._tokens, self._as_chat = tokens, as_chat
        self._template = template_of(tokens) if isinstance(tokens, HubTokenizer) else None
        self.stop_ids: list[int] = []
        self.split_stops: list[str] = []
        # A template that cannot be masked can still be prompted.
        with suppress(InputError):
            if self._template and isinstance(tokens, HubTokenizer):
                self.stop_ids, self.split_stops = stop_ids(tokens, self._template.stop_tokens)

    def identity(self) -> str:
        return self._tokens.identity("prompts", self._as_chat)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def is_chat(self, row: Row) -> bool:
        return bool(self._template and (self._as_chat or row.messages))

    def _example(self, row: Row) -> Example:
        tokens, text, before = self._tokens, row.text, self._tokens.before
        if self._template and self.is_chat(row):
            messages = row.messages or [{"role": "user", "content": row.text}]
            if len(messages) > 1 and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
            text, before = self._template.render(messages, row.tools, prompt=True), []
        (body,) = tokens.enough([text], "end")
        ids = before + kept(body, tokens.max_length - len(before), "end")
        if not ids and isinstance(tokens, HubTokenizer):
            opening = tokens.tokenizer.bos_token_id
            ids = [tokens.filler if opening is None else opening]
        return Example(row, ids, uncut=len(before) + len(body))
