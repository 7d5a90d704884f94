"""JSON Lines, and JSON files that hold an array of rows or columns."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from snugfit.data import limits
from snugfit.data.annotations import holds_spans
from snugfit.data.columns import WORD_NAMES, plain_name
from snugfit.data.messages import is_turn
from snugfit.data.schema import Target
from snugfit.data.table import Table, Unreadable, table_of_objects
from snugfit.data.text import TextFile
from snugfit.errors import InputError, listing

_PART = 2**16
_INPUT_NAMES = ("text", "prompt", "instruction", "context", "anchor", "query")
_GAP = re.compile(r"[\s,]*")
# SQuAD is one object, too large to parse whole, whose "data" is an array of articles.
_VERSION = r'(?:"version"\s*:\s*(?:"[^"]*"|[\d.]+)[\s,]*)?'
_BEFORE_ARTICLES = re.compile(
    rf'\{{\s*{_VERSION}"data"\s*:\s*\[(?=\s*\{{\s*("title"\s*:\s*"[^"]*"\s*,\s*)?"paragraphs")'
)
_AFTER_ARTICLES = re.compile(rf"{_VERSION}\}}")
# Not strict, so that tabs and line ends that were pasted into a string are read as they stand.
_DECODER = json.JSONDecoder(strict=False)


def read_json_lines(file: TextFile) -> Table:
    return table_of_objects("jsonl", (_parse_line(*line) for line in file.lines()))


def _parse_line(number: int, line: str) -> tuple[int, Any]:
    if not (line := line.strip().removesuffix(",")):
        return number, None
    try:
        value, end = _decode(line, 0, number)
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        end, value = 0, None
    if end < len(line):
        return number, Unreadable("is not one valid JSON value")
    return number, float("nan") if value is None else value


def _decode(text: str, start: int, line: int) -> tuple[Any, int]:
    too_deep = False
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        too_deep = True
    if too_deep or (end - start > 2 * limits.NESTING and _depth(value) > limits.NESTING):
        raise limits.exceeded(f"The value on line {line}", limits.NESTING, "levels of nesting")
    return value, end


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth


def read_json(file: TextFile, target: Target | None) -> Table:
    values = _Values(file)
    if values.enter_array():
        return table_of_objects("json", values.until("]"))
    if values.enter_articles():
        return table_of_objects("json", values.until("]", _AFTER_ARTICLES))
    stream = values.until("")
    first = list(itertools.islice(stream, 2))
    if len(first) == 1 and isinstance(first[0][1], dict) and not _is_one_row(first[0][1], target):
        return table_of_objects("json", enumerate(_rows_in(first[0][1]), start=1), unit="row")
    return table_of_objects("json", itertools.chain(first, stream))


def _is_one_row(whole: dict[str, Any], target: Target | None) -> bool:
    """Whether a lone object's lists are a row's turns, spans or words, and not several rows."""
    named = {plain_name(key): value for key, value in whole.items()}
    lists = {key: value for key, value in named.items() if isinstance(value, list) and value}
    if any(is_turn(value[0]) or holds_spans(value) for value in lists.values()):
        return True
    if isinstance(named.get("data"), dict) and "annotations" in lists:
        return True
    flat = [key for key, value in lists.items() if isinstance(value[0], str)]
    if any(target is Target.TAGS or key in WORD_NAMES for key in flat):
        return all(" " not in str(word).strip() for word in lists[flat[0]]) and (
            len(flat) > 1 or flat[0] in WORD_NAMES
        )
    # A wrapper may have a description, but no text to learn from.
    return any(isinstance(named.get(key), str) for key in _INPUT_NAMES)


def _rows_in(whole: dict[str, Any]) -> list[Any]:
    """The rows of a lone object: one of pandas' layouts, a wrapped array, or a single row."""
    members = list(whole.values())
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"}:
        try:
            return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]
        except (TypeError, ValueError) as error:
            raise InputError('Its "data" does not match its "columns".') from error
    arrays = [k for k, v in whole.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(arrays) > 1:
        raise InputError(f"It holds several sets of rows, {listing(arrays)}. Save each by itself.")
    if arrays:
        return whole[arrays[0]]
    if members and all(isinstance(member, dict) for member in members):
        if all(key.isdecimal() for member in members for key in member):
            rows = dict.fromkeys(key for member in members for key in member)
            return [{name: column.get(row) for name, column in whole.items()} for row in rows]
        return members
    if members and all(isinstance(m, list) and len(m) == len(members[0]) for m in members):
        return [dict(zip(whole, row, strict=True)) for row in zip(*members, strict=True)]
    return [whole]


class _Values:
    """Feeds Python's JSON decoder from a buffer that holds little more than one value.

    A streaming parser such as ijson would refuse what `json.dump` writes for a missing cell (NaN),
    as well as pasted tabs and a trailing comma. It also gives no line numbers.
    """

    def __init__(self, file: TextFile) -> None:
        self._parts = file.parts(_PART)
        self._buffer, self._at, self._line = "", 0, 1

    def _read_more(self) -> bool:
        """Double the buffer, so that a long value is parsed only a few times."""
        parts = [self._buffer[self._at :]]
        size = before = len(parts[0])
        if before > limits.LINE_CHARACTERS:
            raise limits.exceeded(
                f"The value on line {self._line}",
                limits.LINE_CHARACTERS,
                "characters",
                "Only an array at the top, or JSON Lines, can be larger.",
            )
        while size < 2 * before + _PART and (part := next(self._parts, None)) is not None:
            parts.append(part)
            size += len(part)
        self._buffer, self._at = "".join(parts), 0
        return size > before

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _next_character(self) -> str:
        while True:
            self._move_to(_GAP.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def enter_array(self) -> bool:
        inside = self._next_character() == "["
        self._at += inside
        return inside

    def enter_articles(self) -> bool:
        if opening := _BEFORE_ARTICLES.match(self._buffer, self._at):
            self._move_to(opening.end())
        return bool(opening)

    def until(
        self, closing: str, ending: re.Pattern[str] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """The values up to `closing`, which only `ending` may follow."""
        while (character := self._next_character()) != closing:
            if not character:
                raise InputError(f"It ends on line {self._line}, before its array does.")
            yield self._line, self._value()
        self._at += len(closing)
        if ending and self._next_character():
            self._read_more()
            if found := ending.match(self._buffer, self._at):
                self._move_to(found.end())
        if self._next_character():
            raise InputError(f"More follows the array, on line {self._line}. Try --format jsonl.")

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._buffer, self._at, self._line)
            except InputError:
                raise
            except ValueError as error:
                position = getattr(error, "pos", self._at)
                line = self._line + self._buffer.count("\n", self._at, position)
                cause = getattr(error, "msg", str(error))
                cut_off = cause.startswith("Unterminated") or position > len(self._buffer) - 12
                if not cut_off or not self._read_more():
                    raise InputError(f"Line {line} is not valid JSON: {cause}.") from error
                continue
            # A number at the buffer's end may go on.
            length = end - self._at
            if end < len(self._buffer) or not self._read_more():
                self._move_to(self._at + length)
                return float("nan") if value is None else value
