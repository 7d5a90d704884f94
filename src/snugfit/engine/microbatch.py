"""Splitting a batch into micro-batches, by the rows' lengths and the memory settings alone."""

from dataclasses import dataclass

import numpy as np

from snugfit.engine.devices import Device
from snugfit.engine.profile import RowLayout


@dataclass(frozen=True)
class MemorySettings:
    """The choices that trade time for memory. None of them changes the update."""

    micro_batch_tokens: int
    """The most tokens in a micro-batch. A longer row runs alone."""
    checkpoint_from: int | None = None
    """Micro-batches of this many tokens or more use activation checkpointing."""
    optimizer_state: str = "device"
    """Where it lives: device, ram (when the device is a GPU) or disk."""
    retained_tokens: int = 0
    """In gradient caching, how many tokens keep their activations and so need no second pass."""
    half_copies: bool = True
    """Whether each matrix is also kept in the products' precision, or cast for every product."""
    offloaded: int = 0
    """How many of the model's offloadable matrices, from the first, are off the device."""
    on_disk: int = 0
    """How many of those, from the first, are on disk. The rest are in RAM, beside a GPU."""
    graph_tokens: int = 0
    """Micro-batches of up to this many tokens are padded to a bucket, and replayed as graphs."""
    head_tokens: int = 0
    """An LM head computes the logits of this many tokens at a time. 0 is its usual size."""
    block_major: bool = False
    """Whether all the micro-batches go through one block before any enters the next. A row that is
    longer than a micro-batch is then cut into chunks. The remaining settings are for this order."""
    block_bytes: int = 0
    """The room for a block's offloaded matrices and their gradients. Those that do not fit in it
    are streamed again for each chunk."""
    prefetches_block: bool = True
    """Whether a GPU has that room twice, and fetches the next block while it uses one."""
    store_on_device: int = 0
    """The bytes of the activation store on the device."""
    store_in_ram: int = 0
    """And in RAM, beside a GPU. The disk takes the rest."""

    def block_buffer_bytes(self, device: Device) -> int:
        return self.block_bytes * (1 + (self.prefetches_block and device.separate_memory))

    def checkpoints(self, tokens: int) -> bool:
        return self.checkpoint_from is not None and tokens >= self.checkpoint_from


@dataclass(frozen=True)
class MicroBatch:
    number: int
    rows: np.ndarray
    """Indices into the batch, longest row first."""
    lengths: np.ndarray
    """How many tokens of each row are held at once."""
    tokens: int
    """With padding, if the rows are padded."""
    checkpointing: bool
    retained_tokens: int
    replayable: bool
    """Never with checkpointing, which reads the random state in a way that a graph cannot."""
    block_major: bool = False


def split(
    lengths: np.ndarray, settings: MemorySettings, layout: RowLayout, device: Device
) -> list[MicroBatch]:
    """A padded micro-batch also ends where its padding would cost more than starting another."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    held = layout.in_memory(lengths)
    max_padding = 2 * layout.overhead_factor * device.micro_batch_overhead
    ordered, total = held[order].tolist(), int(lengths.sum())
    micro_batches: list[MicroBatch] = []
    start = 0
    while start < len(order):
        stop, tokens, padding = start + 1, ordered[start], 0
        while stop < len(order):
            width = ordered[start] if layout.padded else ordered[stop]
            padding += width - ordered[stop]
            if tokens + width > settings.micro_batch_tokens or padding > max_padding:
                break
            stop, tokens = stop + 1, tokens + width
        rows, start = order[start:stop], stop
        retained = settings.retained_tokens * int(lengths[rows].sum()) // total
        number, checkpointing = len(micro_batches), settings.checkpoints(tokens)
        replayable = tokens <= settings.graph_tokens and not checkpointing
        by_blocks = settings.block_major
        at_once = held[rows].clip(max=settings.micro_batch_tokens) if by_blocks else held[rows]
        micro_batches.append(
            MicroBatch(
                number, rows, at_once, tokens, checkpointing, retained, replayable, by_blocks
            )
        )
    return micro_batches
