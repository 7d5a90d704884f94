"""Choosing the fastest memory settings that fit the budget."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from snugfit.engine import buckets, graphs, onednn
from snugfit.engine.budget import Budget, MemoryPool, min_budget
from snugfit.engine.microbatch import MemorySettings, MicroBatch, split
from snugfit.engine.offloading import Offloading
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.system.units import MIB

# Allocators hold more than the live tensors. With this much to spare they rarely need trimming.
_ROOMY_SLACK = 1.25
_RETAINED_STEP = 512
_PROCESS_STEP = 16 * MIB
_LEAST_GRAPH_TOKENS, _HEAD_TOKENS_STEP = 128, 64
# The allocator keeps tensors of up to 1 MiB in segments of their own. Buckets of up to about this
# many tokens consist of such tensors, and so cannot use the block that larger buckets share.
_SMALL_BUCKET_TOKENS = 256


def library_bytes() -> int:
    """Matrix libraries keep buffers for each thread, which tiny probes do not fill."""
    return (20 + 4 * torch.get_num_threads()) * MIB


class Planner:
    def __init__(self, needs: MemoryNeeds, budget: Budget) -> None:
        self.needs, self.budget, self.device = needs, budget, budget.device
        budget.release()
        for pool in budget.pools:
            pool.refresh()
        self._process = {pool: pool.used() + library_bytes() for pool in budget.pools}
        self._process[budget.ram] += needs.bookkeeping
        self._longest = needs.layout.in_memory(needs.longest)
        self._most_batch_tokens = max(int(batch.sum()) for batch in needs.batches)
        self._offloading = Offloading(needs.offloadable)
        self._worst_activations = functools.cache(self._largest_micro_batch)

    def plan(self, stored: MemorySettings | None = None) -> Plan:
        """`stored` settings are kept if they fit, so a resumed run splits batches as before."""
        candidates = [self._offloading_of(c, c.offloaded, c.on_disk) for c in self._candidates()]
        count, slack = self._offloading.count, self.device.min_slack
        lean = [*candidates, *(self._offloading_of(c, count, count) for c in candidates if count)]
        # With a GPU, its memory is the last pool and the one to minimise first.
        leanest = min(lean, key=lambda c: list(self._worst_peaks(c, slack).values())[::-1])
        # Each candidate offloads just enough to fit, or enough to fit with room to spare.
        variants = (
            self._offloading_enough(c, s) for c in candidates for s in (slack, _ROOMY_SLACK)
        )
        fitting = [settings for settings in dict.fromkeys(variants) if self._fits(settings, slack)]
        fitting = [*dict.fromkeys([*fitting, *map(self._with_graphs_if_they_fit, fitting)])]
        stored = stored and self._offloading_of(stored, stored.offloaded, stored.on_disk)
        places = self.device.state_overhead
        if stored and stored.optimizer_state in places and self._fits(stored, slack):
            settings = self._with_graphs_if_they_fit(stored)
        else:
            settings = self._retaining_what_fits(min(fitting, key=self._rank, default=leanest))
        settings = self._with_larger_logit_chunks(settings)
        activations = (
            self._expected_activations(settings) if fitting else self._activations(settings, slack)
        )
        minimums = self._worst_peaks(leanest, slack)
        return Plan(
            fits=bool(fitting),
            needs=self.needs,
            settings=settings,
            memory=self._lasting(settings) | {"activations": activations},
            peaks=self._peaks(settings, activations),
            minimums={pool: min_budget(need) for pool, need in minimums.items()},
            places=self._offloading.places(settings),
            offloaded=self._offloaded_bytes(settings),
            cache_bytes=self._offloading.on_disk[settings.on_disk]
            + self._state_in(settings, "disk"),
            written_per_step=self._written_per_step(settings),
            ram_without_writes=self._ram_without_writes(candidates),
        )

    def _offloading_of(self, settings: MemorySettings, count: int, on_disk: int) -> MemorySettings:
        """Without a GPU, the only place off the device is the disk."""
        count = min(count, self._offloading.count)
        on_disk = min(on_disk, count) if self.budget.vram else count
        return replace(settings, offloaded=count, on_disk=on_disk)

    def _offloading_enough(self, settings: MemorySettings, slack: float) -> MemorySettings:
        """Offload the fewest matrices that let the settings fit, and put the fewest on disk."""

        def fits(pool: MemoryPool, count: int, on_disk: int) -> bool:
            peaks = self._worst_peaks(self._offloading_of(settings, count, on_disk), slack)
            # The process's size varies a little between runs. With it rounded up, the same command
            # nearly always offloads the same matrices, and a resumed run's settings fit again.
            margin = -self._process[pool] % _PROCESS_STEP + _PROCESS_STEP // 2
            return peaks[pool] + margin <= pool.limit

        if not (most := self._offloading.count) or self._fits(settings, slack):
            return settings
        compute, ram, count = self.budget.compute, self.budget.ram, settings.offloaded
        if not fits(compute, count, 0):
            # Not from 0, since the first matrix to leave also brings the streaming buffers.
            count = bisect.bisect(range(most), False, 1, key=lambda n: fits(compute, n, 0))
        on_disk = settings.on_disk
        if not fits(ram, count, on_disk):
            on_disk = bisect.bisect(
                range(count), False, min(1, count), key=lambda n: fits(ram, count, n)
            )
        return self._offloading_of(settings, count, on_disk)

    def _offloaded_bytes(self, settings: MemorySettings) -> dict[str, int]:
        total, on_disk = (
            self._offloading.values[count] + self._offloading.gradients[count]
            for count in (settings.offloaded, settings.on_disk)
        )
        return {"ram": total - on_disk, "disk": on_disk}

    def _state_in(self, settings: MemorySettings, place: str) -> int:
        return self.needs.optimizer_state if settings.optimizer_state == place else 0

    def _written_per_step(self, settings: MemorySettings) -> int:
        splits = (self._split(lengths, settings) for lengths in self.needs.batches[:8])
        writes = [self._offloading.traffic(settings.on_disk, split, 2)[1] for split in splits]
        return sum(writes) // len(writes) + self._state_in(settings, "disk")

    def _ram_without_writes(self, candidates: list[MemorySettings]) -> int:
        frozen, needs = self._offloading.frozen, []
        for settings in (c for c in candidates if not self._state_in(c, "disk")):
            count = frozen
            if self.budget.vram:
                # Beside a GPU, as much is offloaded as its own memory requires.
                count = self._offloading_enough(settings, self.device.min_slack).offloaded
            settings = self._offloading_of(settings, count, frozen)
            peaks = self._worst_peaks(settings, self.device.min_slack)
            if not self.budget.vram or peaks[self.budget.vram] <= self.budget.vram.limit:
                needs.append(peaks[self.budget.ram])
        return min_budget(min(needs, default=0))

    def _candidates(self) -> Iterator[MemorySettings]:
        needs, layout = self.needs, self.needs.layout
        largest = layout.size_factor * self.device.max_micro_batch_tokens
        sizes = [1, *(base * 2**power for power in range(17) for base in (2, 3))]
        sizes = [size for size in sizes if layout.min_tokens <= size <= largest]
        places = self.device.state_overhead if needs.optimizer_state else ["device"]
        copies = [True, False] if needs.half.copies else [True]
        for tokens, place, half_copies in itertools.product(sizes, places, copies):
            # Checkpoint no micro-batch, only a long row that runs alone, or every micro-batch.
            for start in (None, tokens + 1, 0) if needs.checkpointed_cost else (None,):
                yield MemorySettings(tokens, start, place, half_copies=half_copies)

    def _retaining_what_fits(self, settings: MemorySettings) -> MemorySettings:
        if not (token_bytes := self.needs.bytes_per_retained_token):
            return settings
        pool = self.budget.compute
        spare = pool.limit - self._worst_peaks(settings, _ROOMY_SLACK)[pool]
        whole_batch = int(self.needs.longest.sum()) + _RETAINED_STEP - 1
        tokens = max(min(int(spare / _ROOMY_SLACK / token_bytes), whole_batch), 0)
        return replace(settings, retained_tokens=tokens // _RETAINED_STEP * _RETAINED_STEP)

    def _with_graphs_if_they_fit(self, settings: MemorySettings) -> MemorySettings:
        """For the largest bucket that the first batches need. A larger one stays eager."""
        if not self.needs.replayable or settings.offloaded or settings.checkpoints(0):
            return settings
        tokens = min(settings.micro_batch_tokens, buckets.round_up(self._most_batch_tokens))
        with_graphs = replace(settings, graph_tokens=buckets.round_up(tokens))
        is_worthwhile = settings.micro_batch_tokens >= _LEAST_GRAPH_TOKENS
        return with_graphs if is_worthwhile and self._fits(with_graphs, _ROOMY_SLACK) else settings

    def _with_larger_logit_chunks(self, settings: MemorySettings) -> MemorySettings:
        chunks, pool = self.needs.logit_chunks, self.budget.compute
        if chunks.most_tokens <= chunks.least_tokens:
            return settings
        spare = pool.limit - self._worst_peaks(settings, _ROOMY_SLACK)[pool]
        # Larger chunks gain little, so they leave half of that as a margin.
        affordable = chunks.least_tokens + spare // 2 // chunks.token_bytes
        useful = max(min(settings.micro_batch_tokens, self._most_batch_tokens), self._longest[0])
        tokens = min(affordable, chunks.most_tokens, buckets.round_up(int(useful)))
        tokens = tokens // _HEAD_TOKENS_STEP * _HEAD_TOKENS_STEP
        return replace(settings, head_tokens=tokens) if tokens > chunks.least_tokens else settings

    def _split(self, lengths: np.ndarray, settings: MemorySettings) -> list[MicroBatch]:
        return split(lengths, settings, self.needs.layout, self.device)

    def _rank(self, settings: MemorySettings) -> tuple[float, int, int]:
        """A step's time, in tokens. Of equally fast settings, those that need less memory win."""
        batches, layout = self.needs.batches[:8], self.needs.layout
        overhead = layout.overhead_factor * self.device.micro_batch_overhead
        # Casting every matrix again takes about as long as a micro-batch's other overhead.
        casting = 1 if settings.half_copies else 2
        time, prices = 0.0, self.device.state_overhead
        for lengths in batches:
            micro_batches = self._split(lengths, settings)
            time += self._offloading.time(settings, micro_batches, self.needs.passes, prices)
            for micro_batch in micro_batches:
                rows = lengths[micro_batch.rows]
                tokens = int(rows.sum()) if layout.chunk_length else micro_batch.tokens
                chunks = int(rows[0]) / int(micro_batch.lengths[0])
                if micro_batch.replayable:
                    time += buckets.round_up(tokens) + casting * self.device.graph_overhead
                else:
                    recomputing = 4 / 3 if micro_batch.checkpointing else 1
                    time += tokens * recomputing + casting * overhead * chunks
        # The price is for 8 bytes of state a parameter. LoRA has far fewer.
        state = min(1, self.needs.optimizer_state / 8 / (self._offloading.parameters or 1))
        time = time / len(batches) + prices[settings.optimizer_state] * state
        trimming = 1 if self._fits(settings, _ROOMY_SLACK) else 1.05
        checkpoints = settings.checkpoint_from is not None
        return round(time * trimming), checkpoints, settings.micro_batch_tokens

    def _expected_activations(self, settings: MemorySettings) -> int:
        """From the batches that will really be drawn, for the forecast."""
        needs = self.needs
        micro_batches = itertools.chain(*(self._split(b, settings) for b in needs.batches))
        largest = max(needs.cost_of(m.checkpointing).peak(m.lengths) for m in micro_batches)
        retained = min(settings.retained_tokens, self._most_batch_tokens)
        largest += retained * needs.bytes_per_retained_token
        room = self.budget.compute.limit - sum(self._lasting(settings).values())
        return min(int(_ROOMY_SLACK * max(largest, self._longest_row(settings))), room)

    def _longest_row(self, settings: MemorySettings) -> int:
        length = int(self._longest[0])
        training = self.needs.cost_of(settings.checkpoints(length)).peak([length])
        return max(training, self.needs.validation)

    def _activations(self, settings: MemorySettings, slack: float) -> int:
        """Of the largest micro-batch that these settings allow."""
        tokens, start = settings.micro_batch_tokens, settings.checkpoint_from
        relevant = MemorySettings(tokens, start, retained_tokens=settings.retained_tokens)
        return int(slack * self._worst_activations(relevant))

    def _largest_micro_batch(self, settings: MemorySettings) -> int:
        length = min(int(self._longest[0]), settings.micro_batch_tokens)
        tokens = min(settings.micro_batch_tokens, int(self._longest.sum()))
        rows, rest = divmod(tokens, length)
        lengths = [length] * rows + ([rest] if rest and not self.needs.cost.padded else [])
        largest = self.needs.cost_of(settings.checkpoints(tokens)).peak(lengths)
        retained = settings.retained_tokens * self.needs.bytes_per_retained_token
        return max(largest, self._longest_row(settings)) + retained

    def _count_kernels(self, settings: MemorySettings) -> int:
        needs, longest = self.needs, int(self._longest[0])
        if not (shapes := needs.half.onednn_shapes):
            return 0
        shapes += needs.half.tile_shapes if settings.offloaded else 0
        batch = longest * len(self._longest) if needs.layout.padded else int(self._longest.sum())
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
        padding = max(pool - self._activations(MemorySettings(tokens), self.device.min_slack), 0)
        return pool + small_pool + padding + graphs.driver_bytes(pool) + graphs.WORKSPACE_BYTES

    def _lasting(self, settings: MemorySettings) -> dict[str, int]:
        """What the device holds between two micro-batches."""
        needs = self.needs
        optional = needs.buffers | {"kernels": onednn.KERNEL_BYTES * self._count_kernels(settings)}
        offloading, count = self._offloading, settings.offloaded
        optional["streaming"] = needs.streaming_buffers if count else 0
        optional["graphs"] = self._graph_bytes(settings.graph_tokens)
        if more_tokens := max(settings.head_tokens - needs.logit_chunks.least_tokens, 0):
            optional["logits"] += more_tokens * needs.logit_chunks.token_bytes
        copies = (needs.half.copies - offloading.half_copies[count]) * settings.half_copies
        return {
            "process": self._process[self.budget.compute],
            "weights": needs.weights - offloading.values[count] + copies,
            "gradients": needs.gradients - offloading.gradients[count],
            "optimizer": needs.optimizer_scratch + self._state_in(settings, "device"),
        } | {use: size for use, size in optional.items() if size}

    def _peaks(self, settings: MemorySettings, activations: int) -> dict[MemoryPool, int]:
        budget, needs, lasting = self.budget, self.needs, self._lasting(settings)
        on_device = sum(lasting.values()) + activations
        # Offloadable matrices are loaded and saved by tiles. The others may all be in RAM at once.
        untiled = needs.weights - self._offloading.values[-1]
        if budget.vram is None:
            if not self.device.is_host and needs.training:
                on_device += max(0, untiled - activations)
            loading = lasting["process"] + lasting["weights"] + needs.loading
            return {budget.ram: max(on_device, loading, needs.peak_so_far)}
        ram = self._process[budget.ram] + untiled + self._offloaded_bytes(settings)["ram"]
        # Tiles pass through RAM as they are loaded and saved, and at every step if from disk.
        tiles = needs.streaming_buffers * (bool(settings.offloaded) + bool(settings.on_disk))
        staging = needs.staging + tiles
        ram += needs.loading + staging + self._state_in(settings, "ram")
        return {budget.ram: max(ram, needs.peak_so_far), budget.vram: on_device}

    def _worst_peaks(self, settings: MemorySettings, slack: float) -> dict[MemoryPool, int]:
        return self._peaks(settings, self._activations(settings, slack))

    def _fits(self, settings: MemorySettings, slack: float) -> bool:
        return all(need <= pool.limit for pool, need in self._worst_peaks(settings, slack).items())
