"""What the recurrent networks share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.engine.profile import RowLayout
from snugfit.engine.slices import TrainedWeight
from snugfit.models.network import Network, freeze
from snugfit.models.recurrent.cells import Lstm
from snugfit.models.recurrent.config import Config, save_model
from snugfit.models.saver import Saver
from snugfit.models.spec import TrainingSetup
from snugfit.models.weights import NetworkWeights


class RecurrentWeights(NetworkWeights):
    other_bytes = 0
    """What the network holds outside its module, such as frozen embeddings."""

    def nbytes(self) -> int:
        lstms = [layer for layer in self._module.modules() if isinstance(layer, Lstm)]
        packed, flat = [lstm.prepacked_bytes for lstm in lstms], [lstm.flat_bytes for lstm in lstms]
        # One more copy of a layer exists while oneDNN packs it, or cuDNN computes its gradient.
        temporary = max(packed, default=0) // 2 + max(flat, default=0)
        return super().nbytes() + sum(packed) + sum(flat) + temporary + self.other_bytes


class RecurrentSaver(Saver):
    def __init__(self, model: Any, config: Config, weights: RecurrentWeights) -> None:
        self._model, self._config, self._weights = model, config, weights

    def save(self, folder: Path) -> None:
        tensors, parameters = self._model.state_dict(), dict(self._model.named_parameters())
        # A head that is tied to the embeddings is listed under their name only.
        if "head.weight" not in parameters:
            tensors.pop("head.weight", None)
        save_model(folder, self._config, tensors)

    def saved_bytes(self, *, merged: bool = False) -> int:
        return self._weights.nbytes()


class RecurrentNetwork(Network):
    weights: RecurrentWeights
    # A recurrence reads its weights again for every time step, so small micro-batches are slow.
    layout = RowLayout(padded=False, overhead_factor=8, size_factor=4)

    def __init__(
        self, model: torch.nn.Module, config: Config, training: TrainingSetup | None
    ) -> None:
        """`model` must have `body.embedding`, `body.layers` and `head`."""
        self.module: Any = model.eval()
        self.config, self.device = config, next(model.parameters()).device
        self.weights = RecurrentWeights(model)
        self.saver = RecurrentSaver(model, config, self.weights)
        if training:
            depths = self._depths()
            freeze(depths, training.recipe.freeze)
            self.weights.trained = [
                TrainedWeight(name, parameter, depths[parameter])
                for name, parameter in model.named_parameters()
                if parameter.requires_grad
            ]

    def _depths(self) -> dict[torch.nn.Parameter, int]:
        body = self.module.body
        depths = dict.fromkeys(self.module.parameters(), 0)
        depths |= dict.fromkeys(body.embedding.parameters(), len(body.layers) + 1)
        for index, layer in enumerate(body.layers):
            depths |= dict.fromkeys(layer.parameters(), len(body.layers) - index)
        return depths

    def dummy_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        return [np.zeros(length, dtype=np.int64) for length in lengths]
