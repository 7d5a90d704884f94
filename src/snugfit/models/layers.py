"""Subclasses of torch's layers that add their gradients straight into the parameter store.

Autograd would build each weight's gradient anew for every micro-batch, and for an embedding table a
dense one. These layers also work on a weight that is streamed or quantised (`engine/weight.py`).

The classes keep their parents' parameters, so the model saves as a stock one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from snugfit.engine.devices import device_of
from snugfit.engine.products import Products
from snugfit.engine.slices import TrainedWeight
from snugfit.engine.weight import ResidentWeight, Tiles, weight_of
from snugfit.models.dropout import Dropout
from snugfit.models.lora_table import TableLora
from snugfit.models.token_rows import TokenRows


class Linear(torch.nn.Linear):
    half_dtype: torch.dtype | None = None
    """The precision of matrix products, if it is not the weight's own."""
    is_never_half = False
    """For a layer whose outputs are the answers. Half precision would round many to one value."""
    skips_forward = skips_backward = False
    """See `without_products`."""
    needs_own_product = False
    """Whether a gradient depends on its product, even if its result is only added to another."""
    transposed = False
    has_token_rows = has_lora_table = False
    token_rows: TokenRows
    lora_table: TableLora

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.is_never_half:
            with torch.autocast(input.device.type, enabled=False):
                return _LinearFunction.apply(input.to(self.weight), self.weight, self.bias, self)
        input = input.to(self.half_dtype or input.dtype)
        output = _LinearFunction.apply(input, self.weight, self.bias, self)
        if self.has_lora_table:
            return self.lora_table.add_to_logits(output, input)
        if self.has_token_rows:
            return self.token_rows.replace_logits(output, input, self.bias)
        return output

    def bias_in(self, dtype: torch.dtype) -> torch.Tensor | None:
        """Detached. A bias is never streamed."""
        return self.bias if self.bias is None else ResidentWeight(self.bias).to(dtype)

    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, products: Products, *, by_transpose: bool
    ) -> torch.Tensor:
        tiles = weight_of(self.weight).tiles(x.dtype)
        if by_transpose:
            return times_transpose(x, tiles, len(self.weight), bias, products)
        return times_weight(x, tiles, bias, products)

    def add_to_gradient(self, left: torch.Tensor, right: torch.Tensor, products: Products) -> None:
        """`weight.grad += left.T @ right`."""
        weight = weight_of(self.weight)
        for span in weight.gradient_spans():
            with weight.adding_to_gradient(span) as gradient:
                products.add_product(gradient, left[:, span].T, right)


def times_transpose(
    x: torch.Tensor, tiles: Tiles, rows: int, bias: torch.Tensor | None, products: Products
) -> torch.Tensor:
    """`x @ weight.T + bias`, for a weight of so many rows. A tile gives some of the columns."""
    output = None
    for span, tile in tiles:
        if len(tile) == rows:
            return products.matmul(x, tile.T, bias)
        output = x.new_zeros(len(x), rows) if output is None else output
        products.add_product(output[:, span], x, tile.T)
    assert output is not None
    return output if bias is None else output.add_(bias)


def times_weight(
    x: torch.Tensor, tiles: Tiles, bias: torch.Tensor | None, products: Products
) -> torch.Tensor:
    """`x @ weight + bias`. Each tile adds to the whole result."""
    output = None
    for span, tile in tiles:
        if output is None:
            output = products.matmul(x[:, span], tile, bias)
        else:
            products.add_product(output, x[:, span], tile)
    assert output is not None
    return output


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Whether the layer computes `F.linear` of its own parameters, and they hold their values."""
    return type(layer) is Linear and weight_of(layer.weight).is_resident


@contextmanager
def without_products(layers: Iterable[torch.nn.Module], *, backward: bool) -> Iterator[None]:
    """These layers give zeros and read no weights: going forward, and perhaps `backward` too."""
    # peft's LoRA only adds to the result of the layer that it wraps.
    inner: set[Any] = {getattr(layer, "base_layer", layer) for layer in layers}
    inner = {layer for layer in inner if backward or not getattr(layer, "needs_own_product", False)}
    # Those that an outer context has taken are left to it.
    inner = {layer for layer in inner if "skips_forward" not in vars(layer)}
    for layer in inner:
        layer.skips_forward, layer.skips_backward = True, backward
    try:
        yield
    finally:
        for layer in inner:
            del layer.skips_forward, layer.skips_backward


class TransposedLinear(Linear, Conv1D):  # type: ignore[misc]
    """GPT-2's, whose weight is [in, out]."""

    transposed = True


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, layer: Linear
    ) -> torch.Tensor:
        products = device_of(input.device).products(input.dtype, weight.shape)
        ctx.layer, ctx.shape, ctx.products = layer, input.shape, products
        flat = input.flatten(0, -2) if input.ndim > 1 else input[None]
        padded = products.padded(flat)
        ctx.save_for_backward(padded if weight.requires_grad else None)
        if layer.skips_forward:
            return input.new_zeros(*input.shape[:-1], weight.shape[layer.transposed])
        bias = layer.bias_in(input.dtype)
        output = layer.multiply(padded, bias, products, by_transpose=not layer.transposed)[
            : len(flat)
        ]
        # Models change a layer's output in place, which autograd forbids for a view made here.
        return output.view(*input.shape[:-1], output.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, products, (input,) = ctx.layer, ctx.products, ctx.saved_tensors
        if layer.skips_backward:
            return grad_output.new_zeros(ctx.shape), None, None, None
        flat = grad_output.reshape(-1, grad_output.shape[-1])
        padded = products.padded(flat)
        if input is not None:
            left, right = (input, padded) if layer.transposed else (padded, input)
            layer.add_to_gradient(left, right, products)
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = layer.multiply(padded, None, products, by_transpose=layer.transposed)
            grad_input = grad_input[: len(flat)].view(ctx.shape)
        grad_bias = products.sum_rows(flat, layer.bias.dtype) if ctx.needs_input_grad[2] else None
        # The weight's gradient has been added to the store already, so autograd gets None.
        return grad_input, None, grad_bias, None


class Embedding(torch.nn.Embedding):
    gradient_rows: torch.Tensor | None = None
    """If only some rows train, each id's row in the gradient."""
    has_token_rows = has_lora_table = False
    token_rows: TokenRows
    lora_table: TableLora

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = Lookup.apply(input, self.weight, self)
        if self.has_lora_table:
            return self.lora_table.embed(input, output, self.padding_idx)
        return self.token_rows.embed(input, output) if self.has_token_rows else output

    def train_only(self, weight: TrainedWeight, ids: np.ndarray) -> None:
        device = self.weight.device
        weight.active_rows = torch.from_numpy(ids.astype(np.int64)).to(device)
        row_of_id = torch.full((self.num_embeddings,), -1, device=device)
        row_of_id[weight.active_rows] = torch.arange(len(ids), device=device)
        self.gradient_rows = row_of_id


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, table: torch.Tensor, layer: Embedding) -> torch.Tensor:
        ctx.layer, ctx.ids = layer, ids
        return weight_of(layer.weight).look_up(ids).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, None, None]:
        layer, rows = ctx.layer, ctx.ids.reshape(-1)
        flat = grad_output.reshape(len(rows), -1)
        if layer.padding_idx is not None:
            # Not a product with 0: Gemma 3n gives NaN to the padding's row of zeros.
            flat = flat.masked_fill((rows == layer.padding_idx).unsqueeze(1), 0)
        if layer.gradient_rows is not None:
            rows = layer.gradient_rows[rows]
        weight_of(layer.weight).index_add_to_gradient(rows, flat)
        return None, None, None


def swap_layers(model: torch.nn.Module) -> None:
    """Exact types only, since a subclass may compute something else.

    A subclass of Embedding, such as Gemma's scaled one, keeps its own forward. Only its call of
    `super().forward` comes here.
    """
    swaps: dict[type, type] = {
        torch.nn.Linear: Linear,
        Conv1D: TransposedLinear,
        torch.nn.Embedding: Embedding,
        torch.nn.Dropout: Dropout,
    }
    for module in model.modules():
        unusual = getattr(module, "max_norm", None) or getattr(module, "scale_grad_by_freq", False)
        if unusual or isinstance(module, Embedding):
            continue
        if (cls := type(module)) in swaps:
            module.__class__ = swaps[cls]
        elif isinstance(module, torch.nn.Embedding):
            module.__class__ = type(cls.__name__, (cls, Embedding), {})
