"""A cell's value as the turns of a conversation."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from snugfit.data.cells import Unusable, as_list, as_text

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
# Parsing Python's own spelling takes about a hundred times the text's size.
_MOST_LITERAL_CHARACTERS = 200_000


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    return any(isinstance(turn, Mapping) for turn in as_list(cell) or ())


def as_messages(cell: Any, role: str) -> list[Message]:
    """A list of turns, also one written out as text. Any other text is one turn of `role`."""
    if isinstance(cell, str) and _WRITTEN_OUT.match(cell):
        cell = _parsed(as_text(cell))
    turns = None if isinstance(cell, str) else as_list(cell)
    if turns is None:
        return [{"role": role, "content": as_text(cell)}]
    return [_message(turn) for turn in turns]


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval)[: 1 + (len(text) <= _MOST_LITERAL_CHARACTERS)]:
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise Unusable("has messages that are not valid JSON")


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping) or not (role := turn.get("role") or turn.get("from")):
        raise Unusable("has a message without a role")
    if turn.get("tool_calls") is not None:
        raise Unusable("has a tool call")
    content = turn.get("content", turn.get("value"))
    if not isinstance(content, str) and (parts := as_list(content)) is not None:
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
            raise Unusable("has a message that is not text")
        content = "".join(as_text(part.get("text")) for part in parts)
    role = as_text(role).strip().casefold()
    return {"role": _ROLES.get(role, role), "content": as_text(content)}
