"""`snugfit.Guard`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.strategies import Accumulation, BatchContext
from snugfit.errors import InputError
from snugfit.integrations import proofs, user_model
from snugfit.integrations.own_loss import OwnLoss
from snugfit.integrations.split_call import PaddingUsed, SplitCall
from snugfit.integrations.splitter import Restart, Splitter, Work
from snugfit.integrations.user_batch import UserBatch

_USE_ENCODE = (
    "Give encode(model, micro_batch), which returns a tensor or a tuple with a row for each row, "
    "and loss_fn(encodings, batch), which returns the whole batch's loss. That is exact for any "
    "loss."
)


class Guard:
    """Runs each batch of your own loop in as many micro-batches as `ram` and `vram` require."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        ram: str | int | None = None,
        vram: str | int | None = None,
    ) -> None:
        self._splitter = Splitter(model, ram, vram)
        self._splitter.memory.use_optimizer(optimizer)
        self._own_loss = OwnLoss(self._splitter, _USE_ENCODE)
        self._proved_losses: set[Hashable] = set()
        self._loss_reads_padding = False

    def backward(
        self,
        batch: Any,
        *,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        encode: Callable[[Any, Any], Any] | None = None,
        accumulate: bool = False,
        scaler: Any = None,
    ) -> torch.Tensor:
        """Leave the gradient of the batch's mean loss in `.grad`, and return that loss.

        `loss_fn(model, micro_batch)` returns a summed loss and its count. It may be called more
        than once for a row. For a loss that couples rows, `encode(model, micro_batch)` gives a
        tensor or tuple with a row for each row, and `loss_fn(encodings, batch)` the whole batch's
        loss. `accumulate` adds to the gradients that are there.
        """
        rows, scale = self._rows(batch), user_model.loss_scale(scaler, self._splitter.device)
        if encode and not loss_fn:
            raise InputError("encode= needs loss_fn(encodings, batch), the whole batch's loss.")
        if encode and loss_fn:
            compute = functools.partial(self._cached, batch, encode, loss_fn, scale)
        elif loss_fn:
            compute = functools.partial(self._summed, rows, loss_fn, scale)
        else:
            compute = functools.partial(self._models_own, batch, scale)
        return self._splitter.step(compute, accumulate=accumulate)

    def forward(self, batch: Any) -> torch.Tensor:
        """The model's logits for the batch, without gradients, on the batch's device.

        Where a mask let padding be trimmed, a token's logits there are zero.
        """
        rows, splitter = self._rows(batch), self._splitter
        whole: list[torch.Tensor] = []

        def logits_of(tensors: Any, checkpointing: bool = False) -> torch.Tensor:
            return user_model.logits_of(splitter.model, tensors)

        def work(micro_batch: MicroBatch) -> None:
            width = int(micro_batch.lengths[0])
            logits = logits_of(rows.micro_batch(micro_batch.rows, width))
            logits, shape = logits.to(rows.home), [rows.count, *logits.shape[1:]]
            if rows.width and logits.ndim > 2 and logits.shape[1] == width:
                shape[1] = rows.width
            if not whole:
                if rows.home.type == splitter.device.type:
                    splitter.memory.require(
                        int(np.prod(shape)) * logits.itemsize, "the batch's logits"
                    )
                whole.append(logits.new_zeros(shape))
            index: list[Any] = [torch.as_tensor(micro_batch.rows), *map(slice, logits.shape[1:])]
            whole[0][tuple(index)] = logits

        with torch.no_grad(), splitter.running():
            runner = splitter.runner(
                rows, Work("logits", rows.probing(logits_of), can_shorten=True)
            )
            runner.run(rows.lengths, work)
        return whole[0]

    def _rows(self, batch: Any, *, may_trim: bool = True) -> UserBatch:
        may_trim = may_trim and not user_model.is_encoder_decoder(self._splitter.model)
        return UserBatch(batch, self._splitter.device, may_trim=may_trim)

    def _models_own(self, batch: Any, scale: float) -> tuple[torch.Tensor, float]:
        if not isinstance(batch, Mapping):
            raise InputError(
                "Without loss_fn, the batch must be a dict that holds its targets, such "
                'as "labels". '
                "Otherwise give loss_fn(model, micro_batch), which returns a summed loss "
                "and its count."
            )
        return self._own_loss.backward([batch], scale), 1.0

    def _summed(
        self, rows: UserBatch, loss_fn: Callable[[Any, Any], Any], scale: float
    ) -> tuple[torch.Tensor, float]:
        splitter, counts = self._splitter, []

        def summed(tensors: Any) -> tuple[torch.Tensor, Any]:
            result = loss_fn(splitter.model, tensors)
            if not (
                isinstance(result, tuple | list) and len(result) == 2 and _is_number(result[0])
            ):
                raise InputError(
                    "loss_fn(model, micro_batch) must return two things: the sum of the "
                    "micro-batch's losses, and how many there are. A mean alone cannot be "
                    'weighted. For example: F.cross_entropy(..., reduction="sum"), len(labels).'
                )
            return result[0], result[1]

        def run(tensors: Any, checkpointing: bool, probing: bool = True) -> torch.Tensor | None:
            with splitter.checkpointed(checkpointing):
                loss, count = summed(tensors)
            if not count and not probing:
                return None
            # The batch's count is not known yet. Dividing by its rows keeps fp16 in range.
            splitter.backward(loss * (scale / rows.count))
            counts.append(float(count))
            return loss.detach()

        def forward_backward(indices: np.ndarray, micro_batch: MicroBatch) -> torch.Tensor | None:
            tensors = rows.micro_batch(indices, int(micro_batch.lengths[0]))
            return run(tensors, micro_batch.checkpointing, probing=False)

        def reset() -> None:
            counts.clear()
            splitter.zero_gradients()

        if (kind := _identity(loss_fn)) not in self._proved_losses:
            if (adds_up := proofs.loss_adds_up(splitter, rows, summed)) is False:
                raise InputError(
                    "loss_fn gives some rows together another loss than the sum of theirs apart, "
                    "so splitting the batch would change it. If it returns a mean, return the sum. "
                    f"If it compares rows, as a contrastive loss does: {_USE_ENCODE}"
                )
            self._proved_losses |= {kind} if adds_up else set()
        runner = splitter.runner(rows, Work(kind, rows.probing(run), can_shorten=False))
        counts.clear()
        losses, _ = Accumulation(forward_backward).backward(
            BatchContext(runner, rows.lengths, reset)
        )
        count = sum(counts) or 1
        return sum(losses, torch.zeros((), device=splitter.device)) / count, rows.count / count

    def _cached(
        self,
        batch: Any,
        encode: Callable[[Any, Any], Any],
        loss_fn: Callable[[Any, Any], Any],
        scale: float,
    ) -> tuple[torch.Tensor, float]:
        splitter, rows = self._splitter, self._rows(batch, may_trim=not self._loss_reads_padding)
        call = SplitCall(
            splitter, rows, functools.partial(encode, splitter.model), _identity(encode)
        )
        if not _is_number(loss := loss_fn(call.outputs, rows.whole())):
            raise InputError("With encode=, loss_fn(encodings, batch) must return one number.")
        splitter.backward(loss * scale)
        try:
            call.replay()
        except PaddingUsed:
            self._loss_reads_padding = True
            raise Restart from None
        return loss.detach(), 1.0


def _is_number(loss: Any) -> bool:
    return isinstance(loss, torch.Tensor) and loss.numel() == 1


def _identity(function: Any) -> Hashable:
    """The same for a lambda or a partial that the user makes anew at every step."""
    function = getattr(function, "func", function)
    return function.__code__ if hasattr(function, "__code__") else id(type(function))
