"""A packed batch, whose rows hold several documents end to end, as one row for each document."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from snugfit.integrations.user_batch import IGNORED, UserBatch, has_rows

BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
"""Beside `position_ids`, these tell some kernels where the documents start."""
_FILLERS = {"input_ids": 0, "labels": IGNORED, "shift_labels": IGNORED}


class Documents(UserBatch):
    """Micro-batches are padded documents with a mask. Their outputs are joined packed again."""

    least_part = "the longest document"

    def __init__(self, batch: Mapping[str, Any], device: torch.device) -> None:
        self.packed, positions = batch, batch["position_ids"].cpu()
        self._packed_rows, self._starts = (positions == 0).nonzero(as_tuple=True)
        firsts = self._packed_rows * positions.shape[1] + self._starts
        lengths = firsts.diff(append=torch.tensor([positions.numel()]))
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        padded = {
            key: torch.full(mask.shape, filler).masked_scatter(mask, batch[key].cpu().long())
            for key, filler in _FILLERS.items()
            if has_rows(batch.get(key))
        } | {"attention_mask": mask.long()}
        others = {k: v for k, v in batch.items() if k not in {*BOUNDARIES, "position_ids"}}
        super().__init__(others | padded, device, may_trim=True, by_row=padded)
        self.home = batch["input_ids"].device

    @classmethod
    def found_in(cls, batch: Mapping[str, Any], device: torch.device) -> Self | None:
        """None unless `position_ids` counts from 0 in each document, and all else agrees."""
        tensors = {key: value for key, value in batch.items() if has_rows(value)}
        known = {*_FILLERS, *BOUNDARIES, "position_ids"}
        if not {"input_ids", "position_ids"} <= tensors.keys() <= known:
            return None
        positions = tensors["position_ids"].cpu()
        shapes = {tensor.shape for key, tensor in tensors.items() if key not in BOUNDARIES}
        if len(shapes) > 1 or positions.ndim != 2 or positions[:, 0].any():
            return None
        later_starts = positions[:, 1:] == 0
        if not (later_starts | (positions.diff() == 1)).all():
            return None
        # A label on a document's first token is predicted from the document before it.
        if "labels" in tensors and (tensors["labels"][:, 1:].cpu()[later_starts] != IGNORED).any():
            return None
        edges = {*np.flatnonzero(positions.numpy() == 0).tolist(), positions.numel()}
        given = (tensors[key] for key in ("cu_seq_lens_q", "cu_seq_lens_k") if key in tensors)
        return cls(batch, device) if all(set(g.tolist()) == edges for g in given) else None

    def packed_sample(self) -> dict[str, Any]:
        """Two short documents in one row, with the same arguments as this batch has."""
        positions = torch.cat([torch.arange(9), torch.arange(6)]).to(self.device)[None]
        ids = self.packed["input_ids"][:1].repeat(1, 15)[:, :15].to(self.device)
        labels = ids.masked_fill(positions == 0, IGNORED)
        edges = torch.tensor([0, 9, 15], dtype=torch.int32, device=self.device)
        sample = {"input_ids": ids, "position_ids": positions, "labels": labels}
        sample |= {"shift_labels": labels.roll(-1), "seq_idx": (positions == 0).cumsum(1).int() - 1}
        sample |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
        known = sample | {"max_length_q": 9, "max_length_k": 9}
        return {k: v if v is None else known.get(k, v) for k, v in self.packed.items()}

    def joined_shape(self, part: torch.Tensor) -> torch.Size:
        """An output may be narrower than the ids, as each next token's log-probability is."""
        rows, width = self.packed["input_ids"].shape
        return torch.Size([rows, width - (self.width or 1) + part.shape[1], *part.shape[2:]])

    def place(self, rows: np.ndarray, part: torch.Tensor, whole: torch.Tensor) -> tuple[Any, Any]:
        chosen, tokens = torch.as_tensor(rows), torch.arange(part.shape[1])
        columns = self._starts[chosen, None] + tokens
        real = (tokens < torch.as_tensor(self.lengths[rows, None])) & (columns < whole.shape[1])
        documents, tokens = real.nonzero(as_tuple=True)
        return (self._packed_rows[chosen[documents]], columns[real]), (documents, tokens)
