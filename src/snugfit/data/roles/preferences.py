"""Tables of a prompt with a chosen and a rejected answer, as texts or as chats."""

from collections.abc import Sequence
from typing import Any

from snugfit.data import columns
from snugfit.data.cells import LeftOut, Unusable
from snugfit.data.encoders.tokenizer import common_prefix_length
from snugfit.data.messages import (
    Message,
    as_messages,
    holds_messages,
    is_trained,
    is_turn,
    link_tool_replies,
    texts_of,
    without_nulls,
)
from snugfit.data.prompts import PromptColumns
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import CHOSEN_AND_REJECTED_NAMES
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, listing

_PROMPT_NAMES = ({"prompt"}, {"instruction", "question", "conversations", "query"}, {"input"})
_ANSWERS = {"label": "chosen", "negative": "rejected"}


class PreferenceRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, request)
        found = self._given_columns("text", for_training=list(_ANSWERS))
        if pair := columns.named_pair(table, CHOSEN_AND_REJECTED_NAMES):
            found = dict(zip(_ANSWERS, pair, strict=True)) | found
        if len({found.get(role) for role in _ANSWERS} - {None}) < 2:
            raise InputError(
                "Name the chosen answer with --label and the rejected one with --negative. "
                f"The columns are {listing(table.all_names)}."
            )
        free = columns.free_columns(table, {*found.values()})
        if "text" not in found and (prompts := columns.by_name(table, free, _PROMPT_NAMES)):
            found["text"] = columns.only_match(table, sample, prompts, "text")
        self._use(found)
        self._prompt = PromptColumns(table, {*found.values()})
        self.prompt_names = self._prompt.names
        cells = (row[n] for row in sample[:20] for n in found.values())
        self.has_answers = bool(self.prompt_names) or any(map(_is_chat, cells))

    def _read_input(self, row: Row, cells: Cells) -> None:
        raise NotImplementedError("A preference model predicts as any causal model does.")

    def _read_example(self, row: Row, cells: Cells) -> None:
        (self._read_chats if self.has_answers else self._read_texts)(row, cells)

    def _read_texts(self, row: Row, cells: Cells) -> None:
        answers = [self._text(cells, role, f"{what} answer") for role, what in _ANSWERS.items()]
        if answers[0] == answers[1]:
            raise LeftOut("has the same chosen and rejected answer")
        if "text" in self._found:
            row.text = self._text(cells, "text", "prompt")
            if all(answer.startswith(row.text) for answer in answers):
                answers = [answer.removeprefix(row.text) for answer in answers]
            elif row.text[-1].strip() and any(answer[0].strip() for answer in answers):
                answers = [" " * bool(answer[0].strip()) + answer for answer in answers]
                row.notes = ["answers would run into the prompt, so a space was put between them"]
        else:
            # The prompt is what both start with, up to the last space in that.
            shared = answers[0][: common_prefix_length(*answers)]
            row.text = shared[: max(shared.rfind(" "), 0)] or shared
            if not row.text.strip():
                raise Unusable("has no prompt, and no start that its two texts share")
            answers = [answer.removeprefix(row.text) for answer in answers]
        row.target, row.negatives = answers[0], answers[1:]
        row.notes = [*row.notes, *self._prompt.unused(cells, row.text)]

    def _read_chats(self, row: Row, cells: Cells) -> None:
        chosen, rejected = (self._messages(cells, role, "assistant") for role in _ANSWERS)
        if chosen == rejected:
            raise LeftOut("has the same chosen and rejected answer")
        # Whole conversations repeat their prompt, whether or not it also has a column.
        whole = bool(chosen) and chosen[0]["role"] != "assistant"
        if whole or "text" not in self._found:
            shared = common_prefix_length(chosen, rejected)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            prompt = self._messages(cells, "text", "user")
        if not any(map(str.strip, texts_of(prompt))):
            raise Unusable("has no prompt")
        prompt, tools, row.notes = self._prompt.read(cells, prompt)
        row.tools = without_nulls(tools) if self._table.from_arrow else tools
        for turns, what in zip((chosen, rejected), _ANSWERS.values(), strict=True):
            if not any(map(str.strip, texts_of([turn for turn in turns if is_trained(turn)]))):
                raise Unusable(f"has no {what} answer")
            if turns[0]["role"] != "assistant":
                raise Unusable("has two conversations whose prompts differ")
            link_tool_replies(prompt + turns)
        row.messages, row.rejected_messages = prompt + chosen, prompt + rejected
        row.prompt_messages, row.text = len(prompt), "\n".join(texts_of(prompt))
        row.target, row.negatives = "\n".join(texts_of(chosen)), ["\n".join(texts_of(rejected))]

    def _messages(self, cells: Cells, role: str, speaker: str) -> list[Message]:
        cell = cells[self._found[role]]
        return as_messages(without_nulls(cell) if self._table.from_arrow else cell, speaker)


def _is_chat(cell: Any) -> bool:
    return is_turn(cell) or holds_messages(cell)
