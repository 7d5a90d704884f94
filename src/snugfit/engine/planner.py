"""Choosing the fastest memory settings that fit the budget."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from snugfit.engine import onednn
from snugfit.engine.budget import Budget, MemoryPool, min_budget
from snugfit.engine.cost import Cost
from snugfit.engine.microbatch import MemorySettings, MicroBatch, split
from snugfit.engine.profile import HalfPrecision, RowLayout
from snugfit.errors import BudgetError
from snugfit.units import MIB, show_size

# Allocators hold more than the live tensors. With this much to spare they rarely need trimming.
_ROOMY_SLACK = 1.25
_RETAINED_STEP = 512


def library_bytes() -> int:
    """Matrix libraries keep buffers for each thread, which tiny probes do not fill."""
    return (20 + 4 * torch.get_num_threads()) * MIB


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
    bytes_per_retained_token: int = 0
    """For gradient caching."""

    weights: int = 0
    half: HalfPrecision = field(default_factory=HalfPrecision)
    gradients: int = 0
    optimizer_state: int = 0
    """Only what can be moved off the device."""
    optimizer_scratch: int = 0
    buffers: dict[str, int] = field(default_factory=dict)
    """Any other lasting memory on the device, by its name in the plan."""
    validation: int = 0
    """The activations of the longest validation row."""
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

    def headroom(self, micro_batch: MicroBatch) -> int:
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

    def refusal(self, advice: str) -> BudgetError:
        lines = []
        for pool, least in self.minimums.items():
            if self.peaks[pool] <= pool.limit:
                continue
            option = pool.device.option
            free = " (all that is free)" if pool.limit >= 0.94 * pool.attainable else ""
            lines.append(
                f"This job does not fit in {option} {show_size(pool.limit)}{free}. The least "
                f"that works is {option} {least // MIB}MiB, counting the "
                f"{show_size(pool.held_at_start)} that the process held at the start."
            )
        uses = ", ".join(f"{use} {show_size(size)}" for use, size in self.memory.items() if size)
        ram, *vram = self.minimums.values()
        return BudgetError(
            "\n".join([*lines, f"Where it goes: {uses}.", advice]),
            min_ram_bytes=ram,
            min_vram_bytes=vram[0] if vram else None,
        )


class Planner:
    def __init__(self, needs: MemoryNeeds, budget: Budget) -> None:
        self.needs, self.budget, self.device = needs, budget, budget.device
        budget.release()
        for pool in budget.pools:
            pool.refresh()
        self._process = {pool: pool.used() + library_bytes() for pool in budget.pools}
        self._process[budget.ram] += needs.bookkeeping
        self._longest = needs.layout.in_memory(needs.longest)

    def plan(self, stored: MemorySettings | None = None) -> Plan:
        """`stored` settings are kept if they fit, so a resumed run splits batches as before."""
        candidates, slack = list(self._candidates()), self.device.min_slack
        # With a GPU, its memory is the last pool and the one to minimise first.
        leanest = min(candidates, key=lambda c: list(self._worst_peaks(c, slack).values())[::-1])
        fitting = [settings for settings in candidates if self._fits(settings, slack)]
        places = self.device.state_overhead
        if stored and stored.optimizer_state in places and self._fits(stored, slack):
            settings = stored
        else:
            settings = self._retaining_what_fits(min(fitting, key=self._rank, default=leanest))
        activations = (
            self._expected_activations(settings)
            if fitting
            else int(slack * self._worst_activations(settings))
        )
        minimums = self._worst_peaks(leanest, slack)
        return Plan(
            fits=bool(fitting),
            needs=self.needs,
            settings=settings,
            memory=self._lasting(settings) | {"activations": activations},
            peaks=self._peaks(settings, activations),
            minimums={pool: min_budget(need) for pool, need in minimums.items()},
        )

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

    def _split(self, lengths: np.ndarray, settings: MemorySettings) -> list[MicroBatch]:
        return split(lengths, settings, self.needs.layout, self.device)

    def _rank(self, settings: MemorySettings) -> tuple[float, int, int]:
        """A step's time, in tokens. Of equally fast settings, those that need less memory win."""
        batches, layout = self.needs.batches[:8], self.needs.layout
        overhead = layout.overhead_factor * self.device.micro_batch_overhead
        # Casting every matrix again takes about as long as a micro-batch's other overhead.
        overhead *= 1 if settings.half_copies else 2
        time = 0.0
        for lengths in batches:
            for micro_batch in self._split(lengths, settings):
                rows = lengths[micro_batch.rows]
                tokens = int(rows.sum()) if layout.chunk_length else micro_batch.tokens
                chunks = int(rows[0]) / int(micro_batch.lengths[0])
                time += tokens * (4 / 3 if micro_batch.checkpointing else 1) + overhead * chunks
        time = time / len(batches) + self.device.state_overhead[settings.optimizer_state]
        trimming = 1 if self._fits(settings, _ROOMY_SLACK) else 1.05
        checkpoints = settings.checkpoint_from is not None
        return round(time * trimming), checkpoints, settings.micro_batch_tokens

    def _expected_activations(self, settings: MemorySettings) -> int:
        """From the batches that will really be drawn, for the forecast."""
        needs = self.needs
        micro_batches = itertools.chain(*(self._split(b, settings) for b in needs.batches))
        largest = max(needs.cost_of(m.checkpointing).peak(m.lengths) for m in micro_batches)
        tokens = max(int(batch.sum()) for batch in needs.batches)
        largest += min(settings.retained_tokens, tokens) * needs.bytes_per_retained_token
        room = self.budget.compute.limit - sum(self._lasting(settings).values())
        return min(int(_ROOMY_SLACK * max(largest, self._longest_row(settings))), room)

    def _longest_row(self, settings: MemorySettings) -> int:
        length = int(self._longest[0])
        training = self.needs.cost_of(settings.checkpoints(length)).peak([length])
        return max(training, self.needs.validation)

    def _worst_activations(self, settings: MemorySettings) -> int:
        """Of the largest micro-batch that these settings allow."""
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
        batch = longest * len(self._longest) if needs.layout.padded else int(self._longest.sum())
        most = max(min(settings.micro_batch_tokens, max(batch, needs.validation_tokens)), longest)
        kernels = onednn.count_kernels(shapes, most, training=needs.training, longest_row=longest)
        return max(kernels - needs.half.compiled_kernels, 0)

    def _lasting(self, settings: MemorySettings) -> dict[str, int]:
        """What the device holds between two micro-batches."""
        needs = self.needs
        optional = needs.buffers | {"kernels": onednn.KERNEL_BYTES * self._count_kernels(settings)}
        state = needs.optimizer_state if settings.optimizer_state == "device" else 0
        return {
            "process": self._process[self.budget.compute],
            "weights": needs.weights + needs.half.copies * settings.half_copies,
            "gradients": needs.gradients,
            "optimizer": needs.optimizer_scratch + state,
        } | {use: size for use, size in optional.items() if size}

    def _peaks(self, settings: MemorySettings, activations: int) -> dict[MemoryPool, int]:
        budget, needs = self.budget, self.needs
        # Weights pass through RAM on their way to a GPU, and back to the disk.
        with_weights = self._process[budget.ram] + needs.weights
        before_training = max(with_weights + needs.loading, needs.peak_so_far)
        on_device = sum(self._lasting(settings).values()) + activations
        if budget.vram is None:
            if self.device.torch.type != "cpu" and needs.training:
                # Saving copies every weight off the GPU at once.
                on_device += max(0, needs.weights - activations)
            return {budget.ram: max(on_device, before_training)}
        state = needs.optimizer_state if settings.optimizer_state == "ram" else 0
        ram = max(with_weights + needs.staging + state, before_training)
        return {budget.ram: ram, budget.vram: on_device}

    def _worst_peaks(self, settings: MemorySettings, slack: float) -> dict[MemoryPool, int]:
        return self._peaks(settings, int(slack * self._worst_activations(settings)))

    def _fits(self, settings: MemorySettings, slack: float) -> bool:
        return all(need <= pool.limit for pool, need in self._worst_peaks(settings, slack).items())
