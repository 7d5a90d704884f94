"""The matrix products in a user's code: how each device rounds them, and the memory they take."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.engine import onednn
from snugfit.engine.devices import Device
from snugfit.engine.profile import HalfPrecision
from snugfit.integrations.user_batch import UserBatch
from snugfit.system import internals


class _HalfPrecisionWatch(internals.TorchDispatchMode):
    saw_half_precision = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_half_precision |= getattr(result, "dtype", None) in onednn.HALF
        return result


class UserProducts:
    """The code may enter autocast by itself, so only running it shows its precision."""

    def __init__(self, model: torch.nn.Module, device: Device) -> None:
        self._model, self._device = model, device
        self._rounded = onednn.RoundedProducts(model)
        self._checks_in_half = False

    def without_kernels(self) -> AbstractContextManager[None]:
        """Only the products that `in_few_shapes` has rounded may then compile a kernel."""
        return onednn.switched(on=False)

    def in_few_shapes(self, *, probing: bool) -> AbstractContextManager[Any]:
        compiles_kernels = self._device.products(torch.bfloat16).compiles_kernels
        rounds = compiles_kernels and (probing or self._rounded.saw_half_precision)
        return self._rounded if rounds else nullcontext()

    @contextmanager
    def checking(self) -> Iterator[None]:
        with _HalfPrecisionWatch() as watch:
            yield
        self._checks_in_half |= watch.saw_half_precision

    def tolerance(self, in_fp32: float) -> float:
        """The relative difference that rounding can explain while `checking`."""
        # TensorFloat-32 rounds a GPU's fp32 products nearly as fp16 does.
        return 0.05 if self._checks_in_half else max(in_fp32, 5e-3 * self._device.uses_tf32())

    @property
    def workspace(self) -> int:
        return onednn.WORKSPACE_BYTES * self._rounded.saw_half_precision

    def needs(self, rows: UserBatch) -> tuple[HalfPrecision, dict[str, int]]:
        """The planner's `half`, and more of its `buffers`."""
        if not self._rounded.saw_half_precision:
            return HalfPrecision(), {}
        shapes, seen = onednn.count_wide_shapes(self._model), len(self._rounded.shapes_seen)
        if rows.width:
            return HalfPrecision(onednn_shapes=shapes, compiled_kernels=seen), {}
        # Without a mask the planner counts rows and not tokens, so allow for any number.
        tokens = max(rows.numbers_a_row, self._device.max_micro_batch_tokens)
        kernels = onednn.count_kernels(shapes, tokens, training=torch.is_grad_enabled())
        return HalfPrecision(), {"kernels": onednn.KERNEL_BYTES * max(kernels - seen, 0)}
