"""The routed experts of a mixture, over weights that may be streamed.

transformers keeps each projection of all a layer's experts in one 3-D weight. Here the tokens are
sorted by expert, so that each expert's matrix is read once, and only if a token has chosen it.
"""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.weight import weight_of
from snugfit.models.layers import Linear, times_transpose, times_weight
from snugfit.models.lora_experts import ExpertsLora
from snugfit.system import internals

_TRIAL_WIDTH, _TRIAL_TOKENS = 4, 3


class Experts(torch.nn.Module):
    """It goes in front of a stock class, whose parameters and activation it keeps."""

    half_dtype: torch.dtype | None = None
    is_never_half = False
    skips_forward = skips_backward = False
    """These four are as in `Linear`."""
    is_transposed: bool
    """Whether an expert's matrix is [in, out]."""
    is_routed = True
    act_fn: Any
    adapters: Mapping[str, ExpertsLora] = {}
    """By the name of the weight."""

    def forward(
        self, hidden: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        chosen, order = top_k_index.flatten().sort(stable=True)
        counts = chosen.bincount(minlength=len(self.get_parameter("down_proj"))).tolist()
        tokens = hidden.to(self.half_dtype or hidden.dtype)[order // top_k_index.shape[1]]
        outputs = self.of_sorted(tokens, counts)[order.argsort()].unflatten(0, top_k_index.shape)
        return (outputs * top_k_weights[..., None].to(hidden.dtype)).sum(1).to(hidden.dtype)

    def of_sorted(self, tokens: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """`counts` says how many of the tokens go to each expert in turn."""
        if hasattr(self, "gate_up_proj"):
            inner = internals.apply_gate(self, self.project("gate_up_proj", tokens, counts))
        else:
            inner = self.act_fn(self.project("up_proj", tokens, counts))
        return self.project("down_proj", inner.to(tokens.dtype), counts)

    def project(self, name: str, tokens: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
        if not (adapter := self.adapters.get(name)) or not adapter.enabled:
            return self.multiply(tokens, weight, bias, counts, self.is_transposed)
        # The adapter comes first, for the same reason as in a linear layer.
        update = adapter(self, tokens, counts)
        return self.multiply(tokens, weight, bias, counts, self.is_transposed).add_(update)

    def multiply(
        self,
        tokens: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        counts: Sequence[int],
        is_transposed: bool,
    ) -> torch.Tensor:
        return _GroupedProduct.apply(tokens, weight, bias, self, counts, is_transposed)


class _UnroutedExperts(Experts):
    """Llama 4's, whose caller gives every expert a copy of every token."""

    is_transposed: ClassVar[bool] = True  # type: ignore[misc]
    is_routed = False

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        experts, tokens = len(self.get_parameter("down_proj")), hidden.flatten(0, -2)
        counts = [len(tokens) // experts] * experts
        return self.of_sorted(tokens.to(self.half_dtype or tokens.dtype), counts).to(tokens.dtype)


def _groups(counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Each expert that has tokens, and which they are."""
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return ((expert, slice(*span)) for expert, span in enumerate(ends) if span[1] > span[0])


def _multiply(
    tokens: torch.Tensor, weight: torch.Tensor, counts: Sequence[int], *, by_transpose: bool
) -> torch.Tensor:
    products = device_of(tokens.device).products(tokens.dtype, weight.shape[1:])
    output = tokens.new_empty(len(tokens), weight.shape[1 if by_transpose else 2])
    for expert, span in _groups(counts):
        rows, tiles = (
            products.padded(tokens[span]),
            weight_of(weight).of_expert(expert, tokens.dtype),
        )
        if by_transpose:
            product = times_transpose(rows, tiles, weight.shape[1], None, products)
        else:
            product = times_weight(rows, tiles, None, products)
        output[span] = product[: counts[expert]]
    return output


class _GroupedProduct(torch.autograd.Function):
    """Like `Linear`, it adds the weight's gradient straight into the parameter store."""

    @staticmethod
    def forward(
        ctx: Any,
        tokens: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        layer: Experts,
        counts: Sequence[int],
        is_transposed: bool,
    ) -> torch.Tensor:
        ctx.layer, ctx.counts, ctx.is_transposed = layer, counts, is_transposed
        ctx.weight, ctx.bias, ctx.shape = weight, bias, tokens.shape
        ctx.save_for_backward(tokens if weight.requires_grad else None)
        if layer.skips_forward:
            return tokens.new_zeros(len(tokens), weight.shape[2 if is_transposed else 1])
        output = _multiply(tokens, weight, counts, by_transpose=not is_transposed)
        for expert, span in _groups(counts) if bias is not None else ():
            output[span] += ctx.bias[expert]
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, counts, (tokens,) = ctx.weight, ctx.counts, ctx.saved_tensors
        grad_tokens = grad_bias = None
        if ctx.layer.skips_backward:
            return grad.new_zeros(ctx.shape), *[None] * 5
        if tokens is not None:
            left, right = (tokens, grad) if ctx.is_transposed else (grad, tokens)
            _add_to_gradient(weight, left, right, counts)
        if ctx.needs_input_grad[0]:
            grad_tokens = _multiply(grad, weight, counts, by_transpose=ctx.is_transposed)
        if ctx.needs_input_grad[2]:
            grad_bias = torch.zeros_like(ctx.bias)
            for expert, span in _groups(counts):
                grad_bias[expert] = grad[span].sum(0, dtype=grad_bias.dtype)
        return grad_tokens, None, grad_bias, None, None, None


def _add_to_gradient(
    parameter: torch.Tensor, left: torch.Tensor, right: torch.Tensor, counts: Sequence[int]
) -> None:
    """`left.T @ right` of each expert's tokens."""
    weight, height = weight_of(parameter), parameter.shape[1]
    products = device_of(left.device).products(left.dtype, parameter.shape[1:])
    for expert, span in _groups(counts):
        own_left, own_right = products.padded(left[span]), products.padded(right[span])
        for rows in weight.expert_gradient_spans():
            first = expert * height + rows.start
            with weight.adding_to_gradient(slice(first, expert * height + rows.stop)) as gradient:
                products.add_product(gradient, own_left[:, rows].T, own_right)


def expert_weights(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The 3-D weights of a module of experts, by name, without their adapters' factors."""
    own = module.named_parameters(recurse=False)
    found = {name: p for name, p in own if p.ndim == 3 and not name.startswith("lora_")}
    is_experts = found.keys() in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
    return found if is_experts else {}


def matrices_in(layer: torch.nn.Module) -> list[torch.Tensor]:
    """What a linear layer or a module of experts multiplies by. Other modules have none."""
    if isinstance(layer, Linear):
        return [layer.weight]
    return [*expert_weights(layer).values(), *factors_in(layer)]


def factors_in(module: torch.nn.Module) -> list[torch.Tensor]:
    """Those of its adapters, if it is a module of experts."""
    adapters = module.adapters.values() if isinstance(module, Experts) else ()
    return [factor for adapter in adapters for factor in (adapter.a, adapter.b)]


def swap_experts(model: torch.nn.Module) -> None:
    """Those of a class that fails its trial keep their stock code, and are then not streamed."""
    passed: dict[type, bool] = {}
    for module in model.modules():
        if expert_weights(module) and not isinstance(module, Experts):
            stock: type = type(module)
            ours = _our_class(stock, hasattr(module, "is_transposed"))
            if ours not in passed:
                passed[ours] = _passes_trial(module, ours)
            if passed[ours]:
                module.__class__ = ours


@functools.cache
def _our_class(stock: type, is_routed: bool) -> type:
    return type(stock.__name__, (Experts if is_routed else _UnroutedExperts, stock), {})


def _passes_trial(module: Any, ours: type) -> bool:
    """On a copy whose experts are only a few units wide, against the stock forward."""
    random, is_routed = torch.Generator().manual_seed(0), not issubclass(ours, _UnroutedExperts)
    is_transposed = getattr(module, "is_transposed", True)
    experts, *sizes = module.down_proj.shape
    hidden_size, width = sizes[::-1] if is_transposed else sizes

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device="cpu")

    with internals.trial_context(torch.device("cpu")), torch.no_grad():
        # A deep copy with the real parameters left out. The stock code then runs its plain loop.
        left_out = {id(parameter): None for parameter in module.parameters(recurse=False)}
        small = copy.deepcopy(module, left_out)
        internals.use_plain_experts(small)
        for name, parameter in module.named_parameters(recurse=False):
            shape = list(parameter.shape)
            is_inner_first = name.startswith("down_proj") == is_transposed
            if parameter.ndim == 3 or not name.startswith("down_proj"):
                axis = 1 if parameter.ndim == 2 or is_inner_first else 2
                shape[axis] = shape[axis] // width * _TRIAL_WIDTH
            setattr(small, name, torch.nn.Parameter(draw(*shape)))
        hidden = draw(_TRIAL_TOKENS * (1 if is_routed else experts), hidden_size) / hidden_size**0.5
        weights, chosen = draw(_TRIAL_TOKENS, experts).topk(min(2, experts))
        inputs = (hidden, chosen, weights) if is_routed else (hidden,)
        try:
            expected = small(*inputs)
            small.__class__ = ours
            return bool((small(*inputs) - expected).norm() <= 1e-4 * expected.norm())
        except (RuntimeError, TypeError, AttributeError):
            return False
