"""A checkpoint as it would be with rows for new tokens. Its tables are never read whole."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit.engine.regions import FileRegion
from snugfit.errors import InputError
from snugfit.models.huggingface.assembled import ComputedFile
from snugfit.models.huggingface.dropped_weights import keys_to_carry
from snugfit.models.huggingface.layout import Checkpoint
from snugfit.models.huggingface.token_rows import token_tables
from snugfit.models.huggingface.weight_files import (
    MemoryTensor,
    SavedTensor,
    read_into,
    read_whole,
)

Spellings = Mapping[int, Sequence[int]]
_SAMPLED_ROWS = 512


class GrownTable:
    """A new token's row is the mean of the rows that spelt it before, or else of the table."""

    def __init__(self, saved: SavedTensor, rows: int, spellings: Spellings) -> None:
        self._saved, self._spellings = saved, spellings
        self.shape, self.dtype = torch.Size([rows, saved.shape[1]]), saved.dtype
        self.new_rows = sorted({*range(saved.shape[0], rows), *(n for n in spellings if n < rows)})

    @property
    def region(self) -> FileRegion:
        return FileRegion(ComputedFile(self.dtype, self.read_into), 0)

    @functools.cached_property
    def _new_values(self) -> list[torch.Tensor]:
        count, width = self._saved.shape

        @functools.cache
        def mean_of(ids: Sequence[int]) -> torch.Tensor:
            rows = (self._saved.read(n * width, (n + 1) * width).float() for n in ids)
            return (sum(rows, torch.zeros(width)) / len(ids)).to(self.dtype)

        sample = range(0, count, max(1, count // _SAMPLED_ROWS))
        spelt = (tuple(n for n in self._spellings.get(r, ()) if n < count) for r in self.new_rows)
        return [mean_of(ids or sample) for ids in spelt]

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.read_into(torch.empty(stop - start, dtype=self.dtype), start)

    def read_into(self, target: torch.Tensor, start: int) -> torch.Tensor:
        flat, width = target.view(-1), self.shape[1]
        if len(stored := flat[: max(0, self._saved.shape.numel() - start)]):
            read_into(stored, self._saved, start)
        first, stop = start // width, -(-(start + len(flat)) // width)
        for n in range(*(bisect.bisect_left(self.new_rows, row) for row in (first, stop))):
            offset = self.new_rows[n] * width - start
            part = flat[max(offset, 0) : offset + width]
            part.copy_(self._new_values[n][max(-offset, 0) :][: len(part)])
        return target


def with_new_rows(
    model: Any, files: Mapping[str, SavedTensor], spellings: Spellings
) -> dict[str, SavedTensor]:
    """`model` is on the meta device, and has the size that the tables are to have."""
    checkpoint, state = Checkpoint(model, files), model.state_dict(keep_vars=True)
    keys, grown = {id(saved): key for key, saved in files.items()}, dict(files)
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    tables, rows = token_tables(model), len(embeddings)
    for name, saved in checkpoint.tensors.items():
        tensor = state[name]
        if tensor in tables and saved.shape[1] == tensor.shape[1] and saved.shape <= tensor.shape:
            unused = keys_to_carry(model, checkpoint.unused) if saved.shape < tensor.shape else ()
            stale = [key for key in unused if saved.shape[0] in files[key].shape]
            if stale or id(saved) not in keys:
                raise InputError(
                    f"This {model.config.model_type} model's {min(stale or [name])} cannot get "
                    "rows for new tokens. Leave --add-tokens out, or choose another model."
                )
            if (table := GrownTable(saved, len(tensor), spellings)).new_rows:
                grown[keys[id(saved)]] = table
        elif tensor.shape in ((rows,), (1, rows)) and saved.shape < tensor.shape:
            # A head's bias, as `resize_token_embeddings` extends it, since no adapter holds it.
            bias = read_whole(saved)
            is_untied = head is not None and head.weight is not embeddings
            filler = float(bias.mean()) if is_untied and tensor.ndim == 1 else 0.0
            bias = torch.nn.functional.pad(bias, (0, rows - bias.shape[-1]), value=filler)
            grown[keys[id(saved)]] = MemoryTensor(bias)
    return grown
