"""Matrix products, as `Device.products` gives them to the layers."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


class Products:
    """torch's own, which take any shape as it comes. `onednn.py` has the other kind."""

    compiles_kernels = False
    """Whether each shape of product takes memory for a kernel of its own."""
    workspace_bytes = 0
    """What a layer's products take that the memory probes do not see."""

    def count_kernel_shapes(self, model: torch.nn.Module) -> int:
        """How many of the shapes of the model's matrices need kernels."""
        return 0

    def padded(self, rows: torch.Tensor) -> torch.Tensor:
        """[tokens, features] as the products need it, perhaps with more rows of zeros."""
        return rows

    def padded_tokens(self, tokens: int) -> int:
        """The length of what `padded` returns."""
        return tokens

    def padded_width(self, width: int) -> int:
        """What a group of rows of up to this length is padded to in attention."""
        return width

    def chunk_tokens(self, most: int) -> int:
        """How many tokens to multiply at a time, so that little or nothing is padded."""
        return most

    def matmul(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`left @ right + bias`. The tokens must be `padded`."""
        how: dict[str, Any] = {} if out is None else {"out": out}
        if bias is None:
            return torch.mm(left, right, **how)
        return torch.addmm(bias, left, right, **how)

    def add_product(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """`total += left @ right`, where `total` may be more precise than the operands."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(self.matmul(left, right))

    def sum_rows(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The product with a vector of ones, which is a bias's gradient."""
        return rows.sum(0, dtype=dtype)

    def attention(self, *inputs: Any, **options: Any) -> torch.Tensor:
        """`scaled_dot_product_attention` of a query, a key and a value."""
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

    def in_stock_code(self, model: torch.nn.Module) -> AbstractContextManager[Any]:
        """The context in which a forward pass that is not ours multiplies in the same way."""
        return nullcontext()
