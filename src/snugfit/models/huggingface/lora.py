"""Adding LoRA adapters to a model, and saving and restoring them in peft's format."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from snugfit.config.recipe import Recipe
from snugfit.errors import InputError
from snugfit.models.experts import Experts
from snugfit.models.head import Head
from snugfit.models.huggingface.adapter import (
    KEY_PREFIX,
    MERGE_IT,
    PEFT_VERSION,
    TASK_TYPES,
    TOKEN_ROWS_SUFFIX,
    Adapter,
)
from snugfit.models.huggingface.lora_targets import Targets, targets_of_adapter, targets_of_recipe
from snugfit.models.huggingface.lora_tensors import (
    PeftTensor,
    draw_experts_factor,
    in_same_layout,
    peft_tensors,
)
from snugfit.models.huggingface.token_rows import load_token_rows, rows_to_save, tables_of
from snugfit.models.huggingface.weight_files import read_whole, to_save, write_safetensors
from snugfit.models.lora_experts import ExpertsLora
from snugfit.models.lora_linear import DoraLinear, LoraLinear, dora_layers
from snugfit.models.lora_table import TableLora
from snugfit.models.lora_update import LoraSettings, LowRankUpdate
from snugfit.records.run_files import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    ADAPTER_MODEL_CONFIG,
    ADAPTER_WEIGHTS,
)
from snugfit.system.disk import link_or_copy

_DEFAULTS = {"rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False, "use_dora": False}


def add_adapters(
    model: Any, head: Head, base_name: str, recipe: Recipe | None, saved: Adapter | None
) -> None:
    """New ones by the recipe, or the same as in `saved`. A head for labels trains whole.

    Once the model's weights are loaded, `start` or `restore` must follow.
    """
    if saved:
        targets = targets_of_adapter(model, saved)
        config = {name: saved.settings[name] for name in ("r", "lora_alpha")}
        config |= {name: saved.settings.get(name) or usual for name, usual in _DEFAULTS.items()}
    else:
        assert recipe
        targets = targets_of_recipe(model, recipe, base_name)
        config = _DEFAULTS | {"r": recipe.lora, "lora_alpha": recipe.lora_alpha}
        config |= {"use_rslora": recipe.rslora, "use_dora": recipe.dora}
    dropout = recipe.lora_dropout if recipe else 0.0
    model.requires_grad_(False)
    _attach(targets, config, dropout)
    heads = {} if head.is_lm or head.type == "Embedding" else _heads(model)
    for module in heads.values():
        module.requires_grad_(True)
    model.adapter_config = config | {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": TASK_TYPES.get(head.type),
        "base_model_name_or_path": base_name,
        "inference_mode": False,
        "bias": "none",
        # peft refuses to load experts' adapters with dropout, which matters only in training.
        "lora_dropout": 0.0 if targets.experts else dropout,
        "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in targets.linears.values()),
        # Full names. In a mixture, peft takes a short one such as down_proj for the experts too.
        "target_modules": [*targets.linears, *targets.tables],
        "target_parameters": [*targets.experts] or None,
        "modules_to_save": [*heads] or None,
    }


def check_token_rows(model: Any) -> None:
    """peft cannot load a layer that has both an adapter and rows that train."""
    adapted = updates(model)
    if both := [name for name, matrix, _ in tables_of(model) if matrix in adapted]:
        raise InputError(
            f"The rows of added tokens train in {both[0]}, so it cannot take a LoRA adapter too. "
            "Leave the embeddings and the LM head out of --lora-modules."
        )


def _attach(targets: Targets, config: dict[str, Any], dropout: float) -> None:
    def settings(name: str) -> LoraSettings:
        rank = _by_pattern(config["rank_pattern"], name, config["r"])
        alpha = _by_pattern(config["alpha_pattern"], name, config["lora_alpha"])
        return LoraSettings(rank, alpha / (rank**0.5 if config["use_rslora"] else rank), dropout)

    for name, layer in targets.linears.items():
        (DoraLinear if config["use_dora"] else LoraLinear).attach(layer, settings(name))
    for name, layer in targets.experts.items():
        layer.adapters = layer.adapters | {
            (weight := name.rpartition(".")[2]): ExpertsLora(layer, weight, settings(name))
        }
    by_matrix: dict[torch.Tensor, TableLora] = {}
    for name, layer in targets.tables.items():
        if layer.weight not in by_matrix:
            is_embedded = isinstance(layer, torch.nn.Embedding)
            by_matrix[layer.weight] = TableLora(
                layer.weight, settings(name), is_embedded=is_embedded
            )
        layer.lora_table, layer.has_lora_table = by_matrix[layer.weight], True


def _by_pattern(values: dict[str, Any], name: str, default: Any) -> Any:
    """A pattern is a regular expression for the last parts of a name."""
    return next((v for end, v in values.items() if re.fullmatch(rf"(.*\.)?({end})", name)), default)


def _heads(model: Any) -> dict[str, torch.nn.Module]:
    """peft would ignore the adapters inside one that it has to replace."""
    heads = {name: m for name, m in model.named_children() if m is not model.base_model}
    if pooler := getattr(model.base_model, "pooler", None):
        heads["pooler"] = pooler
    return {
        name: head for name, head in heads.items() if [*head.parameters()] and not updates(head)
    }


def updates(model: Any) -> dict[torch.Tensor, LowRankUpdate]:
    """The adapters, by the frozen matrix that each belongs to."""
    found: dict[torch.Tensor, LowRankUpdate] = {}
    for layer in model.modules():
        if isinstance(layer, LoraLinear):
            found[layer.weight] = layer
        elif isinstance(layer, Experts):
            found |= {getattr(layer, name): adapter for name, adapter in layer.adapters.items()}
        elif table := getattr(layer, "lora_table", None):
            found[layer.weight] = table
    return found


def _tensors(model: Any) -> dict[str, PeftTensor]:
    heads = (_heads(model)[name] for name in model.adapter_config["modules_to_save"] or ())
    in_heads = {parameter for head in heads for parameter in head.parameters()}
    whole = {name: in_same_layout(p) for name, p in model.named_parameters() if p in in_heads}
    return peft_tensors(model) | whole


@torch.no_grad()
def start(model: Any) -> None:
    """Give new adapters the values that depend on the model's weights, or on their own places."""
    for adapter in updates(model).values():
        if isinstance(adapter, ExpertsLora):
            draw_experts_factor(adapter)
        elif isinstance(adapter, DoraLinear):
            adapter.compute_norms()
            adapter.lora_magnitude_vector.copy_(adapter.lora_inverse_norms.reciprocal())
    load_token_rows(model, None)


def restore(model: Any, adapter: Adapter, *, heads: bool) -> None:
    """Without `heads`, only the adapters' own matrices and the added tokens' rows are read."""
    saved = {k: t for k, t in adapter.tensors().items() if not k.endswith(TOKEN_ROWS_SUFFIX)}
    ours = {key: tensor for key, tensor in _tensors(model).items() if heads or ".lora_" in key}
    unmatched = ours.keys() ^ {key for key in saved if heads or ".lora_" in key}
    if model.get_output_embeddings() is None:
        # A language model's adapter may go on as a classifier's, which has no LM head.
        unmatched = {key for key in unmatched if not key.startswith("lm_head.lora_")}
    unmatched |= {k for k in ours.keys() - unmatched if saved[k].shape != ours[k].to_save.shape}
    if unmatched:
        raise InputError(
            f"The adapter in {adapter.folder} does not fit the linear layers, experts and "
            f"embeddings of {adapter.base_name}: see {min(unmatched)}. {MERGE_IT}"
        )
    for key, tensor in ours.items():
        tensor.restore(saved[key])
    _check_tied(model, adapter, ours)
    for layer in dora_layers(model):
        layer.compute_norms()
    load_token_rows(model, adapter)


def _check_tied(model: Any, adapter: Adapter, ours: dict[str, PeftTensor]) -> None:
    """peft can give tied layers different adapters, which no one matrix could then hold."""
    saved = adapter.tensors()
    tables = {matrix for matrix, update in updates(model).items() if isinstance(update, TableLora)}
    for name, layer in model.named_modules():
        if getattr(layer, "weight", None) not in tables:
            continue
        keys = [key for key in ours if key.startswith(f"{name}.lora_")]
        pairs = ((read_whole(saved[key]), ours[key].to_save.parts()) for key in keys)
        if not keys or not all(
            torch.equal(theirs.flatten(), torch.cat([part.cpu() for part in parts]))
            for theirs, parts in pairs
        ):
            raise InputError(
                f"The adapter in {adapter.folder} treats {name} differently from the layer that it "
                f"is tied to. Untie the two. {MERGE_IT}"
            )


def save_adapter(model: Any, folder: Path, quantization: dict[str, Any] | None) -> None:
    """Into `adapter/`, and as links into the folder itself, which peft and snugfit then load."""
    inner, cls, rows = folder / ADAPTER_FOLDER, type(model), rows_to_save(model).items()
    # peft has no task type for masked language models, and finds their class by this instead.
    auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    settings = model.adapter_config | {
        "auto_mapping": None if model.adapter_config["task_type"] else auto_mapping,
        "trainable_token_indices": {name: ids for name, (ids, _) in rows} or None,
    }
    inner.mkdir(parents=True, exist_ok=True)
    (inner / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True))
    tensors = {key: tensor.to_save for key, tensor in _tensors(model).items()}
    tensors |= {name + TOKEN_ROWS_SUFFIX: to_save(values) for name, (_, values) in rows}
    write_safetensors(inner / ADAPTER_WEIGHTS, {KEY_PREFIX + k: t for k, t in tensors.items()})
    config = copy.deepcopy(model.config)
    config.architectures = [cls.__name__]
    if quantization:
        config.quantization_config = quantization
    config.to_json_file(inner / ADAPTER_MODEL_CONFIG)
    if model.can_generate():
        model.generation_config.save_pretrained(inner)
    for file in inner.iterdir():
        link_or_copy(file, folder / file.name, durable=False)


@contextmanager
def disabled(model: Any) -> Iterator[None]:
    adapters = updates(model).values()
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
