"""The gradient of the loss that a model computes from the labels in its batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.data.batch import Batch
from snugfit.integrations import proofs, user_model
from snugfit.integrations.accumulation import ForwardLoss, NetworkLoss, accumulate
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.user_batch import UserBatch


class ModelLoss:
    def __init__(self, guarded: GuardedModel, remedy: str) -> None:
        """`remedy` says what to do about a loss that cannot be split."""
        self._guarded, self.denominator = guarded, proofs.Denominator(guarded, remedy)
        self._ignores_padding: bool | None = None
        self._stock: Any = None
        self._tried_stock = False

    def rows(self, batch: Any, *, may_trim: bool = True) -> UserBatch:
        """Its micro-batches lose their padding only if that has been shown to change nothing."""
        guarded = self._guarded
        if may_trim and not user_model.is_encoder_decoder(guarded.model):
            rows = UserBatch(batch, guarded.device, may_trim=True)
            if self._ignores_padding is None:
                self._ignores_padding = proofs.ignores_padding(guarded, rows)
            if self._ignores_padding or rows.lengths.min() == rows.width:
                return rows
        return UserBatch(batch, guarded.device, may_trim=False)

    def backward(
        self, batches: Sequence[Mapping[str, Any]], loss_scale: float, items: Any = None
    ) -> torch.Tensor:
        """The batches count as one. Returns their mean loss. It adds to the step's gradients.

        `items` is the Trainer's `num_items_in_batch`, by which a causal model divides its loss.
        For some models, such as GPT-2, it also counts each row's first token.
        """
        guarded, all_rows = self._guarded, [self.rows(batch) for batch in batches]
        all_counts = [self.denominator.counts(rows) for rows in all_rows]
        uses_items = items is not None and self.denominator.is_shifted
        total = int(items if uses_items else sum(counts.sum() for counts in all_counts)) or 1
        losses, scale = [], loss_scale / total
        for rows, counts in zip(all_rows, all_counts, strict=True):
            if unpadded := self._for_our_network(rows.values):
                with self._stock.swapped():
                    network_loss = NetworkLoss(self._stock, rows, unpadded, counts)
                    loss, _ = accumulate(guarded, network_loss, scale)
            else:
                loss, _ = accumulate(guarded, ForwardLoss(guarded, rows, counts), scale)
            losses.append(loss)
            guarded.gradients.has_finished_batch = True
        return torch.stack(losses).sum() / total

    def _for_our_network(self, batch: Mapping[str, Any]) -> Batch | None:
        if not (
            {"input_ids", "labels"} <= batch.keys() and user_model.is_stock(self._guarded.model)
        ):
            return None
        if not self._tried_stock:
            # Imported late, since a model that is not transformers' does not need transformers.
            from snugfit.integrations.stock_network import StockNetwork

            self._stock, self._tried_stock = StockNetwork.proved(self._guarded, batch), True
        return self._stock.rows_of(batch) if self._stock and self._stock.is_usable else None
