"""Mean pooling in a stock classifier, whose head reads only the first token.

The encoder gets one more layer. Its queries and keys are zero, so every token attends evenly to
the row's tokens. Its value and output matrices are large multiples of the identity, so their mean
drowns the residual. Its MLP is zero. The first token thus leaves it as the normalised mean, and any
program that runs the family runs this model.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.engine.activation_checkpointing import layers_of
from snugfit.models.huggingface.weight_files import SavedTensor

_MARK = "last_layer_pools"
"""The key in config.json. transformers keeps it and never reads it."""
_BERT = "attention.self.value", "attention.output.dense"
_VALUE_AND_OUTPUT = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "distilbert": ("attention.v_lin", "attention.out_lin"),
    "deberta-v2": ("attention.self.value_proj", "attention.output.dense"),
    # All its layers share a bias for each distance, so its mean is a weighted one.
    "mpnet": ("attention.attn.v", "attention.attn.o"),
}
# Of each matrix. The residual is then 1/256 of the sum, which is still far from fp16's limit.
_GAIN = 16.0


def is_possible(config: Any, *, lora: bool) -> bool:
    """An adapter cannot add a layer to its base model, nor change that one's config."""
    has_way = config.model_type in _VALUE_AND_OUTPUT or hasattr(config, "classifier_pooling")
    return has_way and not (lora or getattr(config, "is_decoder", False))


def has_layer(config: Any) -> bool:
    return bool(getattr(config, _MARK, False))


def set_pooling(config: Any, *, by_mean: bool) -> None:
    """Otherwise the head reads the family's own token."""
    if hasattr(config, "classifier_pooling") and config.model_type not in _VALUE_AND_OUTPUT:
        # ModernBERT has a setting for it.
        config.classifier_pooling = "mean" if by_mean else "cls"
    elif by_mean and not has_layer(config):
        config.num_hidden_layers += 1
        setattr(config, _MARK, True)


def remove_layer(config: Any) -> None:
    """For a task that needs each token's own vector."""
    if vars(config).pop(_MARK, False):
        config.num_hidden_layers -= 1


def freeze_layer(model: Any) -> None:
    """It has no dropout either, and so stays a mean."""
    for layer in layers_of(model.base_model)[-1:] if has_layer(model.config) else ():
        for module in layer.requires_grad_(False).modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0


@dataclass(frozen=True)
class _Diagonal:
    """A matrix with one value on its diagonal, or a vector full of it. It takes no memory."""

    shape: torch.Size
    dtype: torch.dtype
    value: float

    def read(self, start: int, stop: int) -> torch.Tensor:
        stride = self.shape[1] + 1 if len(self.shape) == 2 else 1
        values = torch.zeros(stop - start, dtype=self.dtype)
        values[-start % stride :: stride] = self.value
        return values


def tensors_for(config: Any, files: Mapping[str, SavedTensor]) -> dict[str, SavedTensor]:
    """A checkpoint's tensors, for a config that has since gained or lost the layer."""
    number, tensors = config.num_hidden_layers - 1, dict(files)
    if not has_layer(config):
        return {key: saved for key, saved in files.items() if f"layer.{number + 1}." not in key}
    identities = [f"{name}.weight" for name in _VALUE_AND_OUTPUT[config.model_type]]
    for key, saved in files.items():
        if found := re.fullmatch(rf"(.*\blayer\.){number - 1}\.(.+)", key):
            prefix, name = found.groups()
            # Old checkpoints call a norm's weight gamma.
            is_norm = len(saved.shape) == 1 and name.endswith(("weight", "gamma"))
            value = _GAIN if name in identities else float(is_norm)
            tensors[f"{prefix}{number}.{name}"] = _Diagonal(saved.shape, saved.dtype, value)
    return tensors
