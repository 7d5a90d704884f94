"""A tag for every word, read at its first token. Long sentences go through windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.results import Prediction
from snugfit.tasks.crossentropy import CrossEntropy, log_shares
from snugfit.tasks.spans import Scheme
from snugfit.tasks.task import Spell, TokenTask, sent_back


@dataclass(frozen=True)
class Windows:
    max_length: int
    before: int
    """With `after`, how many special tokens stand at a row's ends. Each window has them too."""
    after: int

    def over(
        self, ids: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        """Each window's ids, its places, and which words those are. Every word is in just one.

        Windows overlap, so that a word has some of its context to either side.
        """
        room, end = self.max_length - self.before - self.after, len(ids) - self.after
        if len(ids) <= self.max_length:
            yield ids, places, slice(None)
            return
        margin, done = room // 8, 0
        while done < len(places):
            start = places[np.searchsorted(places, places[done] - margin)]
            stop = min(start + room, end)
            until = int(np.searchsorted(places, stop if stop == end else stop - margin))
            own = np.concatenate([ids[: self.before], ids[start:stop], ids[end:]])
            yield own, places[done:until] - start + self.before, slice(done, until)
            done = until


class Tag(TokenTask):
    metrics = ("span_f1", "span_precision", "span_recall", "accuracy", "loss")
    answer_keys = ("words", "tags", "spans")

    def __init__(self, labels: Sequence[str], loss: CrossEntropy, windows: Windows) -> None:
        self.labels, self._loss, self._windows = labels, loss, windows
        self._scheme = Scheme(labels)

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

    def scorer(self) -> "TagScorer":
        return TagScorer(self._scheme)

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        text, words = example.row.text, example.row.words or []
        if not words:
            return Prediction(words=[], tags=[], spans=[])
        tags, shares = readings.argmax(1).tolist(), np.exp(log_shares(readings).max(1))
        starts, ends = [], [0]
        for word in words:
            starts.append(text.index(word, ends[-1]))
            ends.append(starts[-1] + len(word))
        spans = [
            {"label": label, "text": text[starts[first] : ends[stop]]}
            | {"start": starts[first], "end": ends[stop], "score": float(shares[first:stop].mean())}
            for first, stop, label in self._scheme.spans(tags)
        ]
        return Prediction(words=words, tags=[self.labels[tag] for tag in tags], spans=spans)


class TagScorer:
    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._words = self._right_words = self._true = self._guessed = self._right = 0
        self._loss = 0.0

    def add(self, readings: np.ndarray, batch: Batch) -> None:
        targets = np.concatenate(batch.targets)
        losses = -log_shares(readings)[np.arange(len(targets)), targets]
        self.add_guesses(readings.argmax(1), float(losses.sum()), batch)

    def add_guesses(self, guesses: np.ndarray, loss: float, batch: Batch) -> None:
        self._loss += loss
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
