"""LoRA through peft: adding adapters, saving and restoring them, and merging them by tiles."""

import copy
import functools
from collections.abc import Iterator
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
from snugfit.models.huggingface.adapter import KEY_PREFIX, TASK_TYPES, Adapter
from snugfit.models.huggingface.pretrained import save_pretrained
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
    """Without `heads`, only the adapters' own matrices are read."""
    saved, state = adapter.tensors(), _adapter_state(model)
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


def save_adapter(model: Any, folder: Path, quantization: dict[str, Any] | None) -> None:
    """Into `adapter/`, and as links into the folder itself, which peft and snugfit then load."""
    inner, cls = folder / ADAPTER_FOLDER, type(model)
    # peft has no task type for masked language models, and finds their class by this instead.
    auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    auto_mapping_dict = None if _config(model).task_type else auto_mapping
    _config(model).save_pretrained(str(inner), auto_mapping_dict=auto_mapping_dict)
    tensors = {KEY_PREFIX + key: to_save(tensor) for key, tensor in _adapter_state(model).items()}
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


def save_merged(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """A stock model. peft's own merge would need every weight in memory, and would change it."""
    adapted = (m for m in model.modules() if isinstance(m, peft.tuners.lora.Linear))
    merged = {
        layer.weight: TensorToSave(layer.weight.shape, dtype, functools.partial(_merged, layer))
        for layer in adapted
    }
    state = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if ".lora_" not in name
    }
    save_pretrained(model, folder, state, dtype=dtype, replaced=merged)


def _merged(layer: Any) -> Iterator[torch.Tensor]:
    left, right = layer.lora_B["default"].weight.detach(), layer.lora_A["default"].weight.detach()
    if layer.fan_in_fan_out:
        left, right = right.T, left.T
    for rows, tile in weight_of(layer.weight).small_tiles(torch.float32):
        yield torch.addmm(tile, left[rows], right, alpha=layer.scaling["default"])
