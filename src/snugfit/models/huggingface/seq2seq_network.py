"""An encoder-decoder, whose rows are a source and then its target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.huggingface.packing import PackedBatch, group_starts


class Seq2SeqNetwork(TransformerNetwork):
    """`extras["source_length"]` says where a row's target starts. Every target token is output."""

    @property
    def _has_packed_forward(self) -> bool:
        return self._family.seq2seq_forward is not None

    def _sides(self, batch: Batch) -> tuple[Rows, Rows]:
        """The sources, and the decoder's inputs: each target, moved right by a start token."""
        start = getattr(self.module.config, "decoder_start_token_id", None)
        start = self.module.generation_config.decoder_start_token_id if start is None else start
        rows = list(zip(batch.ids, np.concatenate(batch.extras["source_length"]), strict=True))
        return [ids[:n] for ids, n in rows], [np.append(start, ids[n:-1]) for ids, n in rows]

    def _packed_forward(self, batch: Batch, checkpointing: bool) -> torch.Tensor:
        assert self._family.seq2seq_forward
        starts = group_starts(batch.lengths, self.device)
        sources, targets = (
            PackedBatch(Batch(side), self.device, self.weights.dtype, checkpointing, False, starts)
            for side in self._sides(batch)
        )
        return self._family.seq2seq_forward(self.module, sources, targets)

    def _stock_inputs(self, batch: Batch) -> dict[str, Any]:
        sources, targets = self._sides(batch)
        padded = self._padded(targets, self.module.config.pad_token_id)
        return self._inputs(sources) | {"decoder_input_ids": padded}

    def _dummy_batch(self, lengths: Sequence[int]) -> Batch:
        sources, targets = self.dummy_rows(lengths), self.dummy_rows(lengths[::-1])
        return Batch(
            list(map(np.append, sources, targets)),
            positions=[np.arange(len(target)) for target in targets],
            extras={"source_length": [np.array([len(source)]) for source in sources]},
        )
