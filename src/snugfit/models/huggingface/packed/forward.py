"""The packed forward pass: the host packs the rows, and the device runs the model's stacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.buckets import Bucket
from snugfit.engine.devices import device_of
from snugfit.models.head import Head
from snugfit.models.huggingface.packed import varlen
from snugfit.models.huggingface.packed.batch import (
    Groups,
    PackedBatch,
    Varlen,
    group_starts,
    in_groups,
    in_one_group,
    pack,
    starts_of,
)
from snugfit.models.huggingface.packed.encoder_decoders import cross
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.huggingface.stock_forward import decoder_start, seq2seq_sides


class PackedForward:
    def __init__(self, model: Any, head: Head, stacks: Sequence[type[Stack]]) -> None:
        """An encoder-decoder has two stacks, and any other model one."""
        self._model, self._head, self._device = model, head, device_of(model.device)
        self.device, self.stacks = model.device, [stack(model, head) for stack in stacks]
        self._start = decoder_start(model) if len(stacks) > 1 else None
        kinds = {kind for stack in self.stacks for kind in stack.kinds}
        self._kinds = frozenset(kinds | {cross(k) for s in self.stacks[1:] for k in s.kinds})

    @property
    def is_separable(self) -> bool:
        return len(self.stacks) == 1 and self.stacks[0].is_separable

    # On the host.

    def prepare(
        self, batch: Batch, dtype: torch.dtype, bucket: Bucket | None = None
    ) -> tuple[PackedBatch, ...]:
        """A PackedBatch for each stack. The batch must have been padded to `bucket`, if any."""
        if len(self.stacks) == 1:
            sides, outputs = [batch], self.outputs_of(batch)
        else:
            sides, outputs = [Batch(rows) for rows in seq2seq_sides(self._start, batch)], None
        layouts = self._layouts(batch, sides, dtype, bucket)
        return tuple(
            pack(side, stack.position_ids(side), outputs, layout, dtype)
            for stack, side, layout in zip(self.stacks, sides, layouts, strict=True)
        )

    def outputs_of(self, batch: Batch) -> np.ndarray | None:
        if self._head.type == "SequenceClassification":
            return self.stacks[0].pooled_tokens(batch)
        starts = np.repeat(starts_of(batch.lengths), [len(row) for row in batch.positions])
        return starts + np.concatenate(batch.positions).astype(np.int64)

    def _layouts(
        self, batch: Batch, sides: list[Batch], dtype: torch.dtype, bucket: Bucket | None
    ) -> Sequence[Varlen | Groups]:
        widths = [bucket.longest if bucket else int(side.lengths.max()) for side in sides]
        if kernel := self.attention_kernel(dtype, max(widths)):
            return [
                varlen.varlen_of(kernel, side.lengths, width)
                for side, width in zip(sides, widths, strict=True)
            ]
        if bucket:
            return [in_one_group(batch.lengths, bucket.longest)]
        # The two sides of cross-attention need the same groups.
        on_cpu = self._device.is_host
        # A mixer spends far more on padding than attention does, so it gets a CPU's tight groups.
        starts = group_starts(batch.lengths, on_cpu=on_cpu or bool(self.stacks[0].mixers))
        width_of = self._device.products(dtype).padded_width
        heads = {kind.heads for kind in self._kinds} if on_cpu and self._has_dropout else ()
        return [in_groups(side.lengths, starts, width_of, heads) for side in sides]

    @property
    def _has_dropout(self) -> bool:
        return self._model.training and any(stack.attention_dropout for stack in self.stacks)

    def attention_kernel(self, dtype: torch.dtype, longest: int) -> str | None:
        """The variable-length kernel for rows of up to this length, if any passes its trial."""
        if not self._device.has_varlen_kernels or self.stacks[0].needs_groups:
            return None
        device, dropout = self._device.torch, self._has_dropout
        if kernel := varlen.find_kernel(device, dtype, self._kinds, dropout=dropout):
            return kernel
        # A window that is wider than the rows hides nothing, so the kernel need not know of it.
        if any(kind.window is not None and kind.window < longest - 1 for kind in self._kinds):
            return None
        without_windows = frozenset(kind._replace(window=None) for kind in self._kinds)
        return varlen.find_kernel(device, dtype, without_windows, dropout=dropout)

    def attention_workspace(self, dtype: torch.dtype, longest: int) -> tuple[int, int]:
        kernel = self.attention_kernel(dtype, longest)
        return varlen.workspace(kernel, self._kinds, longest) if kernel else (0, 0)

    # On the device.

    def __call__(self, inputs: tuple[PackedBatch, ...], *, checkpointing: bool) -> torch.Tensor:
        source = None
        for stack, batch in zip(self.stacks, inputs, strict=True):
            context = Context(batch, source)
            outputs = stack(context, checkpointing=checkpointing)
            if stack is not self.stacks[-1]:
                source = outputs.to(batch.dtype), context.attend
        return outputs
