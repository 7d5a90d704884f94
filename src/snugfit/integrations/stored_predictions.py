"""An evaluation's predictions, kept on disk while they are collected."""

import tempfile
from typing import Any

import numpy as np
import torch

from snugfit.engine import mapped
from snugfit.integrations.joined_outputs import LARGE_BYTES
from snugfit.integrations.replicas import BUCKET_BYTES, Replicas
from snugfit.integrations.user_batch import IGNORED
from snugfit.system import internals
from snugfit.system.disk import cache_folder, writing_to


class StoredPredictions:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        with writing_to(folder := cache_folder()):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._batches: list[list[tuple[torch.Size, torch.dtype]]] = []
        self._joined: Any = None

    def add(self, outputs: Any, rows: int, real: int) -> None:
        """A tensor, or tensors in tuples, lists and dicts. Every process gets those of all.

        Each process's batch has `rows`. Of all those, the first `real` count: accelerate fills up
        the last batches with repeated rows.
        """
        leaves, self._structure = internals.tree_flatten(outputs)
        leaves = [torch.atleast_1d(leaf) for leaf in leaves]
        gathered = self._replicas.gather("the predictions", [leaf.shape for leaf in leaves])
        for rank, shapes in enumerate(gathered):
            self._batches.append([])
            kept = min(max(real - rank * rows, 0), rows)
            for leaf, (length, *others) in zip(leaves, shapes, strict=True):
                # `generate` may give several sequences for each row.
                self._write(leaf, torch.Size([-(-length * kept // rows), *others]), rank)

    def _write(self, leaf: torch.Tensor, shape: torch.Size, rank: int) -> None:
        """The values are that process's, and pass through RAM a few rows at a time."""
        # numpy has no bf16.
        dtype = torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype
        self._batches[-1].append((shape, dtype))
        step = max(BUCKET_BYTES // max(shape[1:].numel() * dtype.itemsize, 1), 1)
        for start in range(0, shape[0] if shape.numel() else 0, step):
            count = min(step, shape[0] - start)
            if rank == self._replicas.rank:
                rows = leaf[start : start + count].to("cpu", dtype).contiguous()
            else:
                rows = torch.empty(count, *shape[1:], dtype=dtype)
            self._replicas.broadcast(rows, rank)
            with writing_to(cache_folder()):
                self._file.write(rows.numpy().data)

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
        if whole.shape == shape and whole.size:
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
