"""The names and values that show that a column which nothing reads would bear on a task."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from snugfit.data.cells import Unusable, as_list, as_number
from snugfit.data.columns import LABEL_NAMES
from snugfit.data.messages import as_messages, holds_messages, is_turn
from snugfit.data.row import Row

WEIGHT_NAME = re.compile(r"((sample|example|instance|row|loss|train|training)_)?weights?")
REJECTED_NAME = re.compile(r"rejected(_(response|answer|completion|output|message))?s?(_?\d+)?")


class Suspect(NamedTuple):
    what: str
    """Follows "looks like" in a message."""
    names: re.Pattern[str]
    bears: Callable[[Any, Any, Row], bool]
    """Takes a row's value, the first row's value, and the row as it was read."""
    read_with: str = ""
    """The option that would read it, with {} for its name."""
    settled_by: tuple[str, ...] = ("text", "label")
    """A user who named the columns for these roles has chosen to leave it out."""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and "[" not in value:
        yield value.strip()
    elif is_turn(value) or holds_messages(value):
        try:
            yield from (turn["content"].strip() for turn in as_messages(value, "user"))
        except Unusable:
            yield str(value)
    elif isinstance(value, Mapping):
        yield from (text for inner in value.values() for text in _strings(inner))
    elif (items := as_list(value)) is not None:
        yield from (text for item in items for text in _strings(item))
    elif value is not None and value == value:  # NaN is pandas' empty cell.
        yield str(value).strip()


def is_new(value: Any, first: Any, row: Row) -> bool:
    """Many datasets copy the question or the answer into a second column, which loses nothing."""
    if isinstance(value, str) and value in row.text:
        return False
    texts = [row.text, row.pair or "", row.target or "", *row.negatives, *row.references]
    if not (new := [part for part in _strings(value) if not any(part in text for text in texts)]):
        return False
    whole = "".join("".join(texts).casefold().split())
    return any("".join(part.casefold().split()) not in whole for part in new)


def _is_new_prompt(value: Any, first: Any, row: Row) -> bool:
    """`has_context` or `num_documents` says something about a prompt, and is no part of it."""
    return as_number(value) is None and is_new(value, first, row)


def _is_new_text(value: Any, first: Any, row: Row) -> bool:
    return any(len(part.split()) > 1 for part in _strings(value)) and is_new(value, first, row)


def _is_new_word(value: Any, first: Any, row: Row) -> bool:
    has_letters = as_number(value) is None and any(map(str.isalpha, "".join(_strings(value))))
    return has_letters and is_new(value, first, row)


def _is_second_text(value: Any, first: Any, row: Row) -> bool:
    """One that every row has, such as an instruction, tells a classifier nothing."""
    return str(value) != str(first) and _is_new_word(value, first, row)


def _is_not_one(value: Any, first: Any, row: Row) -> bool:
    is_one = isinstance(value, str | int | float) and value in (1, "1", "1.0")
    return not is_one and any(as_number(part) not in (None, 1) for part in _strings(value))


def _varies(value: Any, first: Any, row: Row) -> bool:
    return len({as_number(value), as_number(first)} - {None}) == 2


def _differs(value: Any, first: Any, row: Row) -> bool:
    is_word = isinstance(value, str) and as_number(value) is None and as_list(value) is None
    return value != first if is_word else _varies(value, first, row)


def _is_false(value: Any, first: Any, row: Row) -> bool:
    words = ("bad", "wrong", "incorrect", "reject", "rejected", "undesirable")
    return as_number(value) in (0, -1) or str(value).strip().casefold() in words


def _is_true(value: Any, first: Any, row: Row) -> bool:
    return as_number(value) == 1


def _is_filled(value: Any, first: Any, row: Row) -> bool:
    return any(_strings(value))


def _is_other_label(value: Any, first: Any, row: Row) -> bool:
    """A name beside a number is the same label, spelt out. A fraction is a score and no class."""
    is_fraction = (as_number(value) or 0) % 1 != 0
    if row.value is not None or is_fraction:
        return is_fraction and row.value not in (None, as_number(value))
    ours, theirs = (
        {part if (number := as_number(part)) is None else number for part in _strings(names)}
        for names in (row.names, value)
    )
    return bool(theirs - {""} - ours) and set(map(type, ours)) == set(map(type, theirs))


def _named(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


def _with_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(.*_)?({words})s?\d*(_.*)?")


WEIGHT = Suspect("a weight", _named(WEIGHT_NAME.pattern, "loss_scale"), _is_not_one, "--weight {}")

# For texts with a label or a score.
SECOND_TEXT = Suspect(
    "a second text",
    _named(
        r"(text|sentence|question)(_?\d|_[ab]|_pair)?|second_(text|sentence)|premise|hypothesis",
        r"context|passage|query|prompt|instruction|input|claim|evidence|aspect(_term)?",
        r"choices|options|endings",
    ),
    _is_second_text,
    "--text-pair {}",
    ("text",),
)
SCORED_ANSWER = SECOND_TEXT._replace(names=_named("response|completion|answer"), bears=_is_new_text)
OTHER_LABEL = Suspect(
    "the label",
    _named(
        r"(label|score)s?_?\d+|labels?|ground_truth",
        r"(gold|true|correct|corrected|final|new|revised|human|manual)_(label|class|score)s?",
    ),
    _is_other_label,
    "--label {}",
    ("label",),
)
NAMED_LABEL = OTHER_LABEL._replace(
    names=_named(*LABEL_NAMES[0], *LABEL_NAMES[1], r".*_label"), bears=_is_filled
)
"""If the column that is read as the label was chosen by its content alone."""
NAMED_SCORE = NAMED_LABEL._replace(names=_named(NAMED_LABEL.names.pattern, "score|rating|value"))

# For texts to generate.
PROMPT = Suspect(
    "part of the prompt",
    _named(
        r"(user_)?prompt|instructions?|question|query|inputs?(_text)?|contexts?|passages?",
        r"documents?|background|persona|schema|choices|options|examples|evidence|knowledge",
        r"reasoning|thinking|chat_template_kwargs|system(_(prompt|message|instruction))?",
        r"(chat_)?history|tools|functions|messages|conversations|sys(_(prompt|msg|message))?",
        # But not a prompt that was replaced, or the one that a judge of the answers was given.
        r"(?!orig|raw_|old_|seed_|source_|label|judge|eval)"
        r".*_(context|passage|document|doc|instruction|prompt)s?",
    ),
    _is_new_prompt,
    "--text-pair {}",
    ("text",),
)
ANSWER = Suspect(
    "an answer", _named(r"(completion|response|answer|output)s?|chosen"), is_new, "--label {}"
)
UNWRITTEN_ANSWER = ANSWER._replace(
    bears=lambda value, first, row: any(part not in (row.target or "") for part in _strings(value))
)
"""For seq2seq, an answer bears on the target even if the source holds it too."""
REFERENCE = Suspect(
    "another target",
    _named(r"(ref|reference|target|tgt|summary|translation)_?\d+|refs|references"),
    _is_new_text,
    "a --label for each target",
    ("label",),
)
REJECTED = Suspect(
    "a rejected answer",
    _named(REJECTED_NAME.pattern, r"(bad|wrong|worse|negative)_(response|answer|completion)s?"),
    _is_new_word,
    "--task preference --negative {}",
)
MORE_REJECTED = REJECTED._replace(read_with="a --negative for each", settled_by=("negative",))
JUDGEMENTS = (
    Suspect(
        "a judgement of the answer",
        _named(r"label|(is_)?(correct|accepted|desirable|good|chosen|preferred)|thumbs_up|kto_tag"),
        _is_false,
    ),
    Suspect("a judgement of the answer", _named(r"(is_)?(rejected|wrong|bad)"), _is_true),
    Suspect("a score of the answer", _named("score|reward|rating|importance"), _varies),
    Suspect("a loss mask", _named(r"(loss_)?mask(ed)?|train_on_turn|trainable"), _varies),
)
WINNER = Suspect(
    "the choice of an answer",
    _named("label|winner|preference|preferred|choice"),
    _varies,
    settled_by=("label", "negative"),
)

# For texts that belong together.
PAIR_SCORE = Suspect(
    "the pair's score",
    _with_word(
        "score|label|sim|similar|similarity|relevance|relevant|relatedness|grade|rating"
        "|duplicate|dup|match|same|paraphrase|entailment|judge?ment|class|gold"
    ),
    _differs,
    "--label {}",
    ("label",),
)
PAIR_TARGET = PAIR_SCORE._replace(names=_named("target|y|quality"), bears=_varies)
PAIR_DISTANCE = Suspect(
    "the pair's distance, the opposite of a `score`", _with_word("distance"), _is_filled
)
NEGATIVE = Suspect(
    "a hard negative", _with_word("neg|negative"), _is_new_word, "--negative {}", ("negative",)
)

# For questions.
OTHER_ANSWER = Suspect(
    "another answer", _named(r"answers?(_text)?_?\d*"), is_new, "--label {}", ("label",)
)
UNANSWERABLE = Suspect(
    "the mark of a question without an answer",
    _named(r"(is_)?(impossible|unanswerable)|no_answer"),
    lambda value, first, row: bool(row.answers) and _is_true(value, first, row),
)


def by_content(like: Suspect, names: list[str]) -> Suspect:
    """For columns whose values alone gave them away. Naming the texts settles those."""
    pattern = _named(*map(re.escape, names))
    bears = is_new if like is PROMPT else _is_filled
    return like._replace(names=pattern, bears=bears, settled_by=("text", "text-pair"))
