"""What a task needs on top of a model, in the words that transformers uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Head:
    type: Literal[
        "SequenceClassification",
        "TokenClassification",
        "QuestionAnswering",
        "MaskedLM",
        "CausalLM",
        "Seq2SeqLM",
        "Embedding",
    ]
    """As in `AutoModelFor…`. An embedding model is an `AutoModel` whose outputs are pooled."""
    problem_type: str | None = None
    labels: tuple[str, ...] = ()
    learnt_rows: Mapping[int, int] | None = field(default=None, compare=False)
    """For the labels that start from a saved head: each one's number there, by its number here."""

    @property
    def is_lm(self) -> bool:
        return self.type.endswith("LM")

    @property
    def has_labels(self) -> bool:
        return self.type.endswith("Classification")

    @property
    def per_token(self) -> bool:
        return self.type not in ("SequenceClassification", "Embedding")

    @property
    def is_regression(self) -> bool:
        return self.problem_type == "regression"

    @property
    def is_binary(self) -> bool:
        """Whether it has one output for its two labels: the second one's logit."""
        return self.problem_type == "binary"

    @property
    def is_relevance(self) -> bool:
        """A reranker's, whatever its one label is called."""
        return self.with_labels(()) == RELEVANCE.with_labels(())

    @property
    def has_one_output(self) -> bool:
        return self.is_binary or (not self.per_token and len(self.labels) == 1)

    def with_labels(self, labels: Sequence[str]) -> "Head":
        return replace(self, labels=tuple(labels))

    def can_start_from(self, saved: "Head | None") -> bool:
        """Whether the saved head's weights mean the same here, at least for the labels in both."""
        if saved is None or saved.type != self.type:
            return False
        gains_labels = saved.problem_type == self.problem_type == MULTI_LABEL.problem_type
        return gains_labels or saved.has_one_output == self.has_one_output

    def rows_from(self, saved_labels: Sequence[str]) -> dict[int, int]:
        """If it can start from the saved head: each output's number there, by its number here."""
        if self.has_one_output:
            return {0: 0}
        if self.learnt_rows is not None:
            return dict(self.learnt_rows)
        return {n: saved_labels.index(x) for n, x in enumerate(self.labels) if x in saved_labels}


SINGLE_LABEL = Head("SequenceClassification", "single_label_classification")
MULTI_LABEL = Head("SequenceClassification", "multi_label_classification")
BINARY = Head("SequenceClassification", "binary")
REGRESSION = Head("SequenceClassification", "regression", ("value",))
RELEVANCE = Head("SequenceClassification", None, ("relevance",))
"""A reranker's. Like the published ones, it names no problem type."""
TOKEN_LABELS = Head("TokenClassification")
MASKED_LM, CAUSAL_LM = Head("MaskedLM"), Head("CausalLM")
SEQ2SEQ_LM, SPANS, EMBEDDING = Head("Seq2SeqLM"), Head("QuestionAnswering"), Head("Embedding")
