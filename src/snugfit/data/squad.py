"""SQuAD's nested layout, its answers, and finding each answer in its context."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from snugfit.data.cells import Malformed, Unusable, as_list, as_text
from snugfit.data.row import Answer
from snugfit.data.table import Record, Table, Unreadable, extra_keys, peek, with_extra_keys
from snugfit.data.words import cuts_a_word

_COLUMNS = ("id", "title", "question", "context", "answers", "is_impossible")
_NESTING = ("paragraphs", "qas")
_SERIALIZED = re.compile(r"""\s*(\[\s*)?\{\s*["'](text|answer_start|start)["']""")
# ast.parse needs about 100 times the text's size in memory.
_MAX_LITERAL_CHARACTERS = 200_000
_NEARBY = 2
_LINE_END = r"(?:\r\n|\n|\r)"


def flatten_squad(table: Table, weight: str | None = None) -> Table:
    """A row for each question, from articles with `paragraphs` or from paragraphs with `qas`.

    The key `weight` becomes a column too.
    """
    names, columns = table.columns, list(dict.fromkeys(filter(None, [*_COLUMNS, weight])))
    if "paragraphs" not in names and not {"context", "qas"} <= set(names):
        return table

    def questions(records: Iterator[Record]) -> Iterator[Any]:
        for _, cells in records:
            if isinstance(cells, Unreadable) or not cells:
                yield cells
                continue
            item = dict(zip(names, cells, strict=True)) | extra_keys(cells)
            for paragraph in _objects(item["paragraphs"]) if "paragraphs" in item else [item]:
                for question in _objects(paragraph.get("qas")):
                    keys = item | paragraph | question
                    others = {k: v for k, v in keys.items() if k not in (*columns, *_NESTING)}
                    yield with_extra_keys([keys.get(name) for name in columns], others)

    sample, table.records = peek(table.records)
    nested = names.index("paragraphs" if "paragraphs" in names else "qas")
    rows = (cells for _, cells in sample if cells and not isinstance(cells, Unreadable))
    if any({"qas", "question"} & item.keys() for row in rows for item in _objects(row[nested])):
        table.records = enumerate(questions(table.records), start=1)
        table.columns, table.unit = columns, "question"
    return table


def _objects(cell: Any) -> list[dict[str, Any]]:
    return [dict(item) for item in as_list(cell) or () if isinstance(item, Mapping)]


def holds_answers(cell: Any) -> bool:
    """Whether it is in one of SQuAD's forms, and not a plain text."""
    return bool(_SERIALIZED.match(cell)) if isinstance(cell, str) else hasattr(cell, "__len__")


def as_answers(cell: Any, start_cell: Any = None) -> list[Answer]:
    """From SQuAD's list of objects, the Hub's object of lists, or plain texts and offsets."""
    if isinstance(cell, str) and _SERIALIZED.match(cell):
        cell = _parsed(cell)
    if isinstance(cell, Mapping):
        if "text" not in cell:
            raise Malformed("has answers without a text", str(cell))
        cell, start_cell = cell["text"], cell.get("answer_start", cell.get("start"))
    # "[1]" may well be an answer, but "['a', 'b']" is a list.
    is_text = isinstance(cell, str) and not re.match(r"""\s*\[\s*['"\]]""", cell)
    if is_text or (items := as_list(cell)) is None:
        items = [cell]
    if (starts := as_list(start_cell)) is None:
        starts = [start_cell]
    answers = []
    for number, item in enumerate(items):
        if isinstance(item, Mapping):
            answers += as_answers(item)
            continue
        text, start = as_text(item), starts[number] if starts[number:] else None
        if text.strip():
            answers.append(Answer(text, _as_offset(start)))
        # "No answer" is often written as an empty text at 0 or -1, but never at a real offset.
        elif re.match(r"\s*[1-9]", as_text(start)):
            raise Unusable("has an answer with an offset but no text")
    return answers


def _as_offset(cell: Any) -> int | None:
    text = as_text(cell).strip().removesuffix(".0")
    if text and not re.fullmatch(r"-?[0-9]{1,12}", text):
        raise Malformed("has an answer_start that is not a whole number", text)
    return int(text) if text and int(text) >= 0 else None


def _parsed(cell: str) -> Any:
    """JSON, or what pandas writes for a Dataset: {'text': array(['a'], dtype=object), ...}."""

    class WithoutArrays(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            return node.args[0] if node.args else node

    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        tree = ast.parse(cell.strip()[:_MAX_LITERAL_CHARACTERS], mode="eval")
        return ast.literal_eval(WithoutArrays().visit(tree))
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise Malformed("has answers that are not valid JSON", cell) from None


def locate(answers: list[Answer], context: str) -> tuple[list[Answer], list[str]]:
    """Put first an answer whose `start` is certain. Also returns any `Row.notes`."""
    reason = None
    for answer in answers:
        try:
            start, end, notes = _find(answer, context)
        except Unusable as unusable:
            reason = reason or unusable
            continue
        others = [other for other in answers if other is not answer]
        return [Answer(context[start:end], start), *others], notes
    if reason:
        raise reason
    return [], []


def _find(answer: Answer, context: str) -> tuple[int, int, list[str]]:
    """Where it starts and ends, and any `Row.notes`."""
    text, given = answer.text.strip(), answer.start
    if given is not None:
        given += len(answer.text) - len(answer.text.lstrip())
        if context.startswith(text, given):
            return given, given + len(text), []
    # A browser gives an annotation tool every line end as "\n", whatever the file has.
    found = list(re.finditer(_LINE_END.join(map(re.escape, re.split(_LINE_END, text))), context))
    if not found:
        raise Unusable("has an answer that is not in its context")
    # The answer "1" is not the first digit of "1990".
    spans = [match.span() for match in found if not cuts_a_word(context, *match.span())]
    spans = spans or [match.span() for match in found]
    if given is None:
        note = "answer has no offset and occurs several times, so the first was taken"
        return *spans[0], [note] * (len(spans) > 1)
    if len(spans) > 1:
        spans = [span for span in spans if _explains(context, span[0], given)]
    if len(spans) != 1:
        raise Unusable("has an answer that occurs several times, but not at its offset")
    is_exact = given == spans[0][0] - context.count("\r\n", 0, spans[0][0])
    return *spans[0], ["answer was not at its offset, which was corrected"] * (not is_exact)


def _explains(context: str, start: int, given: int) -> bool:
    """Whether `given` is `start` counted another way, or is off by a character or two."""
    if not start // 2 - _NEARBY <= given <= 4 * start + _NEARBY:
        return False
    before = context[:start]
    in_utf8, in_utf16 = len(before.encode()), len(before.encode("utf-16-le")) // 2
    other_line_ends = start + before.count("\n"), start - before.count("\r\n")
    return abs(start - given) <= _NEARBY or given in (in_utf8, in_utf16, *other_line_ends)
