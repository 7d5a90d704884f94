"""Rerankers: a cross-encoder reads a query and a passage together, and scores their relevance."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.data.candidates import Candidates
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.relevance import RelevanceEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import GRADED_PAIRS
from snugfit.data.splits import Split
from snugfit.errors import InputError
from snugfit.models.head import RELEVANCE
from snugfit.records.results import Prediction
from snugfit.tasks.loss import Loss
from snugfit.tasks.rerank_scores import LEAST_RELEVANT_GRADE, CandidateScorer, GradedPairScorer
from snugfit.tasks.review import Outcomes, as_texts
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.search_scores import SEARCH_METRICS
from snugfit.tasks.task import Decode, Scorer, Task, TaskContext

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.models.spec import BaseModel

ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: float(np.exp(-np.logaddexp(0, -logit))),
    "Tanh": lambda logit: float(np.tanh(logit)),
}
_USAGE = """\
from sentence_transformers import CrossEncoder

model = CrossEncoder("path/to/this/folder")
model.rank("a query", ["a passage", "another passage"])"""


@dataclass(frozen=True)
class RelevanceLoss(Loss):
    """Binary cross-entropy. A passage's target is its grade as a share of the highest one."""

    can_be_replayed = True

    highest_grade: float = 1.0

    def targets(self, batch: Batch) -> np.ndarray:
        return np.concatenate(batch.targets, dtype=np.float32) / np.float32(self.highest_grade)

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        logits = outputs[:, 0]
        return binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")

    def user_arguments(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, 0], targets


@dataclass
class Rerank(Task):
    name = kind = "rerank"
    schema, head, labels = GRADED_PAIRS, RELEVANCE, ()
    options, prediction_keys = ("weight", "hard_negatives", "candidates"), ("score",)
    metrics = (*SEARCH_METRICS, "roc_auc", "loss")
    title, pipeline, usage = "reranker", "text-ranking", _USAGE

    loss: Loss
    activation: str
    candidates: Candidates | None = None

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        highest = _range_of_grades(context.train)[1] if context.train else 1.0
        return cls(RelevanceLoss(max(highest, 1.0)), context.model.score_activation)

    @classmethod
    def recipe_for_rows(cls, recipe: Recipe, train: Split) -> Recipe:
        lowest, highest = _range_of_grades(train)
        if lowest == highest and not recipe.teacher:
            raise InputError(
                f"Every training pair has the grade {lowest:g}, and a reranker learns from "
                "passages that are more and less relevant. Add rows of another grade, or have "
                "them mined with --hard-negatives 3."
            )
        return recipe

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        return RelevanceEncoder(tokenizer, recipe.long)

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        return predictions[:, 0], np.concatenate(batch.targets)

    @property
    def available_metrics(self) -> tuple[str, ...]:
        return (*SEARCH_METRICS, "loss") if self.candidates else self.metrics

    def for_candidates(self, candidates: Candidates) -> Self:
        task = copy.copy(self)
        task.candidates = candidates
        return task

    def scorer(self) -> Scorer:
        return CandidateScorer(self.candidates) if self.candidates else GradedPairScorer()

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        logits, grades = self.metric_arguments(predictions, batch)
        true, guess = (
            as_texts("relevant" if is_relevant else "not relevant" for is_relevant in side)
            for side in (grades >= LEAST_RELEVANT_GRADE, logits > 0)
        )
        return Outcomes(np.arange(len(logits)), true, guess, 1 / (1 + np.exp(-np.abs(logits))))

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        return Prediction(score=ACTIVATIONS[self.activation](float(predictions[0, 0])))

    @property
    def memory(self) -> ScoringMemory:
        row_bytes = (CandidateScorer if self.candidates else GradedPairScorer).ROW_BYTES
        return ScoringMemory(scorer_bytes=lambda lengths: row_bytes * len(lengths))


def _range_of_grades(split: Split) -> tuple[float, float]:
    """With a teacher, a row may have none."""
    grades = np.fromiter((n for row in split.rows for n in split.store.extras(row)[2]), np.float32)
    return (float(grades.min()), float(grades.max())) if len(grades) else (0.0, 0.0)
