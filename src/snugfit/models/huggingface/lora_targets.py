"""Which of a model's matrices get a LoRA adapter: by a recipe, or as in a saved adapter."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from snugfit.config.recipe import Recipe
from snugfit.engine.activation_checkpointing import layers_of
from snugfit.errors import InputError, listing
from snugfit.models.experts import Experts, expert_weights, swap_experts
from snugfit.models.huggingface.adapter import MERGE_IT, Adapter
from snugfit.models.huggingface.matrices import CLAMPED_LAYERS

_ALL_LINEAR = "all-linear"
# Older checkpoints keep each expert's gate and up projections apart, and users know those names.
_FUSED_NAMES = {"gate_up_proj": ({"gate_proj", "up_proj"}, {"w1", "w3"}), "down_proj": ({"w2"},)}


class Targets(NamedTuple):
    """Layers by their full names."""

    linears: dict[str, Any]
    experts: dict[str, Any]
    """By the name of each 3-D weight, in the order in which its module has them."""
    tables: dict[str, Any]
    """The embeddings and the LM head."""


def _tables(model: Any) -> dict[str, Any]:
    """None if a head reads the matrix without calling the layer, as DeBERTa's may."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(table, torch.nn.Embedding) or table.max_norm or table.scale_grad_by_freq:
        return {}
    if head and (type(head) is not torch.nn.Linear or len(head.weight) != len(table.weight)):
        return {}
    matrices = {table.weight, (head or table).weight}
    return {n: m for n, m in model.named_modules() if getattr(m, "weight", None) in matrices}


def _experts(model: Any) -> dict[str, Any]:
    swap_experts(model)
    modules = ((name, m) for name, m in model.named_modules() if isinstance(m, Experts))
    return {f"{name}.{weight}": m for name, m in modules for weight in expert_weights(m)}


def _called_linears(block: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Not those whose weight the stock code reads itself, which would leave an adapter out.

    A subclass, such as a router, may compute something else.
    """
    for parent in block.modules():
        # Mamba's fused kernels take all its other projections' weights, so peft refuses them too.
        is_mamba = hasattr(parent, "A_log") and hasattr(parent, "D")
        for name, layer in parent.named_children():
            is_read = name in CLAMPED_LAYERS or (is_mamba and name != "in_proj")
            if type(layer) in (torch.nn.Linear, Conv1D) and not is_read:
                yield layer


def _matrix(name: str, layer: Any) -> torch.Tensor:
    return getattr(layer, name.rpartition(".")[2] if isinstance(layer, Experts) else "weight")


def _matches(ending: str, name: str, layer: Any, endings: Collection[str]) -> bool:
    names = [name]
    if isinstance(layer, Experts):
        module, _, weight = name.rpartition(".")
        parts = [part for part in _FUSED_NAMES.get(weight, ()) if part <= {*endings}]
        names += [module, *(f"{module}.{one}" for part in parts for one in part)]
    return any(f".{one}".endswith(f".{ending}") for one in names)


def targets_of_recipe(model: Any, recipe: Recipe, base_name: str) -> Targets:
    """The layers' matrices that are not frozen, or those that the recipe names."""
    blocks = layers_of(model.base_model)
    called = {layer for block in blocks for layer in _called_linears(block)}
    in_blocks = {module for block in blocks for module in block.modules()}
    kinds = (
        {name: m for name, m in model.named_modules() if m in called},
        {name: m for name, m in _experts(model).items() if m in in_blocks},
        _tables(model) if recipe.lora_modules else {},
    )
    found = Targets(*({n: m for n, m in k.items() if _matrix(n, m).requires_grad} for k in kinds))
    if not any(found):
        raise InputError(f"--lora finds no layer of {base_name} to adapt. Is --freeze too wide?")
    if endings := [name.strip() for names in recipe.lora_modules for name in names.split(",")]:
        found = _named(found, endings, base_name)
    if recipe.dora and (found.experts or found.tables):
        what = "routed experts" if found.experts else "the embeddings or the LM head"
        raise InputError(
            f"--dora cannot adapt {what}. Leave --dora out, or adapt only the linear layers: "
            f"--lora-modules {_ALL_LINEAR}."
        )
    return found


def _named(found: Targets, endings: list[str], base_name: str) -> Targets:
    layers, chosen = found.linears | found.experts | found.tables, set()
    for ending in endings:
        matched = [name for name, m in layers.items() if _matches(ending, name, m, endings)]
        if not (matched := [*found.linears] if ending == _ALL_LINEAR else matched):
            known = [name.rpartition(".")[2] for name in layers]
            known += [name.split(".")[-2] for name in found.experts]
            raise InputError(
                f"--lora-modules {ending} matches no linear layer, experts or embeddings of "
                f"{base_name} that can take an adapter. Their names end in "
                f"{listing(dict.fromkeys(known), len(known))}."
            )
        chosen.update(matched)
    # Tied layers share their adapter, so that the merged model still has one matrix for them.
    tied = {layer.weight for name, layer in found.tables.items() if name in chosen}
    chosen.update(name for name, layer in found.tables.items() if layer.weight in tied)
    return Targets(*({n: m for n, m in kind.items() if n in chosen} for kind in found))


def targets_of_adapter(model: Any, adapter: Adapter) -> Targets:
    """Those that it has tensors for. Restoring it refuses any tensor that is left over."""
    names = {key.partition(".lora_")[0] for key in adapter.tensors() if ".lora_" in key}
    endings = tuple(f".{name}" for name in adapter.settings.get("target_parameters") or ())
    experts = {
        name: module
        for name, module in _experts(model).items()
        if f".{name}".endswith(endings) and name.rpartition(".")[0] in names
    }
    tables = {name: layer for name, layer in _tables(model).items() if name in names}
    linears = {
        name: layer
        for name, layer in model.named_modules()
        if name in names - tables.keys() and isinstance(layer, torch.nn.Linear | Conv1D)
    }
    if tables and adapter.settings.get("use_dora"):
        raise InputError(
            f"The adapter in {adapter.folder} has DoRA on {min(tables)}, where snugfit knows only "
            f"LoRA. {MERGE_IT}"
        )
    return Targets(linears, experts, tables)
