"""The arithmetic of AdamW, SGD and LAMB."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from snugfit.models.network import Weight
from snugfit.recipe import Recipe

Tensors = list[torch.Tensor]


def count_moments(recipe: Recipe) -> int:
    return int(recipe.momentum > 0) if recipe.optimizer == "sgd" else 2


def apply(
    recipe: Recipe,
    values: Tensors,
    gradients: Tensors,
    moments: list[Tensors],
    *,
    done: Tensors,
    lr: float,
    beta: float,
    decay: float,
    divisor: torch.Tensor | None,
) -> None:
    """One fused step of SGD, or else of AdamW. `done` are the steps that each value has taken.

    The kernel divides the gradients by `divisor` as it goes, which spares clipping a pass.
    """
    shared: dict[str, Any] = {"fused": True, "lr": lr, "weight_decay": decay, "maximize": False}
    shared["grad_scale"] = divisor
    if recipe.optimizer == "sgd":
        buffers: Any = moments[0] if moments else [None] * len(values)
        sgd(
            values,
            gradients,
            buffers,
            momentum=recipe.momentum,
            dampening=0,
            nesterov=False,
            **shared,
        )
        return
    first, second = moments
    adamw(
        *(values, gradients, first, second, [], done),
        beta1=beta,
        beta2=recipe.betas[1],
        eps=recipe.eps,
        amsgrad=False,
        **shared,
    )


def trusted_step(
    weight: Weight, lr: float, recipe: Recipe, spare: torch.Tensor
) -> Iterator[Callable[[], object]]:
    """LAMB's move (You et al. 2020), once a weight's gradient has become Adam's direction.

    A matrix moves by `lr` times its own norm. Biases and norms move as under Adam.
    """
    values, direction, rows = weight.parameter.detach(), weight.gradient, weight.active_rows
    assert direction is not None
    staged: dict[str, torch.Tensor] = {}

    def dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        # By slices: one fp32 sum over tens of millions of numbers is off by parts in a thousand.
        parts = (side.view(-1).split(len(spare)) for side in (left, right))
        return torch.stack(list(map(torch.dot, *parts))).sum()

    def along_direction() -> torch.Tensor:
        if rows is None:
            return dot(values, direction)
        most, sums = len(spare) // values.shape[1], []
        for own, part in zip(rows.split(most), direction.split(most), strict=True):
            room = spare[: part.numel()].view_as(part)
            sums.append(dot(torch.index_select(values, 0, own, out=room), part))
        return torch.stack(sums).sum()

    def measure() -> None:
        decay, size = recipe.weight_decay, dot(values, values)
        # The squared norm of direction − decay × values, over the rows that only decay too.
        move = dot(direction, direction) + decay**2 * size
        move = move - 2 * decay * along_direction() if decay else move
        staged["rate"] = lr * torch.where((size > 0) & (move > 0), (size / move).sqrt(), 1.0)
        staged["factor"] = 1 - decay * staged["rate"]

    if not weight.decays:
        yield lambda: values.add_(direction, alpha=lr)
    else:
        yield measure
        yield lambda: values.mul_(staged["factor"])
        if rows is None:
            yield lambda: values.addcmul_(direction, staged["rate"])
        else:
            yield lambda: direction.mul_(staged["rate"])
            yield lambda: values.index_add_(0, rows, direction)
    yield direction.zero_
