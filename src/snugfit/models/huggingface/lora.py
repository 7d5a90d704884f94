"""LoRA through peft. A run saves both the adapter and a merged, stock model."""

import json
import struct
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from snugfit.engine.activation_checkpointing import layers_of
from snugfit.errors import InputError
from snugfit.models.head import Head
from snugfit.recipe import Recipe
from snugfit.run_files import ADAPTER_FOLDER

_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def add_adapters(model: Any, recipe: Recipe, head: Head, base_name: str) -> None:
    """To every matrix of the layers that are not frozen. A head for labels trains whole."""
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
    heads = {} if head.is_lm else _heads(model)
    sizes: dict[str, Any] = {"r": recipe.lora, "lora_alpha": recipe.lora_alpha}
    config = peft.LoraConfig(
        **sizes,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        task_type="CAUSAL_LM" if head.type == "CausalLM" else None,
    )
    peft.inject_adapter_in_model(config, model)
    # Named only now, or peft would train a copy of each head and save the model under other keys.
    config.modules_to_save = list(heads) or None
    config.base_model_name_or_path = base_name
    for module in heads.values():
        module.requires_grad_(True)


def _heads(model: Any) -> dict[str, torch.nn.Module]:
    heads = {name: m for name, m in model.named_children() if m is not model.base_model}
    if pooler := getattr(model.base_model, "pooler", None):
        heads["pooler"] = pooler
    return {name: head for name, head in heads.items() if list(head.parameters())}


def _adapter(model: Any) -> dict[str, torch.Tensor]:
    own = {
        p for name in _config(model).modules_to_save or () for p in _heads(model)[name].parameters()
    }
    return {
        _PREFIX + name.replace(".default.", "."): parameter.detach()
        for name, parameter in model.named_parameters()
        if ".lora_" in name or parameter in own
    }


def _config(model: Any) -> Any:
    return model.peft_config["default"]


def restore(model: Any, checkpoint: Path) -> None:
    saved = safetensors.torch.load_file(checkpoint / ADAPTER_FOLDER / _FILE)
    for name, tensor in _adapter(model).items():
        tensor.copy_(saved[name])


def save(model: Any, folder: Path) -> None:
    _config(model).save_pretrained(str(folder / ADAPTER_FOLDER))
    safetensors.torch.save_file(_adapter(model), folder / ADAPTER_FOLDER / _FILE, {"format": "pt"})
    stock = {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict().items()
        if ".lora_" not in name
    }
    model.save_pretrained(folder, state_dict=stock, save_original_format=False)
    for file in folder.glob("model*.safetensors"):
        _merge_into(file, model)


def _merge_into(path: Path, model: Any) -> None:
    """Overwrite each adapted matrix in the file, one at a time.

    peft's own merge needs a second model, or changes the weights that training goes on from.
    """
    with path.open("r+b") as file, torch.no_grad():
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
        for name, layer in model.named_modules():
            if isinstance(layer, peft.tuners.lora.Linear) and f"{name}.weight" in header:
                merged = layer.get_delta_weight("default") + layer.weight
                file.seek(8 + size + header[f"{name}.weight"]["data_offsets"][0])
                file.write(merged.contiguous().cpu().numpy().data)
