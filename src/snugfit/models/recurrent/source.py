"""What the recurrent families share before they are loaded."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from snugfit.data.labels import match_labels
from snugfit.errors import InputError
from snugfit.models.hollow import lend_gradients, lend_weights
from snugfit.models.network import TASK_OF_KIND, Network, Setup, Shortcuts
from snugfit.models.recurrent.config import Config, Tensors, fill, read_tensors
from snugfit.models.recurrent.recipes import SIZES
from snugfit.models.source import Source
from snugfit.options import flag
from snugfit.recipe import Recipe


class RecurrentSource(Source):
    def __init__(self, name: str, config: Config, *, is_new: bool, own_run: bool) -> None:
        """In its `own_run`, the recipe describes what the saved model already is."""
        self._own_run = own_run
        self.name, self.family, self.kind = name, config.family, config.kind
        self.backward, self._config = config.backward, config
        self._saved = None if is_new else replace(config)

    @property
    def config(self) -> Config:
        return replace(self._config, kind=self.kind, backward=self.backward)

    @property
    def labels(self) -> list[str]:
        return self._config.labels

    def set_labels(self, labels: list[str], *, several: bool = False) -> None:
        self.kind = "multi-label" if several else self.kind
        self._config.labels = labels

    @property
    def head_labels(self) -> list[str]:
        saved = self._saved
        return saved.labels if saved and TASK_OF_KIND[saved.kind] == TASK_OF_KIND[self.kind] else []

    def check_trained(self) -> None:
        if self._saved is None:
            raise InputError(f"{self.name} is a new model. Train it first: snugfit train.")

    def _sizes(self, recipe: Recipe) -> list[int]:
        """Of the layers. Only a new model takes them from the recipe."""
        if self._saved is None:
            size, layers = SIZES[self.family]
            return [recipe.hidden_size or size] * (recipe.layers or layers)
        sizes = self._saved.sizes
        self._refuse_changes(recipe, hidden_size=sizes[0], layers=len(sizes))
        return sizes

    def _refuse_changes(self, recipe: Recipe, **own: Any) -> None:
        for name, value in own.items():
            if (asked := getattr(recipe, name)) and asked != value and not self._own_run:
                raise InputError(f"{flag(name)} is settled in {self.name}. Leave the option out.")

    def loading_bytes(self, weight_bytes: int) -> int:
        return weight_bytes if self._saved else 0

    @abstractmethod
    def _model(self, recipe: Recipe | None) -> torch.nn.Module:
        """With new weights."""

    @abstractmethod
    def _network(self, model: Any, setup: Setup, *, hollow: bool) -> Network: ...

    def tensors(self) -> Tensors:
        return read_tensors(Path(self.name))

    def _has_new_head(self, tensors: Tensors) -> bool:
        return not self._saved or TASK_OF_KIND[self.kind] != TASK_OF_KIND[self._saved.kind]

    @abstractmethod
    def _relabelled(self, tensors: Tensors, new: Tensors, kept_rows: dict[int, int]) -> Tensors:
        """The `new` head's tensors that have an entry for each label, with the learnt ones."""

    def stand_in(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> Network:
        with torch.device("meta"):
            model = self._model(setup.recipe)
        lend_weights(model, device)
        network = self._network(model, setup, hollow=True)
        lend_gradients(network)
        return network

    def load(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> Network:
        model = self._model(setup.recipe)
        if self._saved:
            tensors = self.tensors()
            new_head = bool(setup.recipe) and self._has_new_head(tensors)
            if not new_head and self.labels != self._saved.labels:
                kept_rows = match_labels(self._saved.labels, self.labels)
                tensors |= self._relabelled(tensors, model.state_dict(), kept_rows)
            fill(model, tensors, self.name, new_head=new_head)
        return self._network(model.to(device), setup, hollow=False)
