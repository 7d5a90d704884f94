"""The columns that a task needs: the type of its target, and their usual names."""

from dataclasses import dataclass
from enum import Enum, auto


class Target(Enum):
    LABELS = auto()
    """One label, or a list of them."""
    NUMBER = auto()
    TAGS = auto()
    """A tag for each word, or spans of characters. The text is then a list of words."""
    ANSWER = auto()
    """An optional text to generate. The input may then be a chat."""


@dataclass(frozen=True)
class Schema:
    target: Target
    text_names: tuple[str, ...] = ()
    """These are tried before the names that every task accepts, such as "text" and "review"."""
    label_names: tuple[str, ...] = ()


LABELLED_TEXTS = Schema(Target.LABELS)
SCORED_TEXTS = Schema(Target.NUMBER, label_names=("score", "value", "rating", "similarity"))
TAGGED_WORDS = Schema(Target.TAGS, ("tokens", "words"), ("tags", "ner_tags"))
TEXTS_OR_CHATS = Schema(Target.ANSWER, ("messages", "conversations", "conversation"))
