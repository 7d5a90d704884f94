"""Language models: guessing the next token, or tokens that were masked."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from snugfit.data.batches import Batch
from snugfit.data.encoders.encoder import Example
from snugfit.models.vocabulary import Deferred, readings_of
from snugfit.results import Prediction
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.tasks.task import Spell, TokenTask, joined, sent_back


@dataclass
class LanguageModel(TokenTask):
    metrics = ("perplexity", "accuracy", "loss")

    smoothing: float

    def backward(
        self, outputs: Deferred | torch.Tensor, batch: Batch, scale: float
    ) -> torch.Tensor:
        if isinstance(outputs, Deferred):
            return outputs.backward(joined(batch.targets, outputs.device), self.smoothing, scale)
        return sent_back(CrossEntropy(smoothing=self.smoothing).summed(outputs, batch), scale)

    def read(self, outputs: Deferred | torch.Tensor, batch: Batch) -> torch.Tensor:
        targets = joined(batch.targets, outputs.device)
        if isinstance(outputs, Deferred):
            return outputs.read(targets)
        return readings_of(outputs.log_softmax(1), targets)

    def scorer(self) -> "TokenScorer":
        return TokenScorer()


@dataclass
class Causal(LanguageModel):
    answer_keys = ("completion",)

    answers_only: bool

    def pose(self, batch: Batch, step: int | None) -> Batch:
        guessed = batch.places if self.answers_only else [np.arange(1, n) for n in batch.lengths]
        targets = [ids[own] for ids, own in zip(batch.ids, guessed, strict=True)]
        return replace(batch, places=[own - 1 for own in guessed], targets=targets)

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        """`readings` are the ids that the model wrote."""
        # A token's spelling may depend on what comes before it.
        lead = example.ids[-8:]
        completion = spell([*lead, *readings.tolist()])[len(spell(lead)) :]
        answers = self.answers_only or example.row.messages
        return Prediction(completion=completion.removeprefix(" ") if answers else completion)


@dataclass
class Masked(LanguageModel):
    answer_keys = ("completion", "words", "score")

    rate: float
    seed: int
    mask_id: int
    special_ids: np.ndarray
    vocabulary: int

    def pose(self, batch: Batch, step: int | None) -> Batch:
        ids, places = zip(*(self._masked(row, step) for row in batch.ids), strict=True)
        targets = [row[own] for row, own in zip(batch.ids, places, strict=True)]
        return Batch(ids, places=places, targets=targets)

    def _masked(self, ids: np.ndarray, step: int | None) -> tuple[np.ndarray, np.ndarray]:
        """BERT's rule. The draw follows from the row itself, wherever it stands."""
        turn = [] if step is None else [self.seed, 3, step]
        random = np.random.default_rng([zlib.crc32(ids.astype(np.int32).tobytes()), *turn])
        chosen = (random.random(len(ids)) < self.rate) & ~np.isin(ids, self.special_ids)
        places = np.flatnonzero(chosen)
        fates, others = (
            random.random(len(places)),
            random.integers(self.vocabulary, size=len(places)),
        )
        masked = ids.copy()
        masked[places] = np.select([fates < 0.8, fates < 0.9], [self.mask_id, others], ids[places])
        return masked, places

    def ask(self, batch: Batch) -> Batch:
        places = [np.flatnonzero(ids == self.mask_id) for ids in batch.ids]
        return replace(batch, places=places, targets=[np.zeros_like(own) for own in places])

    def decode(self, readings: np.ndarray, example: Example, spell: Spell) -> Prediction:
        """The likeliest token for each mask in the text."""
        if not len(readings):
            return Prediction(completion=example.row.text, words=[])
        ids, guesses = np.array(example.ids), readings[:, 2].astype(np.int64)
        ids[ids == self.mask_id] = guesses
        return Prediction(
            completion=spell(ids.tolist()),
            words=[spell([guess]).strip() for guess in guesses.tolist()],
            score=math.exp(readings[:, 3].sum()),
        )


class TokenScorer:
    def __init__(self) -> None:
        self._tokens, self._sums = 0, np.zeros(2)

    def add(self, readings: np.ndarray, batch: Batch) -> None:
        if len(readings):
            self._tokens += len(readings)
            self._sums += readings[:, :2].sum(0, dtype=np.float64)

    def scores(self) -> dict[str, float | None]:
        if not self._tokens:
            return dict.fromkeys(("loss", "perplexity", "accuracy"))
        loss, accuracy = (self._sums / self._tokens).tolist()
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "accuracy": accuracy}
