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
from snugfit.data.table import Record, Table, Unreadable, extra_keys, peek, with_extra_keys
from snugfit.data.words import cuts_a_word, split_words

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
    """Convert a browser's offsets, which count an emoji as two and CRLF as one, if those fit."""

    def fits(span: Span) -> bool:
        inside = 0 <= span.start <= span.end <= len(text)
        found = text[span.start : span.end]
        return inside and (span.text is None or span.text.split() == found.split())

    def is_neat(span: Span) -> bool:
        found = text[span.start : span.end]
        return found == found.strip() and not cuts_a_word(text, span.start, span.end)

    fitting = []
    for reading in _readings(text, spans):
        if all(map(fits, reading)):
            # A span without its text fits nearly anywhere, so the words' edges must decide.
            if all(map(is_neat, reading)):
                return reading
            fitting.append(reading)
    if not fitting:
        wrong = next(span for span in spans if not fits(span))
        raise Malformed("has a span that does not match its text", str(list(wrong[:3])))
    return fitting[0]


def _readings(text: str, spans: list[Span]) -> Iterator[list[Span]]:
    """The spans as given, and then as other ways to count would place them."""
    yield spans
    if any(span.start < 0 for span in spans):
        return
    codes = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
    wide = (codes > 0xFFFF).astype(np.int8)
    before_lf = np.append((codes[:-1] == ord("\r")) & (codes[1:] == ord("\n")), False)
    for extra in (wide, -before_lf.astype(np.int8), wide - before_lf):
        offsets = np.append(0, np.cumsum(1 + extra))
        places = np.searchsorted(offsets, [[span.start, span.end] for span in spans]).tolist()
        yield [s._replace(start=a, end=b) for s, (a, b) in zip(spans, places, strict=True)]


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
    outer = [(n, name) for n, name in enumerate(table.columns) if n not in (data, annotations)]
    keys = [key for key in dict.fromkeys(k for task in tasks for k in task) if key != "label"]

    def flattened(records: Iterator[Record]) -> Iterator[Record]:
        for number, cells in records:
            if cells and not isinstance(cells, Unreadable):
                row: Any = cells[data] if isinstance(cells[data], Mapping) else {}
                label, verdict, unread = _annotated(cells[annotations])
                unread |= {name: cells[n] for n, name in outer} | extra_keys(cells)
                unread |= {key: row[key] for key in row if key not in (*keys, "label")}
                cells = with_extra_keys([*map(row.get, keys), label, verdict], unread)
            yield number, cells

    table.columns, table.records = [*keys, "label", VERDICT_COLUMN], flattened(table.records)
    return table


def _annotated(annotations: Any) -> tuple[Any, str, dict[str, Any]]:
    """The label, the verdict and the unread results of the last annotation that was not cancelled.

    An empty result means no entities.
    """
    listed = [item for item in as_list(annotations) or () if isinstance(item, Mapping)]
    if not (done := [item for item in listed if not item.get("was_cancelled")]):
        return None, "ignore", {}
    results = as_list(done[-1].get("result")) or ()
    values = [item.get("value") or {} for item in results if isinstance(item, Mapping)]
    spans = [value for value in values if "start" in value and "labels" in value]
    others = [value for value in values if value not in spans and (spans or "choices" not in value)]
    unread = {f"annotations.{key}": "" for value in others for key in value}
    if spans:
        return spans, "accept", unread
    choices = [choice for value in values for choice in value.get("choices", ())]
    return choices[0] if len(choices) == 1 else choices or None, "accept", unread
