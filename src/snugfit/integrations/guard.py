"""`snugfit.Guard`."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from snugfit.engine.runner import Attempt
from snugfit.errors import InputError
from snugfit.integrations import proofs, stock_code, user_model, wrappers
from snugfit.integrations.accumulation import UserLoss, accumulate
from snugfit.integrations.cached_call import CachedCall, PaddingUsed
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.joined_outputs import WholeBatchNeeded
from snugfit.integrations.model_call import ITEMS
from snugfit.integrations.model_contexts import warn
from snugfit.integrations.model_loss import ModelLoss
from snugfit.integrations.replicas import Replicas, Restart
from snugfit.integrations.splitting import Splitting
from snugfit.integrations.user_batch import UserBatch, WholeBatch
from snugfit.integrations.work_planner import Work
from snugfit.system import internals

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
        self._ddp = model if isinstance(model, DistributedDataParallel) else None
        self._replicas = replicas = Replicas(distributed=self._ddp is not None)
        with replicas.together():
            self._guarded = GuardedModel(model, ram, vram, replicas)
            self._guarded.memory.use_optimizer(wrappers.plain_optimizer(optimizer))
            # DDP has given the model process 0's weights, but not what trains beside it.
            in_model = set(model.parameters())
            trained = user_model.trained_parameters(model, optimizer)
            replicas.copy_from_first([weight for weight in trained if weight not in in_model])
        if optimizer is not None and self._ddp is None and _other_processes_exist():
            warn(
                "Guard has a model that DistributedDataParallel does not wrap, so each process "
                "keeps its own gradients. To train together, give it the wrapped model."
            )
        self._optimizer, self._step_was_skipped = optimizer, False
        self._model_loss = ModelLoss(self._guarded)
        self._padding = proofs.PaddingTrials(self._guarded)
        model = self._guarded.model
        self._splitting = Splitting(
            self._guarded,
            lambda **inputs: {"logits": user_model.logits_of(model, inputs)},
            needs_outputs=True,
        )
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

        Under DistributedDataParallel, the batches of all the processes count as one. With
        `encode`, their losses are averaged.
        """
        guarded, ddp = self._guarded, self._ddp
        scale = user_model.loss_scale(scaler or wrappers.scaler_of(self._optimizer), guarded.device)
        if encode and loss_fn:
            attempt = functools.partial(self._backward_cached, batch, encode, loss_fn, scale)
        elif loss_fn:
            attempt = functools.partial(self._backward_summed, batch, loss_fn, scale)
        elif encode:
            raise InputError("encode= needs loss_fn(encodings, batch), the whole batch's loss.")
        else:
            attempt = functools.partial(self._backward_model_loss, batch, scale)
        if self._step_was_skipped and not accumulate:
            raise InputError(
                "accelerate skipped the last step to accumulate gradients, which this call would "
                "drop. Set gradient_accumulation_steps to 1 and give Guard the whole batch."
            )
        if ddp is not None and internals.is_joining(ddp):
            raise InputError("snugfit refuses DDP's join(). Give each process as many batches.")
        self._step_was_skipped = wrappers.will_skip_step(self._optimizer)
        with self._replicas.together(), self._running():
            reduce = ddp is None or ddp.require_backward_grad_sync
            loss = guarded.gradients.compute(attempt, accumulate=accumulate, reduce=reduce)
            if self._replicas.size == 1:
                return loss
            losses = self._replicas.gather("the end of a step", loss.item())
            return torch.full_like(loss, sum(losses) / len(losses))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """The user's `loss_fn` may call the DDP wrapper, which would reduce in every backward."""
        guarded, ddp = self._guarded, self._ddp
        with (
            nullcontext() if ddp is None else user_model.replaced(ddp, "forward", guarded.model),
            guarded.contexts.running(),
        ):
            yield

    def forward(self, batch: Any) -> torch.Tensor:
        """The model's logits for the batch, without gradients, on the batch's device.

        Where a mask let padding be trimmed, a token's logits there are zero.
        """
        guarded = self._guarded
        with torch.no_grad(), guarded.contexts.running():
            rows, logits_of = self._rows_for_logits(batch)
            probe = rows.probing(lambda tensors, _: logits_of(tensors))
            runner = guarded.planner.runner(rows, Work("logits", probe, can_shorten=True))
            for attempt in runner.attempts(rows.lengths):
                with attempt:
                    logits = self._joined_logits(rows, logits_of, attempt)
        return logits

    def _rows_for_logits(self, batch: Any) -> tuple[UserBatch, Callable[[Any], torch.Tensor]]:
        model = self._guarded.model
        if not isinstance(batch, Mapping):
            rows = UserBatch(batch, self._guarded.device, may_trim=False)
            return rows, functools.partial(user_model.logits_of, model)
        code = stock_code.code_of(model)
        rows = self._splitting.rows(batch, code, None, may_trim=True)
        call = self._splitting.call(rows, code, None)
        return call.rows, lambda tensors: call.unsplit(tensors)["logits"]

    def _joined_logits(
        self, rows: UserBatch, logits_of: Callable[[Any], torch.Tensor], attempt: Attempt
    ) -> torch.Tensor:
        guarded = self._guarded
        for micro_batch in attempt:
            # The first micro-batch keeps all of its padding, and so shows the joined shape.
            width = int(micro_batch.lengths[0]) if micro_batch.number else rows.width or 1
            part = logits_of(rows.micro_batch(micro_batch.rows, width)).to(rows.home)
            if isinstance(rows, WholeBatch):
                return part
            if not micro_batch.number:
                shape = rows.joined_shape(part)
                if rows.home.type == guarded.device.type:
                    guarded.memory.require(shape.numel() * part.itemsize, "the batch's logits")
                whole = part.new_zeros(shape)
            in_whole, in_part = rows.place(micro_batch.rows, part, whole)
            whole[in_whole] = part[in_part]
            # The plan has no room for these logits beside the next micro-batch's.
            del part
        return whole

    def _backward_model_loss(self, batch: Any, scale: float) -> torch.Tensor:
        if not isinstance(batch, Mapping):
            raise InputError(
                "Without loss_fn, the batch must be a dict that holds its targets, such "
                'as "labels". '
                "Otherwise give loss_fn(model, micro_batch), which returns a summed loss "
                "and its count."
            )
        inputs = dict(batch)
        items = inputs.pop(ITEMS, None)
        return self._model_loss.backward([inputs], scale, None if items is None else float(items))

    def _backward_summed(
        self, batch: Any, loss_fn: Callable[[Any, Any], Any], scale: float
    ) -> torch.Tensor:
        kind = _identity(loss_fn)
        rows = self._padding.rows(batch, functools.partial(loss_fn, self._guarded.model), kind)
        loss = UserLoss(self._guarded, rows, loss_fn, kind)
        if kind not in self._proved_losses:
            if (adds_up := proofs.loss_adds_up(self._guarded, rows, loss.forward)) is False:
                raise InputError(
                    "loss_fn gives some rows together another loss than the sum of theirs apart, "
                    "so splitting the batch would change it. If it returns a mean, return the sum. "
                    f"If it compares rows, as a contrastive loss does: {_USE_ENCODE}"
                )
            self._proved_losses |= {kind} if adds_up else set()
        # The batch's count is not known yet. Dividing by its rows keeps fp16 in range.
        summed, count = accumulate(self._guarded, loss, scale / rows.count)
        counts = self._replicas.gather("the batch's size", count)
        count = sum(counts) / len(counts) or 1
        self._guarded.gradients.factor = rows.count / count
        return summed / count

    def _backward_cached(
        self,
        batch: Any,
        encode: Callable[[Any, Any], Any],
        loss_fn: Callable[[Any, Any], Any],
        scale: float,
    ) -> torch.Tensor:
        guarded, kind = self._guarded, _identity(encode)
        function = functools.partial(encode, guarded.model)
        rows = self._padding.rows(batch, function, kind, may_trim=not self._loss_reads_padding)
        call = CachedCall(guarded, rows, function, kind)
        try:
            leaves = internals.tree_leaves(call.outputs)
            if not all(leaf is None or torch.is_tensor(leaf) for leaf in leaves):
                raise WholeBatchNeeded
            loss = loss_fn(call.outputs, rows.whole())
        except WholeBatchNeeded:
            raise InputError(
                "encode returned something other than a tensor with a row for each row, such as a "
                "mean over the batch, so splitting would change it. Compute that in loss_fn."
            ) from None
        if not user_model.is_number(loss):
            raise InputError("With encode=, loss_fn(encodings, batch) must return one number.")
        guarded.gradients.backward(loss * scale)
        try:
            call.backward()
        except PaddingUsed:
            self._loss_reads_padding = True
            raise Restart from None
        return loss.detach()


def _other_processes_exist() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def _identity(function: Any) -> Hashable:
    """The same for a lambda or a partial that the user makes anew at every step."""
    function = getattr(function, "func", function)
    return function.__code__ if hasattr(function, "__code__") else id(type(function))
