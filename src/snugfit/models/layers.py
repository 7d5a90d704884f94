"""Subclasses of torch's layers that add their gradients straight into the parameter store.

Autograd would build each weight's gradient anew for every micro-batch, and for an embedding table a
dense one. These layers also stream a weight that is not on the device (`engine/stored.py`).

The classes keep their parents' parameters, so the model saves as a stock one.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from snugfit.engine import onednn
from snugfit.engine.slices import Weight
from snugfit.engine.stored import ALL_ROWS, Tiles, adding_to_gradient, stored_of, tiles_of
from snugfit.models.dropout import Dropout


class Linear(torch.nn.Linear):
    half_dtype: torch.dtype | None = None
    """The precision of matrix products, if it is not the weight's own."""
    half_copy: torch.Tensor | None = None
    """The weight in `half_dtype`, renewed once a step. Without it, each product casts anew."""
    half_bias: torch.Tensor | None = None
    """The same for the bias."""
    transposed = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input = input.to(self.half_dtype or input.dtype)
        return _LinearFunction.apply(input, self.weight, self.bias, self)

    def bias_in(self, dtype: torch.dtype) -> torch.Tensor | None:
        if self.half_bias is not None and self.half_bias.dtype == dtype:
            return self.half_bias
        return self.bias if self.bias is None else self.bias.to(dtype)

    def tiles(self, dtype: torch.dtype) -> Tiles:
        if self.half_copy is not None and self.half_copy.dtype == dtype:
            return iter([(ALL_ROWS, self.half_copy)])
        return tiles_of(self.weight, dtype)

    def times_transpose(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`x @ weight.T + bias`. Each tile gives some of the result's columns."""
        use_onednn, output = onednn.is_wide(self.weight), None
        for span, tile in self.tiles(x.dtype):
            if len(tile) == len(self.weight):
                return onednn.matmul(x, tile.T, bias, use_onednn=use_onednn)
            output = x.new_zeros(len(x), len(self.weight)) if output is None else output
            onednn.add_product(output[:, span], x, tile.T, use_onednn=use_onednn)
        assert output is not None
        return output if bias is None else output.add_(bias)

    def times_weight(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`x @ weight + bias`. Each tile adds to the whole result."""
        use_onednn, output = onednn.is_wide(self.weight), None
        for span, tile in self.tiles(x.dtype):
            if output is None:
                output = onednn.matmul(x[:, span], tile, bias, use_onednn=use_onednn)
            else:
                onednn.add_product(output, x[:, span], tile, use_onednn=use_onednn)
        assert output is not None
        return output

    def add_to_gradient(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """`weight.grad += left.T @ right`."""
        stored, use_onednn = stored_of(self.weight), onednn.is_wide(self.weight)
        for span in stored.spans if stored else [ALL_ROWS]:
            with adding_to_gradient(self.weight, span) as gradient:
                onednn.add_product(gradient, left[:, span].T, right, use_onednn=use_onednn)


class TransposedLinear(Linear, Conv1D):  # type: ignore[misc]
    """GPT-2's, whose weight is [in, out]."""

    transposed = True


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, layer: Linear
    ) -> torch.Tensor:
        ctx.layer, ctx.shape, ctx.pads = layer, input.shape, onednn.is_wide(weight)
        flat = input.flatten(0, -2) if input.ndim > 1 else input[None]
        # In half precision on a CPU, the token count is rounded up so that oneDNN reuses kernels.
        padded = onednn.padded(flat) if ctx.pads else flat
        ctx.save_for_backward(padded if weight.requires_grad else None)
        multiply = layer.times_weight if layer.transposed else layer.times_transpose
        output = multiply(padded, layer.bias_in(input.dtype))[: len(flat)]
        # Models change a layer's output in place, which autograd forbids for a view made here.
        return output.view(*input.shape[:-1], output.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, (input,) = ctx.layer, ctx.saved_tensors
        flat = grad_output.reshape(-1, grad_output.shape[-1])
        padded = onednn.padded(flat) if ctx.pads else flat
        if input is not None:
            layer.add_to_gradient(*((input, padded) if layer.transposed else (padded, input)))
        grad_input = None
        if ctx.needs_input_grad[0]:
            multiply = layer.times_transpose if layer.transposed else layer.times_weight
            grad_input = multiply(padded, None)[: len(flat)].view(ctx.shape)
        grad_bias = _sum_rows(flat, layer.bias.dtype) if ctx.needs_input_grad[2] else None
        # The weight's gradient has been added to the store already, so autograd gets None.
        return grad_input, None, grad_bias, None


def _sum_rows(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Given a dtype, a CPU first copies all the rows to it. Without one it still adds in fp32, and
    # rounds only the result. In fp16 that result could overflow.
    if rows.is_cpu and rows.dtype == torch.bfloat16:
        return rows.sum(0).to(dtype)
    return rows.sum(0, dtype=dtype)


class Embedding(torch.nn.Embedding):
    active: tuple[Weight, torch.Tensor] | None = None
    """If only some rows train: their Weight, and each id's row in its gradient."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return Lookup.apply(input, self.weight, self)

    def train_only(self, weight: Weight, ids: np.ndarray) -> None:
        device = self.weight.device
        weight.active_rows = torch.from_numpy(ids.astype(np.int64)).to(device)
        row_of_id = torch.full((self.num_embeddings,), -1, device=device)
        row_of_id[weight.active_rows] = torch.arange(len(ids), device=device)
        self.active = weight, row_of_id


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, table: torch.Tensor, layer: Embedding) -> torch.Tensor:
        ctx.layer, ctx.ids = layer, ids
        stored = stored_of(layer.weight)
        return (stored.look_up(ids) if stored else F.embedding(ids, table)).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, None, None]:
        layer, rows = ctx.layer, ctx.ids.reshape(-1)
        flat = grad_output.reshape(len(rows), -1)
        if layer.padding_idx is not None:
            flat = flat * (rows != layer.padding_idx).unsqueeze(1)
        gradient = layer.weight.grad
        if layer.active:
            weight, row_of_id = layer.active
            gradient, rows = weight.gradient, row_of_id[rows]
        if gradient is not None:
            gradient.index_add_(0, rows, flat)
        elif (stored := stored_of(layer.weight)) and stored.gradient:
            stored.gradient.index_add(rows, flat)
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
