"""Which of a transformer's matrices can be streamed, and the format that each is kept in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.stored import StoredWeight
from snugfit.models.experts import expert_weights, factors_in
from snugfit.models.huggingface import nf4, pretrained

CLAMPED_LAYERS = ("prediction_coefs", "correction_coefs")
"""Gemma 3n reads these layers' weights itself, but only in training, which no trace shows."""
_STREAMING_OPERATIONS = {"_LinearFunctionBackward", "_GroupedProductBackward", "LookupBackward"}


@dataclass(frozen=True, kw_only=True)
class FrozenFormat:
    """How a model's frozen matrices are kept. Whatever trains is in fp32."""

    dtype: torch.dtype = torch.float32
    """Of the checkpoint."""
    unquantized: tuple[str, ...] | None = None
    """Unless it is None, the layers' matrices are in NF4, except in these modules."""
    read_from_checkpoint: bool = True
    """Whether one that is on disk is read from the checkpoint, and not from a copy."""

    def quantizes(self, name: str) -> bool:
        return self.unquantized is not None and not nf4.is_skipped(name, self.unquantized)

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        skipped = self.unquantized
        return None if skipped is None else nf4.CONFIG | {"llm_int8_skip_modules": skipped}


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix:
    name: str
    parameter: torch.nn.Parameter
    dtype: torch.dtype
    quantized: bool
    read_from_checkpoint: bool
    multiplied: bool
    """False for an embedding table that is only looked up."""

    @property
    def stored_class(self) -> type[StoredWeight]:
        return nf4.NF4Weight if self.quantized else StoredWeight

    @property
    def nbytes(self) -> int:
        return self.stored_class.size(self.parameter.shape, self.dtype)

    @property
    def is_compact(self) -> bool:
        """Whether it is smaller than it would be in fp32."""
        return self.quantized or self.dtype != torch.float32

    def is_streamed_in(self, users: Mapping[int, list[str]]) -> bool:
        """Whether only our own layers read it. DeBERTa, for one, uses a table directly."""
        used = users.get(id(self.parameter))
        return bool(used and set(used) <= _STREAMING_OPERATIONS)


def find_matrices(model: Any, frozen_format: FrozenFormat, *, training: bool) -> list[Matrix]:
    """The layers' matrices, the embeddings and the LM head. A head for labels always stays."""
    modules = (module for block in layers_of(model.base_model) for module in block.modules())
    in_layers = {m.weight for m in modules if isinstance(m, torch.nn.Linear | Conv1D)}
    experts = (p for module in model.modules() for p in expert_weights(module).values())
    # Other adapters are small. Experts' stay in fp32 even when they do not train.
    factors = {factor for module in model.modules() for factor in factors_in(module)}
    multiplied = {
        *in_layers,
        *experts,
        *factors,
        getattr(model.get_output_embeddings(), "weight", None),
    }
    tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    matrices, candidates = [], multiplied | tables
    for name, parameter in model.named_parameters():
        is_factor = parameter in factors
        if not is_factor and (".lora_" in name or parameter not in candidates):
            continue
        if name.removesuffix(".weight").endswith(CLAMPED_LAYERS):
            continue
        frozen = not (is_factor or (training and parameter.requires_grad))
        quantized = frozen and parameter in in_layers and frozen_format.quantizes(name)
        if quantized or parameter.numel() >= pretrained.MIN_MATRIX_NUMEL:
            matrix = Matrix(
                name=name,
                parameter=parameter,
                dtype=frozen_format.dtype if frozen else torch.float32,
                quantized=quantized,
                read_from_checkpoint=frozen
                and frozen_format.read_from_checkpoint
                and not quantized,
                multiplied=parameter in multiplied,
            )
            matrices.append(matrix)
    return matrices
