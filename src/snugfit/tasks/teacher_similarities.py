"""An embedding model learns how alike its teacher finds texts. Their widths may differ."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch, keys_of
from snugfit.engine.tensors import to_device
from snugfit.tasks.contrastive import InBatchNegatives, Texts, chunks, cosent
from snugfit.tasks.regress import Correlation
from snugfit.tasks.similarity import Similarity
from snugfit.tasks.task import Scorer

# Not infinity, since a target of 0 times its log-probability must be 0.
_NO_CANDIDATE = -1e9
_TEXTS_SCORED_TOGETHER = 64


@dataclass(frozen=True)
class TeacherSimilarities(InBatchNegatives):
    """Each text picks among the batch's other texts. The teacher's softmax over them is its target.

    `extras["teacher"]` holds the teacher's vector for each text.
    """

    teacher: Similarity
    label_share: float
    """Of the target of a text that has `known` positives in the batch. It also weighs CoSENT."""
    has_scores: bool

    def count(self, batch: Batch) -> float:
        return len(batch.ids)

    def device_bytes(self, rows: int) -> int:
        # The teacher's vectors, and as many copies of its scores as of the student's.
        teacher = InBatchNegatives(self.teacher, self.known).device_bytes(rows)
        return super().device_bytes(rows) + teacher

    @staticmethod
    def _indices(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(texts.keys)), np.arange(len(texts.keys))

    def _by_chunk(
        self, queries: torch.Tensor, documents: torch.Tensor, batch: Batch
    ) -> Iterator[torch.Tensor]:
        texts, device = Texts.of(batch), queries.device
        theirs = to_device(device, np.stack(batch.extras["teacher"]), torch.float32)
        keys, theirs = texts.keys, self.teacher.prepared(theirs)
        for span in chunks(len(keys), len(keys) * self._floats_a_score):
            same = keys[span, None] == keys
            positives = to_device(device, self.known.among(keys[span], keys) & ~same, torch.bool)
            hidden, counts = to_device(device, same, torch.bool), positives.sum(1, keepdim=True)
            targets = _logits(self.teacher, theirs[span], theirs, hidden).softmax(1)
            targets = targets.lerp(positives / counts.clamp(min=1), self.label_share * (counts > 0))
            logits = _logits(self.similarity, queries[span], documents, hidden)
            yield _divergences(logits, targets.to(logits.dtype))
        if self.has_scores and (scored := [n for n in texts.at(1) if len(batch.targets[n])]):
            anchors = texts.at(0)[np.isin(texts.rows[texts.at(0)], texts.rows[scored])]
            first, second = (queries[to_device(device, np.array(n))] for n in (anchors, scored))
            similarities = self.similarity.scale * self.similarity.of_pairs(first, second)
            scores = np.concatenate([batch.targets[n] for n in scored])
            # It is one term for the batch, and every term is divided by the number of texts.
            yield (self.label_share * len(keys) * cosent(similarities, scores))[None]


def _logits(
    similarity: Similarity, queries: torch.Tensor, documents: torch.Tensor, hidden: torch.Tensor
) -> torch.Tensor:
    scores = similarity.scale * similarity.matrix(queries, documents)
    return scores.masked_fill(hidden, _NO_CANDIDATE)


def _divergences(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.kl_div(logits.log_softmax(1), targets, reduction="none").sum(1)


class SimilarityAgreement(Scorer):
    """Compares each text with its neighbours in the file, since all pairs would be too many."""

    def __init__(self, student: Similarity, teacher: Similarity) -> None:
        self._student, self._teacher = student, teacher
        self._summed_loss, self._texts = 0.0, 0
        self._correlation = Correlation()

    def add(self, predictions: np.ndarray, batch: Batch) -> None:
        theirs, keys = np.concatenate(batch.extras["teacher"]), keys_of(batch.sequences().ids)
        ours = predictions[:, : self._student.settings.truncate_dim]
        for start in range(0, len(keys), _TEXTS_SCORED_TOGETHER):
            part = slice(start, start + _TEXTS_SCORED_TOGETHER)
            same = torch.from_numpy(keys[part, None] == keys[part])
            logits = []
            for similarity, vectors in ((self._student, ours), (self._teacher, theirs)):
                prepared = similarity.prepared(torch.from_numpy(vectors[part]))
                logits.append(_logits(similarity, prepared, prepared, same))
            self._summed_loss += float(_divergences(logits[0], logits[1].softmax(1)).sum())
            self._texts += len(same)
            self._correlation.add(torch.stack(logits, dim=2)[~same].numpy())

    def scores(self) -> dict[str, float | None]:
        return {"loss": self._summed_loss / self._texts, "agreement": self._correlation.pearson()}
