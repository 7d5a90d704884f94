"""Choosing the quickest rung that fits the budget."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from snugfit.errors import BudgetError
from snugfit.memory import onednn
from snugfit.memory.budget import Budget, Pool, least_budget
from snugfit.memory.cost import Cost
from snugfit.memory.pieces import Layout, Piece, Rung, split
from snugfit.units import MIB, show_size

# Allocators hold more than the live tensors. With this much to spare they rarely need trimming.
SLACK = 1.25
_KEPT_STEP = 512


def library_bytes() -> int:
    """Matrix libraries keep buffers for each thread, which tiny probes do not fill."""
    return (20 + 4 * torch.get_num_threads()) * MIB


@dataclass(frozen=True)
class HalfPrecision:
    """What bf16 or fp16 adds to a model's needs."""

    copies: int = 0
    """Bytes, if every matrix is kept in half precision beside its fp32 weight."""
    workspace: int = 0
    """Bytes that a layer may take for a moment, such as to cast its matrix."""
    onednn_shapes: int = 0
    """On a CPU, how many shapes of matrix need kernels."""


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a job needs, in bytes unless said otherwise."""

    layout: Layout
    weights: int
    loading: int
    """Held in RAM beside the weights while they are read."""
    half: HalfPrecision = HalfPrecision()
    logits: int = 0
    """A language model's buffer for one chunk."""
    embedding: int = 0
    """For the work of frozen embeddings."""
    gradients: int = 0
    moments: int = 0
    scratch: int = 0
    bookkeeping: int = 0
    """RAM for the order of rows and for scoring."""
    cost: Cost
    recomputed_cost: Cost | None = None
    inference_cost: Cost
    validation: int = 0
    """The working memory of the longest validation row."""
    validation_tokens: int = 0
    """Of all the validation rows together."""
    batches: list[np.ndarray]
    """The lengths of the rows in the first batches."""
    longest: np.ndarray
    """The lengths in the heaviest batch that could be drawn, longest first."""
    keeping_a_token: int = 0
    """For a network that replays what it does not keep."""

    def cost_of(self, recompute: bool) -> Cost:
        return self.recomputed_cost if recompute and self.recomputed_cost else self.cost


@dataclass(frozen=True, kw_only=True)
class Plan:
    fits: bool
    rung: Rung
    memory: dict[str, int]
    """Bytes by use in the working pool. They add up to its forecast peak."""
    peaks: dict[Pool, int]
    minimums: dict[Pool, int]

    def refusal(self, advice: str) -> BudgetError:
        lines = []
        for pool, least in self.minimums.items():
            if self.peaks[pool] <= pool.limit:
                continue
            option = pool.meter.option
            free = " (all that is free)" if pool.limit >= 0.94 * pool.most else ""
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
    def __init__(self, demand: Demand, budget: Budget) -> None:
        self.demand, self.budget, self.device = demand, budget, budget.device
        budget.release()
        for pool in budget.pools:
            pool.look_around()
        self._process = {pool: pool.used() + library_bytes() for pool in budget.pools}
        self._process[budget.ram] += demand.bookkeeping
        self._preparing = budget.peak_ram()
        self._longest = demand.layout.held(demand.longest)

    def plan(self, stored: Rung | None = None) -> Plan:
        """The `stored` rung is kept while it fits, so that a resumed run repeats its pieces."""
        rungs = list(self._rungs())
        least = self.device.least_slack
        leanest = min(rungs, key=lambda rung: list(self._needs(rung, least).values())[::-1])
        fitting = [rung for rung in rungs if self._fits(rung, least)]
        if stored and stored.moments in self.device.moments_price and self._fits(stored, least):
            rung = stored
        else:
            rung = self._keeping_what_fits(min(fitting, key=self._price, default=leanest))
        if fitting:
            pieces = itertools.chain(*(self._split(b, rung) for b in self.demand.batches))
            largest = max(self.demand.cost_of(p.recompute).peak(p.lengths) for p in pieces)
            room = self.budget.working.limit - sum(self._lasting(rung).values())
            tokens = max(int(batch.sum()) for batch in self.demand.batches)
            largest += min(rung.kept_tokens, tokens) * self.demand.keeping_a_token
            working = min(int(SLACK * max(largest, self._longest_row(rung))), room)
        else:
            working = int(least * self._worst_piece(rung))
        needs = self._needs(leanest, least)
        return Plan(
            fits=bool(fitting),
            rung=rung,
            memory=self._lasting(rung) | {"activations": working},
            peaks=self._peaks(rung, working),
            minimums={pool: least_budget(need) for pool, need in needs.items()},
        )

    def _rungs(self) -> Iterator[Rung]:
        sizes = [base * 2**power for power in range(4, 17) for base in (2, 3)]
        places = self.device.moments_price if self.demand.moments else ["device"]
        copies = [True, False] if self.demand.half.copies else [True]
        for tokens, moments, keep in itertools.product(sizes, places, copies):
            if tokens <= self.demand.layout.most_piece_tokens(self.device):
                for start in (None, tokens + 1, 0) if self.demand.recomputed_cost else (None,):
                    yield Rung(tokens, start, moments, half_copies=keep)

    def _keeping_what_fits(self, rung: Rung) -> Rung:
        if not self.demand.keeping_a_token:
            return rung
        pool = self.budget.working
        room = (pool.limit - self._needs(rung, SLACK)[pool]) / SLACK / self.demand.keeping_a_token
        wanted = int(self.demand.longest.sum()) + _KEPT_STEP - 1
        return replace(rung, kept_tokens=max(min(int(room), wanted), 0) // _KEPT_STEP * _KEPT_STEP)

    def _split(self, lengths: np.ndarray, rung: Rung) -> list[Piece]:
        return split(lengths, rung, self.demand.layout, self.device)

    def _price(self, rung: Rung) -> tuple[float, int, int]:
        """A step's time in tokens. Of equally quick rungs, the one that needs least wins."""
        batches, layout = self.demand.batches[:8], self.demand.layout
        # Casting every matrix again takes about as long as a micro-batch's other overhead.
        overhead = layout.piece_price(self.device) * (1 if rung.half_copies else 2)
        # A row that is longer than its reach takes several passes, and each has its price.
        work = sum(
            (piece.tokens if layout.reach is None else int(batch[piece.rows].sum()))
            * (4 / 3 if piece.recompute else 1)
            + overhead * int(batch[piece.rows[0]]) / int(piece.lengths[0])
            for batch in batches
            for piece in self._split(batch, rung)
        )
        price = work / len(batches) + self.device.moments_price[rung.moments]
        cramped = 1 if self._fits(rung, SLACK) else 1.05
        return round(price * cramped), rung.recompute_from is not None, rung.piece_tokens

    def _longest_row(self, rung: Rung) -> int:
        length = int(self._longest[0])
        training = self.demand.cost_of(rung.recomputes(length)).peak([length])
        return max(training, self.demand.validation)

    def _worst_piece(self, rung: Rung) -> int:
        longest = self._longest
        length = min(int(longest[0]), rung.piece_tokens)
        tokens = min(rung.piece_tokens, int(longest.sum()))
        whole, rest = divmod(tokens, length)
        lengths = [length] * whole + ([rest] if rest and not self.demand.cost.padded else [])
        piece = self.demand.cost_of(rung.recomputes(tokens)).peak(lengths)
        return max(piece, self._longest_row(rung)) + rung.kept_tokens * self.demand.keeping_a_token

    def _count_kernels(self, rung: Rung) -> int:
        demand, longest = self.demand, int(self._longest[0])
        if not (shapes := demand.half.onednn_shapes):
            return 0
        batch = longest * len(self._longest) if demand.layout.padded else int(self._longest.sum())
        most = max(min(rung.piece_tokens, max(batch, demand.validation_tokens)), longest)
        return onednn.count_kernels(
            shapes, most, training=bool(demand.gradients), longest_row=longest
        )

    def _lasting(self, rung: Rung) -> dict[str, int]:
        half = self.demand.half
        sometimes = {"logits": self.demand.logits, "embedding": self.demand.embedding}
        sometimes["kernels"] = onednn.KERNEL_BYTES * self._count_kernels(rung)
        return {
            "process": self._process[self.budget.working],
            "weights": self.demand.weights + half.copies * rung.half_copies,
            "gradients": self.demand.gradients,
            "optimizer": self.demand.scratch + self.demand.moments * (rung.moments == "device"),
        } | {use: size for use, size in sometimes.items() if size}

    def _peaks(self, rung: Rung, working: int) -> dict[Pool, int]:
        budget, demand = self.budget, self.demand
        ram = self._process[budget.ram] + demand.weights
        training = sum(self._lasting(rung).values()) + working
        if budget.vram is None:
            if self.device.torch.type != "cpu":
                # Saving copies every weight off the GPU at once.
                training += max(0, demand.weights - working) if demand.gradients else 0
            return {budget.ram: max(training, ram + demand.loading, self._preparing)}
        # Weights pass through RAM on their way to the card and back to the disk.
        beside = demand.scratch + demand.embedding + demand.moments * (rung.moments == "ram")
        ram = max(ram + beside, ram + demand.loading, self._preparing)
        return {budget.ram: ram, budget.vram: training}

    def _needs(self, rung: Rung, slack: float) -> dict[Pool, int]:
        return self._peaks(rung, int(slack * self._worst_piece(rung)))

    def _fits(self, rung: Rung, slack: float) -> bool:
        return all(need <= pool.limit for pool, need in self._needs(rung, slack).items())
