"""What the planner is told about a job, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from snugfit.engine.block_major import BlockMajorNeeds
from snugfit.engine.buckets import MOST_PADDING, Bucket
from snugfit.engine.budget import MemoryPool
from snugfit.engine.cost import Cost
from snugfit.engine.devices import Device
from snugfit.engine.microbatch import MemorySettings, MicroBatch
from snugfit.engine.profile import HalfPrecision, LogitChunks, Offloadable, RowLayout
from snugfit.errors import BudgetError
from snugfit.system import launch
from snugfit.system.units import MIB, show_size


@dataclass(frozen=True, kw_only=True)
class MemoryNeeds:
    """What a job needs beyond what the process already holds. Sizes are in bytes."""

    layout: RowLayout
    training: bool
    batches: list[np.ndarray]
    """The row lengths of the first few batches."""
    longest: np.ndarray
    """The row lengths of the largest batch that could be drawn, longest first."""
    cost: Cost
    checkpointed_cost: Cost | None = None
    """None if the model has no activation checkpointing."""
    inference_cost: Cost | None = None
    """Of a micro-batch without gradients, if that differs from `cost`."""
    generation_cost: Cost | None = None
    """Of a padded micro-batch that is extended one token at a time."""
    block_major: BlockMajorNeeds | None = None
    """None if the model or the loss cannot go block by block."""
    bytes_per_retained_token: int = 0
    """For gradient caching."""
    replayable: bool = False
    """Whether the device can record a micro-batch's work as a graph, and replay it."""
    replay_pads_rows: bool = False
    """Whether attention then pads the rows to one width, for lack of a variable-length kernel."""
    logit_chunks: LogitChunks = field(default_factory=LogitChunks)

    weights: int = 0
    half: HalfPrecision = field(default_factory=HalfPrecision)
    gradients: int = 0
    optimizer_state: int = 0
    """Only what can be moved off the device."""
    optimizer_scratch: int = 0
    buffers: dict[str, int] = field(default_factory=dict)
    """Any other lasting memory on the device, by its name in the plan."""
    offloadable: Sequence[Offloadable] = ()
    """Those of the weights that can leave the device, in the order in which they should."""
    streaming_buffers: int = 0
    """What the device needs to stream them."""
    sharers: int = 1
    """How many processes hold one copy of the frozen ones that are off the device."""
    passes: int = 2
    """How often a micro-batch reads each matrix, for as much arithmetic as training does."""
    validation: int = 0
    """The activations of the longest validation row."""
    longest_scored: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The row lengths of the largest batch that is scored."""
    validation_tokens: int = 0
    """In all the validation rows together."""

    # These are always in RAM.
    loading: int = 0
    """Held beside the weights while they are read."""
    bookkeeping: int = 0
    """For the order of rows and for scoring."""
    staging: int = 0
    """Buffers through which data passes to and from a GPU."""
    peak_so_far: int = 0

    def cost_of(self, checkpointing: bool) -> Cost:
        return self.checkpointed_cost if checkpointing and self.checkpointed_cost else self.cost

    def graph_pool_bytes(self, tokens: int, device: Device) -> int:
        """For the activations of any bucket of up to so many tokens."""
        longest = int(self.longest[0])
        rows = Bucket.of(np.ones(min(len(self.longest), tokens), dtype=np.int64), longest).rows
        lengths = (tokens - longest * np.arange(max(rows, -(-tokens // longest)))).clip(0, longest)
        # Attention's inputs and output are about a quarter of the activations.
        padding = 1 + MOST_PADDING / 4 * self.replay_pads_rows
        return int(device.min_slack * padding * self.cost.peak(lengths))

    def headroom(self, micro_batch: MicroBatch) -> int:
        if micro_batch.block_major and self.block_major:
            is_cut = micro_batch.tokens > micro_batch.lengths.sum()
            return self.block_major.headroom(micro_batch.lengths, is_cut=is_cut)
        without_gradients = None if torch.is_grad_enabled() else self.inference_cost
        cost = without_gradients or self.cost_of(micro_batch.checkpointing)
        return cost.headroom(micro_batch.lengths)


@dataclass(frozen=True, kw_only=True)
class Plan:
    fits: bool
    needs: MemoryNeeds
    settings: MemorySettings
    memory: dict[str, int]
    """Bytes by use on the device that computes. They add up to its forecast peak."""
    peaks: dict[MemoryPool, int]
    minimums: dict[MemoryPool, int]
    places: dict[str, str]
    """For each offloadable matrix by name: device, ram or disk."""
    offloaded: dict[str, int]
    """The bytes of weights and gradients in each place off the device."""
    block_bytes: int
    """The most that one block has of them."""
    stored: dict[str, int]
    """The bytes of a block-major step's activation store in each place."""
    cache_bytes: int
    """The disk space for temporary files. With several processes, those of the whole machine."""
    written_per_step: int
    ram_without_writes: int
    """The least RAM budget in which a step writes nothing to disk."""
    causes_of_all: Mapping[str, str] = field(default_factory=dict)
    """With several processes, the `causes` of those that do not fit."""

    def causes(self) -> dict[str, str]:
        """Why it does not fit: a line for each option that is too small, and one of the uses."""
        lines = {}
        for pool, size in self.minimums.items():
            if self.peaks[pool] <= pool.limit:
                continue
            option, is_card = pool.device.option, pool.device.separate_memory
            where = f" on {pool.device.torch}" if is_card and launch.processes() > 1 else ""
            free = " (all that is free)" if pool.limit >= 0.94 * pool.attainable else ""
            lines[option] = (
                f"This job does not fit in {pool.stated}{free}{where}. The least "
                f"that works is {option} {pool.least(size) // MIB}MiB, counting the "
                f"{show_size(pool.held_at_start)} that the process held at the start."
            )
            if pool.in_all(size) > size:
                lines[option] += " Fewer devices need less, since each has its own process."
        uses = ", ".join(f"{use} {show_size(size)}" for use, size in self.memory.items() if size)
        return lines | {"uses": f"Where it goes: {uses}."}

    def refusal(self, advice: str) -> BudgetError:
        causes = self.causes_of_all or self.causes()
        ram, *vram = (pool.least(size) for pool, size in self.minimums.items())
        return BudgetError(
            "\n".join([*map(causes.__getitem__, sorted(causes)), advice]),
            min_ram_bytes=ram,
            min_vram_bytes=vram[0] if vram else None,
        )
