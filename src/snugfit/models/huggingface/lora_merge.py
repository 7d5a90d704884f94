"""Merging LoRA adapters into their model, a tile at a time."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from snugfit.engine.weight import weight_of
from snugfit.models.huggingface import rounding
from snugfit.models.huggingface.lora import updates
from snugfit.models.huggingface.pretrained import save_pretrained
from snugfit.models.huggingface.token_rows import tables_of
from snugfit.models.huggingface.weight_files import TensorToSave
from snugfit.models.lora_linear import dora_layers
from snugfit.models.lora_update import LowRankUpdate


def save_merged(model: Any, folder: Path, base_dtype: torch.dtype) -> None:
    """A stock model. peft's own merge would need every weight in memory, and would change it.

    transformers computes in the dtype that is saved, so a head for labels needs fp32 for its
    outputs. Any other model keeps its base's dtype if the update survives in it.
    """
    for layer in dora_layers(model):
        layer.compute_norms()
    adapted, tables, dtype = updates(model).items(), list(tables_of(model)), torch.float32
    of_tables = ((weight_of(m).look_up(rows.ids), rows.values.detach()) for _, m, rows in tables)
    # Judged apart, since new rows move so far that they would hide the loss of the adapters.
    kinds = itertools.starmap(_before_and_after, adapted), of_tables
    can_be_half = base_dtype != dtype and not model.adapter_config["modules_to_save"]
    if can_be_half and all(rounding.keeps_update(base_dtype, samples) for samples in kinds):
        dtype = base_dtype
    parts = {matrix: functools.partial(_merged, matrix, update) for matrix, update in adapted}
    parts |= {matrix: functools.partial(rows.merged_into, matrix) for _, matrix, rows in tables}
    merged = {matrix: TensorToSave(matrix.shape, dtype, parts[matrix]) for matrix in parts}
    state = {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if ".lora_" not in name and ".token_rows." not in name
    }
    save_pretrained(model, folder, state, dtype=dtype, replaced=merged)


def _merged(matrix: torch.Tensor, update: LowRankUpdate) -> Iterator[torch.Tensor]:
    return itertools.starmap(update.merged, weight_of(matrix).small_tiles(torch.float32))


def _before_and_after(
    matrix: torch.Tensor, update: LowRankUpdate
) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrix's first rows."""
    _, tile = next(iter(weight_of(matrix).small_tiles(torch.float32)))
    before = tile[: max(1, rounding.SAMPLED_NUMEL // tile.shape[1])].clone()
    return before, update.merged(slice(0, len(before)), before)
