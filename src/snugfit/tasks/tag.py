"""A tag for every word."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.data.encoders.windows import Windows
from snugfit.data.spans import Scheme
from snugfit.results import Prediction
from snugfit.tasks.crossentropy import CrossEntropy, log_shares
from snugfit.tasks.review import Verdicts
from snugfit.tasks.task import Spell, TokenTask, sent_back


class Tagging(TokenTask):
    """What all taggers share: spans, answers and scores."""

    metrics = ("span_f1", "span_precision", "span_recall", "accuracy", "loss")
    answer_keys = ("words", "tags", "spans")

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.scheme = labels, Scheme(labels)

    @abstractmethod
    def guesses(self, readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's tag, and its probability."""

    @abstractmethod
    def summed_loss(self, readings: np.ndarray, batch: Batch) -> float: ...

    def verdicts(self, readings: np.ndarray, batch: Batch) -> Verdicts:
        row = np.repeat(np.arange(len(batch.targets)), [len(tags) for tags in batch.targets])
        return Verdicts(row, np.concatenate(batch.targets), *self.guesses(readings))

    def scorer(self) -> "TagScorer":
        return TagScorer(self)

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        text, words = example.row.text, example.row.words or []
        if not words:
            return Prediction(words=[], tags=[], spans=[])
        tags, shares = self.guesses(readings)
        starts, ends = [], [0]
        for word in words:
            starts.append(text.index(word, ends[-1]))
            ends.append(starts[-1] + len(word))
        spans = [
            {"label": label, "text": text[starts[first] : ends[stop]]}
            | {"start": starts[first], "end": ends[stop], "score": float(shares[first:stop].mean())}
            for first, stop, label in self.scheme.spans(tags.tolist())
        ]
        return Prediction(words=words, tags=[self.labels[tag] for tag in tags], spans=spans)


class Tag(Tagging):
    """Each tag is read at its word's first token. Long sentences go through windows."""

    def __init__(self, labels: Sequence[str], loss: CrossEntropy, windows: Windows) -> None:
        super().__init__(labels)
        self._loss, self._windows = loss, windows

    def pose(self, batch: Batch, step: int | None) -> Batch:
        windows = [
            (ids, places, batch.targets[row][words] if batch.targets else places)
            for row in range(len(batch.ids))
            for ids, places, words in self._windows.over(batch.ids[row], batch.places[row])
        ]
        ids, places, targets = zip(*windows, strict=True)
        return Batch(ids, places=places, targets=targets if batch.targets else ())

    def posed_lengths(self, lengths: np.ndarray) -> np.ndarray:
        most = self._windows.max_length
        windows = np.where(lengths > most, lengths // max(most // 2, 1), 1)
        return np.repeat(lengths.clip(max=most), windows)

    def count(self, batch: Batch) -> float:
        return self._loss.count(batch)

    def backward(self, outputs: torch.Tensor, batch: Batch, scale: float) -> torch.Tensor:
        return sent_back(self._loss.summed(outputs, batch), scale)

    def guesses(self, readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return readings.argmax(1), np.exp(log_shares(readings).max(1))

    def summed_loss(self, readings: np.ndarray, batch: Batch) -> float:
        targets = np.concatenate(batch.targets)
        return -float(log_shares(readings)[np.arange(len(targets)), targets].sum())


class TagScorer:
    def __init__(self, task: Tagging) -> None:
        self._task, self._scheme = task, task.scheme
        self._words = self._right_words = self._true = self._guessed = self._right = 0
        self._loss = 0.0

    def add(self, readings: np.ndarray, batch: Batch) -> None:
        guesses, _ = self._task.guesses(readings)
        self._loss += self._task.summed_loss(readings, batch)
        ends = np.cumsum([len(row) for row in batch.targets])
        for own, targets in zip(np.split(guesses, ends[:-1]), batch.targets, strict=True):
            true, guessed = (set(self._scheme.spans(tags.tolist())) for tags in (targets, own))
            self._true, self._guessed = self._true + len(true), self._guessed + len(guessed)
            self._right += len(true & guessed)
            self._words += len(targets)
            self._right_words += int((own == targets).sum())

    def scores(self) -> dict[str, float | None]:
        return {
            "loss": self._loss / self._words,
            "accuracy": self._right_words / self._words,
            "span_f1": 2 * self._right / max(self._true + self._guessed, 1),
            "span_precision": self._right / max(self._guessed, 1),
            "span_recall": self._right / max(self._true, 1),
        }
