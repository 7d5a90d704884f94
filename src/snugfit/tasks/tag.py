"""A tag for every word."""

from __future__ import annotations

import copy
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.spelling import SpellingEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.encoders.windows import Windows
from snugfit.data.encoders.words import WordEncoder
from snugfit.data.schema import TAGGED_WORDS
from snugfit.data.spans import Scheme
from snugfit.data.splits import Split
from snugfit.errors import InputError
from snugfit.models.head import TOKEN_LABELS
from snugfit.records.results import Prediction
from snugfit.tasks.confidence import CalibrationError, Choices, entropy
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.tasks.loss import Loss
from snugfit.tasks.review import Outcomes, review_bytes
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import Decode, LabelCounts, Scorer, Task, TaskContext

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.models.spec import BaseModel

# As Python objects: a span that is scored, a word of an answer, and a span of an answer.
_SCORED_SPAN_BYTES, _WORD_BYTES, _SPAN_BYTES = 400, 80, 440


class Tagging(Task):
    """What all taggers share: spans, answers and scores.

    A word's predictions are its tag, that tag's probability, and its share of the loss.
    """

    name = kind = "tag"
    schema, head, cuts_rows = TAGGED_WORDS, TOKEN_LABELS, False
    title, pipeline, pipeline_arguments = "tagger", "token-classification", '"some text"'
    scores_words = True
    metrics = ("span_f1", "span_precision", "span_recall", "accuracy", "ece", "loss")
    error_metrics = ("ece",)
    options: ClassVar[Sequence[str]] = ("min_score",)
    prediction_keys = ("words", "tags", "spans")

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.scheme = labels, Scheme(labels)
        self.file_scheme = self.scheme
        """That of the targets. Where a file has another scheme, its tags follow the model's."""

    def for_labels(self, labels: Collection[str]) -> Self:
        """A file's spans are scored as it gives them, even if the model's scheme joins some."""
        others = [label for label in labels if label not in self.labels]
        parts = Scheme([*self.labels, *others]).parts[len(self.labels) :]
        others = [
            tag for tag, part in zip(others, parts, strict=True) if self.scheme.can_mark(part)
        ]
        shared = [number for number, tag in enumerate(self.labels) if tag in labels]
        marks_ends = self.scheme.marks_ends
        if not others and marks_ends(shared) == marks_ends(range(len(self.labels))):
            return self
        task = copy.copy(self)
        task.labels = [*self.labels, *others]
        task.file_scheme = Scheme(task.labels)
        return task

    def model_tags(self, batch: Batch) -> Rows:
        """The targets in the model's scheme."""
        if self.file_scheme is self.scheme:
            return batch.targets
        spans, tags = self.file_scheme.spans, self.scheme.tags
        return [np.array(tags(spans(row.tolist()), len(row)), np.int64) for row in batch.targets]

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        return replace(batch, targets=self.model_tags(batch))

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        if recipe.long:
            raise InputError("--long does not apply to this job, which never cuts a row.")
        return WordEncoder(tokenizer) if isinstance(tokenizer, HubTokenizer) else SpellingEncoder()

    @property
    def memory(self) -> ScoringMemory:
        return ScoringMemory(scorer_bytes=self._scorer_bytes, decoded_bytes=self._decoded_bytes)

    def _scorer_bytes(self, lengths: np.ndarray) -> int:
        spans = _SCORED_SPAN_BYTES * int(lengths.max())
        return spans + review_bytes(int(lengths.sum()), len(self.labels))

    def _decoded_bytes(self, predictions: np.ndarray) -> int:
        spans = self.scheme.spans(self.guesses(predictions)[0].tolist()) if len(predictions) else ()
        return _WORD_BYTES * len(predictions) + _SPAN_BYTES * sum(1 for _ in spans)

    def guesses(self, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's tag, and its probability."""
        return predictions[:, 0].astype(np.int64), predictions[:, 1].astype(np.float64)

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        row = np.repeat(np.arange(len(batch.targets)), [len(tags) for tags in batch.targets])
        return Outcomes(row, np.concatenate(self.model_tags(batch)), *self.guesses(predictions))

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.guesses(predictions)[0], np.concatenate(self.model_tags(batch))

    def withheld(self, answer: Prediction, predictions: np.ndarray, min_score: float) -> Prediction:
        """An unsure word has no tag, and a span with such a word is left out."""
        if not answer.words:
            return answer
        guesses, probabilities = self.guesses(predictions)
        is_sure = probabilities >= min_score
        spans = zip(answer.spans or (), self.scheme.spans(guesses.tolist()), strict=True)
        tags = zip(answer.tags or (), is_sure, strict=True)
        return replace(
            answer,
            tags=[tag if sure else None for tag, sure in tags],
            spans=[span for span, (first, stop, _) in spans if is_sure[first:stop].all()],
        )

    def baseline(self, split: Split) -> dict[str, float | None]:
        """Every word gets the most common tag, which is usually O."""
        counts, scorer = np.zeros(len(self.labels)), TagScorer(self)
        for batch in split.in_order():
            counts += np.bincount(np.concatenate(self.model_tags(batch)), minlength=len(counts))
        prediction = np.array([[counts.argmax(), 1, entropy(counts / counts.sum())]])
        for batch in split.in_order():
            scorer.add(prediction.repeat(sum(map(len, batch.targets)), axis=0), batch)
        return {name: score for name, score in scorer.scores().items() if name != "ece"}

    def scorer(self) -> TagScorer:
        return TagScorer(self)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        text, words = example.row.text, example.row.words or []
        if not words:
            return Prediction(words=[], tags=[], spans=[])
        tags, probabilities = self.guesses(predictions)
        starts, ends = array("i"), array("i", [0])
        for word in words:
            starts.append(text.index(word, ends[-1]))
            ends.append(starts[-1] + len(word))
        spans = [
            {
                "label": label,
                "text": text[starts[first] : ends[stop]],
                "start": starts[first],
                "end": ends[stop],
                "score": float(probabilities[first:stop].mean()),
            }
            for first, stop, label in self.scheme.spans(tags.tolist())
        ]
        return Prediction(words=words, tags=[self.labels[tag] for tag in tags], spans=spans)


class Tag(Tagging):
    """Each tag is read at its word's first token. Long sentences go through windows."""

    options = ("class_weights", "label_smoothing", "weight", "calibrate", "min_score")

    def __init__(self, labels: Sequence[str], loss: CrossEntropy, windows: Windows) -> None:
        super().__init__(labels)
        self.loss, self._windows = loss, windows

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        tokenizer = context.tokenizer
        windows = Windows(tokenizer.max_length, len(tokenizer.before), len(tokenizer.after))
        return cls(context.labels, CrossEntropy.create(context), windows)

    @classmethod
    def suits(cls, model: BaseModel) -> bool:
        return not model.has_crf

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        batch = super().with_targets(batch, step)
        windows = [
            (row, ids, positions, batch.targets[row][words] if batch.targets else positions)
            for row in range(len(batch.ids))
            for ids, positions, words in self._windows.over(batch.ids[row], batch.positions[row])
        ]
        rows, ids, positions, targets = zip(*windows, strict=True)
        inputs = Batch(ids, positions=positions, targets=targets if batch.targets else ())
        return inputs.with_weights_of(batch, rows)

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        most = self._windows.max_length
        windows = np.where(lengths > most, lengths // max(most // 2, 1), 1)
        return np.repeat(lengths.clip(max=most), windows)

    def outputs_of_rows(self, rows: Batch, inputs: Batch) -> np.ndarray:
        return self.output_counts(rows)

    def choices(self, outputs: np.ndarray, batch: Batch) -> Choices:
        return outputs, np.concatenate(batch.targets)

    def prediction_targets(self, batch: Batch) -> Any:
        return np.concatenate(batch.targets, dtype=np.int64) if batch.targets else None

    def predict(self, outputs: Tensor, targets: Any) -> Tensor:
        """Three numbers a word, so that no batch's words × tags are ever held."""
        import torch

        log_probabilities = outputs.log_softmax(1)
        best, tags = log_probabilities.max(1)
        targets = tags if targets is None else targets
        losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
        return torch.stack([tags, best.exp(), losses], dim=1)


class CrfLoss(Loss):
    """The targets stay on the host, since the CRF lays them out by the outputs' time steps."""

    def __init__(self, crf: Any) -> None:
        self._crf = crf

    def targets(self, batch: Batch) -> Batch:
        return batch

    def terms(self, outputs: Any, targets: Batch) -> Tensor:
        return self._crf.summed_loss(outputs, targets.targets)


class CrfTag(Tagging):
    """For the BiLSTM-CRF, which scores whole sequences of tags."""

    def __init__(self, labels: Sequence[str]) -> None:
        from snugfit.models.recurrent.crf import Crf

        super().__init__(labels)
        self._crf = Crf(labels)
        self.loss = CrfLoss(self._crf)

    @classmethod
    def suits(cls, model: BaseModel) -> bool:
        return model.has_crf

    def prediction_targets(self, batch: Batch) -> Any:
        return batch

    def predict(self, outputs: Any, targets: Any) -> Tensor:
        return self._crf.predict(outputs, targets.targets)


class TagScorer(Scorer):
    def __init__(self, task: Tagging) -> None:
        self._task, self._scheme = task, task.file_scheme
        self._words = self._right_words = 0
        self._spans: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._loss, self._ece = 0.0, CalibrationError()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        guesses, probabilities = self._task.guesses(predictions)
        self._loss += float(predictions[:, 2].sum(dtype=np.float64))
        ends = np.cumsum([len(row) for row in batch.targets])
        for row, targets in zip(np.split(guesses, ends[:-1]), batch.targets, strict=True):
            true, guessed = (set(self._scheme.spans(tags.tolist())) for tags in (targets, row))
            for column, spans in enumerate((true, guessed, true & guessed)):
                for *_, label in spans:
                    self._spans[label][column] += 1
        self._words += len(guesses)
        is_right = guesses == np.concatenate(self._task.model_tags(batch))
        self._right_words += int(is_right.sum())
        self._ece.add(probabilities, is_right)

    def scores(self) -> dict[str, float | None]:
        true, guessed, right = (sum(counts[n] for counts in self._spans.values()) for n in range(3))
        return {
            "loss": self._loss / self._words,
            "accuracy": self._right_words / self._words,
            "span_f1": 2 * right / max(true + guessed, 1),
            "span_precision": right / max(guessed, 1),
            "span_recall": right / max(true, 1),
            "ece": self._ece.value(),
        }

    def label_counts(self) -> LabelCounts:
        """Of whole spans, by their type."""
        return dict(sorted(self._spans.items()))
