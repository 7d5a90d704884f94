"""A tag for every word."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.data.encoders.windows import Windows
from snugfit.data.spans import Scheme
from snugfit.results import Prediction
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.tasks.review import Verdicts, review_bytes
from snugfit.tasks.task import Spell, TokenTask, joined, sent_back

# As Python objects: a span that is scored, a word of an answer, and a span of an answer.
_SCORED_SPAN_BYTES, _WORD_BYTES, _SPAN_BYTES = 400, 80, 440


class Tagging(TokenTask):
    """What all taggers share: spans, answers and scores.

    A word's readings are its tag, that tag's probability, and its share of the loss.
    """

    metrics = ("span_f1", "span_precision", "span_recall", "accuracy", "loss")
    answer_keys = ("words", "tags", "spans")

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.scheme = labels, Scheme(labels)

    def scoring_bytes(self, lengths: np.ndarray) -> int:
        spans = _SCORED_SPAN_BYTES * int(lengths.max())
        review = review_bytes(int(lengths.sum()), len(self.labels))
        return super().scoring_bytes(lengths) + spans + review

    def answer_bytes(self, readings: np.ndarray) -> int:
        spans = self.scheme.spans(self.guesses(readings)[0].tolist()) if len(readings) else ()
        return _WORD_BYTES * len(readings) + _SPAN_BYTES * sum(1 for _ in spans)

    def guesses(self, readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each word's tag, and its probability."""
        return readings[:, 0].astype(np.int64), readings[:, 1]

    def summed_loss(self, readings: np.ndarray, batch: Batch) -> float:
        return float(readings[:, 2].sum(dtype=np.float64))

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
                "score": float(shares[first:stop].mean()),
            }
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

    def read(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Three numbers a word, so that no batch's words × tags are ever held."""
        log_probabilities = outputs.log_softmax(1)
        best, tags = log_probabilities.max(1)
        targets = joined(batch.targets, outputs.device) if batch.targets else tags
        losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
        return torch.stack([tags, best.exp(), losses], dim=1)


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
