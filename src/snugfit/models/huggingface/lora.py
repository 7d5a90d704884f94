"""LoRA through peft: adding adapters, saving and restoring them, and merging them by tiles."""

import copy
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from snugfit.config.recipe import Recipe
from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.weight import weight_of
from snugfit.errors import InputError, listing
from snugfit.models.head import Head
from snugfit.models.huggingface import rounding
from snugfit.models.huggingface.adapter import KEY_PREFIX, TASK_TYPES, TOKEN_ROWS_SUFFIX, Adapter
from snugfit.models.huggingface.pretrained import save_pretrained
from snugfit.models.huggingface.token_rows import load_token_rows, rows_to_save, tables_of
from snugfit.models.huggingface.weight_files import (
    TensorToSave,
    read_into,
    to_save,
    write_safetensors,
)
from snugfit.records.run_files import ADAPTER_FOLDER, ADAPTER_MODEL_CONFIG, ADAPTER_WEIGHTS
from snugfit.system.disk import link_or_copy


class _LoraLinear(peft.tuners.lora.Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """peft's result, with the adapter computed first.

        Activation checkpointing stops recomputing at the last tensor that backward needs. The
        frozen product saves none, so in this order a block's last one is not computed twice.
        """
        down, up, dropout = (
            self.lora_A["default"],
            self.lora_B["default"],
            self.lora_dropout["default"],
        )
        update = up(down(dropout(x)))
        return self.base_layer(x).add_(update, alpha=self.scaling["default"])


def add_adapters(
    model: Any, head: Head, base_name: str, recipe: Recipe | None, saved: Adapter | None
) -> None:
    """New ones by the recipe, or the same as in `saved`. A head for labels trains whole."""
    if saved:
        config: Any = peft.LoraConfig.from_pretrained(str(saved.folder))
        config.inference_mode, config.init_lora_weights = False, True
        config.modules_to_save = config.layers_to_transform = config.layers_pattern = None
        config.trainable_token_indices = None
        # By their full names, since a short one such as "dense" could also match inside a head.
        adapted = [key.partition(".lora_")[0] for key in saved.tensors() if ".lora_" in key]
        config.target_modules = set(adapted)
    else:
        assert recipe
        targets = _targets(model, recipe, base_name)
        sizes: dict[str, Any] = {"r": recipe.lora, "lora_alpha": recipe.lora_alpha}
        transposed = any(isinstance(module, Conv1D) for module in targets.values())
        config = peft.LoraConfig(**sizes, target_modules=list(targets), fan_in_fan_out=transposed)
    config.lora_dropout = recipe.lora_dropout if recipe else 0.0
    config.task_type = TASK_TYPES.get(head.type)
    peft.inject_adapter_in_model(config, model)
    for module in model.modules():
        if type(module) is peft.tuners.lora.Linear:
            module.__class__ = _LoraLinear
    heads = {} if head.is_lm or head.type == "Embedding" else _heads(model)
    # Named only now, or peft would train a copy of each head and save the model under other keys.
    config.modules_to_save = list(heads) or None
    config.base_model_name_or_path = base_name
    for module in heads.values():
        module.requires_grad_(True)


def _targets(model: Any, recipe: Recipe, base_name: str) -> dict[str, torch.nn.Module]:
    """The matrices of the layers that are not frozen, or those of them that the recipe names."""
    in_layers = {module for block in layers_of(model.base_model) for module in block.modules()}
    targets = {
        name: module
        for name, module in model.named_modules()
        if module in in_layers
        and type(module) in (torch.nn.Linear, Conv1D)
        and module.weight.requires_grad
    }
    if not targets:
        raise InputError(f"--lora finds no layer of {base_name} to adapt. Is --freeze too wide?")
    endings = [f".{name.strip()}" for names in recipe.lora_modules for name in names.split(",")]
    if endings in ([], [".all-linear"]):
        return targets
    for ending in endings:
        if not any(f".{name}".endswith(ending) for name in targets):
            known = dict.fromkeys(name.rpartition(".")[2] for name in targets)
            raise InputError(
                f"--lora-modules {ending[1:]} matches no linear layer of {base_name}. Their names "
                f"end in {listing(known)}."
            )
    return {name: m for name, m in targets.items() if f".{name}".endswith(tuple(endings))}


def _heads(model: Any) -> dict[str, torch.nn.Module]:
    heads = {name: m for name, m in model.named_children() if m is not model.base_model}
    if pooler := getattr(model.base_model, "pooler", None):
        heads["pooler"] = pooler
    return {name: head for name, head in heads.items() if list(head.parameters())}


def _config(model: Any) -> Any:
    return model.peft_config["default"]


def _adapter_state(model: Any) -> dict[str, torch.Tensor]:
    """The live tensors, under peft's names for them."""
    heads = (_heads(model)[name] for name in _config(model).modules_to_save or ())
    in_heads = {parameter for head in heads for parameter in head.parameters()}
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return state | {name: p.detach() for name, p in model.named_parameters() if p in in_heads}


def restore(model: Any, adapter: Adapter, *, heads: bool) -> None:
    """Without `heads`, only the adapters' own matrices and the added tokens' rows are read."""
    saved = {k: t for k, t in adapter.tensors().items() if not k.endswith(TOKEN_ROWS_SUFFIX)}
    state = _adapter_state(model)
    wanted = {key for key in state if heads or ".lora_" in key}
    unmatched = wanted ^ {key for key in saved if heads or ".lora_" in key}
    unmatched |= {key for key in wanted - unmatched if saved[key].shape != state[key].shape}
    if unmatched or any(".lora_embedding" in key for key in saved):
        raise InputError(
            f"The adapter in {adapter.folder} does not fit the linear layers of "
            f"{adapter.base_name}: see {min(unmatched or saved)}."
        )
    for key in wanted:
        read_into(state[key], saved[key])
    load_token_rows(model, adapter)


def save_adapter(model: Any, folder: Path, quantization: dict[str, Any] | None) -> None:
    """Into `adapter/`, and as links into the folder itself, which peft and snugfit then load."""
    inner, cls = folder / ADAPTER_FOLDER, type(model)
    # peft has no task type for masked language models, and finds their class by this instead.
    auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    auto_mapping_dict = None if _config(model).task_type else auto_mapping
    settings, rows = copy.copy(_config(model)), rows_to_save(model).items()
    settings.trainable_token_indices = {name: ids for name, (ids, _) in rows} or None
    settings.save_pretrained(str(inner), auto_mapping_dict=auto_mapping_dict)
    state = _adapter_state(model) | {name + TOKEN_ROWS_SUFFIX: values for name, (_, values) in rows}
    tensors = {KEY_PREFIX + key: to_save(tensor) for key, tensor in state.items()}
    write_safetensors(inner / ADAPTER_WEIGHTS, tensors)
    config = copy.deepcopy(model.config)
    config.architectures = [cls.__name__]
    if quantization:
        config.quantization_config = quantization
    config.to_json_file(inner / ADAPTER_MODEL_CONFIG)
    if model.can_generate():
        model.generation_config.save_pretrained(inner)
    for file in inner.iterdir():
        link_or_copy(file, folder / file.name, durable=False)


def _adapted_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.Linear)]


@contextmanager
def disabled(model: Any) -> Iterator[None]:
    scales = {layer: layer.scaling["default"] for layer in _adapted_layers(model)}
    for layer in scales:
        layer.scaling["default"] = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling["default"] = scale


def save_merged(model: Any, folder: Path, base_dtype: torch.dtype) -> None:
    """A stock model. peft's own merge would need every weight in memory, and would change it.

    transformers computes in the dtype that is saved, so a head for labels needs fp32 for its
    outputs. Any other model keeps its base's dtype if the update survives in it.
    """
    adapted, tables, dtype = _adapted_layers(model), list(tables_of(model)), torch.float32
    of_tables = ((weight_of(m).look_up(rows.ids), rows.values.detach()) for _, m, rows in tables)
    samples = itertools.chain(map(_before_and_after, adapted), of_tables)
    can_be_half = base_dtype != dtype and not _config(model).modules_to_save
    if can_be_half and rounding.keeps_update(base_dtype, samples):
        dtype = base_dtype
    merged = {
        layer.weight: TensorToSave(layer.weight.shape, dtype, functools.partial(_merged, layer))
        for layer in adapted
    }
    for _, matrix, rows in tables:
        merged[matrix] = TensorToSave(
            matrix.shape, dtype, functools.partial(rows.merged_into, matrix)
        )
    state = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if ".lora_" not in name and ".token_rows." not in name
    }
    save_pretrained(model, folder, state, dtype=dtype, replaced=merged)


def _merged(layer: Any) -> Iterator[torch.Tensor]:
    for rows, tile in weight_of(layer.weight).small_tiles(torch.float32):
        yield _with_update(layer, tile, rows.start)


def _before_and_after(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrix's first rows."""
    _, tile = next(iter(weight_of(layer.weight).small_tiles(torch.float32)))
    before = tile[: max(1, rounding.SAMPLED_NUMEL // tile.shape[1])]
    return before, _with_update(layer, before, 0)


def _with_update(layer: Any, tile: torch.Tensor, first_row: int) -> torch.Tensor:
    left, right = layer.lora_B["default"].weight.detach(), layer.lora_A["default"].weight.detach()
    if layer.fan_in_fan_out:
        left, right = right.T, left.T
    return torch.addmm(tile, left[first_row:][: len(tile)], right, alpha=layer.scaling["default"])
