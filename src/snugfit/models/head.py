"""What a task needs on top of a model, in the words that transformers uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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

    def with_labels(self, labels: Sequence[str]) -> "Head":
        return replace(self, labels=tuple(labels))

    def can_start_from(self, saved: "Head | None") -> bool:
        """Whether the saved head's weights mean the same here, at least for the labels in both."""
        return saved is not None and (saved.type, saved.is_regression) == (
            self.type,
            self.is_regression,
        )


SINGLE_LABEL = Head("SequenceClassification", "single_label_classification")
MULTI_LABEL = Head("SequenceClassification", "multi_label_classification")
REGRESSION = Head("SequenceClassification", "regression", ("value",))
TOKEN_LABELS = Head("TokenClassification")
MASKED_LM, CAUSAL_LM = Head("MaskedLM"), Head("CausalLM")
SEQ2SEQ_LM, SPANS, EMBEDDING = Head("Seq2SeqLM"), Head("QuestionAnswering"), Head("Embedding")
