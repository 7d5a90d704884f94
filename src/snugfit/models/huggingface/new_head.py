"""A classifier's new head as a linear model: reading its inputs, and setting its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.activations import ACT2FN

from snugfit.engine.weight import weight_of
from snugfit.models.network import LinearHead

FITTED_MARK = "head_was_fitted"
"""A key in config.json, so that a later run on this folder also leaves the head's dropout off."""
# The layer that comes before the last, and the activation between them.
_HIDDEN_LAYERS = {
    "bert": ("bert.pooler.dense", "tanh"),
    "albert": ("albert.pooler", "tanh"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), ("classifier.dense", "tanh")),
    "electra": ("classifier.dense", "gelu"),
    "distilbert": ("pre_classifier", "relu"),
    "deberta-v2": ("pooler.dense", "gelu"),
    "bart": ("classification_head.dense", "tanh"),
}
# Each activation is nearly linear for inputs with this mean and deviation.
_MEANS, _DEVIATION = {"tanh": 0.0, "relu": 1.0, "gelu": 1.0}, 0.25


def _heads(model: Any) -> Iterator[torch.nn.Module]:
    """Every module outside the encoder."""
    return (
        m for child in model.children() if child is not model.base_model for m in child.modules()
    )


def last_layer(model: Any) -> torch.nn.Linear | None:
    """The one that gives a classifier's outputs."""
    linears = [module for module in _heads(model) if isinstance(module, torch.nn.Linear)]
    return linears[-1] if linears and linears[-1].out_features == model.config.num_labels else None


def _activation(config: Any) -> str | None:
    _, usual = _HIDDEN_LAYERS.get(config.model_type, (None, None))
    return usual and getattr(config, "pooler_hidden_act", usual)


def hidden_layer(model: Any) -> torch.nn.Linear | None:
    """The head's first layer, if it has two and that one can be set to pass its inputs on."""
    if _activation(model.config) not in _MEANS:
        return None
    return model.get_submodule(_HIDDEN_LAYERS[model.config.model_type][0])


def switch_off_dropout(model: Any) -> None:
    """In the head.

    A fitted head magnifies the small differences between vectors. Dropout's noise is in proportion
    to the vectors themselves, and would swamp those.
    """
    for module in _heads(model):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


@torch.no_grad()
def _assign(layer: torch.nn.Linear, weight: torch.Tensor, bias: torch.Tensor) -> None:
    for parameter, values in ((layer.weight, weight), (layer.bias, bias)):
        if parameter is not None:
            parameter.copy_(values)
            if (half_copy := weight_of(parameter).half_copy) is not None:
                half_copy.copy_(parameter)


class TransformerHead(LinearHead):
    def __init__(self, model: Any, *, keeps_hidden_layer: bool) -> None:
        last = last_layer(model)
        assert last is not None, "`HuggingFaceModel.why_no_head_fit` found it."
        self._last, self._hidden = last, None if keeps_hidden_layer else hidden_layer(model)
        self._activation = _activation(model.config)
        self.outputs, self.width = last.weight.shape
        self.has_bias = last.bias is not None

    @contextmanager
    def giving_vectors(self) -> Iterator[None]:
        seen: list[torch.Tensor] = []

        def keep(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            seen[:] = inputs[:1]

        with (
            (self._hidden or self._last).register_forward_pre_hook(keep),
            self._last.register_forward_hook(lambda *given: seen.pop().float()),
        ):
            yield

    def pass_on(self, vectors: torch.Tensor, deviations: torch.Tensor) -> torch.Tensor:
        if self._hidden is None or self._activation is None:
            return vectors.clone()
        scales = _DEVIATION / deviations
        bias = _MEANS[self._activation] - scales * vectors.mean(0)
        _assign(self._hidden, scales.diag(), bias)
        return ACT2FN[self._activation](torch.addcmul(bias, vectors, scales))

    def assign(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        _assign(self._last, weight, bias)
