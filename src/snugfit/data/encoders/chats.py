"""Exchanges in a model's chat template, with the places of their answers; and prompts."""

import json
from collections.abc import Sequence
from typing import Any

import jinja2

from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokens import HubTokens
from snugfit.data.encoders.tokens import Tokens, kept
from snugfit.data.messages import Message
from snugfit.data.roles import Row
from snugfit.errors import InputError
from snugfit.options import Long

# An answer simply continues its prompt, so the model also works on a bare string.
_PLAIN_TEMPLATE = """\
{%- for message in messages %}
  {%- set joined = not loop.first and loop.previtem.role != "assistant" %}
  {%- if message.role == "assistant" %}
    {%- if joined and loop.previtem.content[-1:].strip() and message.content[:1].strip() %}
      {{- " " }}
    {%- endif %}
    {{- message.content + (eos_token or "\\n") }}
  {%- else %}
    {{- ("\\n" if joined else "") + message.content }}
  {%- endif %}
{%- endfor %}"""


def ensure_template(tokens: HubTokens) -> None:
    """Give a model that has no chat template a plain one, which is then saved with it."""
    if not tokens.tokenizer.chat_template:
        start = "".join(tokens.tokenizer.convert_ids_to_tokens(tokens.before))
        tokens.tokenizer.chat_template = f"{{{{- {json.dumps(start)} }}}}\n{_PLAIN_TEMPLATE}"


def _render(tokenizer: Any, messages: list[Message], *, to_answer: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=to_answer
        )
    except jinja2.TemplateError as error:
        roles = ", ".join(message["role"][:20] for message in messages[:8])
        raise InputError(f"The model's chat template refuses the turns {roles}: {error}") from error


class ChatEncoder(Encoder):
    def __init__(self, tokens: HubTokens, long: Long | None) -> None:
        ensure_template(tokens)
        self._tokens, self._long = tokens, long or "start"

    def identity(self) -> str:
        return self._tokens.identity("chats", self._long, self._tokens.tokenizer.chat_template)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def _example(self, row: Row) -> Example:
        if row.messages is None:
            raise InputError("Some files hold exchanges and others plain text. Train on one kind.")
        text = _render(self._tokens.tokenizer, row.messages)
        (ids,) = self._tokens.whole([text])
        answers = [False] * len(ids)
        for number, message in enumerate(row.messages):
            if message["role"] == "assistant" and number >= max(row.prompt_messages, 1):
                edges = self._answer_edges(text, row.messages[: number + 1])
                starts = self._tokens.whole([text[:edge] for edge in edges])
                start, stop = (_shared(ids, own) for own in starts)
                answers[start:stop] = [True] * (stop - start)
        size = self._tokens.max_length
        places = [n for n, answer in enumerate(kept(answers, size, self._long)) if answer and n]
        return Example(row, kept(ids, size, self._long), places=places, uncut=len(ids))

    def _answer_edges(self, text: str, messages: list[Message]) -> tuple[int, int]:
        """Where the last of `messages` is in `text`, with the marks that end its turn."""
        tokenizer = self._tokens.tokenizer
        start = _shared(text, _render(tokenizer, messages[:-1], to_answer=True))
        so_far = _render(tokenizer, messages)
        if text.startswith(so_far):
            return start, len(so_far)
        # Some templates rewrite a turn once others follow it, as by dropping its reasoning.
        other = _render(tokenizer, [*messages[:-1], messages[-1] | {"content": "\ufffd"}])
        ending = so_far[len(so_far) - _shared(so_far[::-1], other[::-1]) :]
        closing = ending.strip() or messages[-1]["content"].strip()
        stop = text.find(closing, start)
        return start, stop + len(closing) if stop >= 0 else start


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long a start they have in common."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class PromptEncoder(Encoder):
    """What a causal model goes on from. A long prompt keeps its end."""

    def __init__(self, tokens: Tokens, *, as_chat: bool) -> None:
        self._tokens, self._as_chat = tokens, as_chat

    def identity(self) -> str:
        return self._tokens.identity("prompts", self._as_chat)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        return [self._example(row) for row in rows]

    def _example(self, row: Row) -> Example:
        tokens, text, before = self._tokens, row.text, self._tokens.before
        if isinstance(tokens, HubTokens) and (self._as_chat or row.messages):
            ensure_template(tokens)
            messages = row.messages or [{"role": "user", "content": row.text}]
            if len(messages) > 1 and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
            text, before = _render(tokens.tokenizer, messages, to_answer=True), []
        (body,) = tokens.enough([text], "end")
        ids = before + kept(body, tokens.max_length - len(before), "end")
        if not ids and isinstance(tokens, HubTokens):
            opening = tokens.tokenizer.bos_token_id
            ids = [tokens.filler if opening is None else opening]
        return Example(row, ids, uncut=len(before) + len(body))
