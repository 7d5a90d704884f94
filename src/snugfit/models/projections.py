"""Several linear layers with one input, such as query, key and value, as one matrix product.

A small model on a GPU waits for kernel launches, and not for arithmetic. Joining the matrices anew
for each product is one launch, and leaves the model's parameters as they are.
"""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.weight import weight_of
from snugfit.models.layers import Linear, is_plain_linear
from snugfit.system import internals

# Copying a larger matrix would take longer than the launches that it saves.
_MAX_JOINED_NUMEL = 2**22


def project(input: torch.Tensor, layers: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Each layer's output. `input` is [tokens, features], in the precision of the products."""
    if not device_of(input.device).batches_launches or not _can_join(layers):
        return [layer(input) for layer in layers]
    joined = _JoinedProduct.apply(input, layers, *_parameters(layers))
    return joined.split([len(layer.weight) for layer in layers], dim=1)


def _parameters(layers: Sequence[Linear]) -> list[torch.Tensor]:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return [*(layer.weight for layer in layers), *biases]


def _can_join(layers: Sequence[Any]) -> bool:
    if not all(map(is_plain_linear, layers)):
        return False
    parameters = _parameters(layers)
    return (
        sum(layer.weight.numel() for layer in layers) <= _MAX_JOINED_NUMEL
        and len({layer.bias is None for layer in layers}) == 1
        and len({parameter.requires_grad for parameter in parameters}) == 1
    )


def _joined_weight(layers: Sequence[Linear], dtype: torch.dtype) -> torch.Tensor:
    matrices: Any = [weight_of(layer.weight).whole(dtype) for layer in layers]
    if all(matrix is not None for matrix in matrices):
        return torch.cat(matrices)
    return torch.cat([layer.weight for layer in layers]).to(dtype)


class _JoinedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, layers: Sequence[Linear], *parameters: torch.Tensor
    ) -> torch.Tensor:
        ctx.layers = layers
        ctx.save_for_backward(input if parameters[0].requires_grad else None)
        weight = _joined_weight(layers, input.dtype)
        if layers[0].bias is None:
            return input @ weight.T
        biases: Any = [layer.bias_in(input.dtype) for layer in layers]
        return torch.addmm(torch.cat(biases), input, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layers, (input,) = ctx.layers, ctx.saved_tensors
        parameters, grad_input = _parameters(layers), None
        if input is not None:
            sizes, dtype = [len(layer.weight) for layer in layers], parameters[0].dtype
            # A list of tensors is added in one launch only if all of them have the same dtype.
            gradients = [*(grad_output.T @ input).to(dtype).split(sizes)]
            if layers[0].bias is not None:
                gradients += grad_output.sum(0, dtype=dtype).split(sizes)
            totals: Any = [parameter.grad for parameter in parameters]
            internals.foreach_add_(totals, gradients)
        if ctx.needs_input_grad[0]:
            grad_input = grad_output @ _joined_weight(layers, grad_output.dtype)
        return grad_input, None, *[None] * len(parameters)
