"""The gradient of the loss that a model computes from the labels in its batch."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from snugfit.integrations import stock_code, user_model
from snugfit.integrations.accumulation import ForwardLoss, NetworkLoss, accumulate
from snugfit.integrations.cached_call import CachedCall
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ModelCall, required
from snugfit.integrations.replicas import Replicas
from snugfit.integrations.router_loss import RouterLoss
from snugfit.integrations.row_trials import Denominator
from snugfit.integrations.splitting import Splitting
from snugfit.integrations.stock_code import ModelCode
from snugfit.integrations.user_batch import UserBatch, WholeBatch

_ROUTING = "the routers' loss"


class _Size(NamedTuple):
    """How many terms a batch's mean loss has."""

    terms: float
    is_whole: bool = False
    totals: Mapping[Denominator, float] | None = None
    """For a model's own forward: the count by each denominator that its loss may have."""
    is_tried: bool = False


def _weights(sizes: list[_Size]) -> list[float]:
    """What each batch counts for. A later batch's trials, or another process's, may know more."""
    equal = [float(size.terms > 0) for size in sizes]
    if any(size.is_whole for size in sizes):
        # What such a loss is the mean over is unknown.
        return equal
    totals = [size.totals for size in sizes if size.totals]
    if len(totals) < len(sizes) or not any(size.is_tried for size in sizes):
        return [size.terms for size in sizes]
    possible = [d for d in totals[0] if all(d in theirs for theirs in totals)]
    return [theirs[possible[0]] for theirs in totals] if possible else equal


class ModelLoss:
    def __init__(self, guarded: GuardedModel) -> None:
        self._guarded = guarded
        self._splitting = Splitting(guarded, guarded.model, needs_outputs=False)
        self._stock: Any = None
        self._tried_stock = False

    def backward(
        self,
        batches: Sequence[Mapping[str, Any]],
        loss_scale: float,
        items: float | None = None,
        *,
        across_processes: bool = True,
    ) -> torch.Tensor:
        """The batches count as one. Returns their mean loss. It adds to the step's gradients.

        `across_processes`, so do all the processes' batches: the loss and its gradient are then
        those whose mean over the processes is that of the one large batch.
        `items` is the Trainer's `num_items_in_batch` for each process, by which a causal model
        divides its loss. For some models, such as GPT-2, it also counts each row's first token.
        """
        guarded, code = self._guarded, stock_code.code_of(self._guarded.model)
        replicas = guarded.replicas if across_processes else Replicas()
        parts, own = zip(*(self._part(batch, code, items) for batch in batches), strict=True)
        sizes = replicas.gather("the batch's size", own)
        weights = _weights([size for theirs in sizes for size in theirs])
        first = sum(map(len, sizes[: replicas.rank]))
        loss, routed = torch.zeros((), device=guarded.device), []
        for part, count in zip(parts, weights[first:], strict=False):
            share = count * replicas.size / (sum(weights) or 1)
            part.items = None if items is None else (items * share or 1.0)
            if isinstance(part, ModelCall) and part.router:
                routed.append((part, share))
                continue
            summed = ForwardLoss(guarded, part) if isinstance(part, ModelCall) else part
            with self._stock.swapped() if isinstance(part, NetworkLoss) else nullcontext():
                weight = share / summed.divisor
                loss += weight * accumulate(guarded, summed, loss_scale * weight)[0]
            guarded.gradients.has_finished_batch = True
        if routed:
            return loss + self._backward_with_router(routed, loss_scale, replicas)
        if any(RouterLoss.asked_for(guarded.model, batch) for batch in batches):
            # Another process may have been able to split its batch.
            replicas.gather(_ROUTING, None)
        return loss

    def _part(
        self, batch: Mapping[str, Any], code: ModelCode, items: float | None
    ) -> tuple[ModelCall | NetworkLoss, _Size]:
        guarded = self._guarded
        rows = self._splitting.rows(batch, code, items, may_trim=True)
        if (
            code.may_be_bypassed
            and not isinstance(rows, WholeBatch)
            and not RouterLoss.asked_for(guarded.model, batch)
            and (stock := self._stock_network(rows))
            and (unpadded := stock.rows_of(rows.values))
        ):
            network = NetworkLoss(stock, rows, unpadded)
            return network, _Size(float(network.counts.sum()))
        call = self._splitting.call(rows, code, items)
        count = float(call.counts.sum())
        if call.is_whole:
            return call, _Size(count, is_whole=True)
        return call, _Size(count, False, *self._splitting.totals(rows, code, items))

    def _stock_network(self, rows: UserBatch) -> Any:
        if not {"input_ids", "labels"} <= (batch := rows.values).keys():
            return None
        if not self._tried_stock:
            # Imported late, since a model that is not transformers' does not need transformers.
            from snugfit.integrations.stock_network import StockNetwork

            self._stock, self._tried_stock = StockNetwork.proved(self._guarded, batch), True
        if not (self._stock and self._stock.is_usable):
            return None
        # Our network drops the padding, which a model such as ConvBERT reads.
        may_trim = rows.width or user_model.is_encoder_decoder(self._guarded.model)
        has_no_padding = "attention_mask" not in batch
        return self._stock if may_trim or has_no_padding or self._stock.network.packed else None

    def _backward_with_router(
        self, calls: list[tuple[ModelCall, float]], loss_scale: float, replicas: Replicas
    ) -> torch.Tensor:
        """The router's loss couples all rows of all the batches, so it takes gradient caching."""
        guarded, router, only_one = self._guarded, calls[0][0].router, len(calls) == 1
        cached = [
            CachedCall(
                *(guarded, call.rows, call, "router loss"),
                can_shorten=True,
                leave_out_large=True,
                retains=only_one,
            )
            for call, _ in calls
        ]
        sums, shares = [call.outputs.sums for call in cached], [share for _, share in calls]
        losses = [share * required(s.get("loss")) for s, share in zip(sums, shares, strict=True)]
        if router and "routing" in sums[0]:
            routing = torch.stack([s["routing"] for s in sums]).sum(0)
            gathered = replicas.gather(_ROUTING, (routing.detach().cpu(), sum(shares)))
            others = [g for rank, g in enumerate(gathered) if g and rank != replicas.rank]
            for theirs, _ in others:
                routing = routing + theirs.to(routing.device)
            balancing = router.coefficient * router.loss(routing)
            # Only this process backpropagates its rows, so it does that for the others' loss too.
            for_others = sum(share for _, share in others) * (balancing - balancing.detach())
            losses.append(sum(shares) * balancing + for_others)
        else:
            replicas.gather(_ROUTING, None)
        guarded.gradients.backward((loss := torch.stack(losses).sum()) * loss_scale)
        while cached:
            cached.pop().backward()
        return loss.detach()
