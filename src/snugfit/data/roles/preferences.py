"""Tables of a prompt with chosen and rejected answers, as texts or as chats."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from snugfit.data import columns, limits, suspects
from snugfit.data.cells import LeftOut, Unusable, as_list, as_text, is_list_of_texts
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
from snugfit.data.prompts import PROMPT_KEYS, PromptColumns, with_context
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import CHOSEN_AND_REJECTED_NAMES
from snugfit.data.suspects import Suspect
from snugfit.data.table import Cells, Table
from snugfit.data.unused import snake_case
from snugfit.errors import InputError, listing

_PROMPT_NAMES = (
    {"prompt"},
    {"instruction", "question", "conversations", "query"},
    {"input", "input.messages"},
)
_OTHER_PROMPT_NAMES = ({"messages", "conversation"}, {"text", "input_text"}, {"context"})
_NAME_THE_ANSWERS = "Name the chosen answer with --label and the rejected one with --negative."
_MARKS = {"0", "1", "2", "true", "false"}
_ANSWERS = {"label": "chosen", "negative": "rejected"}


class PreferenceRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, sample, request)
        roles = "text", "text-pair"
        found = self._given_columns(*roles, for_training=list(_ANSWERS), several="negative")
        prompts = [found[role] for role in roles if role in found]
        if pair := columns.named_pair(table, CHOSEN_AND_REJECTED_NAMES, prompts):
            found = dict(zip(_ANSWERS, pair, strict=True)) | found
        if len({found.get(role) for role in _ANSWERS} - {None}) < 2:
            raise InputError(f"{_NAME_THE_ANSWERS} The columns are {listing(table.all_names)}.")
        names = columns.visible_names(table)
        more = [n for n in self._free(found) if suspects.REJECTED_NAME.fullmatch(names[n])]
        if not self._is_named("negative") and (more := [n for n in more if names[n][-1].isdigit()]):
            self._several["negative"] = [found["negative"], *more]
        self._use(self._with_prompt(found))
        self._prompt = PromptColumns(table, {*self._found.values()})
        self.prompt_names = self._prompt.names
        # If the chosen answers are lists written as text too, the model is to write such lists.
        self._parses_lists = not any(map(is_list_of_texts, self._column("label")[1][:20]))
        cells = (row[n] for row in sample[:20] for n in self._found.values())
        self.has_answers = bool(self.prompt_names) or any(map(_is_chat, cells))

    def _with_prompt(self, found: dict[str, int]) -> dict[str, int]:
        table, sample, chosen = self._table, self._sample, found["label"]
        if "text" not in found:
            free = self._free(found)
            prompts = columns.by_name(table, free, _PROMPT_NAMES)
            # Whole chats have their prompt, and a `text` may be the prompt and its answer joined.
            if not prompts and not _are_whole_chats(columns.values_of(sample, chosen)):
                free = [n for n in free if not all(_ends_with(c[n], c[chosen]) for c in sample)]
                prompts = columns.by_name(table, free, _OTHER_PROMPT_NAMES)
            if not prompts:
                return found
            found = found | {"text": columns.only_match(table, sample, prompts, "text")}
        contexts = columns.context_columns(
            table, self._free(found), found["text"], is_named=self._is_named("text")
        )
        return ({"text-pair": contexts[0]} if len(contexts) == 1 else {}) | found

    def check_content(self) -> None:
        name, values = self._column("label")
        marks = {str(value).strip().casefold().removesuffix(".0") for value in values}
        if len(values) > 3 and marks <= _MARKS and not self._is_named("label"):
            raise InputError(
                f"The column {name!r} holds {listing(sorted(marks))}, which are marks and not "
                f"answers.\n{_NAME_THE_ANSWERS}"
            )

    def _suspects(self) -> list[Suspect]:
        prompt = suspects.PROMPT
        others = [suspects.MORE_REJECTED, suspects.WINNER]
        if "text" in self._found or _are_whole_chats(self._column("label")[1]):
            return [prompt, *others]
        # Any sentences may be the prompt, where no column has a prompt's name.
        prose = columns.prose_columns(self._sample, self._free(self._found))
        names = [snake_case(self._table.columns[n]) for n in prose]
        prompts = [prompt, suspects.by_content(prompt, names)]
        return [*(s._replace(read_with="--text {}", settled_by=()) for s in prompts), *others]

    def _keys_read(self) -> Collection[str]:
        return PROMPT_KEYS if self.has_answers else ()

    def _read_input(self, row: Row, cells: Cells) -> None:
        raise NotImplementedError("A preference model predicts as any causal model does.")

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        """A pair for each chosen answer and each rejected one."""
        chosen = _alternatives(cells[self._found["label"]], parse=False)
        cells_rejected = self._cells(cells, "negative")
        rejected = [a for c in cells_rejected for a in _alternatives(c, parse=self._parses_lists)]
        limits.check_pairs(len(chosen) * len(rejected))
        pairs, reasons = [], []
        for answers in itertools.product(chosen or [None], rejected or [None]):
            try:
                read = self._read_chats if self.has_answers else self._read_texts
                read(pair := replace(row), cells, answers)
                pairs.append(pair)
            except Unusable as reason:
                reasons.append(reason)
        if not pairs:
            raise reasons[0]
        dropped = (f"answers make a pair that {reason}, which was dropped" for reason in reasons)
        notes = (note for pair in pairs for note in pair.notes)
        pairs[0].notes = list(dict.fromkeys((*notes, *dropped)))
        return pairs

    def _context(self, cells: Cells) -> str:
        return self._text(cells, "text-pair") if "text-pair" in self._found else ""

    def _read_texts(self, row: Row, cells: Cells, given: Sequence[Any]) -> None:
        answers = list(map(as_text, given))
        for answer, what in zip(answers, _ANSWERS.values(), strict=True):
            if not answer.strip():
                raise Unusable(f"has no {what} answer")
        if answers[0] == answers[1]:
            raise LeftOut("has the same chosen and rejected answer")
        if "text" in self._found:
            turn = {"role": "user", "content": self._text(cells, "text", "prompt")}
            row.text = with_context([turn], self._context(cells))[0]["content"]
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

    def _read_chats(self, row: Row, cells: Cells, given: Sequence[Any]) -> None:
        chosen, rejected = (self._messages(cell, "assistant") for cell in given)
        if _is_whole(chosen) and not _is_whole(rejected):
            # The rejected answer stands in for the conversation's last turn.
            rejected = chosen[: -1 if chosen[-1]["role"] == "assistant" else None] + rejected
        elif _is_whole(rejected) and not _is_whole(chosen):
            chosen = rejected[:-1] + chosen
        if chosen == rejected:
            raise LeftOut("has the same chosen and rejected answer")
        # Whole conversations repeat their prompt, whether or not it also has a column.
        if (whole := _is_whole(chosen)) or "text" not in self._found:
            shared = common_prefix_length(chosen, rejected)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            prompt = self._messages(cells[self._found["text"]], "user")
            # A column of whole chats ends with the chosen answer.
            prompt = prompt[: -len(chosen)] if prompt[-len(chosen) :] == chosen else prompt
        if not any(map(str.strip, texts_of(prompt))):
            raise Unusable("has no prompt")
        prompt, tools = self._prompt.read(cells, with_context(prompt, self._context(cells)))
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
        given_prompt = cells[self._found["text"]] if "text" in self._found else None
        if whole and suspects.is_new(given_prompt, None, row):
            raise Unusable("has a prompt that its two conversations lack")

    def _messages(self, cell: Any, speaker: str) -> list[Message]:
        return as_messages(without_nulls(cell) if self._table.from_arrow else cell, speaker)


def _alternatives(cell: Any, *, parse: bool) -> list[Any]:
    """The answers in a cell. A list of turns is one answer. With `parse`, a list may be a text."""
    is_list = (
        is_list_of_texts(cell) and parse if isinstance(cell, str) else not holds_messages(cell)
    )
    items = as_list(cell) if is_list or (parse and _are_separate_turns(cell)) else None
    answers = [cell] if items is None else items
    return [a for a in answers if a is not None and not (isinstance(a, str) and not a.strip())]


def _are_separate_turns(cell: Any) -> bool:
    """An assistant does not answer twice in a row, unless it calls a tool."""
    turns = [] if isinstance(cell, str) else as_list(cell) or []
    return len(turns) > 1 and all(
        is_turn(turn) and turn.get("role") == "assistant" and not turn.get("tool_calls")
        for turn in turns
    )


def _ends_with(cell: Any, answer: Any) -> bool:
    return (
        isinstance(cell, str) and isinstance(answer, str) and cell.strip().endswith(answer.strip())
    )


def _is_whole(turns: list[Message]) -> bool:
    return bool(turns) and turns[0]["role"] != "assistant"


def _are_whole_chats(cells: Sequence[Any]) -> bool:
    try:
        return any(_is_whole(as_messages(cell, "assistant")) for cell in cells[:20])
    except Unusable:
        return False


def _is_chat(cell: Any) -> bool:
    return is_turn(cell) or any(map(holds_messages, [cell, *(as_list(cell) or ())]))
