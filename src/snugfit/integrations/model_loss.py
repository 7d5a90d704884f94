"""The gradient of the loss that a model computes from the labels in its batch."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from snugfit.integrations import stock_code, user_model
from snugfit.integrations.accumulation import ForwardLoss, NetworkLoss, accumulate
from snugfit.integrations.cached_call import CachedCall
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ModelCall, required
from snugfit.integrations.router_loss import RouterLoss
from snugfit.integrations.splitting import Splitting
from snugfit.integrations.stock_code import ModelCode
from snugfit.integrations.user_batch import UserBatch, WholeBatch


class ModelLoss:
    def __init__(self, guarded: GuardedModel) -> None:
        self._guarded = guarded
        self._splitting = Splitting(guarded, guarded.model, needs_outputs=False)
        self._stock: Any = None
        self._tried_stock = False

    def backward(
        self, batches: Sequence[Mapping[str, Any]], loss_scale: float, items: float | None = None
    ) -> torch.Tensor:
        """The batches count as one. Returns their mean loss. It adds to the step's gradients.

        `items` is the Trainer's `num_items_in_batch`, by which a causal model divides its loss.
        For some models, such as GPT-2, it also counts each row's first token.
        """
        guarded, code = self._guarded, stock_code.code_of(self._guarded.model)
        parts = [self._part(batch, code, items) for batch in batches]
        counts = [float(part.counts.sum()) for part in parts]
        if any(isinstance(part.rows, WholeBatch) for part in parts):
            # What such a loss is the mean over is unknown, so each batch counts the same.
            counts = [float(count > 0) for count in counts]
        loss, routed = torch.zeros((), device=guarded.device), []
        for part, count in zip(parts, counts, strict=True):
            share = count / (sum(counts) or 1)
            part.items = None if items is None else (items * share or 1.0)
            if isinstance(part, ModelCall) and part.router:
                routed.append((part, share))
                continue
            summed = ForwardLoss(guarded, part) if isinstance(part, ModelCall) else part
            with self._stock.swapped() if isinstance(part, NetworkLoss) else nullcontext():
                weight = share / summed.divisor
                loss += weight * accumulate(guarded, summed, loss_scale * weight)[0]
            guarded.gradients.has_finished_batch = True
        return loss + self._backward_with_router(routed, loss_scale) if routed else loss

    def _part(
        self, batch: Mapping[str, Any], code: ModelCode, items: float | None
    ) -> ModelCall | NetworkLoss:
        guarded = self._guarded
        rows = self._splitting.rows(batch, code, items, may_trim=True)
        if (
            code.may_be_bypassed
            and not isinstance(rows, WholeBatch)
            and not RouterLoss.asked_for(guarded.model, batch)
            and (stock := self._stock_network(rows))
            and (unpadded := stock.rows_of(rows.values))
        ):
            return NetworkLoss(stock, rows, unpadded)
        return self._splitting.call(rows, code, items)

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
        self, calls: list[tuple[ModelCall, float]], loss_scale: float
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
            losses.append(sum(shares) * router.coefficient * router.loss(routing))
        guarded.gradients.backward((loss := torch.stack(losses).sum()) * loss_scale)
        while cached:
            cached.pop().backward()
        return loss.detach()
