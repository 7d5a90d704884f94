"""How two vectors are compared, as a sentence-transformers model's `similarity_fn_name` says."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.models.sentences import SentenceSettings

_NORM_OF_DISTANCE = {"euclidean": 2.0, "manhattan": 1.0}


@dataclass(frozen=True)
class Similarity:
    """A distance is negated, so that a higher value always means more alike."""

    settings: SentenceSettings

    @property
    def is_distance(self) -> bool:
        return self.settings.similarity in _NORM_OF_DISTANCE

    @property
    def scale(self) -> float:
        """What a loss multiplies by. Values within ±2 would make too flat a softmax."""
        name, normalize = self.settings.similarity, self.settings.normalize
        return 20.0 if name == "cosine" or (normalize and name != "manhattan") else 1.0

    def prepared(self, vectors: torch.Tensor) -> torch.Tensor:
        """As `matrix` and `of_pairs` take them."""
        return F.normalize(vectors) if self.settings.similarity == "cosine" else vectors

    def of_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Prepared, and cut to the model's `truncate_dim`, as `predict` gives them."""
        cut = predictions[:, : self.settings.truncate_dim]
        return self.prepared(torch.from_numpy(cut)).numpy()

    def matrix(self, queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
        """[queries, documents]."""
        if norm := _NORM_OF_DISTANCE.get(self.settings.similarity):
            # With a matrix product, the distance between close vectors would be lost in rounding.
            return -torch.cdist(queries, documents, norm, "donot_use_mm_for_euclid_dist")
        return queries @ documents.T

    def of_pairs(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        if norm := _NORM_OF_DISTANCE.get(self.settings.similarity):
            return -torch.linalg.vector_norm(first - second, norm, dim=1)
        return (first * second).sum(1)
