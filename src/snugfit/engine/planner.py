"""Choosing the fastest memory settings that fit the budget."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace

from snugfit.engine import block_major, buckets
from snugfit.engine.budget import Budget, MemoryPool, min_budget
from snugfit.engine.footprint import ROOMY_SLACK, Footprint
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.step_time import step_time, written_per_step
from snugfit.system.units import MIB

_RETAINED_STEP = 512
_PROCESS_STEP, _PROCESS_JITTER = 16 * MIB, 6 * MIB
_LEAST_GRAPH_TOKENS, _HEAD_TOKENS_STEP = 128, 64
# From this size, as a mixture's blocks have, a GPU may do without room to prefetch the next.
_LARGE_BLOCK_BYTES = 512 * MIB


class Planner:
    def __init__(self, needs: MemoryNeeds, budget: Budget) -> None:
        self.needs, self.budget, self.device = needs, budget, budget.device
        self._job = Footprint(needs, budget)

    def plan(self, stored: MemorySettings | None = None) -> Plan:
        """`stored` settings are kept if they fit, so a resumed run splits batches as before."""
        candidates = [self._offloading_of(c, c.offloaded, c.on_disk) for c in self._candidates()]
        count, slack = self._job.offloading.count, self.device.min_slack
        lean = [*candidates, *(self._offloading_of(c, count, count) for c in candidates if count)]
        # With a GPU, its memory is the last pool and the one to minimise first.
        leanest = min(lean, key=lambda c: list(self._job.worst_peaks(c, slack).values())[::-1])
        # Each candidate offloads just enough to fit, or enough to fit with room to spare.
        variants = (self._offloading_enough(c, s) for c in candidates for s in (slack, ROOMY_SLACK))
        fitting = [
            settings for settings in dict.fromkeys(variants) if self._job.fits(settings, slack)
        ]
        # The process's size varies a little between runs, and a resumed run must fit as well.
        fitting = [s for s in fitting if self._job.fits(s, slack, _PROCESS_JITTER)] or fitting
        fitting = [*dict.fromkeys([*fitting, *map(self._with_graphs_if_they_fit, fitting)])]
        stored = stored and self._offloading_of(stored, stored.offloaded, stored.on_disk)
        places = self.device.state_overhead
        if stored and stored.block_major and not self.needs.block_major:
            stored = None
        if stored and stored.optimizer_state in places and self._job.fits(stored, slack):
            settings = self._with_graphs_if_they_fit(stored)
        else:
            settings = self._retaining_what_fits(min(fitting, key=self._rank, default=leanest))
        settings = self._with_larger_store(self._with_logit_chunks(settings))
        activations = (
            self._job.expected_activations(settings)
            if fitting
            else self._job.activations(settings, slack)
        )
        minimums = self._job.worst_peaks(leanest, slack)
        return Plan(
            fits=bool(fitting),
            needs=self.needs,
            settings=settings,
            memory=self._job.lasting(settings) | {"activations": activations},
            peaks=self._job.peaks(settings, activations),
            minimums={pool: min_budget(need) for pool, need in minimums.items()},
            places=self._job.offloading.places(settings),
            offloaded=self._job.offloaded_bytes(settings),
            block_bytes=self._job.offloading.block_bytes[settings.offloaded],
            stored=self._job.stored_bytes(settings),
            cache_bytes=self._job.offloading.on_disk[settings.on_disk]
            + self._job.stored_bytes(settings)["disk"]
            + self._job.state_in(settings, "disk"),
            written_per_step=written_per_step(self._job, settings),
            ram_without_writes=self._ram_without_writes(candidates),
        )

    def frozen_in_ram(self, settings: MemorySettings) -> range:
        return self._job.offloading.frozen_in_ram(settings)

    def affords(self, settings: MemorySettings, shared_in_ram: range) -> bool:
        return self._job.fits(self._sharing(settings, shared_in_ram), self.device.min_slack)

    def plan_sharing(self, settings: MemorySettings, shared_in_ram: range) -> Plan:
        """A plan's `settings` are kept if they can afford it."""
        return self.plan(replace(self._sharing(settings, shared_in_ram), head_tokens=0))

    def _sharing(self, settings: MemorySettings, in_ram: range) -> MemorySettings:
        """From now on, the machine holds these frozen matrices in RAM and earlier ones on disk."""
        self._job.shared_in_ram = in_ram
        if settings.on_disk > self._job.offloading.frozen:
            return settings
        return self._offloading_of(settings, settings.offloaded, in_ram.start)

    def _offloading_of(self, settings: MemorySettings, count: int, on_disk: int) -> MemorySettings:
        """Without a GPU, the only place off the device is the disk."""
        count = min(count, self._job.offloading.count)
        on_disk = min(on_disk, count) if self.budget.vram else count
        # A step of one chunk gains nothing from holding a block.
        holds = settings.block_major and settings.micro_batch_tokens < self._job.longest.sum()
        block_bytes = self._job.offloading.block_bytes[count] if holds else 0
        return replace(settings, offloaded=count, on_disk=on_disk, block_bytes=block_bytes)

    def _offloading_enough(self, settings: MemorySettings, slack: float) -> MemorySettings:
        """Offload the fewest matrices that let the settings fit, and put the fewest on disk."""

        def fits(pool: MemoryPool, count: int, on_disk: int) -> bool:
            peaks = self._job.worst_peaks(self._offloading_of(settings, count, on_disk), slack)
            # The process's size varies a little between runs. With it rounded up, the same command
            # nearly always offloads the same matrices, and a resumed run's settings fit again.
            margin = -self._job.process[pool] % _PROCESS_STEP + _PROCESS_STEP // 2
            return peaks[pool] + margin <= pool.limit

        if not (most := self._job.offloading.count) or self._job.fits(
            settings, slack, _PROCESS_JITTER
        ):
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

    def _ram_without_writes(self, candidates: list[MemorySettings]) -> int:
        frozen, needs = self._job.offloading.frozen, []
        for settings in (c for c in candidates if not self._job.state_in(c, "disk")):
            if self._job.stored_bytes(settings)["disk"]:
                continue
            count = frozen
            if self.budget.vram:
                # Beside a GPU, as much is offloaded as its own memory requires.
                count = self._offloading_enough(settings, self.device.min_slack).offloaded
            settings = self._offloading_of(settings, count, frozen)
            peaks = self._job.worst_peaks(settings, self.device.min_slack)
            if not self.budget.vram or peaks[self.budget.vram] <= self.budget.vram.limit:
                needs.append(peaks[self.budget.ram])
        return self.budget.ram.least(min_budget(min(needs, default=0)))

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
        # Without gradients, the runner goes block by block whenever a batch calls for it.
        if not (needs.training and (blocks := needs.block_major)):
            return
        is_large = self.budget.vram and self._job.offloading.block_bytes[-1] >= _LARGE_BLOCK_BYTES
        choices = places, copies, [True, False] if is_large else [True]
        for tokens in block_major.chunk_sizes(int(self._job.longest[0]), self.device):
            *_, total = stores = blocks.store_sizes(tokens, self._job.longest)
            for place, half_copies, prefetches, on_device in itertools.product(*choices, {*stores}):
                for in_ram in {0, (total - on_device) * bool(self.budget.vram)}:
                    yield MemorySettings(
                        *(tokens, None, place),
                        half_copies=half_copies,
                        block_major=True,
                        prefetches_block=prefetches,
                        store_on_device=on_device,
                        store_in_ram=in_ram,
                    )

    def _with_larger_store(self, settings: MemorySettings) -> MemorySettings:
        """Memory that is left over takes what would go to disk."""
        if not settings.block_major:
            return settings
        peaks, stored = (
            self._job.worst_peaks(settings, ROOMY_SLACK),
            self._job.stored_bytes(settings),
        )
        *in_ram, on_device = (
            max(pool.limit - peak - _PROCESS_STEP, 0) // MIB * MIB for pool, peak in peaks.items()
        )
        total = sum(stored.values())
        on_device = min(stored["device"] + on_device, total)
        return replace(
            settings,
            store_on_device=on_device,
            store_in_ram=min(stored["ram"] + sum(in_ram), total - on_device),
        )

    def _retaining_what_fits(self, settings: MemorySettings) -> MemorySettings:
        if not (token_bytes := self.needs.bytes_per_retained_token):
            return settings
        pool = self.budget.compute
        spare = pool.limit - self._job.worst_peaks(settings, ROOMY_SLACK)[pool]
        whole_batch = int(self.needs.longest.sum()) + _RETAINED_STEP - 1
        tokens = max(min(int(spare / ROOMY_SLACK / token_bytes), whole_batch), 0)
        return replace(settings, retained_tokens=tokens // _RETAINED_STEP * _RETAINED_STEP)

    def _with_graphs_if_they_fit(self, settings: MemorySettings) -> MemorySettings:
        """For the largest bucket that the first batches need. A larger one stays eager."""
        recomputes = settings.checkpoints(0) or settings.block_major
        if not self.needs.replayable or settings.offloaded or recomputes:
            return settings
        tokens = min(settings.micro_batch_tokens, buckets.round_up(self._job.most_batch_tokens))
        with_graphs = replace(settings, graph_tokens=buckets.round_up(tokens))
        is_worthwhile = settings.micro_batch_tokens >= _LEAST_GRAPH_TOKENS
        return (
            with_graphs if is_worthwhile and self._job.fits(with_graphs, ROOMY_SLACK) else settings
        )

    def _with_logit_chunks(self, settings: MemorySettings) -> MemorySettings:
        chunks, pool = self.needs.logit_chunks, self.budget.compute
        if settings.block_major:
            return replace(settings, head_tokens=1)
        if chunks.most_tokens <= chunks.least_tokens:
            return settings
        spare = pool.limit - self._job.worst_peaks(settings, ROOMY_SLACK)[pool]
        # Larger chunks gain little, so they leave half of that as a margin.
        affordable = chunks.least_tokens + spare // 2 // chunks.token_bytes
        useful = max(
            min(settings.micro_batch_tokens, self._job.most_batch_tokens), self._job.longest[0]
        )
        tokens = min(affordable, chunks.most_tokens, buckets.round_up(int(useful)))
        tokens = tokens // _HEAD_TOKENS_STEP * _HEAD_TOKENS_STEP
        return replace(settings, head_tokens=tokens) if tokens > chunks.least_tokens else settings

    def _rank(self, settings: MemorySettings) -> tuple[int, bool, int]:
        """Of equally fast settings, those that need less memory win."""
        recomputes = settings.checkpoint_from is not None or settings.block_major
        return step_time(self._job, settings), recomputes, settings.micro_batch_tokens
