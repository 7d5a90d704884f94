"""Exports of annotation tools: character spans, and rows that the annotator rejected.

| tool | a span |
| doccano, spaCy's training tuples | `[0, 9, "PER"]`, or `start_offset`, `end_offset`, `label` |
| Prodigy, spaCy's `Doc.to_json` | `start`, `end`, `label` |
| Label Studio | `start`, `end`, `labels`, `text` |
"""

import bisect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.cells import Malformed, Unusable, as_label, as_list, as_text
from snugfit.data.table import Cells, Record, Table, Unreadable, peek
from snugfit.data.words import split_words

VERDICT_COLUMN = "answer"
_REJECTIONS = {"reject": "the annotator rejected", "ignore": "the annotator ignored"}
_JSON_SPANS = re.compile(r'\s*\[\s*(\[\s*\d+\s*,|\{\s*"(start|end|id|text|labels?)(_offset)?")')


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None = None


def holds_verdicts(values: Sequence[Any]) -> bool:
    """Whether these are Prodigy's answers to an annotation: accept, reject or ignore."""
    return bool(values) and all(as_verdict(cell) in ("accept", *_REJECTIONS) for cell in values)


def as_verdict(cell: Any) -> str:
    return cell.strip().casefold() if isinstance(cell, str) else ""


def rejection_reason(cell: Any) -> str | None:
    """The reason to skip a row with this verdict, or None to keep it."""
    return _REJECTIONS.get(as_verdict(cell))


def holds_spans(cell: Any) -> bool:
    try:
        return bool(as_spans(cell))
    except Unusable:
        return False


def as_spans(cell: Any) -> list[Span]:
    if isinstance(cell, str) and _JSON_SPANS.match(cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise Malformed("has spans that are not valid JSON", cell) from None
    if isinstance(cell, Mapping):
        cell = cell.get("entities", [cell])
    if (items := as_list(cell)) is None and as_text(cell).strip():
        raise Malformed("has no list of spans", as_text(cell))
    return [_span(item) for item in items or ()]


def _span(item: Any) -> Span:
    parts = as_list(item) or []
    if isinstance(item, Mapping):
        label = item.get("label", next(iter(as_list(item.get("labels")) or ()), None))
        offsets = (item.get(key, item.get(f"{key}_offset")) for key in ("start", "end"))
        parts = [*offsets, label, item.get("text")]
    has_offsets = all(isinstance(offset, int | np.integer) for offset in parts[:2])
    if len(parts) < 3 or not has_offsets or not isinstance(parts[2], str):
        raise Malformed("has a span without a start, an end and a label", str(item))
    text = parts[3] if isinstance(item, Mapping) and isinstance(parts[3], str) else None
    return Span(int(parts[0]), int(parts[1]), as_label(parts[2]), text)


def tagged_words(text: str, spans: list[Span]) -> tuple[list[str], list[str], list[str]]:
    """Split the text as `predict` does. Return the words, their BIO tags and any `Row.notes`."""
    words, starts, ends, notes = split_words(text), [], [0], set()
    for word in words:
        starts.append(text.index(word, ends[-1]))
        ends.append(starts[-1] + len(word))
    del ends[0]
    tags = ["O"] * len(words)
    # A word has only one tag, so where spans overlap the longest wins.
    for start, end, label, _ in sorted(_fix_offsets(text, spans), key=lambda s: s.start - s.end):
        first, stop = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
        if first >= stop:
            notes.add("span covers no word, and was dropped")
            continue
        if starts[first] < start or ends[stop - 1] > end:
            notes.add("span cuts a word, which was tagged whole")
        span_tags = [f"B-{label}", *[f"I-{label}"] * (stop - first - 1)]
        if set(tags[first:stop]) == {"O"}:
            tags[first:stop] = span_tags
        elif tags[first:stop] != span_tags:
            notes.add("spans overlap, of which the longest was kept")
    return words, tags, sorted(notes)


def _fix_offsets(text: str, spans: list[Span]) -> list[Span]:
    """Convert UTF-16 offsets, which browser tools export, if the spans do not fit as given."""

    def fits(span: Span) -> bool:
        inside = 0 <= span.start <= span.end <= len(text)
        found = text[span.start : span.end]
        return inside and (span.text is None or span.text.split() == found.split())

    if all(map(fits, spans)):
        return spans
    utf16_offsets = np.cumsum([0, *(1 + (character > "\uffff") for character in text)]).tolist()
    index = {unit: number for number, unit in enumerate(utf16_offsets)}
    moved = [s._replace(start=index.get(s.start, -1), end=index.get(s.end, -1)) for s in spans]
    if not all(map(fits, moved)):
        wrong = next(span for span in spans if not fits(span))
        raise Malformed("has a span that does not match its text", str(list(wrong[:3])))
    return moved


def unwrap_label_studio(table: Table) -> Table:
    """Flatten Label Studio's full export, which nests columns in `data` and `annotations`."""
    if not {"data", "annotations"} <= set(table.columns):
        return table
    data, annotations = map(table.columns.index, ("data", "annotations"))
    sample, table.records = peek(table.records)
    tasks = [cells[data] for _, cells in sample if cells and not isinstance(cells, Unreadable)]
    if not tasks or not all(isinstance(task, Mapping) for task in tasks):
        return table
    # A "label" inside `data` predates the annotation, so it is dropped.
    keys = [key for key in dict.fromkeys(k for task in tasks for k in task) if key != "label"]

    def flattened(records: Iterator[Record]) -> Iterator[Record]:
        for number, cells in records:
            if cells and not isinstance(cells, Unreadable):
                row: Any = cells[data] if isinstance(cells[data], Mapping) else {}
                cells = [*map(row.get, keys), *_label_and_verdict(cells[annotations])]
            yield number, cells

    table.columns, table.records = [*keys, "label", VERDICT_COLUMN], flattened(table.records)
    return table


def _label_and_verdict(annotations: Any) -> Cells:
    """Read the last annotation that was not cancelled. An empty result means no entities."""
    listed = [item for item in as_list(annotations) or () if isinstance(item, Mapping)]
    if not (done := [item for item in listed if not item.get("was_cancelled")]):
        return None, "ignore"
    results = as_list(done[-1].get("result")) or ()
    values = [item.get("value") or {} for item in results if isinstance(item, Mapping)]
    if spans := [value for value in values if "start" in value and "labels" in value]:
        return spans, "accept"
    choices = [choice for value in values for choice in value.get("choices", ())]
    return choices[0] if len(choices) == 1 else choices or None, "accept"
