"""Which of a transformer's matrices can be streamed, and the format that each is kept in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from snugfit.engine.activation_checkpointing import layers_of
from snugfit.models.experts import expert_weights, factors_in
from snugfit.models.huggingface import pretrained
from snugfit.models.huggingface.frozen_format import FrozenFormat
from snugfit.models.huggingface.quantized.encoding import Encoding

CLAMPED_LAYERS = ("prediction_coefs", "correction_coefs")
"""Gemma 3n reads these layers' weights itself, but only in training, which no trace shows."""
_STREAMING_OPERATIONS = {"_LinearFunctionBackward", "_GroupedProductBackward", "LookupBackward"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Matrix:
    name: str
    parameter: torch.nn.Parameter
    dtype: torch.dtype
    encoding: Encoding | None
    """If it is quantised."""
    read_from_checkpoint: bool
    multiplied: bool
    """False for an embedding table that is only looked up."""

    @property
    def nbytes(self) -> int:
        shape = self.parameter.shape
        return self.encoding.size(shape) if self.encoding else shape.numel() * self.dtype.itemsize

    @property
    def is_compact(self) -> bool:
        """Whether it is smaller than it would be in fp32."""
        return bool(self.encoding) or self.dtype != torch.float32

    def is_streamed_in(self, users: Mapping[int, list[str]]) -> bool:
        """Whether only our own layers read it. DeBERTa, for one, uses a table directly."""
        used = users.get(id(self.parameter))
        return bool(used and set(used) <= _STREAMING_OPERATIONS)


def find_matrices(model: Any, frozen_format: FrozenFormat, *, training: bool) -> list[Matrix]:
    """The layers' matrices, the embeddings and the LM head. A head for labels always stays."""
    modules = (module for block in layers_of(model.base_model) for module in block.modules())
    in_layers = {m.weight for m in modules if isinstance(m, torch.nn.Linear | Conv1D)}
    experts = {p for module in model.modules() for p in expert_weights(module).values()}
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
        in_block = parameter in in_layers or parameter in experts
        encoding = frozen_format.encoding_of(name, parameter.shape, in_block) if frozen else None
        if (
            encoding and frozen_format.quantizes
        ) or parameter.numel() >= pretrained.MIN_MATRIX_NUMEL:
            matrix = Matrix(
                name=name,
                parameter=parameter,
                dtype=frozen_format.dtype if frozen else torch.float32,
                encoding=encoding,
                read_from_checkpoint=frozen and frozen_format.stays_in_files(encoding),
                multiplied=parameter in multiplied,
            )
            matrices.append(matrix)
    return matrices
