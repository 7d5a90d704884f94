"""Subclasses of torch's layers that add their gradients straight into the parameter store.

Autograd would build each weight's gradient anew for every micro-batch, and for an embedding table a
dense one. The classes keep their parents' parameters, so the model saves as a stock one.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from snugfit.engine import onednn
from snugfit.engine.parameters import Weight
from snugfit.models.dropout import Dropout


class Linear(torch.nn.Linear):
    half_dtype: torch.dtype | None = None
    """The precision of matrix products, if it is not the weight's own."""
    half_copy: torch.Tensor | None = None
    """The weight in `half_dtype`, renewed once a step. Without it, each product casts anew."""
    transposed = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        input = input.to(self.half_dtype or input.dtype)
        return _LinearFunction.apply(input, self.weight, self.bias, self)

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight as [out, in]."""
        cached = self.half_copy is not None and self.half_copy.dtype == dtype
        matrix = self.half_copy if cached else self.weight.detach().to(dtype)
        assert matrix is not None
        return matrix.T if self.transposed else matrix


class TransposedLinear(Linear, Conv1D):  # type: ignore[misc]
    """GPT-2's, whose weight is [in, out]."""

    transposed = True


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, layer: Linear
    ) -> torch.Tensor:
        ctx.layer, ctx.shape, ctx.wide = layer, input.shape, onednn.is_wide(weight)
        matrix = layer.matrix(layer.half_dtype or weight.dtype)
        flat = input.flatten(0, -2) if input.ndim > 1 else input[None]
        rows = onednn.padded(flat) if ctx.wide else flat
        ctx.save_for_backward(rows if weight.requires_grad else None)
        bias = bias if bias is None else bias.to(input.dtype)
        output = onednn.matmul(rows, matrix.T, bias, compiled=ctx.wide)[: len(flat)]
        # Models change a layer's output in place, which autograd forbids for a view made here.
        return output.view(*input.shape[:-1], len(matrix)).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, (input,) = ctx.layer, ctx.saved_tensors
        flat = grad_output.reshape(-1, grad_output.shape[-1])
        rows = onednn.padded(flat) if ctx.wide else flat
        if input is not None:
            left, right = (input.T, rows) if layer.transposed else (rows.T, input)
            if (grad_weight := layer.weight.grad).dtype == flat.dtype:
                grad_weight.addmm_(left, right)
            else:
                grad_weight.add_(onednn.matmul(left, right, compiled=ctx.wide))
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = onednn.matmul(rows, layer.matrix(flat.dtype), compiled=ctx.wide)
            grad_input = grad_input[: len(flat)].view(ctx.shape)
        grad_bias = flat.sum(0, dtype=layer.bias.dtype) if ctx.needs_input_grad[2] else None
        return grad_input, None, grad_bias, None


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
        return F.embedding(ids, table).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, None, None]:
        layer, rows = ctx.layer, ctx.ids.reshape(-1)
        flat = grad_output.reshape(len(rows), -1)
        if layer.padding_idx is not None:
            flat = flat * (rows != layer.padding_idx).unsqueeze(1)
        if layer.active:
            weight, row_of_id = layer.active
            weight.gradient.index_add_(0, row_of_id[rows], flat)
        else:
            layer.weight.grad.index_add_(0, rows, flat)
        return None, None, None


def swap_layers(model: torch.nn.Module) -> None:
    """Exact types only: a subclass may compute something else."""
    swaps: dict[type, type] = {
        torch.nn.Linear: Linear,
        Conv1D: TransposedLinear,
        torch.nn.Embedding: Embedding,
        torch.nn.Dropout: Dropout,
    }
    for module in model.modules():
        unusual = getattr(module, "max_norm", None) or getattr(module, "scale_grad_by_freq", False)
        if type(module) in swaps and not unusual:
            module.__class__ = swaps[type(module)]
