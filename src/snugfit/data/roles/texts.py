"""Tables of a text or a pair with labels, a number or tags, and of texts or chats to model."""

from collections.abc import Collection, Sequence
from typing import Any

from snugfit.data import columns, content, suspects
from snugfit.data.annotations import as_spans, holds_spans, tagged_words
from snugfit.data.cells import (
    LeftOut,
    Malformed,
    ScoreReader,
    Unusable,
    as_flag,
    as_label,
    as_labels,
    as_list,
    as_text,
    as_words,
)
from snugfit.data.labels import hardly_recur
from snugfit.data.messages import (
    Message,
    as_messages,
    link_tool_replies,
    texts_of,
    without_nulls,
)
from snugfit.data.prompts import PROMPT_KEYS, PromptColumns, with_context
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import LABELLED_TEXTS, Target
from snugfit.data.suspects import Suspect
from snugfit.data.table import Cells, Table
from snugfit.data.weights import ChatWeights
from snugfit.data.words import split_words
from snugfit.errors import InputError, listing

_QUERIES = {"query", "question", "anchor"}
_SECOND_TEXT_NAMES = {*_QUERIES, "passage", "completion", "response", "summary", "translation"}


class TextRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, sample, request)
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
        taken = set(labels)
        spans = _span_column(table, sample, found) if target is Target.TAGS else None
        if spans is not None:
            found["label"] = spans
            if "text" not in found:
                # Span offsets refer to the raw text, so ignore any column of tokens.
                others = taken | {*found.values()}
                found["text"] = columns.find_column("text", table, sample, LABELLED_TEXTS, others)
        found = _infer_columns(table, sample, request, found, taken)
        self._has_spans, self._from_arrow = spans is not None, table.from_arrow

        self._flags = {n: as_label(table.columns[n]) for n in labels} if len(labels) > 1 else {}
        self._several = {"label": labels} if self._flags else {}
        self._use(found)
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
        is_scored = target is Target.NUMBER and self._label is not None
        self._scores = ScoreReader(self._column("label")[1] if is_scored else ())
        self._weight_keys: set[str] = set()
        if self.has_answers and not predicting and table.weight is None:
            self._weights = weights = ChatWeights(table, sample, self._free(found))
            self.prompt_names, self._weight_keys = self.prompt_names | weights.names, weights.keys

    def check_content(self) -> None:
        # A prompt may well be a number, a text to model may be JSON, and words come as lists.
        if not self.has_answers:
            only_numbers = self._has_words or self._target is Target.ANSWER
            self._check_texts("text", "text-pair", only_numbers=only_numbers)
        if self._target is Target.LABELS and self._label is not None and not self._flags:
            self._check_labels()

    def _check_labels(self) -> None:
        (name, values), request = self._column("label"), self._request

        def refusal(kind: str, remedy: str) -> InputError:
            return InputError(
                f"The column {name!r} would be read as labels, but it holds {kind}: "
                f"{listing(values[:2])}.\n{remedy}"
            )

        if content.are_vectors(values):
            remedy = "Soft targets are not supported. Give --label a column of each row's class."
            raise refusal("a probability or a count for each class", remedy)
        if content.are_objects(values):
            raise refusal("objects", f"Name the key that holds the label: --label {name}.KEY.")
        called_label = self._is_named("label") or self._has_label_name()
        if not called_label and content.are_dates(values):
            raise refusal("dates", "Name the column of labels with --label.")
        if request.task_named:
            return
        anyway = "If they are classes after all, give --task classify."
        if content.are_measurements(values):
            raise refusal("measurements", f"To predict numbers, give --task regress. {anyway}")
        called_text = not called_label and columns.plain_name(name) in _SECOND_TEXT_NAMES
        are_texts = not request.separator and content.are_free_texts(
            values, called_label=called_label, called_text=called_text
        )
        if are_texts and not self._check_warns_instead(name, values, called_label=called_label):
            raise refusal(
                "texts or values that hardly recur",
                "To learn to write them, give --task seq2seq or --task lm. To learn which texts "
                f"belong together, give --task embed. Or name another --label. {anyway}",
            )

    def _check_warns_instead(self, name: str, values: list[Any], *, called_label: bool) -> bool:
        """If the columns are not in doubt, `check` shows the file and warns of its many labels."""
        has_text_name = columns.by_name(self._table, [self._found["text"]], columns.TEXT_NAMES)
        return (
            self._request.purpose == "check"
            and (called_label or (bool(has_text_name) and columns.plain_name(name) not in _QUERIES))
            and hardly_recur(len(set(map(str, values))), len(values))
            and not any(map(as_list, values))
        )

    def _has_label_name(self) -> bool:
        names = (set(self._request.schema.label_names), *columns.LABEL_NAMES)
        return bool(columns.by_name(self._table, [self._found["label"]], names))

    def _suspects(self) -> list[Suspect]:
        if self._target is Target.ANSWER:
            found = [suspects.PROMPT, suspects.ANSWER, *suspects.JUDGEMENTS * self.has_answers]
            # With --task lm, the user has chosen to learn from the good answers alone.
            return found + [suspects.REJECTED] * (not self._request.task_named)
        if self._target is Target.TAGS or self._request.predicting:
            return []
        found = [suspects.SECOND_TEXT, suspects.SCORED_ANSWER] if self._pair is None else []
        if self._table.named and (self._label is None or not self._has_label_name()):
            is_score = self._target is Target.NUMBER
            found.append(suspects.NAMED_SCORE if is_score else suspects.NAMED_LABEL)
        return [*found, suspects.OTHER_LABEL]

    def _keys_read(self) -> Collection[str]:
        if self._request.predicting:
            return PROMPT_KEYS if self._target is Target.ANSWER else ()
        return PROMPT_KEYS | self._weight_keys if self.has_answers else ()

    def _read_input(self, row: Row, cells: Cells) -> None:
        self._read_text(row, cells, split=False)
        if self._target is Target.ANSWER:
            self._add_prompt(row, cells)

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        unlabelled = self._is_left_to_teacher(cells)
        # A text without tags is split into words as `predict` would split it.
        self._read_text(row, cells, split=not (self._has_spans or unlabelled))
        if not row.text or row.text.isspace():
            raise Unusable("has no text")
        if row.pair is not None and not row.pair.strip():
            raise Unusable("has no second text")
        if self.has_answers:
            self._add_answer(row, cells)
        elif self._label is not None and not unlabelled:
            self._add_target(row, cells, cells[self._label])
        return [row]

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
                row.messages = row.messages and with_context(row.messages, row.pair)
                row.text, row.pair = "\n\n".join(filter(None, (row.text, row.pair))), None

    def _messages(self, cell: Any, role: str) -> list[Message]:
        return as_messages(without_nulls(cell) if self._from_arrow else cell, role)

    def _add_prompt(self, row: Row, cells: Cells) -> int:
        """Add the system prompt, history and tools. Return how many turns were prepended."""
        messages = row.messages or [{"role": "user", "content": row.text}]
        turns, tools = self._prompt.read(cells, messages)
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
            row.value = self._scores.read(cell)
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
    request: Request,
    found: dict[str, int],
    others: set[int],
) -> dict[str, int]:
    """Add a column to `found` for each other role that the task needs, avoiding `others`."""
    schema, predicting, taught = request.schema, request.predicting, request.teacher_labels

    def taken() -> set[int]:
        return {*found.values(), *others}

    if "text" not in found and "text-pair" not in found and schema.target is not Target.TAGS:
        usual = columns.usual_pair(table, taken())
        if schema.target is Target.ANSWER:
            needs_answer = not predicting and "label" not in found
            usual = columns.usual_prompt_and_answer(table, others, needs_answer=needs_answer)
        found = {role: n for role, n in usual.items() if n not in taken()} | found
    elif schema.target is Target.ANSWER and {"text", "label"} <= found.keys():
        free = columns.free_columns(table, taken())
        for column in columns.context_columns(table, free, found["text"], is_named=True):
            found = {"text-pair": column} | found
    if request.paired and "text-pair" not in found:
        found = found | columns.find_pair(table, sample, found.get("text"), taken())
    needed = {"text": True, "label": not predicting and schema.target is not Target.ANSWER}
    for role in (role for role in needed if needed[role] and role not in found):
        if role == "label" and taught is not None:
            found = found | columns.optional_label(table, sample, schema, taken(), taught)
        else:
            found = found | {role: columns.find_column(role, table, sample, schema, taken())}
    return {role: n for role, n in found.items() if role != "label" or not predicting}


def _is_multi_hot(sample: Sequence[Cells], column: int) -> bool:
    """Whether the lists are multi-hot vectors, rather than lists of numeric labels."""
    lists = [items for cells in sample if (items := as_list(cells[column])) is not None]
    values = {str(item).casefold().removesuffix(".0") for items in lists for item in items}
    sizes = set(map(len, lists))
    return len(sizes) == 1 and min(sizes) > 1 and values <= {"0", "1", "true", "false"}
