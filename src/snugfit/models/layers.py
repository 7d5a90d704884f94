"""Stand-ins for torch's layers that add gradients straight into their lasting buffers.

Autograd would build each weight's gradient anew for every piece, and for an embedding table a
dense one. The classes keep their parents' parameters, so the model saves as a stock one.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from snugfit.models.dropout import Dropout
from snugfit.models.network import Weight


class Linear(torch.nn.Linear):
    cast: torch.Tensor | None = None
    """The weight in the precision of matrix products, renewed once a step."""
    transposed = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.cast is not None:
            input = input.to(self.cast.dtype)
        return _Product.apply(input, self.weight, self.bias, self)


class TransposedLinear(Linear, Conv1D):  # type: ignore[misc]
    """GPT-2's, whose weight is [in, out]."""

    transposed = True


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, layer: Linear
    ) -> torch.Tensor:
        matrix = weight if layer.cast is None else layer.cast
        ctx.layer, ctx.matrix = layer, matrix.T if layer.transposed else matrix
        ctx.save_for_backward(input if weight.requires_grad else None)
        output = F.linear(input, ctx.matrix, bias if bias is None else bias.to(input.dtype))
        # Models change a layer's output in place, which autograd forbids for a view made here.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        flat = gradient.reshape(-1, gradient.shape[-1])
        if input is not None:
            total, input = ctx.layer.weight.grad, input.reshape(-1, input.shape[-1])
            left, right = (input.T, flat) if ctx.layer.transposed else (flat.T, input)
            if total.dtype == flat.dtype:
                total.addmm_(left, right)
            else:
                total.add_(left @ right)
        of_input = gradient @ ctx.matrix if ctx.needs_input_grad[0] else None
        of_bias = flat.sum(0, dtype=ctx.layer.bias.dtype) if ctx.needs_input_grad[2] else None
        return of_input, None, of_bias, None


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
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        layer, rows = ctx.layer, ctx.ids.reshape(-1)
        flat = gradient.reshape(len(rows), -1)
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
