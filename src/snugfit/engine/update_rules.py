"""The arithmetic of AdamW, SGD and LAMB, as functions of the tensors that they are given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from snugfit.engine.parameters import Weight

Tensors = list[torch.Tensor]
Actions = Iterator[Callable[[], object]]


@dataclass(frozen=True)
class UpdateRule:
    name: str
    """adamw, sgd or lamb."""
    betas: tuple[float, float]
    eps: float
    momentum: float
    weight_decay: float

    @property
    def state_arrays(self) -> int:
        return int(self.momentum > 0) if self.name == "sgd" else 2

    def apply(
        self,
        values: Tensors,
        gradients: Tensors,
        state: list[Tensors],
        steps: Tensors,
        *,
        lr: float,
        decays: bool,
        grad_scale: torch.Tensor | None,
    ) -> None:
        """One fused step of SGD, or else of AdamW. `steps` counts each value's earlier updates.

        The kernel divides the gradients by `grad_scale`, which saves clipping a pass over them.
        """
        shared: dict[str, Any] = {"fused": True, "lr": lr, "maximize": False}
        shared |= {"weight_decay": self.weight_decay * decays, "grad_scale": grad_scale}
        if self.name == "sgd":
            buffers: Any = state[0] if state else [None] * len(values)
            shared |= {"momentum": self.momentum, "dampening": 0, "nesterov": False}
            sgd(values, gradients, buffers, **shared)
        else:
            shared |= {"beta1": self.betas[0], "beta2": self.betas[1], "eps": self.eps}
            adamw(values, gradients, state[0], state[1], [], steps, amsgrad=False, **shared)


def lamb_step(weight: Weight, lr: float, decay: float, scratch: torch.Tensor) -> Actions:
    """LAMB's step (You et al. 2020), once the weight's gradient has been replaced by Adam's step.

    The trust ratio makes a matrix move by `lr` times its own norm. Biases and norms have none.
    """
    values, direction, rows = weight.parameter.detach(), weight.gradient, weight.active_rows
    assert direction is not None
    measured: dict[str, torch.Tensor] = {}

    def dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = (side.view(-1).split(len(scratch)) for side in (left, right))
        return torch.stack(list(map(torch.dot, *parts))).sum()

    def values_dot_direction() -> torch.Tensor:
        if rows is None:
            return dot(values, direction)
        at_once, sums = len(scratch) // values.shape[1], []
        for indices, part in zip(rows.split(at_once), direction.split(at_once), strict=True):
            buffer = scratch[: part.numel()].view_as(part)
            sums.append(dot(torch.index_select(values, 0, indices, out=buffer), part))
        return torch.stack(sums).sum()

    def measure_trust_ratio() -> None:
        weight_square = dot(values, values)
        # The squared norm of (direction − decay × values), including the rows that only decay.
        step_square = dot(direction, direction) + decay**2 * weight_square
        step_square = step_square - 2 * decay * values_dot_direction() if decay else step_square
        defined = (weight_square > 0) & (step_square > 0)
        measured["lr"] = lr * torch.where(defined, (weight_square / step_square).sqrt(), 1.0)
        measured["shrink"] = 1 - decay * measured["lr"]

    if not weight.decays:
        yield lambda: values.add_(direction, alpha=lr)
    else:
        yield measure_trust_ratio
        yield lambda: values.mul_(measured["shrink"])
        if rows is None:
            yield lambda: values.addcmul_(direction, measured["lr"])
        else:
            yield lambda: direction.mul_(measured["lr"])
            yield lambda: values.index_add_(0, rows, direction)
    yield direction.zero_
