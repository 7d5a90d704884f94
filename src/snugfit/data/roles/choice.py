"""Which kind of table a task reads, and which kind a table plainly is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snugfit.data import columns, schema
from snugfit.data.cells import as_list, as_number
from snugfit.data.roles.base import Request, Roles
from snugfit.data.roles.matches import MatchRoles
from snugfit.data.roles.preferences import PreferenceRoles
from snugfit.data.roles.questions import (
    QuestionRoles,
    answer_columns,
    has_marked_answers,
    has_offsets,
)
from snugfit.data.roles.relevance import RelevanceRoles
from snugfit.data.roles.sources import SourceRoles
from snugfit.data.roles.texts import TextRoles
from snugfit.data.schema import Schema, Target
from snugfit.data.squad import holds_answers
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError

_ROLES: dict[Target, Callable[[Table, Sequence[Cells], Request], Roles]] = {
    Target.TEXT: SourceRoles,
    Target.MATCH: MatchRoles,
    Target.RELEVANCE: RelevanceRoles,
    Target.SPAN: QuestionRoles,
    Target.PREFERENCE: PreferenceRoles,
}


def find_roles(table: Table, sample: Sequence[Cells], request: Request) -> Roles:
    roles = _ROLES.get(request.schema.target, TextRoles)(table, sample, request)
    if not request.predicting and not request.resuming:
        roles.check_content()
    return roles


def check_same_roles(
    sources: Sequence[Mapping[str, Any]], read_as: Schema, *, has_teacher: bool = False
) -> None:
    """`sources` say how each of a job's files was read."""
    files = [source["columns"] for source in sources if "columns" in source]
    if has_teacher and read_as.target is Target.MATCH:
        # Single texts without labels go with any other kind of row.
        files = [roles for roles in files if "text-pair" in roles or "label" in roles]

    def differ_in(role: str) -> bool:
        return len({role in roles for roles in files}) > 1

    # A prompt's second text is only added to it, so prompts may differ in that.
    if differ_in("text-pair") and read_as.target not in (Target.ANSWER, Target.TEXT):
        raise InputError("Some files hold pairs of texts and others single ones. Give --text-pair.")
    if differ_in("label") and read_as.target is Target.MATCH:
        raise InputError("Some files' pairs have scores and others' do not. Use one kind.")


def guess_schema(
    table: Table, sample: Sequence[Cells], request: Request, *, can_write: bool
) -> Schema:
    """For when no --task is given. `can_write` says that the model is an encoder-decoder."""
    usual, named = columns.guess_schema(table, sample), request.named
    every = list(range(len(table.columns)))
    labelled = named["label"] or columns.by_name(table, every, columns.LABEL_NAMES[:1])
    may_be_pair = named["text-pair"] or not named["text"]
    if usual == schema.TAGGED_WORDS and may_be_pair and has_marked_answers(table, sample):
        return schema.QUESTIONS
    # The Hub's translation sets hold each language under this key.
    can_write |= any(name.startswith("translation.") for name in named["label"] or ())
    if not labelled and _holds_preferences(table, sample, named["text"]):
        return schema.PREFERENCES
    if not labelled and not named["text"]:
        if usual == schema.LABELLED_TEXTS:
            if _holds_anchors(table, sample):
                return schema.MATCHING_TEXTS
            if not can_write and _holds_questions(table, sample):
                return schema.QUESTIONS
            if not can_write and _holds_passages(table):
                return schema.MATCHING_TEXTS
            if not can_write and _holds_completions(table, sample):
                return schema.TEXTS_OR_CHATS
        # Beside a column called "text", any other may be a label. Only the model can decide that.
        pair = columns.named_pair(table, schema.SOURCE_AND_TARGET_NAMES)
        can_write |= bool(pair) and not columns.by_name(table, every, columns.TEXT_NAMES)
    if can_write and usual == schema.LABELLED_TEXTS and _has_free_text(table, sample, request):
        return schema.SOURCES_AND_TARGETS
    return usual


def _holds_preferences(table: Table, sample: Sequence[Cells], text: str | None) -> bool:
    """A column called "rejected" may also mark rows with 0 and 1."""
    pair = columns.named_pair(table, schema.CHOSEN_AND_REJECTED_NAMES)
    if not pair or (text and columns.named_column(table, text, "--text") in pair):
        return False
    is_chosen = columns.plain_name(table.columns[pair[0]]) == "chosen"
    return is_chosen or any(as_number(v) is None for v in columns.values_of(sample, pair[1]))


def _holds_passages(table: Table) -> bool:
    """Beside an answer or a class, a question and its passage are a classifier's pair."""
    every = list(range(len(table.columns)))
    labelled = answer_columns(table) or columns.by_name(table, every, columns.LABEL_NAMES)
    return not labelled and bool(columns.named_pair(table, schema.QUERY_AND_PASSAGE_NAMES))


def _holds_completions(table: Table, sample: Sequence[Cells]) -> bool:
    """Completions that recur may be classes, and an FAQ's answers may be meant for search."""
    pair = columns.named_pair(table, schema.PROMPT_AND_COMPLETION_NAMES)
    if not pair or columns.by_name(table, list(range(len(table.columns))), columns.LABEL_NAMES):
        return False
    return not columns.repeats(columns.values_of(sample, pair[1]))


def _holds_anchors(table: Table, sample: Sequence[Cells]) -> bool:
    """In a sentiment file, a column called "positive" holds 0 and 1."""
    if columns.named_pair(table, schema.QUERY_AND_POSITIVES_NAMES):
        return True
    pair = columns.named_pair(table, schema.ANCHOR_AND_POSITIVE_NAMES)
    return bool(pair and _is_free_text(sample, pair[1]))


def _holds_questions(table: Table, sample: Sequence[Cells]) -> bool:
    """Yes or no, or the letter of a choice, is a label and not a span."""
    answers = answer_columns(table)
    if not answers or not columns.named_pair(table, schema.QUESTION_AND_CONTEXT_NAMES):
        return False
    as_squad = any(map(holds_answers, columns.values_of(sample, answers[0])))
    return has_offsets(table) or as_squad or _is_free_text(sample, answers[0], words=1)


def _has_free_text(table: Table, sample: Sequence[Cells], request: Request) -> bool:
    if request.separator:
        return False
    try:
        target = SourceRoles(table, sample, request).names["label"]
    except InputError:
        return False
    column = table.columns.index(target if isinstance(target, str) else target[0])
    values = columns.values_of(sample, column)
    # A list holds references if its items are free text, and otherwise labels.
    items = [[item] for value in values for item in as_list(value) or [value]]
    return _is_free_text(items, 0)


def _is_free_text(sample: Sequence[Cells], column: int, words: float = 2) -> bool:
    """Whether most cells differ, and have at least so many words."""
    values = [str(value) for value in columns.values_of(sample, column)]
    long_enough = sum(map(columns.count_words, values)) >= words * len(values)
    return bool(values) and long_enough and len(set(values)) > 0.5 * len(values)
