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
    TEXT = auto()
    """A text to generate, which every row has."""
    MATCH = auto()
    """Another text that belongs with this one, how alike the two are, or a label."""
    RELEVANCE = auto()
    """How well a second text answers the first: a grade, or positives and negatives."""
    SPAN = auto()
    """The part of a context that answers a question."""
    PREFERENCE = auto()
    """A better and a worse answer."""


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
SOURCES_AND_TARGETS = Schema(Target.TEXT)
MATCHING_TEXTS = Schema(Target.MATCH)
GRADED_PAIRS = Schema(Target.RELEVANCE)
QUESTIONS = Schema(Target.SPAN)
PREFERENCES = Schema(Target.PREFERENCE)

# Column names that mean something only together. Alone, "positive" is more often a label.
SOURCE_AND_TARGET_NAMES = (
    *(("source", "target"), ("src", "tgt"), ("source_text", "target_text")),
    *(("input_text", "target_text"), ("inputs", "targets"), ("input", "target"), ("mr", "ref")),
    *((text, "summary") for text in ("text", "document", "article", "dialogue")),
    *(("article", "highlights"), ("article", "abstract"), ("text", "translation")),
    *((source, refs) for source in ("source", "src", "mr") for refs in ("references", "refs")),
)
# Tevatron's and DPR's files.
QUERY_AND_POSITIVES_NAMES = tuple(
    (query, positives)
    for query in ("query", "query_text", "question")
    for positives in ("positive_passages", "positive_ctxs", "positive_document_ids", "positive_ids")
)
ANCHOR_AND_POSITIVE_NAMES = (
    *((anchor, "positive") for anchor in ("anchor", "query", "question", "sentence")),
    ("query", "pos"),
    *((anchor, "positives") for anchor in ("anchor", "query", "question")),
    *QUERY_AND_POSITIVES_NAMES,
)
QUERY_AND_PASSAGE_NAMES = tuple(
    (query, passage) for query in ("query", "question") for passage in ("passage", "document")
)
PROMPT_AND_COMPLETION_NAMES = tuple(
    (prompt, completion)
    for prompt in ("prompt", "instruction")
    for completion in ("completion", "response", "output")
)
QUESTION_AND_CONTEXT_NAMES = (("question", "context"), ("question", "passage"))
_REJECTED_NAMES = ("rejected", "rejected_response", "rejected_responses", "rejected_messages")
CHOSEN_AND_REJECTED_NAMES = (
    *(("chosen", "rejected"), ("chosen_response", "rejected_response")),
    ("preferred_output", "non_preferred_output"),
    *(("chosen", rejected) for rejected in (*_REJECTED_NAMES, "rejected_1", "rejected1")),
    # A file for fine-tuning on the good answers, to which the bad ones were added.
    *(
        (chosen, rejected)
        for chosen in ("response", "completion", "output", "answer", "messages", "conversations")
        for rejected in (*_REJECTED_NAMES, f"rejected_{chosen}")
    ),
)
NAMES_IN_PAIRS = (
    *SOURCE_AND_TARGET_NAMES,
    *ANCHOR_AND_POSITIVE_NAMES,
    *QUERY_AND_PASSAGE_NAMES,
    *QUESTION_AND_CONTEXT_NAMES,
    *CHOSEN_AND_REJECTED_NAMES,
)
