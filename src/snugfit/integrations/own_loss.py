"""The gradient of a model's own loss, by accumulation."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.microbatch import MicroBatch
from snugfit.engine.strategies import Accumulation, BatchContext
from snugfit.integrations import proofs, user_model
from snugfit.integrations.splitter import Splitter, Work
from snugfit.integrations.user_batch import UserBatch


class OwnLoss:
    def __init__(self, splitter: Splitter, remedy: str) -> None:
        """`remedy` says what to do about a loss that cannot be split."""
        self._splitter, self.denominator = splitter, proofs.Denominator(splitter, remedy)
        self._ignores_padding: bool | None = None
        self._stock: Any = None
        self._tried_stock = False

    def rows(self, batch: Any, *, may_trim: bool = True) -> UserBatch:
        """Its micro-batches lose their padding only if that has been shown to change nothing."""
        splitter = self._splitter
        if may_trim and not user_model.is_encoder_decoder(splitter.model):
            rows = UserBatch(batch, splitter.device, may_trim=True)
            if self._ignores_padding is None:
                self._ignores_padding = proofs.ignores_padding(splitter, rows)
            if self._ignores_padding or rows.lengths.min() == rows.width:
                return rows
        return UserBatch(batch, splitter.device, may_trim=False)

    def backward(
        self, batches: Sequence[Mapping[str, Any]], loss_scale: float, items: Any = None
    ) -> torch.Tensor:
        """The batches count as one. Returns their mean loss. It must run inside `Splitter.step`.

        `items` is the Trainer's `num_items_in_batch`, by which a causal model divides its loss.
        For some models, such as GPT-2, it also counts each row's first token.
        """
        split = [self.rows(batch) for batch in batches]
        counts = [self.denominator.counts(rows) for rows in split]
        uses_items = items is not None and self.denominator.is_shifted
        total = (int(items) if uses_items else sum(int(own.sum()) for own in counts)) or 1
        losses = [torch.zeros((), device=self._splitter.device)]
        for rows, own in zip(split, counts, strict=True):
            unpadded = self._for_our_network(rows.values)
            if unpadded:
                with self._stock.swapped():
                    losses += self._through_our_network(rows, unpadded, own, loss_scale / total)
            else:
                losses += self._through_own_forward(rows, own, loss_scale / total)
            self._splitter.has_gradients = True
        return torch.stack(losses).sum() / total

    def _for_our_network(self, batch: Mapping[str, Any]) -> Batch | None:
        if not (
            {"input_ids", "labels"} <= batch.keys() and user_model.is_stock(self._splitter.model)
        ):
            return None
        if not self._tried_stock:
            # Imported late, since a model that is not transformers' does not need transformers.
            from snugfit.integrations.stock_network import StockNetwork

            self._stock, self._tried_stock = StockNetwork.proved(self._splitter, batch), True
        return self._stock.rows_of(batch) if self._stock and self._stock.is_usable else None

    def _through_our_network(
        self, rows: UserBatch, unpadded: Batch, counts: np.ndarray, scale: float
    ) -> list[torch.Tensor]:
        stock = self._stock

        def probe(lengths: list[int], checkpointing: bool) -> None:
            stock.backward(stock.dummy_batch(unpadded, lengths), checkpointing, 0.0)

        def forward_backward(indices: np.ndarray, micro_batch: MicroBatch) -> torch.Tensor | None:
            if not counts[indices].any():
                return None
            return stock.backward(unpadded.take(indices), micro_batch.checkpointing, scale)

        work = Work("our network", probe, can_shorten=True, network=stock.network)
        return self._accumulate(rows.with_lengths(unpadded.lengths), work, forward_backward)

    def _through_own_forward(
        self, rows: UserBatch, counts: np.ndarray, scale: float
    ) -> list[torch.Tensor]:
        splitter = self._splitter

        def run(count: int, tensors: Any, checkpointing: bool) -> torch.Tensor:
            with splitter.checkpointed(checkpointing):
                loss = proofs.mean_loss(splitter.model(**tensors)).float() * count
            splitter.backward(loss * scale)
            return loss.detach()

        def forward_backward(indices: np.ndarray, micro_batch: MicroBatch) -> torch.Tensor | None:
            tensors, count = (
                rows.micro_batch(indices, int(micro_batch.lengths[0])),
                int(counts[indices].sum()),
            )
            return run(count, tensors, micro_batch.checkpointing) if count else None

        work = Work("own loss", rows.probing(functools.partial(run, 1)), can_shorten=True)
        return self._accumulate(rows, work, forward_backward)

    def _accumulate(self, rows: UserBatch, work: Work, forward_backward: Any) -> list[torch.Tensor]:
        splitter = self._splitter
        context = BatchContext(splitter.runner(rows, work), rows.lengths, splitter.zero_gradients)
        return Accumulation(forward_backward).backward(context).parts
