"""One call of a model's forward, as a function of micro-batches whose results can be joined."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch

from snugfit.errors import InputError
from snugfit.integrations.joined_outputs import WholeBatchNeeded, WithSums
from snugfit.integrations.router_loss import RouterLoss
from snugfit.integrations.user_batch import UserBatch, WholeBatch
from snugfit.system import internals

ITEMS = "num_items_in_batch"
_SHARES = "snugfit shares"


class ItemCount(torch.Tensor):
    """The Trainer's `num_items_in_batch`, which notes whether a loss has computed with it."""

    was_read = False

    @classmethod
    def of(cls, items: Any, device: torch.device) -> Self:
        is_tensor = isinstance(items, torch.Tensor)
        return (items if is_tensor else torch.full((), items, device=device)).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Looking at an attribute, such as its device, is not computing.
        cls.was_read |= getattr(func, "__name__", "") != "__get__"
        return internals.call_without_subclass(func, *args, **(kwargs or {}))


class ModelCall:
    """A micro-batch's loss counts by its rows' share of `counts`, the terms of the model's mean.

    It also gets that share of `items`. So the sum is the unsplit loss whether the model divides
    by `items` or takes a mean, and a penalty that it adds, as AdaLoRA does, counts once.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        rows: UserBatch,
        counts: np.ndarray | None = None,
        items: float | None = None,
        router: RouterLoss | None = None,
    ) -> None:
        self.forward, self.items, self.router = forward, items, router
        self.is_whole = isinstance(rows, WholeBatch)
        self.counts = np.ones(rows.count) if counts is None else counts
        shares = (self.counts / max(self.counts.sum(), 1)).tolist()
        self.rows = rows if self.is_whole else rows.with_list(_SHARES, shares)

    def unsplit(self, tensors: dict[str, Any], share: float = 1.0) -> Any:
        """The model's own outputs."""
        inputs = {key: value for key, value in tensors.items() if key != _SHARES}
        items = None if self.items is None else self.items * (share or 1)
        return self.forward(**with_items(inputs, items, self.rows.device))

    def __call__(self, tensors: dict[str, Any]) -> WithSums:
        share, router, sums = sum(tensors.get(_SHARES, [1.0])), self.router, {}
        recording: Any = router.recording() if router else nullcontext()
        with recording as router_logits:
            outputs = self.unsplit(tensors, share)
        loss = loss_of(outputs)
        if router and torch.is_tensor(router_loss := outputs.get("aux_loss")):
            sums["routing"] = router.sums(router_logits, tensors.get("attention_mask"))
            loss = None if loss is None else loss - router.coefficient * router_loss
        if loss is not None:
            # Without a target the mean is NaN.
            sums["loss"] = loss.float() * share if share else loss.new_zeros(()).float()
        return WithSums(sums, outputs)

    def completed(self, joined: WithSums) -> Any:
        """The whole batch's outputs, with its losses in their places."""
        sums, outputs = joined
        if not isinstance(outputs, torch.Tensor | dict | tuple | list):
            raise WholeBatchNeeded
        loss = sums.get("loss")
        if self.router and "routing" in sums and isinstance(outputs, dict):
            outputs["aux_loss"] = router_loss = self.router.loss(sums["routing"])
            loss = None if loss is None else loss + self.router.coefficient * router_loss
        if loss is None:
            return outputs
        if isinstance(outputs, dict):
            outputs["loss"] = loss
            return outputs
        (_, *others), structure = internals.tree_flatten(outputs)
        return internals.tree_unflatten([loss, *others], structure)


def with_items(inputs: dict[str, Any], items: float | None, device: torch.device) -> dict[str, Any]:
    return inputs if items is None else inputs | {ITEMS: ItemCount.of(items or 1.0, device)}


def loss_of(outputs: Any) -> torch.Tensor | None:
    if isinstance(outputs, tuple | list):
        loss = outputs[0]
    else:
        is_mapping = isinstance(outputs, Mapping)
        loss = outputs.get("loss") if is_mapping else getattr(outputs, "loss", outputs)
    is_loss = isinstance(loss, torch.Tensor) and not loss.ndim and loss.is_floating_point()
    return loss if is_loss else None


def required(loss: torch.Tensor | None) -> torch.Tensor:
    if loss is None:
        raise InputError(
            "The model returned no mean loss. Give it labels, or give Guard a "
            "loss_fn(model, micro_batch)."
        )
    return loss
