"""Extra columns that are part of a chat's prompt: a system prompt, history and tools."""

from collections.abc import Sequence
from typing import Any

from snugfit.data.cells import as_list, as_text
from snugfit.data.columns import plain_name
from snugfit.data.messages import Message, as_history, as_tools
from snugfit.data.table import Cells, Table

_NAMES = {
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history", "chat_history"),
    "tools": ("tools", "functions"),
}
_LIKE_A_PROMPT = {
    *("prompt", "instruction", "instructions", "question", "query", "input", "context"),
    *("passage", "passages", "document", "documents", "background", "persona", "schema"),
    *("choices", "options", "examples", "reasoning", "thinking", "chat_template_kwargs"),
    *(name for names in _NAMES.values() for name in names),
}
_SYSTEM_ROLES = ("system", "developer")


class PromptColumns:
    def __init__(self, table: Table, taken: set[int]) -> None:
        names = enumerate(map(plain_name, table.columns))
        self._free = {name: n for n, name in names if n not in taken and name in _LIKE_A_PROMPT}
        self.names = {
            role: table.columns[self._free[name]]
            for role, known in _NAMES.items()
            for name in reversed(known)
            if name in self._free
        }

    def read(
        self, cells: Cells, messages: list[Message]
    ) -> tuple[list[Message], list[dict[str, Any]] | None, list[str]]:
        """The turns with system prompt and history added, the tools, and any `Row.notes`."""
        found = self._filled(cells)
        system, history, tools = (_take(found, names) for names in _NAMES.values())
        opening = [messages[0]] if messages and messages[0]["role"] in _SYSTEM_ROLES else []
        turns = [*as_history(history), *messages[len(opening) :]]
        if (text := as_text(system)) and not (opening and text in opening[0]["content"]):
            turn = opening[0] if opening else {"role": "system", "content": ""}
            opening = [turn | {"content": "\n\n".join(filter(None, (text, turn["content"])))}]
        turns = opening + turns
        return turns, as_tools(tools) or None, _unused(found, turns)

    def unused(self, cells: Cells, text: str) -> list[str]:
        """The `Row.notes` for a model that reads only this text."""
        return _unused(self._filled(cells), [{"content": text}])

    def _filled(self, cells: Cells) -> dict[str, Any]:
        found = {name: cells[column] for name, column in self._free.items()}
        found |= {plain_name(key): cell for key, cell in getattr(cells, "extra_keys", {}).items()}
        return {name: cell for name, cell in found.items() if _is_filled(cell)}


def _unused(found: dict[str, Any], turns: list[Message]) -> list[str]:
    return [
        f"{name!r} looks like part of the prompt, but is not used"
        for name, cell in found.items()
        if name in _LIKE_A_PROMPT and not _repeats_a_turn(cell, turns)
    ]


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, dict):
        return bool(cell)
    items = as_list(cell)
    return bool(as_text(cell).strip() if items is None else items)


def _take(found: dict[str, Any], names: Sequence[str]) -> Any:
    return next((found.pop(name) for name in names if name in found), None)


def _repeats_a_turn(cell: Any, turns: list[Message]) -> bool:
    """Many datasets copy the first question into a separate column, which needs no warning."""
    return isinstance(cell, str) and any(cell.strip() in turn["content"] for turn in turns)
