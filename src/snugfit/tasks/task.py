"""The base class of tasks. CONTRIBUTING.md walks through writing one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.texts import BackwardEncoder, TextEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import Schema, Target
from snugfit.data.splits import Split
from snugfit.errors import InputError
from snugfit.models.head import Head
from snugfit.records.results import Prediction
from snugfit.tasks.confidence import Choices
from snugfit.tasks.loss import Loss
from snugfit.tasks.review import Outcomes
from snugfit.tasks.scoring_memory import ScoringMemory

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.data.candidates import Candidates
    from snugfit.data.qrels import Qrels
    from snugfit.data.store import OnProgress
    from snugfit.models.spec import BaseModel, SourcesAndTargets
    from snugfit.tasks.search import CorpusSearch

Decode = Callable[[Sequence[int]], str]

LabelCounts = Mapping[str, Sequence[float]]
"""For each label: how often it is true, how often it is predicted, and how often it is both."""


class Scorer(ABC):
    """Computes a task's metrics from one batch after another, without keeping the rows."""

    @abstractmethod
    def add(self, predictions: np.ndarray, batch: Batch) -> None: ...

    @abstractmethod
    def scores(self) -> dict[str, float | None]:
        """Every one of the task's metrics, including `loss`."""

    def label_counts(self) -> LabelCounts:
        return {}


@dataclass(frozen=True)
class TaskContext:
    labels: Sequence[str]
    recipe: Recipe
    tokenizer: Tokenizer
    """Only a task that scores text should keep it. Otherwise it is freed before training."""
    model: BaseModel
    has_answers: bool = False
    """Whether the rows are chats, or prompts with their completions."""
    roles: Collection[str] = ()
    """Which of text, text-pair, label and negative the rows have."""
    train: Split | None = None
    """None when a model is only scored or used."""
    has_qrels: bool = False
    """Whether the rows are judgments, so that validation is against their corpus."""


class Task(ABC):
    name: ClassVar[str]
    """What `--task` calls it."""
    kind: ClassVar[str]
    """Stored in run.json. It tells apart the tasks that share a name."""
    schema: ClassVar[Schema]
    head: ClassVar[Head]
    metrics: ClassVar[Sequence[str]]
    prediction_keys: ClassVar[Sequence[str]]
    """The fields of a Prediction that `predict` writes out."""
    error_metrics: ClassVar[Sequence[str]] = ()
    """The metrics besides `loss` for which lower is better."""
    options: ClassVar[Sequence[str]] = ()
    """Which of the options that only some tasks have it accepts, such as class_weights."""
    several_labels: ClassVar[bool] = False
    can_fit_head: ClassVar[bool] = False
    """Whether `--fit-head` applies. It needs one vector and one term of the loss for each row."""
    cuts_rows: ClassVar[bool] = True
    """Whether a row longer than `--max-length` loses tokens by default."""
    generates: ClassVar[bool] = False
    """Whether `predict` generates text, in which case `decode` is given the new token ids."""
    needs_reference: ClassVar[bool] = False
    """Whether `extras["reference"]` must hold what `predict` gives for the untrained model."""
    nothing_to_score: ClassVar[str] = "has too few tokens for the model to guess any"
    """Why a file's loss can be undefined."""

    # For the model card and the report.
    title: ClassVar[str] = "model"
    pipeline: ClassVar[str] = "text-classification"
    pipeline_arguments: ClassVar[str] = '"some text", truncation=True, {length}'
    usage: ClassVar[str] = ""
    """Python that uses the saved model, if no pipeline does. It is formatted with the recipe."""
    scores_words: ClassVar[bool] = False
    mistake_measure: ClassVar[str] = "confidence"
    """What `Outcomes.confidence` holds."""

    loss: Loss

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = labels

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        return cls(context.labels)

    @classmethod
    def suits(cls, model: BaseModel) -> bool:
        """Decides between the tasks that share a name."""
        return True

    @classmethod
    def check_takes_weights(cls) -> None:
        if "weight" not in cls.options:
            which = "a CRF" if cls.schema.target is Target.TAGS else f"--task {cls.name}"
            raise InputError(
                f"--weight does not apply to {which}, whose loss has no separate term for each "
                "row. Leave it out, and repeat the rows that should count more."
            )

    @classmethod
    def default_recipe(cls, family_default: Recipe, *, lora: bool) -> Recipe:
        return family_default

    @classmethod
    def recipe_for_rows(cls, recipe: Recipe, train: Split) -> Recipe:
        """Fill in the defaults that depend on the data."""
        return recipe

    @property
    def available_metrics(self) -> Sequence[str]:
        """Those of the `metrics` that its kind of rows has. The first is the default `--metric`."""
        return self.metrics

    def warnings(self) -> list[str]:
        return []

    def for_labels(self, labels: Collection[str]) -> Self:
        """To score a file with these labels. A copy may add `labels` that it can translate."""
        return self

    def examples_to_write(self, train: Split) -> SourcesAndTargets | None:
        """If it scores the texts that the model writes, which its settings must then allow."""
        return None

    # From rows to token ids.

    @classmethod
    def prediction_schema(cls) -> Schema:
        return cls.schema

    @classmethod
    def default_max_length(cls, model_default: int, *, has_answers: bool) -> int:
        return model_default

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        return (BackwardEncoder if tokenizer.backward else TextEncoder)(tokenizer, recipe.long)

    @classmethod
    def prediction_encoder(cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe) -> Encoder:
        """It must give exactly one example for each row."""
        return cls.encoder(tokenizer, model, recipe, has_answers=False)

    # From token ids to the model's inputs and targets.

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        """The stored rows as the model gets them. This comes before the split into micro-batches.

        `step` is None for validation, which must always get the same result. A task whose
        `options` include "weight" must keep `extras["weights"]`, with one for each new row.
        """
        return batch

    def without_targets(self, batch: Batch) -> Batch:
        """As `with_targets`, for rows to predict on."""
        return self.with_targets(batch, None)

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """About what `with_targets` makes of rows of these lengths, for the planner."""
        return lengths

    def output_counts(self, batch: Batch) -> np.ndarray:
        """How many outputs the model gives for each row."""
        if self.head.per_token:
            return np.array([len(positions) for positions in batch.positions])
        return np.ones(len(batch.ids), dtype=np.int64)

    def outputs_of_rows(self, rows: Batch, inputs: Batch) -> np.ndarray:
        """As `output_counts`, for the `rows` that `without_targets` turned into `inputs`."""
        return self.output_counts(inputs)

    def dummy_batches(self) -> list[Callable[[Rows], Batch]]:
        """Several, if no single one is the costliest for every model."""
        return [self.dummy_batch]

    def dummy_batch(self, rows: Rows) -> Batch:
        """For the memory probes: as costly as any batch with rows of these lengths."""
        if not self.head.per_token:
            return Batch(rows, targets=[np.zeros(1, dtype=np.int64)] * len(rows))
        positions = [np.arange(len(row)) for row in rows]
        return Batch(rows, positions=positions, targets=[np.zeros_like(row) for row in positions])

    # From the model's outputs to scores and answers.

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictions and targets for a user's metrics. Without this they are refused."""
        raise NotImplementedError

    @property
    def fits_to_validation(self) -> bool:
        return False

    def fitted(self, predicted: Iterable[tuple[np.ndarray, Batch]]) -> Self:
        """If it `fits_to_validation`: a copy whose answers suit these rows' predictions."""
        return self

    def prediction_targets(self, batch: Batch) -> Any:
        """What `predict` needs on the device: as `Loss.targets`, but rows may have no labels."""
        return None

    def predict(self, outputs: Any, targets: Any) -> Tensor:
        """Reduce each output to what `scorer` and `decode` need, before it leaves the device."""
        return outputs

    def prompts_to_score(self, batch: Batch) -> Rows:
        """If any, the model writes a text for each. The scorer gets `extras["generated"]`."""
        return ()

    @abstractmethod
    def scorer(self) -> Scorer: ...

    def corpus_search(
        self, qrels: Qrels, query_ids: Sequence[str], encoder: Encoder, on_progress: OnProgress
    ) -> CorpusSearch | None:
        """If the model ranks a whole corpus. Of the scorer's scores, only `loss` is then kept."""
        return None

    def for_candidates(self, candidates: Candidates) -> Self:
        """If its `options` include "candidates": a copy that scores these rows against qrels."""
        raise NotImplementedError

    @abstractmethod
    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        """One row's answer. `decode` turns token ids into text."""

    def withheld(self, answer: Prediction, predictions: np.ndarray, min_score: float) -> Prediction:
        """If its `options` include "min_score": the answer, with nulls for what is less sure."""
        raise NotImplementedError

    def choices(self, outputs: np.ndarray, batch: Batch) -> Choices:
        """If its `options` include "calibrate": the model's outputs, as choices among labels."""
        raise NotImplementedError

    def baseline(self, split: Split) -> dict[str, float | None]:
        """Those scores that it can give for a guess that ignores the text, such as the majority."""
        return {}

    def average(self, predictions: Sequence[np.ndarray]) -> np.ndarray:
        """Combine several models' predictions for the same rows, for `--ensemble`."""
        return np.mean(predictions, axis=0)

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes | None:
        """For the report's confusion matrix and its list of mistakes."""
        return None

    @property
    def memory(self) -> ScoringMemory:
        """What scoring and answering take outside the model, for the planner."""
        return ScoringMemory()
