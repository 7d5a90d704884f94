"""Trying a fused kernel against the plain function, forward and backward, on small tensors.

The sizes span several of a kernel's blocks and end inside one. Inputs are splits of a joined
product, as they are in a model.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.engine.monitor import is_out_of_memory
from snugfit.models.fused import plain
from snugfit.system import internals

# Two units of rounding in half precision. In fp32, a GPU's exponential is itself approximate.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TOKENS = 5

Function = Callable[..., Any]


@contextmanager
def ignoring_failure() -> Iterator[None]:
    """A lack of memory says nothing about a kernel, so it alone is raised."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def passes(name: str, kernel: Function, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `kernel` gives, in `dtype`, what the plain function of that name gives in fp32."""
    if dtype not in _TOLERANCES:
        return False
    run, reference = getattr(_Trial, name), plain.functions(torch.float32)[name]
    with ignoring_failure(), internals.trial_context(device):
        found = run(_Trial(device, dtype), kernel)
        expected = run(_Trial(device, torch.float32), reference)
        return all(_close(*pair, _TOLERANCES[dtype]) for pair in zip(found, expected, strict=True))
    return False


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    # A sum whose terms cancel is only as exact as a typical number beside it.
    allowed = tolerance * (expected.abs() + expected.abs().mean(-1, keepdim=True))
    return found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all())


@dataclass(frozen=True)
class _Trial:
    """Each public method calls the function of its name, and returns the tensors to compare."""

    device: torch.device
    dtype: torch.dtype

    def rms_norm(self, function: Function) -> list[Tensor]:
        residual = self._values(_TOKENS, 96).float().requires_grad_()
        joined = self._values(_TOKENS, 4, 96).requires_grad_()
        weight = self._values(96).float().add(2).requires_grad_()
        outputs = [function(hidden, weight, 0.1) for hidden in (residual, joined[:, 1:])]
        return self._with_gradients(outputs, [residual, joined, weight])

    def rotate(self, function: Function) -> list[Tensor]:
        joined = self._values(_TOKENS, 16, 160).requires_grad_()
        query, key, _ = joined.split([10, 3, 3], 1)
        cos, sin = self._values(2, 1, _TOKENS, 160).float()
        return self._with_gradients(list(function(query, key, cos, sin)), [joined])

    def swiglu(self, function: Function) -> list[Tensor]:
        joined = self._values(_TOKENS, 2 * 1104).mul(4).requires_grad_()
        return self._with_gradients([function(*joined.chunk(2, 1))], [joined])

    def cross_entropy_(self, function: Function) -> list[Tensor]:
        targets = torch.tensor([0, 17, 4095, 4096, 4207], device=self.device)
        weights = torch.tensor([8192, 0, 1024, 300, 32768], device=self.device).float()
        results = []
        for dtype, smoothing in ((self.dtype, 0.0), (self.dtype, 0.1), (torch.float32, 0.1)):
            logits = self._values(_TOKENS, 4208).mul(4).to(dtype)
            # The largest logit comes late, and its exponential is beyond fp32.
            logits[0, 4100] = 100
            results += [function(logits, targets, weights, smoothing), logits]
        return results

    def _values(self, *shape: int) -> Tensor:
        """Numbers in [-1, 1] that every dtype holds exactly, made without the random state."""
        steps = torch.arange(math.prod(shape), device=self.device, dtype=torch.float32)
        return steps.square().sin().mul(64).round().div(64).view(shape).to(self.dtype)

    def _with_gradients(self, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        if any(output.dtype != self.dtype for output in outputs):
            raise TypeError(f"The result is not in {self.dtype}.")
        grad_outputs = [self._values(*output.shape).flip(0) for output in outputs]
        gradients = torch.autograd.grad(outputs, inputs, grad_outputs)
        # What the kernel was given is compared too: other branches of a model may still need it.
        return [part.detach() for part in (*outputs, *gradients, *inputs, *grad_outputs)]
