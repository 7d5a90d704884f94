"""Finding the columns that hold the text and its target."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from snugfit.data.annotations import VERDICT_COLUMN, holds_spans, holds_verdicts
from snugfit.data.cells import as_list
from snugfit.data.messages import holds_messages
from snugfit.data.schema import (
    LABELLED_TEXTS,
    QUERY_AND_PASSAGE_NAMES,
    SCORED_TEXTS,
    TAGGED_WORDS,
    TEXTS_OR_CHATS,
    Schema,
    Target,
)
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, did_you_mean, listing

# Names in the first set take priority. The second set is tried only if none of them is present.
TEXT_NAMES = (
    {"text", "texts"},
    {"sentence", "review", "content", "tweet", "comment", "message", "body", "document"}
    | {"utterance", "comment_text", "review_text", "tweet_text", "full_text"},
)
LABEL_NAMES = (
    {"label", "labels"},
    {"category", "class", "target", "sentiment", "polarity", "intent", "topic", "emotion", "y"},
)
WORD_NAMES, _TAG_NAMES = set(TAGGED_WORDS.text_names), set(TAGGED_WORDS.label_names)
_CHAT_NAMES = set(TEXTS_OR_CHATS.text_names)
_SCHEMA_NAMES = (WORD_NAMES, _TAG_NAMES, _CHAT_NAMES, set(SCORED_TEXTS.label_names))
PAIR_NAMES = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("text_a", "text_b"), ("text1", "text2"), ("sentence_a", "sentence_b")),
)
_PROMPT_NAMES = {"prompt", "instruction", "question"}
_ANSWER_NAMES = {"completion", "response", "answer", "output"}
_CONTEXT_NAMES = {"input", "context"}
_INDEX_NAME = re.compile(r"|unnamed:_\d+|index|idx|(.*_)?id")
_NEVER_LABEL_NAME = re.compile(r"(.*_)?(uuid|date|timestamp|at|url)|split|fold")
_ORIGIN_NAME = re.compile(r"(.*_)?(ids|time|by|author|source|origin|version|lang(uage)?)|.*_type")
USUAL_NAMES = set().union(
    *(*TEXT_NAMES, *LABEL_NAMES, *PAIR_NAMES, *_SCHEMA_NAMES),
    # Not "question" or "answer", which are often labels.
    {"prompt", "completion", "instruction", "response"},
)


def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def quoted(name: str) -> str:
    """As it must be typed in a command."""
    return shlex.quote(name[:80])


def is_bookkeeping(name: str) -> bool:
    """Whether this plain name is that of an id, a date, a source or the like."""
    return any(names.fullmatch(name) for names in (_INDEX_NAME, _NEVER_LABEL_NAME, _ORIGIN_NAME))


def _may_be_label(name: str, values: list[Any]) -> bool:
    """A source, an author or a language is what many a classifier is to tell, if it varies."""
    if _NEVER_LABEL_NAME.fullmatch(name) or name == "sample_weight":
        return False
    return not is_bookkeeping(name) or len(set(map(str, values))) > 1


def visible_names(table: Table) -> list[str]:
    """Each column's plain name, or "" for one that must not be picked unless it is named."""
    return ["" if n in table.hidden else plain_name(name) for n, name in enumerate(table.columns)]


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
        names = table.all_names
        known = f"The columns are {listing(names)}.{did_you_mean(wanted, names)}"
    raise InputError(f"There is no column {wanted!r} for {option}. {known}")


def named_pair(
    table: Table, pairs: Sequence[tuple[str, str]], taken: Collection[int] = ()
) -> tuple[int, int] | None:
    """The columns of the first pair of names that the table has both of."""
    numbers = {name: n for n, name in enumerate(visible_names(table)) if n not in taken}
    return next(((numbers[a], numbers[b]) for a, b in pairs if {a, b} <= numbers.keys()), None)


def label_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """Find the --label columns, which may also be given as one string: "a,b"."""
    if len(wanted) == 1 and plain_name(wanted[0]) not in map(plain_name, table.columns):
        wanted = wanted[0].split(",")
    return list(dict.fromkeys(named_column(table, name, "--label") for name in wanted))


def guess_schema(table: Table, sample: Sequence[Cells]) -> Schema:
    """Tell labelled texts from tagged words and from chats."""
    if table.schema != LABELLED_TEXTS:
        return table.schema
    free = free_columns(table, set())

    def holds_lists(names: set[str]) -> bool:
        named = by_name(table, free, [names])
        return any(as_list(cells[n]) is not None for n in named for cells in sample[:20])

    spans = span_column(table, sample)
    if spans is not None and not _has_classes(table, sample, spans):
        return TAGGED_WORDS
    if not by_name(table, free, LABEL_NAMES):
        if holds_lists(WORD_NAMES) and holds_lists(_TAG_NAMES):
            return TAGGED_WORDS
        if holds_lists(_CHAT_NAMES):
            return TEXTS_OR_CHATS
    # Many sets of chats give each one a `category` or a `topic`.
    is_labelled_text = by_name(table, free, [*TEXT_NAMES, LABEL_NAMES[0]])
    return TEXTS_OR_CHATS if holds_lists(_CHAT_NAMES) and not is_labelled_text else LABELLED_TEXTS


def span_column(table: Table, sample: Sequence[Cells]) -> int | None:
    """The column of an annotation tool's character spans, if there is just one."""
    columns = (n for n in range(len(table.columns)) if n not in table.hidden)
    found = [n for n in columns if any(map(holds_spans, values_of(sample, n)[:200]))]
    return found[0] if len(found) == 1 else None


def _has_classes(table: Table, sample: Sequence[Cells], spans: int) -> bool:
    named = by_name(table, free_columns(table, {spans}), LABEL_NAMES)
    return any(values_of(sample, n) for n in named)


def verdict_column(table: Table, sample: Sequence[Cells], named: Collection[str]) -> int | None:
    """The column in which an annotator accepted or rejected each row's label.

    None if there is no other label or Prodigy column: "accept" and "reject" are then the labels.
    `named` holds the columns that options give to other roles.
    """
    taken = {n for n, name in enumerate(table.columns) if {plain_name(name), str(n)} & {*named}}
    for column in by_name(table, free_columns(table, taken), [{VERDICT_COLUMN}]):
        others = [*LABEL_NAMES, *_SCHEMA_NAMES, {"_task_hash", "_input_hash", "spans"}]
        labelled = by_name(table, list(range(len(table.columns))), others)
        if labelled and holds_verdicts(values_of(sample, column)):
            return column
    return None


def has_tags(table: Table) -> bool:
    return bool(by_name(table, free_columns(table, set()), [_TAG_NAMES]))


def is_tagged_corpus(table: Table, sample: Sequence[Cells], schema: Schema) -> bool:
    """Whether a language model is being trained on a tagged corpus, and so reads only its words."""
    return (
        schema.target is Target.ANSWER
        and guess_schema(table, sample) == TAGGED_WORDS
        and (table.schema == TAGGED_WORDS or has_tags(table))
    )


def usual_pair(table: Table, taken: set[int]) -> dict[str, int]:
    """Find a pair by standard names, such as premise and hypothesis, if no other text exists."""
    names = visible_names(table)
    if not TEXT_NAMES[0].union(TEXT_NAMES[1]).isdisjoint(names):
        return {}
    # Without a label beside them, either of a query and its passage may be the label.
    is_labelled = not {*LABEL_NAMES[0], *SCORED_TEXTS.label_names}.isdisjoint(names)
    pair = named_pair(table, PAIR_NAMES + QUERY_AND_PASSAGE_NAMES * is_labelled, taken)
    return {"text": pair[0], "text-pair": pair[1]} if pair else {}


def usual_prompt_and_answer(table: Table, taken: set[int], *, needs_answer: bool) -> dict[str, int]:
    """Find the prompt, answer and optional context columns by their standard names."""
    free = free_columns(table, taken)
    if by_name(table, free, [_CHAT_NAMES]):
        return {}
    names = {"text": _PROMPT_NAMES, "label": _ANSWER_NAMES, "text-pair": _CONTEXT_NAMES}
    matches = {role: by_name(table, free, [group]) for role, group in names.items()}
    found = {role: numbers[0] for role, numbers in matches.items() if len(numbers) == 1}
    return found if "text" in found and ("label" in found or not needs_answer) else {}


def context_columns(table: Table, free: list[int], prompt: int, *, is_named: bool) -> list[int]:
    """Those that go below a prompt. An `instruction` needs its `input`, even if it was named."""
    if not is_named:
        return by_name(table, free, [_CONTEXT_NAMES])
    is_instruction = plain_name(table.columns[prompt]) == "instruction"
    return by_name(table, free, [{"input"}]) if is_instruction else []


def is_chat(table: Table, sample: Sequence[Cells], column: int) -> bool:
    if plain_name(table.columns[column]) in _CHAT_NAMES - {"conversation"}:
        return True
    return any(holds_messages(cells[column]) for cells in sample[:20])


def find_pair(
    table: Table, sample: Sequence[Cells], first: int | None, taken: set[int]
) -> dict[str, int]:
    """Find the two text columns for a model that takes a pair. Raise if they are ambiguous."""
    free = free_columns(table, taken)
    free = [n for n in free if n not in by_name(table, free, LABEL_NAMES)]
    known = [] if first is None else [first]
    prose = prose_columns(sample, free)
    found = known + (free if len(known + free) == 2 else prose)
    if len(found) != 2:
        raise InputError(
            "This model reads a pair of texts. Name them with --text and --text-pair. "
            f"The columns are {listing(table.all_names)}."
        )
    return {"text": found[0], "text-pair": found[1]}


def find_column(
    role: str, table: Table, sample: Sequence[Cells], schema: Schema, taken: set[int]
) -> int:
    """Find the text or label column by name, else by content. Raise if it is ambiguous."""
    if role in table.roles and table.roles[role] not in taken:
        return table.roles[role]
    free = free_columns(table, taken)
    schema = TAGGED_WORDS if is_tagged_corpus(table, sample, schema) else schema
    names = LABEL_NAMES if role == "label" else TEXT_NAMES
    preferred = schema.label_names if role == "label" else schema.text_names
    found = by_name(table, free, (set(preferred), *names))
    free = [n for n in free if not any(isinstance(cells[n], Mapping) for cells in sample[:20])]
    if not found and role != "label":
        free = [n for n in free if n not in by_name(table, free, LABEL_NAMES)]
        found = prose_columns(sample, free) or free
    elif not found:
        free = [n for n in free if values_of(sample, n)]
        fits = are_scores if schema.target is Target.NUMBER else repeats
        found = [n for n in free if fits(values_of(sample, n))] or free
        plain = visible_names(table)
        likely = [n for n in found if _may_be_label(plain[n], values_of(sample, n))]
        # A date may be the text to write, but is no class.
        found = likely if likely or schema.target is Target.LABELS else found
    return only_match(table, sample, found, role)


def optional_label(
    table: Table, sample: Sequence[Cells], schema: Schema, taken: set[int], known: Collection[str]
) -> dict[str, int]:
    """For rows that need no label. A column has them if its name says so, or it holds `known` ones.

    Any other column of a file of unlabelled texts is more likely an author or a date.
    """

    def holds_labels(column: int) -> bool:
        values = values_of(sample, column)
        if schema.target is Target.NUMBER:
            return not table.named and are_scores(values)
        names = [str(name).strip() for value in values for name in as_list(value) or [value]]
        return sum(name.removesuffix(".0") in known for name in names) > len(names) / 2

    if "label" in table.roles and table.roles["label"] not in taken:
        return {"label": table.roles["label"]}
    free = free_columns(table, taken)
    found = by_name(table, free, (set(schema.label_names), *LABEL_NAMES))
    found = found or list(filter(holds_labels, free))
    return {"label": only_match(table, sample, found, "label")} if found else {}


def free_columns(table: Table, taken: set[int]) -> list[int]:
    names = enumerate(visible_names(table))
    return [n for n, name in names if n not in taken and not _INDEX_NAME.fullmatch(name)]


def by_name(table: Table, free: list[int], tiers: Sequence[set[str]]) -> list[int]:
    visible = visible_names(table)
    matches = ([n for n in free if visible[n] in names] for names in tiers)
    return next(filter(None, matches), [])


def values_of(sample: Sequence[Cells], column: int) -> list[Any]:
    return [cells[column] for cells in sample if cells[column] is not None and str(cells[column])]


def prose_columns(sample: Sequence[Cells], among: Sequence[int]) -> list[int]:
    return [n for n in among if is_prose(values_of(sample, n))]


def repeats(values: list[Any]) -> bool:
    return len(set(map(str, values))) <= 0.75 * len(values)


def are_scores(values: list[Any]) -> bool:
    return sum(bool(re.fullmatch(r"[-+.,eE\d ]+", str(v))) for v in values) > len(values) / 2


def count_words(text: str) -> float:
    # Chinese and Japanese are written without spaces.
    return len(text.split()) + sum(character >= "\u2e80" for character in text) / 2


def is_prose(values: list[Any]) -> bool:
    """Whether cells hold several words, mostly letters, unlike dates, names, links or labels."""
    texts = [value[:200] for value in values if isinstance(value, str)]
    joined = "".join(texts)
    words = sum(map(count_words, texts))
    mostly_letters = sum(map(str.isalpha, joined)) > 0.5 * len(joined)
    return mostly_letters and words >= 2.5 * len(texts) and len(set(texts)) > 0.2 * len(texts)


def only_match(table: Table, sample: Sequence[Cells], found: list[int], role: str) -> int:
    found = [n for n in found if n != table.group] or found
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(
            f"Cannot find a column for the {role}. Read as {table.format}, it has the columns "
            f"{listing(table.all_names)}. Name one with --{role}, or give another --format."
        )
    lines = [f"  {table.columns[n][:40]!r}: {listing(values_of(sample, n)[:2])}" for n in found[:8]]
    if role == "text" and len(found) == 2:
        lines.append("To read both, name the second with --text-pair.")
        lines.append("To learn to write the second from the first, give --task seq2seq or lm.")
    if role == "text" and len(found) in (2, 3):
        lines.append("To learn which texts belong together, give --task embed.")
    elif role == "label" and all(str(v) in "01" for n in found for v in values_of(sample, n)):
        lines.append("For multi-label data, give --label for each column.")
    raise InputError(
        "\n".join([f"Several columns could be the {role}. Choose one with --{role}:", *lines])
    )
