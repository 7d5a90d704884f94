"""Extractive question answering: where in a context the answer starts and ends."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch, Rows, texts_of_field
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.questions import ContextWindows, QuestionEncoder
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.schema import QUESTIONS
from snugfit.data.splits import Split
from snugfit.errors import InputError
from snugfit.models.head import SPANS
from snugfit.records.results import Prediction
from snugfit.tasks.loss import Loss
from snugfit.tasks.review import Outcomes, as_texts
from snugfit.tasks.scoring_memory import ScoringMemory
from snugfit.tasks.task import Decode, Scorer, Task, TaskContext
from snugfit.tasks.text_scores import answer_f1, answer_words

if TYPE_CHECKING:
    from torch import Tensor

    from snugfit.models.spec import BaseModel

_WINDOW_LENGTH, _ANSWER_LENGTH = 384, 30
# A stored number holds about one word of an answer, which becomes a string in a list and a Counter.
_WORD_BYTES = 128
# A window's predictions. The first two count the tokens of the whole context.
_FIRST, _LAST, _LOGITS, _NO_ANSWER_LOGITS, _NORMALISER, _LOSS = range(6)
_USAGE = """\
import snugfit

# The model itself also loads with transformers' AutoModelForQuestionAnswering.
model = snugfit.load("path/to/this/folder")
model.predict([{{"question": "some question", "context": "some text"}}])"""


class _Spans(NamedTuple):
    ends: Any
    """[windows, 2]: the answer's first and last token."""
    places: Any
    """Of each token, among windows that are padded to `width`."""
    width: int

    def by_window(self, outputs: Tensor) -> Tensor:
        """[tokens, 2] to [windows, width, 2]. Unlike the stock model's, padding is never chosen."""
        padded = outputs.new_full((len(self.ends) * self.width, 2), -math.inf)
        return padded.index_copy(0, self.places, outputs).view(-1, self.width, 2)

    def losses(self, by_window: Tensor) -> Tensor:
        return -by_window.log_softmax(1).gather(1, self.ends[:, None]).mean((1, 2))


class SpanLoss(Loss):
    def row_counts(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch.ids))

    def targets(self, batch: Batch) -> _Spans:
        width = int(batch.lengths.max())
        places = np.flatnonzero(np.arange(width) < batch.lengths[:, None])
        return _Spans(super().targets(batch).reshape(-1, 2), places, width)

    def terms(self, outputs: Tensor, targets: _Spans) -> Tensor:
        return targets.losses(targets.by_window(outputs))


@dataclass
class QuestionAnswering(Task):
    """A long context is read in windows. One that lacks the answer points at its first token."""

    name = kind = "qa"
    schema, head, cuts_rows, labels = QUESTIONS, SPANS, False, ()
    loss = SpanLoss()
    options = ("max_answer_length", "allow_no_answer", "weight", "min_score")
    metrics, prediction_keys = ("f1", "exact_match", "loss"), ("answer", "start", "end", "score")
    title, pipeline, usage = "question-answering model", "question-answering", _USAGE

    windows: ContextWindows
    max_answer_length: int
    allow_no_answer: bool

    @classmethod
    def create(cls, context: TaskContext) -> Self:
        recipe, windows = context.recipe, ContextWindows(context.tokenizer.max_length)
        return cls(
            windows, recipe.max_answer_length or _ANSWER_LENGTH, bool(recipe.allow_no_answer)
        )

    @classmethod
    def recipe_for_rows(cls, recipe: Recipe, train: Split) -> Recipe:
        shortest, longest = train.store.field_ranges["answer_length"]
        if not longest:
            raise InputError("No question has an answer. Is --label the right column?")
        return replace(
            recipe,
            max_answer_length=recipe.max_answer_length or max(longest, _ANSWER_LENGTH),
            allow_no_answer=not shortest
            if recipe.allow_no_answer is None
            else recipe.allow_no_answer,
        )

    @classmethod
    def default_max_length(cls, model_default: int, *, has_answers: bool) -> int:
        return min(model_default, _WINDOW_LENGTH)

    @classmethod
    def encoder(
        cls, tokenizer: Tokenizer, model: BaseModel, recipe: Recipe, *, has_answers: bool
    ) -> Encoder:
        if recipe.long:
            raise InputError("--long does not apply to this job, which never cuts a context.")
        assert isinstance(tokenizer, HubTokenizer)
        return QuestionEncoder(tokenizer)

    def _windows_of(self, batch: Batch, row: int) -> list[range]:
        start, stop = batch.extras["context"][row].tolist()
        return self.windows.over(stop - start, len(batch.ids[row]) - (stop - start))

    def with_targets(self, batch: Batch, step: int | None) -> Batch:
        ids, type_ids, targets, contexts, rows = [], [], [], [], []
        for row, whole in enumerate(batch.ids):
            start, stop = batch.extras["context"][row].tolist()
            (first,), (length,) = (batch.extras[f"answer_{f}"][row] for f in ("start", "length"))
            span = np.array([first, first + length - 1])
            for window in self._windows_of(batch, row):
                taken = np.r_[:start, start + window.start : start + window.stop, stop : len(whole)]
                ids.append(whole[taken])
                rows.append(row)
                type_ids += [batch.type_ids[row][taken]] if batch.type_ids else []
                holds_answer = length and all(int(token) in window for token in span)
                targets.append(span - window.start + start if holds_answer else 0 * span)
                contexts.append(np.array([start, len(window), window.start]))
        positions = [np.arange(len(window)) for window in ids]
        windows = Batch(ids, type_ids, positions, targets, {"context": contexts})
        return windows.with_weights_of(batch, rows)

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        most = self.windows.max_length
        return np.repeat(lengths.clip(max=most), np.where(lengths > most, 2 * lengths // most, 1))

    def output_counts(self, batch: Batch) -> np.ndarray:
        return np.ones(len(batch.ids), dtype=np.int64)

    def outputs_of_rows(self, rows: Batch, inputs: Batch | None = None) -> np.ndarray:
        return np.array([len(self._windows_of(rows, row)) for row in range(len(rows.ids))])

    def dummy_batch(self, rows: Rows) -> Batch:
        positions = [np.arange(len(row)) for row in rows]
        contexts = [np.array([0, len(row), 0]) for row in rows]
        return Batch(
            rows, (), positions, [np.zeros(2, np.int64)] * len(rows), {"context": contexts}
        )

    def prediction_targets(self, batch: Batch) -> Any:
        return self.loss.targets(batch), np.stack(batch.extras["context"], dtype=np.int64)

    def predict(self, outputs: Tensor, targets: Any) -> Tensor:
        import torch
        import torch.nn.functional as F

        (spans, contexts), longest = targets, self.max_answer_length
        logits, (start, size, offset) = spans.by_window(outputs), contexts[..., None].unbind(1)
        tokens = torch.arange(logits.shape[1], device=logits.device)
        # Finite, so that even an empty context has a result.
        lowest, outside = (
            torch.finfo(logits.dtype).min / 4,
            (tokens < start) | (tokens >= start + size),
        )
        starts, ends = logits.masked_fill(outside[..., None], lowest).unbind(2)
        longest = min(longest, len(tokens))
        following = F.pad(ends, (0, longest - 1), value=lowest).unfold(1, longest, 1)
        best_ends, further = following.max(2)
        best, first = (starts + best_ends).max(1, keepdim=True)
        span = torch.cat([first, first + further.gather(1, first)], dim=1) - start + offset
        others = [logits[:, 0].sum(1), logits.logsumexp(1).sum(1), spans.losses(logits)]
        return torch.cat([span.to(logits.dtype), best, torch.stack(others, dim=1)], dim=1)

    def answer(self, windows: np.ndarray, context: str, offsets: np.ndarray) -> Prediction:
        """The span with the highest logits in any window, as in BERT's own SQuAD script."""
        best, unsure = (
            windows[windows[:, _LOGITS].argmax()],
            windows[windows[:, _NO_ANSWER_LOGITS].argmin()],
        )
        if not len(offsets) or (self.allow_no_answer and unsure[_NO_ANSWER_LOGITS] > best[_LOGITS]):
            return Prediction(
                answer="", score=math.exp(unsure[_NO_ANSWER_LOGITS] - unsure[_NORMALISER])
            )
        start, end = int(offsets[2 * int(best[_FIRST])]), int(offsets[2 * int(best[_LAST]) + 1])
        # Some tokenizers count the space before a word as part of it.
        start = end - len(context[start:end].lstrip())
        score = math.exp(best[_LOGITS] - best[_NORMALISER])
        return Prediction(answer=context[start:end], start=start, end=end, score=score)

    def decode(self, predictions: np.ndarray, example: Example, decode: Decode) -> Prediction:
        return self.answer(predictions, example.row.pair or "", np.array(example.fields["offsets"]))

    def answers(
        self, predictions: np.ndarray, batch: Batch
    ) -> Iterator[tuple[Prediction, list[str]]]:
        """Each stored question's answer, and its true ones."""
        ends = self.outputs_of_rows(batch).cumsum()
        for row, windows in enumerate(np.split(predictions, ends[:-1])):
            context, *truths = json.loads(*texts_of_field(batch.extras["texts"][row]))
            yield self.answer(windows, context, batch.extras["offsets"][row]), truths

    def metric_arguments(
        self, predictions: np.ndarray, batch: Batch
    ) -> tuple[np.ndarray, np.ndarray]:
        outcomes = self.outcomes(predictions, batch)
        return outcomes.guess, outcomes.true

    def outcomes(self, predictions: np.ndarray, batch: Batch) -> Outcomes:
        """An answer that matches a true one is its own truth. Any other has the first."""
        found, truths = zip(*self.answers(predictions, batch), strict=True)
        guesses = [prediction.answer or "" for prediction in found]
        true = (
            guess if answer_words(guess) in map(answer_words, answers) else next(iter(answers), "")
            for guess, answers in zip(guesses, truths, strict=True)
        )
        scores = np.array([prediction.score for prediction in found])
        return Outcomes(np.arange(len(found)), as_texts(true), as_texts(guesses), scores)

    def withheld(self, answer: Prediction, predictions: np.ndarray, min_score: float) -> Prediction:
        return Prediction(score=answer.score) if (answer.score or 0) < min_score else answer

    def baseline(self, split: Split) -> dict[str, float | None]:
        """It never finds an answer."""
        fields = (field for batch in split.in_order() for field in batch.extras["texts"])
        answers = (json.loads(*texts_of_field(field))[1:] for field in fields)
        share = sum(not any(map(answer_words, truths)) for truths in answers) / len(split)
        return {"exact_match": share, "f1": share}

    def scorer(self) -> AnswerScorer:
        return AnswerScorer(self)

    @property
    def memory(self) -> ScoringMemory:
        return ScoringMemory(text_bytes=lambda sizes: _WORD_BYTES * int(sizes.max()))


class AnswerScorer(Scorer):
    """SQuAD's scores, between 0 and 1. A question scores by the closest of its answers."""

    def __init__(self, task: QuestionAnswering) -> None:
        self._task, self._questions, self._windows = task, 0, 0
        self._loss = self._exact = self._f1 = 0.0

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        self._questions += len(batch.ids)
        self._windows += len(predictions)
        self._loss += float(predictions[:, _LOSS].sum(dtype=np.float64))
        for found, answers in self._task.answers(predictions, batch):
            guess, truths = (
                answer_words(found.answer or ""),
                [*filter(None, map(answer_words, answers))] or [[]],
            )
            self._exact += guess in truths
            self._f1 += max(answer_f1(guess, truth) for truth in truths)

    def scores(self) -> dict[str, float | None]:
        return {
            "loss": self._loss / self._windows,
            "exact_match": self._exact / self._questions,
            "f1": self._f1 / self._questions,
        }
