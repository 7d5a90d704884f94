"""A Hugging Face model, made ready to run pieces."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.errors import InputError
from snugfit.memory.recompute import blocks_of, recomputing
from snugfit.models.hub import quiet
from snugfit.models.network import Weight
from snugfit.models.transformer import layers
from snugfit.models.transformer.families import family_of
from snugfit.models.transformer.packing import Packed

Allocate = Callable[[torch.Size, torch.dtype], torch.Tensor]


class TransformerNetwork:
    def __init__(
        self, model: Any, *, packed: bool, sample: np.ndarray, active_ids: np.ndarray | None
    ) -> None:
        """`sample` is a row of at least three ids. `active_ids` are all that training will see.

        Without `active_ids` the network only predicts.
        """
        self.module = model.eval()
        self.device, self._dtype = model.device, model.dtype
        self._sample = sample
        self._casting: list[layers.Linear] = []
        self._packed_forward = family_of(model.config.model_type).packed_forward
        self.packed = packed and self._packed_forward is not None
        self._blocks = blocks_of(model) if model.supports_gradient_checkpointing else []
        layers.swap_layers(model)
        self.packed = self.packed and self._packed_forward_runs()
        self.can_recompute = self.packed or bool(self._blocks)
        self.weights = [] if active_ids is None else self._find_weights(active_ids)

    def __call__(self, rows: Sequence[np.ndarray], *, recompute: bool = False) -> torch.Tensor:
        with torch.autocast(self.device.type, self._dtype) if self._casting else nullcontext():
            if self.packed and self._packed_forward:
                piece = Packed(rows, self.device, self._dtype, recompute)
                outputs = self._packed_forward(self.module, piece)
            else:
                outputs = self._padded_forward(rows, recompute)
        return outputs.to(self.module.dtype)

    def _padded_forward(self, rows: Sequence[np.ndarray], recompute: bool) -> torch.Tensor:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.module.config.pad_token_id, dtype=np.int64)
        ids[mask] = np.concatenate(rows)
        no_cache = {"use_cache": False} if getattr(self.module.config, "use_cache", False) else {}
        with recomputing(self._blocks if recompute else []):
            return self.module(
                input_ids=torch.from_numpy(ids).to(self.device),
                attention_mask=torch.from_numpy(mask).to(self.device, torch.int64),
                return_dict=True,
                **no_cache,
            ).logits

    def made_up_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        # A real row's two ends are kept, since some heads look for its special tokens.
        first, *body, last = self._sample
        return [np.array([first, *np.resize(body, max(n - 2, 0)), last][:n]) for n in lengths]

    def _packed_forward_runs(self) -> bool:
        """Another release of transformers may have moved the layers that it calls."""
        try:
            with torch.no_grad():
                self(self.made_up_rows([3]))
        except (AttributeError, TypeError):
            return False
        return True

    def packing_is_exact(self, max_length: int) -> bool:
        """Compare the packed forward with the stock one, on rows that attention pads and groups."""
        rows = self.made_up_rows([min(length, max_length) for length in (20, 17, 3)])
        with torch.no_grad():
            stock = self._padded_forward(rows, recompute=False)
            packed = self(rows)
        return bool((packed - stock).norm() <= 1e-3 * stock.norm())

    def _find_weights(self, active_ids: np.ndarray) -> list[Weight]:
        """As in a plain loop, a parameter that the output does not depend on is left alone."""
        with torch.enable_grad():
            users = _users_of_parameters(self._padded_forward(self.made_up_rows([5, 3]), False))
        weights = [
            Weight(name, parameter)
            for name, parameter in self.module.named_parameters()
            if id(parameter) in users
        ]
        table = self.module.get_input_embeddings()
        if active_ids.max() >= len(table.weight):
            raise InputError(
                f"The tokenizer gives the id {active_ids.max()}, but the model has only "
                f"{len(table.weight)} embeddings. Save the model with its own tokenizer."
            )
        # A table with any other user, such as a decoder or a tied head, may train in every row.
        if type(table) is layers.Embedding and users[id(table.weight)] == ["LookupBackward"]:
            (weight,) = (weight for weight in weights if weight.parameter is table.weight)
            rows = np.union1d(active_ids, [self.module.config.pad_token_id, *self._sample])
            weight.active_rows = torch.from_numpy(rows.astype(np.int64)).to(self.device)
            row_of_id = torch.full((table.num_embeddings,), -1, device=self.device)
            row_of_id[weight.active_rows] = torch.arange(len(rows), device=self.device)
            table.active = weight, row_of_id
        return weights

    def multiply_in(self, dtype: torch.dtype, allocate: Allocate) -> None:
        """Do matrix products in `dtype`, over weights that stay as they are."""
        if dtype != self._dtype:
            self._dtype = dtype
            self._casting = [m for m in self.module.modules() if isinstance(m, layers.Linear)]
            for layer in self._casting:
                layer.cast = allocate(layer.weight.shape, dtype)
            self.weights_changed()

    def weights_changed(self) -> None:
        for layer in self._casting:
            assert layer.cast is not None
            layer.cast.copy_(layer.weight.detach())

    def weight_bytes(self) -> int:
        tensors = [*self.module.parameters(), *self.module.buffers()]
        casts = [layer.cast for layer in self._casting if layer.cast is not None]
        return sum(tensor.nbytes for tensor in tensors + casts)

    def save(self, folder: Path) -> None:
        with quiet():
            self.module.save_pretrained(folder)
        # safetensors leaves its files readable by their owner alone.
        for file in folder.glob("*.safetensors"):
            with suppress(OSError):
                shutil.copymode(folder / "config.json", file)


def _users_of_parameters(output: torch.Tensor) -> dict[int, list[str]]:
    """The operations that read each parameter on the way to `output`, by the parameter's id."""
    users: dict[int, list[str]] = defaultdict(list)
    waiting: list[Any] = [output.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for source, _ in node.next_functions:
            if hasattr(source, "variable"):
                users[id(source.variable)].append(node.name())
            elif source is not None and source not in seen:
                seen.add(source)
                waiting.append(source)
    return users
