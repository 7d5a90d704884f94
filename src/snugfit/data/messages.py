"""Parsing cells as chat messages, in the format that Hugging Face's chat templates take."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from snugfit.data.cells import Unusable, as_list, as_text

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
# Fields that exclude a turn from the loss: OpenAI's `weight`, and other trainers' names for it.
_WEIGHT_FIELDS = ("weight", "train", "training", "loss")
_READ_FIELDS = {"role", "from", "content", "value", "function_call", "tool_calls", *_WEIGHT_FIELDS}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
KNOWN_FIELDS = {*_READ_FIELDS, *REASONING_FIELDS, "name", "tool_call_id"}
"""A turn's other fields go to the chat template too, but few templates use any of them."""
_SERIALIZED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
# ast.literal_eval needs about 100 times the text's size in memory.
_MAX_LITERAL_CHARACTERS = 200_000


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_SERIALIZED.match(cell))
    return any(isinstance(turn, Mapping) for turn in as_list(cell) or ())


def is_turn(value: Any) -> bool:
    """Stricter than `holds_messages`, for use where a list of objects could also be rows."""
    if not isinstance(value, Mapping) or "label" in value:
        return False
    return {"from", "value"} <= value.keys() or (
        "role" in value and not value.keys().isdisjoint(("content", "tool_calls"))
    )


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def as_messages(cell: Any, role: str) -> list[Message]:
    """Parse a list of turns, also from JSON text. Any other text becomes one turn of `role`."""
    if isinstance(cell, str) and _SERIALIZED.match(cell):
        cell = parsed(cell, "messages")
    turns = [cell] if is_turn(cell) else None if isinstance(cell, str) else as_list(cell)
    if turns is None:
        return [{"role": role, "content": as_text(cell)}]
    messages: list[Message] = []
    for turn in turns:
        message = _message(turn)
        # ShareGPT puts each tool call in a separate turn. Merge it into the assistant turn before.
        joins = messages and messages[-1]["role"] == "assistant" and _role(turn) in _CALLING_ROLES
        if joins and is_trained(messages[-1]) == is_trained(message):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def as_history(cell: Any) -> list[Message]:
    """Parse earlier turns, given as messages or as [question, answer] pairs."""
    items = _as_items(cell, "a history")
    if all(isinstance(item, Mapping) for item in items):
        return as_messages(items, "user")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise Unusable("has a history that is neither turns nor pairs of texts")
    turns = (turn for pair in items for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": as_text(text)} for role, text in turns]


def as_tools(cell: Any) -> list[dict[str, Any]]:
    """Parse tool schemas, and wrap bare ones in OpenAI's {"type": "function", ...}."""
    tools = [tool for item in _as_items(cell, "tools") for tool in _as_items(item, "tools")]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise Unusable("has tools that are not JSON schemas")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools]


def link_tool_replies(messages: list[Message]) -> None:
    """Add the ids and names that some templates require on tool calls and their replies."""
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for index, call in enumerate(waiting):
                # Mistral's template wants nine letters or digits.
                call.setdefault("id", f"call{number % 1000:03}{index % 100:02}")
        elif message["role"] == "tool" and waiting:
            named = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            waiting.remove(call := next(named, waiting[0]))
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def texts_of(messages: list[Message]) -> Iterator[str]:
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        yield message["content"] + (json.dumps(calls, default=str) if calls else "")


def without_nulls(value: Any) -> Any:
    """Drop null values: Arrow adds them so that all objects in a column have the same keys."""
    if isinstance(value, Mapping):
        return {key: without_nulls(v) for key, v in value.items() if v is not None}
    return [without_nulls(v) for v in value] if isinstance(value, list | np.ndarray) else value


def _as_items(cell: Any, what: str) -> list[Any]:
    """Parse a cell that holds a list, one object or nothing, possibly as JSON text."""
    if isinstance(cell, str):
        cell = parsed(cell, what) if cell.strip() else None
    if cell is None:
        return []
    if isinstance(cell, Mapping):
        return [_plain(cell)]
    if (items := as_list(cell)) is None and as_text(cell):
        raise Unusable(f"has {what} in an unknown format")
    return _plain(items or [])


def _plain(value: Any) -> Any:
    """Convert arrays (from pandas) to lists and replace lone surrogates, at any depth."""
    if isinstance(value, Mapping):
        return {key: _plain(v) for key, v in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(v) for v in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return as_text(value) if isinstance(value, str) else value


def parsed(text: str, what: str) -> Any:
    text = as_text(text).strip()
    for parse in (json.loads, ast.literal_eval)[: 1 + (len(text) <= _MAX_LITERAL_CHARACTERS)]:
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise Unusable(f"has {what} in text that is not valid JSON")


def _role(turn: Any) -> str:
    if not isinstance(turn, Mapping) or not (role := turn.get("role") or turn.get("from")):
        raise Unusable("has a message without a role")
    return as_text(role).strip().casefold()


def _message(turn: Any) -> Message:
    role = _role(turn)
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    if len(turn) == 2 and isinstance(content, str) and role not in _CALLING_ROLES:
        # Nearly every turn is just a role and a text, and the rest is slow.
        return {"role": _ROLES.get(role, role), "content": as_text(content)}
    calls = [turn.get("tool_calls"), turn.get("function_call")]
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", "", [content]
    role = _ROLES.get(role, role)
    message: Message = {"role": role, "content": _content(content, role)}
    others = {key: v for key, v in turn.items() if key not in _READ_FIELDS and v is not None}
    message |= _plain(others)
    if found := [_call(call) for cell in calls for call in _as_items(cell, "a tool call")]:
        message["tool_calls"] = found
    elif _role(turn) in _CALLING_ROLES:
        raise Unusable("has a tool call without a name")
    weights = {as_text(turn.get(key)).casefold().removesuffix(".0") for key in _WEIGHT_FIELDS}
    if not weights <= {"", "0", "1", "false", "true"}:
        raise Unusable("has a turn whose weight is neither 0 nor 1")
    return message | ({"weight": 0} if weights & {"0", "false"} else {})


def _content(content: Any, role: str) -> str:
    parts = None if isinstance(content, str) else as_list(content)
    if parts is not None and all(isinstance(p, Mapping) and p.get("type") == "text" for p in parts):
        return "".join(as_text(part.get("text")) for part in parts)
    if role == "tool" and (parts is not None or isinstance(content, Mapping)):
        return json.dumps(_plain(content), ensure_ascii=False, default=str)
    if parts is not None:
        raise Unusable("has a message that is not text")
    return as_text(content)


def _call(call: Any) -> dict[str, Any]:
    """Normalize a tool call. Templates want `arguments` as a dict, but OpenAI writes a string."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not (name := as_text(function.get("name")).strip()):
        raise Unusable("has a tool call without a name")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = _plain(parsed(arguments, "a tool call's arguments"))
    call_id = {"id": as_text(call["id"])} if call.get("id") else {}
    return call_id | {"type": "function", "function": {"name": name, "arguments": arguments}}
