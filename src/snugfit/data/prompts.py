"""Extra columns that are part of a chat's prompt: a system prompt, history, tools and a context."""

from collections.abc import Sequence
from typing import Any

from snugfit.data.cells import Unusable, as_list, as_text
from snugfit.data.columns import plain_name, visible_names
from snugfit.data.messages import Message, as_history, as_tools
from snugfit.data.table import Cells, Table, extra_keys

_NAMES = {
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history", "chat_history"),
    "tools": ("tools", "functions", "input.tools"),
}
PROMPT_KEYS = {name for names in _NAMES.values() for name in names}
_SYSTEM_ROLES = ("system", "developer")


class PromptColumns:
    def __init__(self, table: Table, taken: set[int]) -> None:
        names = enumerate(visible_names(table))
        self._free = {name: n for n, name in names if n not in taken and name in PROMPT_KEYS}
        self._late_keys = PROMPT_KEYS - table.ignored
        self.names = {
            role: table.columns[self._free[name]]
            for role, known in _NAMES.items()
            for name in reversed(known)
            if name in self._free
        }

    def read(
        self, cells: Cells, messages: list[Message]
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The turns with system prompt and history added, and the tools."""
        if not self._free and not extra_keys(cells):
            return list(messages), None
        found = {name: cells[column] for name, column in self._free.items()}
        late = {plain_name(key): cell for key, cell in extra_keys(cells).items()}
        found |= {name: cell for name, cell in late.items() if name in self._late_keys}
        system, history, tools = (_the_filled_one(found, names) for names in _NAMES.values())
        opening = [messages[0]] if messages and messages[0]["role"] in _SYSTEM_ROLES else []
        turns = [*as_history(history), *messages[len(opening) :]]
        if (text := as_text(system)) and not (opening and text in opening[0]["content"]):
            turn = opening[0] if opening else {"role": "system", "content": ""}
            opening = [turn | {"content": "\n\n".join(filter(None, (text, turn["content"])))}]
        return opening + turns, as_tools(tools) or None


def with_context(messages: list[Message], context: str) -> list[Message]:
    """The context goes below the user's first turn, unless a turn has it already."""
    if not context.strip() or any(context.strip() in turn["content"] for turn in messages):
        return messages
    first = next((n for n, turn in enumerate(messages) if turn["role"] == "user"), None)
    if first is None:
        return [{"role": "user", "content": context}, *messages]
    turn = messages[first] | {"content": f"{messages[first]['content']}\n\n{context}"}
    return [*messages[:first], turn, *messages[first + 1 :]]


def _the_filled_one(found: dict[str, Any], names: Sequence[str]) -> Any:
    filled = [name for name in names if name in found and _is_filled(found[name])]
    if len({str(found[name]) for name in filled}) > 1:
        raise Unusable(f"has both {filled[0]!r} and {filled[1]!r} (leave one out with --ignore)")
    return found[filled[0]] if filled else None


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, dict):
        return bool(cell)
    items = as_list(cell)
    return bool(as_text(cell).strip() if items is None else items)
