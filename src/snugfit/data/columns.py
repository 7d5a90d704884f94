"""Finding the columns that hold the text and its target."""

import re
from collections.abc import Sequence
from typing import Any

from snugfit.data.annotations import VERDICT_COLUMN, holds_spans, holds_verdicts
from snugfit.data.cells import as_list
from snugfit.data.messages import holds_messages
from snugfit.data.schema import (
    LABELLED_TEXTS,
    SCORED_TEXTS,
    TAGGED_WORDS,
    TEXTS_OR_CHATS,
    Schema,
    Target,
)
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, did_you_mean, listing

# Names in the first set take priority. The second set is tried only if none of them is present.
_TEXT_NAMES = (
    {"text", "texts"},
    {"sentence", "review", "content", "tweet", "comment", "message", "body", "document"}
    | {"utterance", "comment_text", "review_text", "tweet_text", "full_text"},
)
_LABEL_NAMES = (
    {"label", "labels"},
    {"category", "class", "target", "sentiment", "polarity", "intent", "topic", "emotion", "y"},
)
WORD_NAMES, _TAG_NAMES = set(TAGGED_WORDS.text_names), set(TAGGED_WORDS.label_names)
_CHAT_NAMES = set(TEXTS_OR_CHATS.text_names)
_SCHEMA_NAMES = (WORD_NAMES, _TAG_NAMES, _CHAT_NAMES, set(SCORED_TEXTS.label_names))
_PAIR_NAMES = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("text_a", "text_b"), ("text1", "text2")),
)
_PROMPT_NAMES = {"prompt", "instruction", "question"}
_ANSWER_NAMES = {"completion", "response", "answer", "output"}
_INDEX_NAME = re.compile(r"|unnamed:_\d+|index|idx|(.*_)?id")
USUAL_NAMES = set().union(
    *(*_TEXT_NAMES, *_LABEL_NAMES, *_PAIR_NAMES, *_SCHEMA_NAMES),
    # Not "question" or "answer", which are often labels.
    {"prompt", "completion", "instruction", "response"},
)


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def named_column(table: Table, wanted: str, option: str) -> int:
    """Find a column by its exact name, else by its normalized name, else by its index."""
    for form in (str, plain_name):
        matches = [n for n, name in enumerate(table.columns) if form(name) == form(wanted)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"Columns {listing(matches)} are all called {wanted!r}. Give {option} a number."
            )
    if wanted.isdecimal() and int(wanted) < len(table.columns):
        return int(wanted)
    if not table.named:
        known = f"There is no header, so give a number from 0 to {len(table.columns) - 1}."
    else:
        known = f"The columns are {listing(table.columns)}.{did_you_mean(wanted, table.columns)}"
    raise InputError(f"There is no column {wanted!r} for {option}. {known}")


def label_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """Find the --label columns, which may also be given as one string: "a,b"."""
    if len(wanted) == 1 and plain_name(wanted[0]) not in map(plain_name, table.columns):
        wanted = wanted[0].split(",")
    return list(dict.fromkeys(named_column(table, name, "--label") for name in wanted))


def guess_schema(table: Table, sample: Sequence[Cells]) -> Schema:
    """Guess the kind of data when no --task is given."""
    if table.schema != LABELLED_TEXTS:
        return table.schema
    free = _free_columns(table, set())

    def holds_lists(names: set[str]) -> bool:
        named = _by_name(table, free, [names])
        return any(as_list(cells[n]) is not None for n in named for cells in sample[:20])

    spans = span_column(table, sample)
    if spans is not None and not _has_classes(table, sample, spans):
        return TAGGED_WORDS
    if not _by_name(table, free, _LABEL_NAMES):
        if holds_lists(WORD_NAMES) and holds_lists(_TAG_NAMES):
            return TAGGED_WORDS
        if holds_lists(_CHAT_NAMES):
            return TEXTS_OR_CHATS
    return LABELLED_TEXTS


def span_column(table: Table, sample: Sequence[Cells]) -> int | None:
    """The column of an annotation tool's character spans, if there is just one."""
    columns = range(len(table.columns))
    found = [n for n in columns if any(map(holds_spans, _values(sample, n)[:200]))]
    return found[0] if len(found) == 1 else None


def _has_classes(table: Table, sample: Sequence[Cells], spans: int) -> bool:
    named = _by_name(table, _free_columns(table, {spans}), _LABEL_NAMES)
    return any(_values(sample, n) for n in named)


def verdict_column(table: Table, sample: Sequence[Cells], taken: set[int]) -> int | None:
    """The column in which an annotator accepted or rejected each row's label.

    None if there is no other label or Prodigy column: "accept" and "reject" are then the labels.
    """
    free = _free_columns(table, taken)
    for column in _by_name(table, free, [{VERDICT_COLUMN}]):
        others = [*_LABEL_NAMES, *_SCHEMA_NAMES, {"_task_hash", "_input_hash", "spans"}]
        labelled = _by_name(table, list(range(len(table.columns))), others)
        if labelled and holds_verdicts(_values(sample, column)):
            return column
    return None


def has_tags(table: Table) -> bool:
    return bool(_by_name(table, _free_columns(table, set()), [_TAG_NAMES]))


def is_tagged_corpus(table: Table, sample: Sequence[Cells], schema: Schema) -> bool:
    """Whether a language model is being trained on a tagged corpus, and so reads only its words."""
    return (
        schema.target is Target.ANSWER
        and guess_schema(table, sample) == TAGGED_WORDS
        and (table.schema == TAGGED_WORDS or has_tags(table))
    )


def usual_pair(table: Table) -> dict[str, int]:
    """Find a pair by standard names, such as premise and hypothesis, if no other text exists."""
    names = list(map(plain_name, table.columns))
    if _TEXT_NAMES[0].union(_TEXT_NAMES[1]).isdisjoint(names):
        for first, second in _PAIR_NAMES:
            if first in names and second in names:
                return {"text": names.index(first), "text-pair": names.index(second)}
    return {}


def usual_prompt_and_answer(table: Table, taken: set[int], *, needs_answer: bool) -> dict[str, int]:
    """Find the prompt, answer and optional context columns by their standard names."""
    free = _free_columns(table, taken)
    if _by_name(table, free, [_CHAT_NAMES]):
        return {}
    names = {"text": _PROMPT_NAMES, "label": _ANSWER_NAMES, "text-pair": {"input", "context"}}
    matches = {role: _by_name(table, free, [group]) for role, group in names.items()}
    found = {role: numbers[0] for role, numbers in matches.items() if len(numbers) == 1}
    return found if "text" in found and ("label" in found or not needs_answer) else {}


def is_chat(table: Table, sample: Sequence[Cells], column: int) -> bool:
    if plain_name(table.columns[column]) in _CHAT_NAMES - {"conversation"}:
        return True
    return any(holds_messages(cells[column]) for cells in sample[:20])


def find_pair(
    table: Table, sample: Sequence[Cells], first: int | None, taken: set[int]
) -> dict[str, int]:
    """Find the two text columns for a model that takes a pair. Raise if they are ambiguous."""
    free = _free_columns(table, taken)
    free = [n for n in free if n not in _by_name(table, free, _LABEL_NAMES)]
    known = [] if first is None else [first]
    prose = [n for n in free if _is_prose(_values(sample, n))]
    found = known + (free if len(known + free) == 2 else prose)
    if len(found) != 2:
        raise InputError(
            "This model reads a pair of texts. Name them with --text and --text-pair. "
            f"The columns are {listing(table.columns)}."
        )
    return {"text": found[0], "text-pair": found[1]}


def find_column(
    role: str, table: Table, sample: Sequence[Cells], schema: Schema, taken: set[int]
) -> int:
    """Find the text or label column by name, else by content. Raise if it is ambiguous."""
    if role in table.roles and table.roles[role] not in taken:
        return table.roles[role]
    free = _free_columns(table, taken)
    schema = TAGGED_WORDS if is_tagged_corpus(table, sample, schema) else schema
    names = _LABEL_NAMES if role == "label" else _TEXT_NAMES
    preferred = schema.label_names if role == "label" else schema.text_names
    found = _by_name(table, free, (set(preferred), *names))
    if not found and role != "label":
        free = [n for n in free if n not in _by_name(table, free, _LABEL_NAMES)]
        found = [n for n in free if _is_prose(_values(sample, n))] or free
    elif not found:
        free = [n for n in free if _values(sample, n)]
        fits = _are_scores if schema.target is Target.NUMBER else _repeats
        found = [n for n in free if fits(_values(sample, n))] or free
    return _only_match(table, sample, found, role)


def _free_columns(table: Table, taken: set[int]) -> list[int]:
    names = enumerate(map(plain_name, table.columns))
    return [n for n, name in names if n not in taken and not _INDEX_NAME.fullmatch(name)]


def _by_name(table: Table, free: list[int], tiers: Sequence[set[str]]) -> list[int]:
    matches = ([n for n in free if plain_name(table.columns[n]) in names] for names in tiers)
    return next(filter(None, matches), [])


def _values(sample: Sequence[Cells], column: int) -> list[Any]:
    return [cells[column] for cells in sample if cells[column] is not None and str(cells[column])]


def _repeats(values: list[Any]) -> bool:
    return len(set(map(str, values))) <= 0.75 * len(values)


def _are_scores(values: list[Any]) -> bool:
    return sum(bool(re.fullmatch(r"[-+.,eE\d ]+", str(v))) for v in values) > len(values) / 2


def _is_prose(values: list[Any]) -> bool:
    """Whether cells hold several words, mostly letters, unlike dates, names, links or labels."""
    texts = [value[:200] for value in values if isinstance(value, str)]
    joined = "".join(texts)
    # Chinese and Japanese are written without spaces.
    words = sum(len(text.split()) for text in texts) + sum(c >= "\u2e80" for c in joined) / 2
    mostly_letters = sum(map(str.isalpha, joined)) > 0.5 * len(joined)
    return mostly_letters and words >= 2.5 * len(texts) and len(set(texts)) > 0.2 * len(texts)


def _only_match(table: Table, sample: Sequence[Cells], found: list[int], role: str) -> int:
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(
            f"Cannot find a column for the {role}. Read as {table.format}, it has the columns "
            f"{listing(table.columns)}. Name one with --{role}, or give another --format."
        )
    lines = [f"  {table.columns[n][:40]!r}: {listing(_values(sample, n)[:2])}" for n in found[:8]]
    if role == "text" and len(found) == 2:
        lines.append("To read both, name the second with --text-pair.")
    elif role == "label" and all(str(v) in "01" for n in found for v in _values(sample, n)):
        lines.append("For multi-label data, give --label for each column.")
    raise InputError(
        "\n".join([f"Several columns could be the {role}. Choose one with --{role}:", *lines])
    )
