"""The memory that a job would take with any given settings."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import torch

from snugfit.engine import graphs, onednn
from snugfit.engine.budget import Budget, MemoryPool
from snugfit.engine.microbatch import MemorySettings, MicroBatch, split
from snugfit.engine.offloading import Offloading
from snugfit.engine.plan import MemoryNeeds
from snugfit.system.units import MIB

ROOMY_SLACK = 1.25
"""Allocators hold more than the live tensors. With this much to spare they rarely need trimming."""
# The allocator keeps tensors of up to 1 MiB in segments of their own. Buckets of up to about this
# many tokens consist of such tensors, and so cannot use the block that larger buckets share.
_SMALL_BUCKET_TOKENS = 256


def library_bytes() -> int:
    """Matrix libraries keep buffers for each thread, which tiny probes do not fill."""
    return (20 + 4 * torch.get_num_threads()) * MIB


class Footprint:
    def __init__(self, needs: MemoryNeeds, budget: Budget) -> None:
        self.needs, self.budget, self.device = needs, budget, budget.device
        budget.release()
        for pool in budget.pools:
            pool.refresh()
        self.process = {pool: pool.used() + library_bytes() for pool in budget.pools}
        self.process[budget.ram] += needs.bookkeeping
        self.longest = needs.layout.in_memory(needs.longest)
        self.most_batch_tokens = max(int(batch.sum()) for batch in needs.batches)
        self.offloading = Offloading(needs.offloadable)
        self.shared_in_ram: range | None = None
        """The frozen matrices that the machine holds there. None if just this process's own."""
        self._worst_activations = functools.cache(self._largest_micro_batch)

    def fits(self, settings: MemorySettings, slack: float, margin: int = 0) -> bool:
        peaks = self.worst_peaks(settings, slack)
        return all(need + margin <= pool.limit for pool, need in peaks.items())

    def worst_peaks(self, settings: MemorySettings, slack: float) -> dict[MemoryPool, int]:
        return self.peaks(settings, self.activations(settings, slack))

    def peaks(self, settings: MemorySettings, activations: int) -> dict[MemoryPool, int]:
        budget, needs, lasting = self.budget, self.needs, self.lasting(settings)
        on_device = sum(lasting.values()) + activations
        # Offloadable matrices are loaded and saved by tiles. The others may all be in RAM at once.
        untiled = needs.weights - self.offloading.values[-1]
        if budget.vram is None:
            if not self.device.is_host and needs.training:
                on_device += max(0, untiled - activations)
            loading = lasting["process"] + lasting["weights"] + needs.loading
            return {budget.ram: max(on_device, loading, needs.peak_so_far)}
        ram = self.process[budget.ram] + untiled + self._offloaded_in_ram(settings)
        # Tiles pass through RAM as they are loaded and saved, and at every step if from disk.
        tiles = needs.streaming_buffers * (bool(settings.offloaded) + bool(settings.on_disk))
        staging = needs.staging + tiles
        ram += needs.loading + staging + self.state_in(settings, "ram") + settings.store_in_ram
        return {budget.ram: max(ram, needs.peak_so_far), budget.vram: on_device}

    def lasting(self, settings: MemorySettings) -> dict[str, int]:
        """What the device holds between two micro-batches."""
        needs = self.needs
        optional = needs.buffers | {"kernels": onednn.KERNEL_BYTES * self._count_kernels(settings)}
        offloading, count = self.offloading, settings.offloaded
        optional["streaming"] = needs.streaming_buffers if count else 0
        optional["graphs"] = self._graph_bytes(settings.graph_tokens)
        optional["block"] = settings.block_buffer_bytes(self.device)
        optional["saved activations"] = settings.store_on_device
        # A block-major step has no use for the LM head's buffer, which shrinks to one token.
        chunks, head_tokens = needs.logit_chunks, settings.block_major or settings.head_tokens
        if head_tokens and chunks.least_tokens:
            optional["logits"] += (head_tokens - chunks.least_tokens) * chunks.token_bytes
        copies = (needs.half.copies - offloading.half_copies[count]) * settings.half_copies
        return {
            "process": self.process[self.budget.compute],
            "weights": needs.weights - offloading.values[count] + copies,
            "gradients": needs.gradients - offloading.gradients[count],
            "optimizer": needs.optimizer_scratch + self.state_in(settings, "device"),
        } | {use: size for use, size in optional.items() if size}

    def offloaded_bytes(self, settings: MemorySettings) -> dict[str, int]:
        total, on_disk = (
            self.offloading.values[count] + self.offloading.gradients[count]
            for count in (settings.offloaded, settings.on_disk)
        )
        return {"ram": total - on_disk, "disk": on_disk}

    def _offloaded_in_ram(self, settings: MemorySettings) -> int:
        """With this process's part of the shared matrices, whether it streams them or not."""
        own, bytes_of = self.offloading.frozen_in_ram(settings), self.offloading.bytes_of
        shared = own if self.shared_in_ram is None else self.shared_in_ram
        both = range(max(own.start, shared.start), min(own.stop, shared.stop))
        unshared = self.offloaded_bytes(settings)["ram"] - bytes_of(both)
        return unshared + bytes_of(shared) // self.needs.sharers

    def stored_bytes(self, settings: MemorySettings) -> dict[str, int]:
        total = 0
        if settings.block_major and (blocks := self.needs.block_major):
            total = blocks.store_sizes(settings.micro_batch_tokens, self.longest)[-1]
        held = {"device": settings.store_on_device, "ram": settings.store_in_ram}
        return held | {"disk": max(total - sum(held.values()), 0)}

    def state_in(self, settings: MemorySettings, place: str) -> int:
        return self.needs.optimizer_state if settings.optimizer_state == place else 0

    def _count_kernels(self, settings: MemorySettings) -> int:
        needs, longest = self.needs, int(self.longest[0])
        if not (shapes := needs.half.onednn_shapes):
            return 0
        shapes += needs.half.tile_shapes if settings.offloaded else 0
        longest = min(longest, settings.micro_batch_tokens) if settings.block_major else longest
        batch = longest * len(self.longest) if needs.layout.padded else int(self.longest.sum())
        most = max(min(settings.micro_batch_tokens, max(batch, needs.validation_tokens)), longest)
        kernels = onednn.count_kernels(shapes, most, training=needs.training, longest_row=longest)
        return max(kernels - needs.half.compiled_kernels, 0)

    def _graph_bytes(self, tokens: int) -> int:
        """Eager work cannot use the graphs' pool, so it comes on top of the activations."""
        if not tokens:
            return 0
        pool, small_pool = (
            self.needs.graph_pool_bytes(size, self.device)
            for size in (tokens, min(tokens, _SMALL_BUCKET_TOKENS))
        )
        # A bucket first runs eagerly, and its padding then adds to the activations as well.
        padding = max(pool - self.activations(MemorySettings(tokens), self.device.min_slack), 0)
        return pool + small_pool + padding + graphs.driver_bytes(pool) + graphs.WORKSPACE_BYTES

    def split(self, lengths: np.ndarray, settings: MemorySettings) -> list[MicroBatch]:
        return split(lengths, settings, self.needs.layout, self.device)

    def activations(self, settings: MemorySettings, slack: float) -> int:
        """Of the largest micro-batch that these settings allow."""
        tokens, start = settings.micro_batch_tokens, settings.checkpoint_from
        relevant = MemorySettings(tokens, start, retained_tokens=settings.retained_tokens)
        relevant = replace(relevant, block_major=settings.block_major)
        return int(slack * self._worst_activations(relevant))

    def expected_activations(self, settings: MemorySettings) -> int:
        """From the batches that will really be drawn, for the forecast."""
        needs = self.needs
        room = self.budget.compute.limit - sum(self.lasting(settings).values())
        if settings.block_major:
            return min(self.activations(settings, ROOMY_SLACK), room)
        micro_batches = itertools.chain(*(self.split(b, settings) for b in needs.batches))
        largest = max(needs.cost_of(m.checkpointing).peak(m.lengths) for m in micro_batches)
        retained = min(settings.retained_tokens, self.most_batch_tokens)
        largest += retained * needs.bytes_per_retained_token
        return min(int(ROOMY_SLACK * max(largest, self._longest_row(settings))), room)

    def _largest_micro_batch(self, settings: MemorySettings) -> int:
        if settings.block_major and (blocks := self.needs.block_major):
            batches = self.longest, self.needs.longest_scored
            chunk = settings.micro_batch_tokens
            return max(blocks.working_bytes(chunk, rows) for rows in batches if len(rows))
        length = min(int(self.longest[0]), settings.micro_batch_tokens)
        tokens = min(settings.micro_batch_tokens, int(self.longest.sum()))
        rows, rest = divmod(tokens, length)
        lengths = [length] * rows + ([rest] if rest and not self.needs.cost.padded else [])
        largest = self.needs.cost_of(settings.checkpoints(tokens)).peak(lengths)
        retained = settings.retained_tokens * self.needs.bytes_per_retained_token
        return max(largest, self._longest_row(settings)) + retained

    def _longest_row(self, settings: MemorySettings) -> int:
        length = int(self.longest[0])
        training = self.needs.cost_of(settings.checkpoints(length)).peak([length])
        return max(training, self.needs.validation)
