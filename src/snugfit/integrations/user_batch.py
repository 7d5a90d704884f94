"""A user's batch of tensors, as rows that can be taken apart."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch

from snugfit.engine.microbatch import MicroBatch
from snugfit.errors import InputError

IGNORED = -100
_BY_TOKEN = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids"}
_BY_TOKEN |= {"special_tokens_mask", "offset_mapping", "labels", "shift_labels"}


class UserBatch:
    def __init__(self, batch: Any, device: torch.device, *, may_trim: bool) -> None:
        if not isinstance(batch, Mapping | tuple | list):
            raise InputError(
                f"A batch is a dict or a tuple of tensors, not a {type(batch).__name__}."
            )
        self._batch, self._device = batch, device
        self.values: dict[Any, Any] = dict(
            batch if isinstance(batch, Mapping) else enumerate(batch)
        )
        tensors = [value for value in self.values.values() if _has_rows(value)]
        counts = {len(tensor) for tensor in tensors}
        if len(counts) != 1 or 0 in counts:
            raise InputError(
                f"A batch's tensors must share their first dimension, the row. These have {counts}."
            )
        self.count, self.home = len(tensors[0]), tensors[0].device
        self.numbers_a_row = sum(tensor[0].numel() for tensor in tensors)
        mask = self.values.get("attention_mask")
        self.width: int | None = None
        """Of the padded batch, if a mask says what is padding."""
        self.lengths = np.ones(self.count, dtype=np.int64)
        if may_trim and isinstance(mask, torch.Tensor) and self._speaks_for_all(mask):
            self.width, needed = mask.shape[1], mask.cpu() != 0
            # A label on padding is part of the user's loss, so that padding stays.
            if self._follows_tokens("labels") and self.values["labels"].ndim == 2:
                needed |= self.values["labels"].cpu() != IGNORED
            # Padding on the left stays too: it shifts the positions.
            ends = (needed * torch.arange(1, mask.shape[1] + 1)).amax(1)
            self.lengths = ends.clamp(min=1).numpy()

    def _speaks_for_all(self, mask: torch.Tensor) -> bool:
        """An unknown tensor as wide as the mask may be a second text, with padding of its own."""
        others = (v for key, v in self.values.items() if key not in _BY_TOKEN and _has_rows(v))
        return mask.ndim == 2 and all(other.shape[1:2] != mask.shape[1:] for other in others)

    def _follows_tokens(self, key: Any) -> bool:
        value = self.values.get(key)
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.shape[1] != self.width:
            return False
        # A row's several labels may number as many as the tokens by chance.
        return not (key == "labels" and value.is_floating_point())

    def probing(self, run: Callable[[Any, bool], object]) -> Callable[[list[int], bool], object]:
        """A `Work.probe` that gives `run` copies of the longest row."""
        longest = self.lengths.argmax()
        return lambda lengths, checkpointing: run(
            self.micro_batch(np.full(len(lengths), longest), max(lengths)), checkpointing
        )

    def with_lengths(self, lengths: np.ndarray) -> Self:
        """For planning, if the rows will run in another form."""
        changed = copy.copy(self)
        changed.lengths, changed.width = lengths, int(lengths.max())
        return changed

    def whole(self) -> Any:
        return self.micro_batch(np.arange(self.count), self.width or 1)

    def trimmed(self, micro_batch: MicroBatch) -> Any:
        """Its rows, padded only to the longest of them."""
        return self.micro_batch(micro_batch.rows, int(micro_batch.lengths[0]))

    def micro_batch(self, rows: np.ndarray, width: int) -> Any:
        """Those rows on the model's device, without the padding past `width`."""
        taken = {}
        for key, value in self.values.items():
            if _has_rows(value):
                value = value[:, :width] if self._follows_tokens(key) else value
                value = value[torch.as_tensor(rows)].to(self._device)
            elif isinstance(value, list) and len(value) == self.count:
                value = [value[row] for row in rows]
            taken[key] = value
        return taken if isinstance(self._batch, Mapping) else tuple(taken.values())


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
