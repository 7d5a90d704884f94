"""Giving a trained head other labels, while each label that remains keeps its learnt row."""

from typing import Any

import torch


def label_axes(with_two: torch.nn.Module, with_three: torch.nn.Module) -> dict[str, int]:
    """The parameters that have an entry for each label, found from models for two and three."""
    shapes = {name: parameter.shape for name, parameter in with_three.named_parameters()}
    return {
        name: axis
        for name, parameter in with_two.named_parameters()
        for axis, size in enumerate(parameter.shape)
        if size != shapes[name][axis]
    }


def relabel(model: Any, axes: dict[str, int], config: Any, kept_rows: dict[int, int]) -> None:
    """Take `config`'s labels. `kept_rows` gives a label's old number by its new one."""
    count = config.num_labels
    for name, axis in axes.items():
        owner, _, attribute = name.rpartition(".")
        layer, old = model.get_submodule(owner), model.get_parameter(name).detach()
        new = old.new_zeros(count, *old.movedim(axis, 0).shape[1:])
        if new.ndim > 1:
            # As transformers starts a head. Biases start at zero.
            new.normal_(std=getattr(config, "initializer_range", None) or 0.02)
        new[list(kept_rows)] = old.movedim(axis, 0)[list(kept_rows.values())]
        setattr(layer, attribute, torch.nn.Parameter(new.movedim(0, axis).contiguous()))
        if isinstance(layer, torch.nn.Linear):
            layer.out_features = count
    for module in model.modules():
        if "num_labels" in vars(module):
            module.num_labels = count
    model.config.id2label, model.config.label2id = config.id2label, config.label2id
    model.config.problem_type = config.problem_type
