"""The load-balancing loss of a mixture of experts (Fedus et al. 2021), for a batch that is split.

It multiplies two means over the batch for each expert: how often it is chosen, and its probability.
A mean of the micro-batches' losses would be another loss. So each micro-batch gives the two sums,
and the loss is computed once from their totals.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


def routing_sums(
    logits: torch.Tensor, top_k: int, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """[tokens, experts] to [2, experts]: the times that each is chosen, and its probabilities."""
    probabilities = logits.softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
    both = torch.stack([chosen, probabilities]).float()
    return (both if mask is None else both * mask.reshape(-1, 1)).sum(1)


def balancing_loss(sums: torch.Tensor, top_k: int) -> torch.Tensor:
    chosen, probabilities = sums
    tokens = chosen.detach().sum() / top_k
    return len(chosen) * (chosen * probabilities).sum() / tokens.clamp(min=1) ** 2


class Balancing(NamedTuple):
    """What a model's config and its code say of that loss."""

    places: Mapping[torch.nn.Module, int]
    """Each router, and which of its outputs is its logits."""
    experts: int
    top_k: int
    coefficient: float


class Routers:
    """Adds that loss to a model that runs on packed rows, in any order of work.

    A first pass over the batch counts the choices. The loss is then linear in the probabilities,
    so each router can backpropagate its own term.
    """

    def __init__(self, balancing: Balancing) -> None:
        places, self._experts, self._top_k, self._coefficient = balancing
        self._sums: torch.Tensor | None = None
        self._slopes: torch.Tensor | None = None
        for router, place in places.items():
            router.register_forward_hook(functools.partial(self._after_router, place))

    def _after_router(self, place: int, router: Any, inputs: Any, outputs: Any) -> Any:
        logits = outputs[place].reshape(-1, self._experts)
        if self._sums is not None:
            self._sums += routing_sums(logits, self._top_k)
        if self._slopes is None or not logits.requires_grad:
            return None
        term = logits.softmax(-1).float().sum(0).mul(self._slopes).sum()
        return _WithTerm.apply(term, *outputs)

    @contextmanager
    def counting(self, device: torch.device) -> Iterator[torch.Tensor]:
        """Gives the `routing_sums` of the forward passes in this context."""
        self._sums = torch.zeros(2, self._experts, device=device)
        try:
            yield self._sums
        finally:
            self._sums = None

    @contextmanager
    def backpropagating(self, sums: torch.Tensor, loss_scale: float) -> Iterator[torch.Tensor]:
        """Gives the scaled loss of the whole batch. Backward passes in this context include it."""
        sums = sums.detach().requires_grad_()
        loss = loss_scale * self._coefficient * balancing_loss(sums, self._top_k)
        self._slopes = torch.autograd.grad(loss, sums)[0][1]
        try:
            yield loss.detach()
        finally:
            self._slopes = None


class _WithTerm(torch.autograd.Function):
    """Backpropagating through any of them also backpropagates `term`, as a part of the loss."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needed = zip(grads, ctx.needs_input_grad[1:], strict=True)
        one = grads[0].new_ones((), dtype=torch.float32)
        return one, *(grad if is_needed else None for grad, is_needed in needed)
