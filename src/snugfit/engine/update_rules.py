"""The arithmetic of AdamW, SGD and LAMB, as functions of the tensors that they are given."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.sgd import sgd

from snugfit.engine.parameters import Actions, Block, ParameterStore
from snugfit.engine.slices import TrainedWeight
from snugfit.system import internals

Tensors = list[torch.Tensor]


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
        lr: torch.Tensor,
        decays: bool,
        grad_scale: torch.Tensor | None,
    ) -> None:
        """One fused step of SGD, or else of AdamW. Each value's count in `steps` includes it.

        The kernel divides the gradients by `grad_scale`, which saves clipping a pass over them.
        """
        shared: dict[str, Any] = {"lr": lr, "maximize": False}
        shared |= {"weight_decay": self.weight_decay * decays, "grad_scale": grad_scale}
        if self.name == "sgd":
            buffers: Any = state[0] if state else [None] * len(values)
            shared |= {"momentum": self.momentum, "dampening": 0, "nesterov": False}
            sgd(values, gradients, buffers, fused=True, **shared)
        else:
            shared |= {"beta1": self.betas[0], "beta2": self.betas[1], "eps": self.eps}
            # The kernel of torch's AdamW, whose own step would also launch one to count `steps`.
            internals.fused_adamw_(
                values, gradients, state[0], state[1], [], steps, amsgrad=False, **shared
            )


def lamb_step(
    store: ParameterStore, weight: TrainedWeight, lr: torch.Tensor, decay: float
) -> Actions:
    """LAMB's step (You et al. 2020), once the weight's gradient has been replaced by Adam's step.

    The trust ratio makes a matrix move by `lr` times its own norm. Biases and norms have none.
    """
    scratch = store.scratch
    measured: dict[str, torch.Tensor] = {}

    def dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = (side.view(-1).split(len(scratch)) for side in (left, right))
        return torch.stack(list(map(torch.dot, *parts))).sum()

    def step_square(block: Block, weight_square: torch.Tensor) -> torch.Tensor:
        """The squared norm of (direction − decay × values), including the rows that only decay."""
        values, direction, rows = block
        square = dot(direction, direction) + decay**2 * weight_square
        if not decay or not len(direction):
            return square
        if rows is None:
            return square - 2 * decay * dot(values, direction)
        at_once, sums = len(scratch) // values.shape[1], []
        for indices, part in zip(rows.split(at_once), direction.split(at_once), strict=True):
            buffer = scratch[: part.numel()].view_as(part)
            sums.append(dot(torch.index_select(values, 0, indices, out=buffer), part))
        return square - 2 * decay * torch.stack(sums).sum()

    def measure_trust_ratio() -> None:
        squares = scratch.new_zeros(2)

        def add(block: Block) -> None:
            weight_square = dot(block.values, block.values)
            squares.add_(torch.stack([weight_square, step_square(block, weight_square)]))

        for action in store.for_blocks(weight, add, write=False):
            action()
        ratio = torch.where((squares > 0).all(), (squares[0] / squares[1]).sqrt(), 1.0)
        measured["lr"], measured["shrink"] = lr * ratio, 1 - decay * (lr * ratio)

    def add_direction(block: Block) -> None:
        if block.active_rows is None:
            block.values.add_(block.gradient)
        else:
            block.values.index_add_(0, block.active_rows, block.gradient)

    if not weight.decays:
        yield from store.for_blocks(weight, lambda b: b.values.addcmul_(b.gradient, lr))
        return
    yield measure_trust_ratio
    yield from store.for_blocks(
        weight,
        lambda block: block.values.mul_(measured["shrink"]),
        lambda block: block.gradient.mul_(measured["lr"]),
        add_direction,
    )
