"""One label a row."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batches import Batch
from snugfit.results import Prediction

# ROC AUC needs every score at once. Past this many it is left out, to keep memory flat.
_MOST_SCORES = 4_000_000


class Classify:
    name = "classify"
    metrics: Sequence[str] = ("macro_f1", "accuracy", "micro_f1", "mcc", "roc_auc", "loss")

    def __init__(self, labels: list[str]) -> None:
        self.labels = labels

    def count(self, batch: Batch) -> float:
        return len(batch.ids)

    def summed_loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        targets = torch.tensor(batch.targets, dtype=torch.int64, device=outputs.device)
        return F.cross_entropy(outputs, targets, reduction="sum")

    def scorer(self) -> "ClassScorer":
        return ClassScorer(len(self.labels))

    def decode(self, output: np.ndarray) -> Prediction:
        shares = np.exp(_log_shares(output)).tolist()
        best = int(output.argmax())
        scores = dict(zip(self.labels, shares, strict=True))
        return Prediction(label=self.labels[best], score=shares[best], scores=scores)


def _log_shares(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class ClassScorer:
    """Running counts, which give scikit-learn's scores without holding the rows."""

    def __init__(self, labels: int) -> None:
        self._true, self._guessed, self._right = np.zeros((3, labels))
        self._loss = 0.0
        self._ranked: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, outputs: np.ndarray, targets: np.ndarray) -> None:
        log_shares, guesses = _log_shares(outputs), outputs.argmax(1)
        self._loss -= log_shares[np.arange(len(targets)), targets].sum()
        np.add.at(self._true, targets, 1)
        np.add.at(self._guessed, guesses, 1)
        np.add.at(self._right, targets[guesses == targets], 1)
        self._ranked.append((log_shares.astype(np.float32), targets.astype(np.int32)))
        if self._true.sum() * len(self._true) > _MOST_SCORES:
            self._ranked.clear()

    def scores(self) -> dict[str, float | None]:
        true, guessed, right = self._true, self._guessed, self._right
        rows, seen = true.sum(), true + guessed > 0
        spread = np.sqrt((rows**2 - guessed @ guessed) * (rows**2 - true @ true))
        return {
            "loss": float(self._loss / rows),
            "accuracy": float(right.sum() / rows),
            "macro_f1": float((2 * right[seen] / (true + guessed)[seen]).mean()),
            "micro_f1": float(right.sum() / rows),
            "mcc": float((right.sum() * rows - true @ guessed) / spread) if spread else 0.0,
            "roc_auc": self._roc_auc(),
        }

    def _roc_auc(self) -> float | None:
        """The mean of each label's against the rest."""
        present = np.flatnonzero(self._true)
        if not self._ranked or len(present) < 2:
            return None
        targets = np.concatenate([targets for _, targets in self._ranked])
        areas = []
        for label in present:
            scores = np.concatenate([shares[:, label] for shares, _ in self._ranked])
            own, others = scores[targets == label], np.sort(scores[targets != label])
            below = sum(np.searchsorted(others, own, side).sum() for side in ("left", "right"))
            areas.append(below / 2 / len(own) / len(others))
        return float(np.mean(areas))
