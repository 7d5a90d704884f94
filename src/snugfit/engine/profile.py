"""What a model tells the planner about the way it uses memory."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RowLayout:
    """How a model holds the rows of a micro-batch."""

    padded: bool
    chunk_length: int | None = None
    """For a model that works through a row in chunks, and holds one chunk at a time."""
    longest_dense_row: float = np.inf
    """For a model that gives longer rows a sparse attention."""
    overhead_factor: int = 1
    """Multiplies the device's overhead for a micro-batch."""
    size_factor: int = 1
    """Multiplies the device's largest useful micro-batch."""
    min_tokens: int = 32
    """The planner considers no smaller micro-batch."""

    def in_memory(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens of each row are held at once."""
        return lengths if self.chunk_length is None else lengths.clip(max=self.chunk_length)


@dataclass(frozen=True)
class HalfPrecision:
    """What bf16 or fp16 adds to a model's needs."""

    copies: int = 0
    """Bytes, if every matrix is kept in half precision beside its fp32 weight."""
    workspace: int = 0
    """Bytes that a layer may take for a moment, such as to cast its matrix."""
    onednn_shapes: int = 0
    """On a CPU, how many shapes of matrix need kernels."""
    tile_shapes: int = 0
    """How many more do when matrices are multiplied by tiles."""
    compiled_kernels: int = 0
    """How many of those kernels the process already holds."""


@dataclass(frozen=True)
class LogitChunks:
    """How many tokens an LM head may take at a time. Each chunk reads its whole matrix again."""

    least_tokens: int = 0
    most_tokens: int = 0
    token_bytes: int = 0


@dataclass(frozen=True)
class Offloadable:
    """A matrix that can leave the device. Sizes are in bytes."""

    name: str
    numel: int
    nbytes: int
    gradient_bytes: int
    """0 if it is frozen."""
    half_copy_bytes: int
    copied_to_disk: bool
    """Whether on disk it needs a file of its own, and cannot be read from the model's files."""
    multiplied: bool
    """False for an embedding table of which only some rows are read."""
    chunk_tokens: int | None = None
    """An LM head is read again for every so many tokens."""
