"""Tables of a text or a pair with labels, a number or tags, and of texts or chats to model."""

from collections.abc import Sequence
from typing import Any

from snugfit.data import columns
from snugfit.data.annotations import as_spans, holds_spans, rejection_reason, tagged_words
from snugfit.data.cells import (
    LeftOut,
    Malformed,
    Unusable,
    as_flag,
    as_label,
    as_labels,
    as_list,
    as_score,
    as_text,
    as_words,
)
from snugfit.data.messages import (
    Message,
    as_messages,
    link_tool_replies,
    texts_of,
    without_nulls,
)
from snugfit.data.prompts import PromptColumns
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import LABELLED_TEXTS, Schema, Target
from snugfit.data.table import Cells, Table
from snugfit.data.words import split_words
from snugfit.errors import InputError


class TextRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, request)
        schema, named, predicting = request.schema, request.named, request.predicting
        separator = request.separator
        if named["negative"] and not predicting:
            raise InputError("--negative needs --task embed or --task preference.")
        wanted = None if predicting else named["label"]
        labels = columns.label_columns(table, [wanted] if isinstance(wanted, str) else wanted or [])
        found = {
            role: columns.named_column(table, name, f"--{role}")
            for role, name in named.items()
            if name is not None and role not in ("label", "negative")
        }
        if len({*found.values(), *labels}) < len(found) + len(labels):
            given = [*found, *["label"] * bool(labels)]
            raise InputError(f"{' and '.join('--' + role for role in given)} name the same column.")
        self._target = target = schema.target
        if target is not Target.LABELS and (len(labels) > 1 or separator):
            raise InputError("This task takes one --label column, and no --label-separator.")
        if target is Target.TAGS and "text-pair" in found:
            raise InputError("Tagging takes no --text-pair.")
        found |= {"label": labels[0]} if labels else {}
        self._verdict = columns.verdict_column(table, sample, {*found.values(), *labels})
        taken = {*labels, *([] if self._verdict is None else [self._verdict])}
        spans = _span_column(table, sample, found) if target is Target.TAGS else None
        if spans is not None:
            found["label"] = spans
            if "text" not in found:
                # Span offsets refer to the raw text, so ignore any column of tokens.
                others = taken | {*found.values()}
                found["text"] = columns.find_column("text", table, sample, LABELLED_TEXTS, others)
        found = _infer_columns(table, sample, schema, found, taken, predicting, request.paired)
        self._has_spans, self._from_arrow = spans is not None, table.from_arrow

        self._use(found)
        self._flags = {n: as_label(table.columns[n]) for n in labels} if len(labels) > 1 else {}
        if self._flags:
            self.names["label"] = [table.columns[n] for n in labels]
        self._pair, self._label = found.get("text-pair"), found.get("label")
        self._separator, self._one_label = separator, request.one_label
        self._is_line = table.format == "text"
        self._has_words = Target.TAGS in (target, table.schema.target)
        self._has_words |= columns.is_tagged_corpus(table, sample, schema)
        self._chat = target is Target.ANSWER and columns.is_chat(table, sample, found["text"])
        self.has_answers = target is Target.ANSWER and (self._chat or self._label is not None)
        self._prompt = PromptColumns(table, {*found.values()})
        self.prompt_names = self._prompt.names if self.has_answers else {}
        self._multi_hot = self._label is not None and _is_multi_hot(sample, self._label)

    def _read_input(self, row: Row, cells: Cells) -> None:
        self._read_text(row, cells, split=False)
        if self._target is Target.ANSWER:
            self._add_prompt(row, cells)

    def _read_example(self, row: Row, cells: Cells) -> None:
        if self._verdict is not None and (reason := rejection_reason(cells[self._verdict])):
            raise LeftOut(reason)
        self._read_text(row, cells, split=not self._has_spans)
        if not row.text or row.text.isspace():
            raise Unusable("has no text")
        if row.pair is not None and not row.pair.strip():
            raise Unusable("has no second text")
        if self.has_answers:
            self._add_answer(row, cells)
        elif self._label is not None:
            self._add_target(row, cells, cells[self._label])

    def _read_text(self, row: Row, cells: Cells, *, split: bool) -> None:
        """With `split`, a text to tag is split only at whitespace."""
        row.is_line, cell = self._is_line, cells[self._found["text"]]
        if self._chat:
            row.messages = self._messages(cell, "user")
            row.text = "\n".join(texts_of(row.messages))
        elif self._has_words and (split or as_list(cell) is not None):
            row.words = as_words(cell)
            row.text = " ".join(row.words)
        else:
            row.text = as_text(cell)
            row.words = split_words(row.text) if self._target is Target.TAGS else None
        if self._pair is not None:
            row.pair = as_text(cells[self._pair])
            if self._target is Target.ANSWER:
                row.text, row.pair = "\n\n".join(filter(None, (row.text, row.pair))), None

    def _messages(self, cell: Any, role: str) -> list[Message]:
        return as_messages(without_nulls(cell) if self._from_arrow else cell, role)

    def _add_prompt(self, row: Row, cells: Cells) -> int:
        """Add the system prompt, history and tools. Return how many turns were prepended."""
        messages = row.messages or [{"role": "user", "content": row.text}]
        turns, tools, row.notes = self._prompt.read(cells, messages)
        row.tools = without_nulls(tools) if self._from_arrow else tools
        # A plain text to continue is not turned into a chat.
        if row.messages or self.has_answers or row.tools or len(turns) > len(messages):
            link_tool_replies(turns)
            row.messages = turns
        return len(turns) - len(messages)

    def _add_answer(self, row: Row, cells: Cells) -> None:
        row.prompt_messages = self._add_prompt(row, cells)
        assert row.messages
        if self._label is not None:
            row.prompt_messages = len(row.messages)
            row.messages += self._messages(cells[self._label], "assistant")
            link_tool_replies(row.messages)
        row.text = "\n".join(texts_of(row.messages))
        answers = [row.messages[turn] for turn in row.trained_turns]
        if not any(m["content"].strip() or "tool_calls" in m for m in answers):
            if any(m.get("weight") == 0 for m in row.messages if m["role"] == "assistant"):
                raise LeftOut("has only answers of weight 0")
            raise Unusable("has no answer")

    def _add_target(self, row: Row, cells: Cells, cell: Any) -> None:
        if self._has_spans:
            row.words, row.tags, row.notes = tagged_words(row.text, as_spans(cell))
        elif self._target is Target.NUMBER:
            row.value = as_score(cell)
        elif self._target is Target.TAGS:
            row.tags = [as_label(tag) for tag in as_words(cell)]
            if len(row.tags) != (words := len(row.words or ())):
                counts = f"{words} words, {len(row.tags)} tags"
                raise Malformed("has more or fewer tags than words", counts)
        elif self._flags:
            row.labels = [label for column, label in self._flags.items() if as_flag(cells[column])]
        elif self._multi_hot and not self._one_label and (flags := as_list(cell)):
            row.labels = [str(number) for number, flag in enumerate(flags) if as_flag(flag)]
        else:
            row.labels = None if self._one_label else as_labels(cell, self._separator)
            row.label = as_label(cell) if row.labels is None else None


def _span_column(table: Table, sample: Sequence[Cells], found: dict[str, int]) -> int | None:
    """The column of character spans, unless there are per-word tags, which take priority."""
    if (label := found.get("label")) is not None:
        return label if any(holds_spans(cells[label]) for cells in sample) else None
    return None if columns.has_tags(table) else columns.span_column(table, sample)


def _infer_columns(
    table: Table,
    sample: Sequence[Cells],
    schema: Schema,
    found: dict[str, int],
    others: set[int],
    predicting: bool,
    paired: bool,
) -> dict[str, int]:
    """Add a column to `found` for each other role that the task needs, avoiding `others`."""

    def taken() -> set[int]:
        return {*found.values(), *others}

    if "text" not in found and "text-pair" not in found and schema.target is not Target.TAGS:
        usual = columns.usual_pair(table)
        if schema.target is Target.ANSWER:
            needs_answer = not predicting and "label" not in found
            usual = columns.usual_prompt_and_answer(table, others, needs_answer=needs_answer)
        found = {role: n for role, n in usual.items() if n not in taken()} | found
    if paired and "text-pair" not in found:
        found = found | columns.find_pair(table, sample, found.get("text"), taken())
    needed = {"text": True, "label": not predicting and schema.target is not Target.ANSWER}
    for role in needed:
        if needed[role] and role not in found:
            found = found | {role: columns.find_column(role, table, sample, schema, taken())}
    return {role: n for role, n in found.items() if role != "label" or not predicting}


def _is_multi_hot(sample: Sequence[Cells], column: int) -> bool:
    """Whether the lists are multi-hot vectors, rather than lists of numeric labels."""
    lists = [items for cells in sample if (items := as_list(cells[column])) is not None]
    values = {str(item).casefold().removesuffix(".0") for items in lists for item in items}
    sizes = set(map(len, lists))
    return len(sizes) == 1 and min(sizes) > 1 and values <= {"0", "1", "true", "false"}
