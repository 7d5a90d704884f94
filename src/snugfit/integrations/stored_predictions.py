"""An evaluation's predictions, kept on disk while they are collected."""

import tempfile
from typing import Any

import numpy as np
import torch

from snugfit.engine import mapped
from snugfit.integrations.joined_outputs import LARGE_BYTES
from snugfit.integrations.user_batch import IGNORED
from snugfit.system import internals
from snugfit.system.disk import cache_folder, writing_to


class StoredPredictions:
    def __init__(self) -> None:
        with writing_to(folder := cache_folder()):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._batches: list[list[tuple[torch.Size, torch.dtype]]] = []
        self._joined: Any = None

    def add(self, outputs: Any) -> None:
        """A tensor, or tensors in tuples, lists and dicts."""
        leaves, self._structure = internals.tree_flatten(outputs)
        self._batches.append([])
        with writing_to(cache_folder()):
            for leaf in map(torch.atleast_1d, leaves):
                # numpy has no bf16.
                dtype = torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype
                self._batches[-1].append((leaf.shape, dtype))
                for row in leaf.split(1) if leaf.nbytes >= LARGE_BYTES else [leaf]:
                    self._file.write(row.to("cpu", dtype).contiguous().numpy().data)

    def joined(self) -> Any:
        """As the Trainer joins them: arrays, padded with -100. A large one stays on disk."""
        if self._joined is None and self._batches:
            wholes = [_allocate(parts) for parts in zip(*self._batches, strict=True)]
            done = [0] * len(wholes)
            self._file.seek(0)
            for batch in self._batches:
                for number, (shape, _) in enumerate(batch):
                    whole = wholes[number][done[number] : done[number] + shape[0]]
                    done[number] += shape[0]
                    self._read(whole, shape)
            self._joined = internals.tree_unflatten(wholes, self._structure)
        return self._joined

    def _read(self, whole: np.ndarray, shape: torch.Size) -> None:
        if whole.shape == shape:
            self._file.readinto(whole.data)
            return
        for row in whole:
            self._file.readinto(row[: shape[1]].data)
            row[shape[1] :] = IGNORED

    def close(self) -> None:
        self._file.close()


def _allocate(parts: tuple[tuple[torch.Size, torch.dtype], ...]) -> np.ndarray:
    shapes, dtype = [shape for shape, _ in parts], parts[0][1]
    shape = torch.Size([sum(part[0] for part in shapes), *max(part[1:] for part in shapes)])
    if shape.numel() * dtype.itemsize < LARGE_BYTES:
        return torch.zeros(shape, dtype=dtype).numpy()
    return mapped.mapped_zeros([(shape, dtype)])[0].numpy()
