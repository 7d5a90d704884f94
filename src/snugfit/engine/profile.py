"""What a model tells the planner about the way it uses memory."""

from collections.abc import Callable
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
    scan_length: int | None = None
    """For a model with a scan, such as Mamba, which pads each row to a multiple of this."""
    overhead_factor: int = 1
    """Multiplies the device's overhead for a micro-batch."""
    size_factor: int = 1
    """Multiplies the device's largest useful micro-batch."""
    min_tokens: int = 32
    """The planner considers no smaller micro-batch."""

    def in_memory(self, lengths: np.ndarray) -> np.ndarray:
        """How many tokens of each row are held at once."""
        if self.scan_length:
            return -(-lengths.astype(np.int64) // self.scan_length) * self.scan_length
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
    block: int | None = None
    """The number of the block that it is in."""


@dataclass(frozen=True, kw_only=True)
class BlockSizes:
    """What a block-major pass takes, apart from one chunk's activations in one block."""

    blocks: int
    saved_blocks: int
    """Those whose inputs the backward pass needs."""
    hidden_bytes: int
    """Of one token's hidden state."""
    lm_bytes: int
    """For each token, in the activation store: the LM head's input, and its gradient."""
    key_bytes: int
    """For each token of one row, in the store: one block's key and value, and their gradients."""
    index_bytes: int
    """For each token, on the device."""
    output_bytes: int
    """For each token of one row, on the device."""
    attention_bytes: int
    """For each token of a chunk that is part of a row, while attention runs."""
    score_bytes: Callable[[int], int]
    """For the scores of such a chunk, by its tokens."""
    head_bytes: Callable[[int], int]
    """What the LM head takes for a moment, by a chunk's tokens."""

    @property
    def stored_bytes(self) -> int:
        """For each token, apart from keys."""
        return self.hidden_bytes * (1 + self.saved_blocks) + self.lm_bytes
