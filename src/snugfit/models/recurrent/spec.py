"""What the recurrent families share before they are loaded."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snugfit.config.options import flag
from snugfit.config.recipe import Recipe
from snugfit.errors import InputError
from snugfit.models.meta import give_zero_gradients, give_zero_weights
from snugfit.models.network import FastPaths, Network
from snugfit.models.recurrent.config import Config, Tensors, load_weights, read_tensors
from snugfit.models.recurrent.recipes import SIZES
from snugfit.models.spec import BaseModel, ModelSpec


@dataclass(frozen=True, kw_only=True)
class RecurrentModel(BaseModel):
    saved: Config | None
    run_folder: Path | None
    """Set when a run is resumed. Its options created the saved model, so they are not checked."""

    def check_recipe(self, recipe: Recipe) -> None:
        for name, value in self._fixed_options().items() if not self.run_folder else ():
            if (asked := getattr(recipe, name)) and asked != value:
                raise InputError(f"{flag(name)} is fixed by {self.name}. Leave the option out.")

    def _fixed_options(self) -> dict[str, Any]:
        """The options that the saved weights have already decided."""
        sizes = self.saved.sizes if self.saved else None
        return {"hidden_size": sizes[0], "layers": len(sizes)} if sizes else {}

    def _new_sizes(self, recipe: Recipe) -> list[int]:
        size, layers = SIZES[self.family]
        return [recipe.hidden_size or size] * (recipe.layers or layers)

    def read_tensors(self) -> Tensors:
        return read_tensors(Path(self.name))


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(ModelSpec):
    base: RecurrentModel
    config: Config

    @abstractmethod
    def _module(self) -> torch.nn.Module:
        """The model, with freshly initialised weights."""

    @abstractmethod
    def _network(self, module: Any, *, has_weights: bool) -> Network: ...

    @abstractmethod
    def _relabelled(self, saved: Tensors, new: Tensors, kept_rows: dict[int, int]) -> Tensors:
        """The `new` head's per-label tensors, with the `saved` rows of the labels that remain."""

    def _saved_tensors(self) -> Tensors:
        return self.base.read_tensors()

    def _needs_new_head(self, saved: Tensors) -> bool:
        return not self.head.can_start_from(self.base.saved_head)

    def loading_bytes(self, weight_bytes: int) -> int:
        return weight_bytes if self.base.saved else 0

    def build_without_weights(
        self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths
    ) -> Network:
        with torch.device("meta"):
            module = self._module()
        give_zero_weights(module, device)
        network = self._network(module, has_weights=False)
        give_zero_gradients(network)
        return network

    def build(self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths) -> Network:
        module, knows_task = self._module(), False
        if saved := self.base.saved:
            tensors = self._saved_tensors()
            new_head = bool(self.training) and self._needs_new_head(tensors)
            if not new_head and self.config.labels != saved.labels:
                kept_rows = self.head.rows_from(saved.labels)
                tensors |= self._relabelled(tensors, module.state_dict(), kept_rows)
            load_weights(module, tensors, self.name, new_head=new_head)
            knows_task = not new_head and set(self.config.labels) <= set(saved.labels)
        network = self._network(module.to(device), has_weights=True)
        network.knows_task = knows_task
        return network
