"""Our kernels in place of a stock block's norms, gated MLPs, rotary embeddings and GELUs.

Each is recognised by what it computes in a small trial, and not by its class.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import NewGELUActivation

from snugfit.models.fused import Kernels, plain
from snugfit.models.overrides import Override, overriding
from snugfit.system import internals

_ROTATE = "apply_rotary_pos_emb"
_CPU = torch.device("cpu")


class Fusions:
    """Of one model. Each function in an override takes the kernels as its first argument."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    def of(self, modules: Iterable[Any]) -> list[Override]:
        found: dict[tuple[object, str], Callable[..., Any]] = {}
        with internals.trial_context(_CPU), torch.no_grad(), _CPU:
            for module in modules:
                if forward := self._forward_of(module):
                    found[module, "forward"] = forward
                source = sys.modules.get(type(module).__module__)
                if (rotate := getattr(source, _ROTATE, None)) and self._once(_is_rotation, rotate):
                    found[source, _ROTATE] = functools.partial(_rotate, rotate)
        return [(target, name, function) for (target, name), function in found.items()]

    def _once(self, trial: Callable[[Any], Any], subject: Any, key: object = None) -> Any:
        if (key := key or subject) not in self._known:
            try:
                self._known[key] = trial(subject)
            except (RuntimeError, TypeError, ValueError, AttributeError):
                self._known[key] = None
        return self._known[key]

    def _forward_of(self, module: Any) -> Callable[..., Any] | None:
        children = dict(module.named_children())
        if type(module) is NewGELUActivation:
            return _tanh_gelu
        if children.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}:
            key = type(module), type(module.act_fn), _numbers_of(module)
            return (
                functools.partial(_swiglu, module) if self._once(_is_swiglu, module, key) else None
            )
        weights = {name: p.shape for name, p in module.named_parameters()}
        if not children and weights.keys() == {"weight"} and len(weights["weight"]) == 1:
            offset = self._once(_rms_norm_offset, module, (type(module), _numbers_of(module)))
            return None if offset is None else functools.partial(_rms_norm, module, offset)
        return None


def _numbers_of(module: torch.nn.Module) -> str:
    """Two modules of one class compute the same unless these differ."""
    plain_types = bool, int, float, str, list, tuple
    return repr([item for item in vars(module).items() if isinstance(item[1], plain_types)])


def _takes_one_tensor(module: torch.nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _draw(*shape: int) -> Tensor:
    """Rows of very different sizes, in which an epsilon or a clamp shows."""
    return torch.randn(shape) * torch.logspace(-4, 2, shape[-2])[:, None]


def _agree(found: Tensor, expected: Tensor) -> bool:
    errors = (found - expected).norm(dim=-1)
    return found.shape == expected.shape and bool((errors <= 1e-5 * expected.norm(dim=-1)).all())


def _epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def _rms_norm_offset(norm: Any) -> int | None:
    """What it adds to its weight, which is 1 in Gemma. None for any other function."""
    weight, hidden = torch.randn(norm.weight.shape), _draw(1, 7, len(norm.weight))
    with overriding([(norm, "weight", weight), (norm, "training", True)]):
        stock = norm.forward(hidden)
    ours = (plain.rms_norm(hidden, weight + n, _epsilon(norm), dtype=weight.dtype) for n in (0, 1))
    offsets = (offset for offset, result in enumerate(ours) if _agree(result, stock))
    return next(offsets, None) if _takes_one_tensor(norm) else None


def _rms_norm(norm: Any, offset: int, kernels: Kernels, hidden: Tensor) -> Tensor:
    return kernels.rms_norm(hidden, norm.weight + offset if offset else norm.weight, _epsilon(norm))


def _is_swiglu(mlp: Any) -> bool:
    hidden = _draw(1, 7, 16)
    projections = {"gate_proj": torch.clone, "up_proj": torch.cos, "down_proj": torch.neg}
    with overriding([*((mlp, *item) for item in projections.items()), (mlp, "training", True)]):
        stock = mlp.forward(hidden)
    return _takes_one_tensor(mlp) and _agree(-plain.swiglu(hidden, hidden.cos()), stock)


def _swiglu(mlp: Any, kernels: Kernels, hidden: Tensor) -> Tensor:
    tokens = hidden.flatten(0, -2)
    output = mlp.down_proj(kernels.swiglu(mlp.gate_proj(tokens), mlp.up_proj(tokens)))
    return output.view(*hidden.shape[:-1], -1)


def _is_rotation(stock: Callable[..., Any]) -> bool:
    query, key, angles = _draw(1, 4, 7, 8), _draw(1, 2, 7, 8), torch.randn(1, 7, 8)
    inputs = query, key, angles.cos(), angles.sin()
    ours = _rotated(plain.rotate, *inputs)
    return all(_agree(*pair) for pair in zip(ours, stock(*inputs), strict=True))


def _rotated(rotate: Callable[..., Any], query: Tensor, key: Tensor, *angles: Tensor) -> Any:
    by_token = (part.squeeze(0).transpose(0, 1) for part in (query, key))
    return tuple(part.transpose(0, 1)[None] for part in rotate(*by_token, *angles))


def _rotate(stock: Callable[..., Any], kernels: Kernels, *inputs: Tensor, **options: Any) -> Any:
    """Some models rotate only part of each head."""
    is_whole = len(inputs) == 4 and inputs[2].shape == (1, *inputs[0].shape[2:])
    if options or not is_whole or len(inputs[0]) != 1:
        return stock(*inputs, **options)
    return _rotated(kernels.rotate, *inputs)


def _tanh_gelu(kernels: Kernels, hidden: Tensor) -> Tensor:
    """transformers computes this same formula in eight separate operations."""
    return F.gelu(hidden, approximate="tanh")
