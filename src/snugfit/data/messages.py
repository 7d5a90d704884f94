"""Cells as the turns of a conversation, in the form that Hugging Face's chat templates take."""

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
# OpenAI's mark for a turn that is only context, and those of other trainers.
_WEIGHT_FIELDS = ("weight", "train", "training", "loss")
_READ_FIELDS = {"role", "from", "content", "value", "function_call", "tool_calls", *_WEIGHT_FIELDS}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
# Parsing Python's own spelling takes about a hundred times the text's size.
_MOST_LITERAL_CHARACTERS = 200_000


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    return any(isinstance(turn, Mapping) for turn in as_list(cell) or ())


def is_turn(value: Any) -> bool:
    """Stricter than `holds_messages`, for where a list of objects could also be rows."""
    if not isinstance(value, Mapping) or "label" in value:
        return False
    return {"from", "value"} <= value.keys() or (
        "role" in value and not value.keys().isdisjoint(("content", "tool_calls"))
    )


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def as_messages(cell: Any, role: str) -> list[Message]:
    """A list of turns, also one written out as text. Any other text is one turn of `role`."""
    if isinstance(cell, str) and _WRITTEN_OUT.match(cell):
        cell = _parsed(cell, "messages")
    turns = [cell] if is_turn(cell) else None if isinstance(cell, str) else as_list(cell)
    if turns is None:
        return [{"role": role, "content": as_text(cell)}]
    messages: list[Message] = []
    for turn in turns:
        message = _message(turn)
        # ShareGPT gives each call a turn of its own, after any text that leads up to it.
        joins = _role(turn) in _CALLING_ROLES and messages and messages[-1]["role"] == "assistant"
        if joins and is_learnt(messages[-1]) == is_learnt(message):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def as_history(cell: Any) -> list[Message]:
    """Earlier turns: as messages, or as pairs of a question and its answer."""
    items = _as_items(cell, "a history")
    if all(isinstance(item, Mapping) for item in items):
        return as_messages(items, "user")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise Unusable("has a history that is neither turns nor pairs of texts")
    turns = (turn for pair in items for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": as_text(text)} for role, text in turns]


def as_tools(cell: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, whether or not each is wrapped in it."""
    tools = [tool for item in _as_items(cell, "tools") for tool in _as_items(item, "tools")]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise Unusable("has tools that are not JSON schemas")
    return [own if "function" in own else {"type": "function", "function": own} for own in tools]


def link_tool_replies(messages: list[Message]) -> None:
    """Give calls and their replies the ids and names that some templates insist on."""
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for place, call in enumerate(waiting):
                # Mistral's template wants nine letters or digits.
                call.setdefault("id", f"call{number % 1000:03}{place % 100:02}")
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
    """Arrow gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(own) for key, own in value.items() if own is not None}
    return [without_nulls(own) for own in value] if isinstance(value, list | np.ndarray) else value


def _as_items(cell: Any, what: str) -> list[Any]:
    """A cell that holds a list, a single object or nothing, perhaps written out as text."""
    if isinstance(cell, str):
        cell = _parsed(cell, what) if cell.strip() else None
    if isinstance(cell, Mapping):
        return [_plain(cell)]
    if (items := as_list(cell)) is None and as_text(cell):
        raise Unusable(f"has {what} in a form that is not known")
    return _plain(items or [])


def _plain(value: Any) -> Any:
    """As JSON would give it: pandas has arrays for lists, and a text may hold half an emoji."""
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(own) for own in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return as_text(value) if isinstance(value, str) else value


def _parsed(text: str, what: str) -> Any:
    text = as_text(text).strip()
    for parse in (json.loads, ast.literal_eval)[: 1 + (len(text) <= _MOST_LITERAL_CHARACTERS)]:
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
    calls = [turn.get("tool_calls"), turn.get("function_call")]
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", "", [content]
    role = _ROLES.get(role, role)
    message: Message = {"role": role, "content": _content(content, role)}
    others = {key: own for key, own in turn.items() if key not in _READ_FIELDS and own is not None}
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
    """Its arguments are an object, as templates take them. OpenAI writes them as a JSON text."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not (name := as_text(function.get("name")).strip()):
        raise Unusable("has a tool call without a name")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = _plain(_parsed(arguments, "a tool call's arguments"))
    named = {"id": as_text(call["id"])} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
