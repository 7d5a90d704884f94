"""A user's batch of tensors, as rows that can be taken apart."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np
import torch

from snugfit.engine.microbatch import MicroBatch
from snugfit.errors import InputError
from snugfit.system import internals

IGNORED = -100
BY_TOKEN = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids"}
BY_TOKEN |= {"special_tokens_mask", "offset_mapping", "labels", "shift_labels"}

Probe = Callable[[list[int], bool], object]


class UserBatch:
    least_part = "the longest row"
    """What must fit in the budget."""

    def __init__(
        self,
        batch: Any,
        device: torch.device,
        *,
        may_trim: bool,
        by_row: Collection[Any] | None = None,
    ) -> None:
        """`by_row` has the keys with an entry for each row. Every micro-batch gets the others."""
        if not isinstance(batch, Mapping | tuple | list):
            raise InputError(
                f"A batch is a dict or a tuple of tensors, not a {type(batch).__name__}."
            )
        self._is_mapping, self.device = isinstance(batch, Mapping), device
        self.values: dict[Any, Any] = dict(
            batch if isinstance(batch, Mapping) else enumerate(batch)
        )
        keys = self.values if by_row is None else by_row
        tensors = [self.values[key] for key in keys if has_rows(self.values[key])]
        counts = {len(tensor) for tensor in tensors}
        if len(counts) != 1 or 0 in counts:
            raise InputError(
                f"A batch's tensors must share their first dimension, the row. These have {counts}."
            )
        self.count, self.home = len(tensors[0]), tensors[0].device
        self.by_row = {key for key in keys if has_entries(self.values[key], self.count)}
        self.numbers_a_row = sum(tensor[0].numel() for tensor in tensors)
        mask = self.values.get("attention_mask")
        self.width: int | None = None
        """Of the padded batch, if a mask says what is padding."""
        self.lengths = np.ones(self.count, dtype=np.int64)
        if may_trim and isinstance(mask, torch.Tensor) and self._speaks_for_all(mask):
            self.width, needed = mask.shape[1], mask.cpu() != 0
            # A label on padding is part of the user's loss, so that padding stays.
            for key in ("labels", "shift_labels"):
                if self._follows_tokens(key) and self.values[key].ndim == 2:
                    needed |= self.values[key].cpu() != IGNORED
            # Padding on the left stays too: it shifts the positions.
            ends = (needed * torch.arange(1, mask.shape[1] + 1)).amax(1)
            self.lengths = ends.clamp(min=1).numpy()

    def _speaks_for_all(self, mask: torch.Tensor) -> bool:
        """An unknown tensor as wide as the mask may be a second text, with padding of its own."""
        others = (v for key, v in self.values.items() if key not in BY_TOKEN and has_rows(v))
        return mask.ndim == 2 and all(other.shape[1:2] != mask.shape[1:] for other in others)

    def _follows_tokens(self, key: Any) -> bool:
        value = self.values.get(key)
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.shape[1] != self.width:
            return False
        # A row's several labels may number as many as the tokens by chance.
        return not (key == "labels" and value.is_floating_point())

    # For the planner.

    def probing(self, run: Callable[[Any, bool], object]) -> Probe:
        """A `Work.probe` that gives `run` copies of the longest row."""
        longest = self.lengths.argmax()
        return lambda lengths, checkpointing: run(
            self.micro_batch(np.full(len(lengths), longest), max(lengths)), checkpointing
        )

    def probe_choices(self) -> list[list[list[int]]]:
        """The probes' lengths if no row may be cut short. The next choice needs less memory."""
        longest = int(self.lengths.max())
        return [[[longest], [longest] * 2], [[longest]]]

    def with_lengths(self, lengths: np.ndarray) -> Self:
        """For planning, if the rows will run in another form."""
        changed = copy.copy(self)
        changed.lengths, changed.width = lengths, int(lengths.max())
        return changed

    # Taking rows out.

    def with_list(self, key: str, entries: list[Any]) -> Self:
        """Each micro-batch then has its rows' entries under `key`."""
        changed = copy.copy(self)
        changed.values, changed.by_row = self.values | {key: entries}, self.by_row | {key}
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
            if has_rows(value):
                value = value[:, :width] if self._follows_tokens(key) else value
                value = value[torch.as_tensor(rows)] if key in self.by_row else value
                value = value.to(self.device)
            elif key in self.by_row:
                is_array = isinstance(value, np.ndarray)
                value = value[rows] if is_array else [value[row] for row in rows]
            taken[key] = value
        return taken if self._is_mapping else tuple(taken.values())

    # Putting their outputs together.

    def joined_shape(self, part: torch.Tensor) -> torch.Size:
        """Of the whole batch's output, from that of some rows with all their padding."""
        return torch.Size([self.count, *part.shape[1:]])

    def place(self, rows: np.ndarray, part: torch.Tensor, whole: torch.Tensor) -> tuple[Any, Any]:
        """Two indices, for `whole[first] = part[second]`. The part may lack some padding."""
        return (torch.as_tensor(rows), *map(slice, part.shape[1:])), ...


class WholeBatch(UserBatch):
    """A batch that cannot be split. The planner takes it for one row.

    If its rows at least run apart, that row's length is their number. Probes of one and two rows
    then predict the memory, where a probe of all of them could cross the budget.
    """

    def __init__(
        self, batch: Mapping[str, Any], device: torch.device, why: str, rows: UserBatch | None
    ) -> None:
        self.values, self.device, self._rows = dict(batch), device, rows
        self.least_part = f"the whole batch at once, since {why}"
        self.count, self.width, self.by_row = 1, None, set()
        self.lengths = np.array([rows.count if rows else 1])
        tensors = list(filter(has_rows, internals.tree_leaves(self.values)))
        self.home = tensors[0].device if tensors else device
        self.numbers_a_row = rows.numbers_a_row if rows else sum(map(torch.numel, tensors))

    def probing(self, run: Callable[[Any, bool], object]) -> Probe:
        def probe(lengths: list[int], checkpointing: bool) -> object:
            if rows := self._rows:
                copies = np.full(lengths[0], rows.lengths.argmax())
                return run(rows.micro_batch(copies, rows.width or 1), checkpointing)
            return run(self.whole(), checkpointing)

        return probe

    def probe_choices(self) -> list[list[list[int]]]:
        return [[[1], [2]], [[1]]] if self._rows else [[[1]]]

    def micro_batch(self, rows: np.ndarray, width: int) -> Any:
        return {k: v.to(self.device) if has_rows(v) else v for k, v in self.values.items()}


def has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def has_entries(value: Any, count: int) -> bool:
    """Whether it is a tensor, an array or a list of that length."""
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return (has_rows(value) or is_array or isinstance(value, list)) and len(value) == count
