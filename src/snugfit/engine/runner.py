"""Trying a batch again with leaner settings, each time that memory runs out.

The caller owns the order of work, and the runner only hands it attempts:

    for attempt in runner.attempts(lengths):
        with attempt:
            for micro_batch in attempt:
                ...
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from types import TracebackType
from typing import TypeVar

import numpy as np
import torch

from snugfit.engine.block_major import least_chunk
from snugfit.engine.budget import Budget
from snugfit.engine.footprint import ROOMY_SLACK
from snugfit.engine.microbatch import MemorySettings, MicroBatch, split
from snugfit.engine.monitor import MemoryMonitor, is_out_of_memory
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.errors import BudgetError, RecoveryFailedError
from snugfit.system.units import MIB, show_size

T = TypeVar("T")

_BATCHES_BEFORE_RELAXING = 8
_TRIES_AT_LEANEST = 4


class Attempt:
    """One try at a batch. Running out of memory in its `with` block ends only that block.

    The block should leave no tensor in a variable that outlives it, or recovery cannot free it.
    """

    def __init__(
        self,
        micro_batches: Sequence[MicroBatch],
        settings: MemorySettings,
        monitor: MemoryMonitor,
        needs: MemoryNeeds,
        contexts: Sequence[AbstractContextManager[object]],
        *,
        is_retry: bool,
    ) -> None:
        self.micro_batches, self._monitor, self._needs = micro_batches, monitor, needs
        self.settings, self._contexts, self._entered = settings, contexts, ExitStack()
        self.is_retry = is_retry
        """Whether an earlier attempt has left gradients behind, which the caller must zero."""
        self.ran_out_of_memory = False
        self.blamed = micro_batches[0] if micro_batches else None
        """The micro-batch that is running. Outside a loop over them, it is the first."""

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context)
            self._entered = stack.pop_all()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._entered.close()
        self.ran_out_of_memory = isinstance(error, Exception) and is_out_of_memory(error)
        return self.ran_out_of_memory

    def __iter__(self) -> Iterator[MicroBatch]:
        """Each micro-batch, once the monitor has seen room for it. There may be several loops."""
        for micro_batch in self.micro_batches:
            self._expect(micro_batch)
            self._monitor.check()
            yield micro_batch
        if self.micro_batches:
            self._expect(self.micro_batches[0])

    def all_together(self) -> Sequence[MicroBatch]:
        """For a block-major pass, once the monitor has seen room for the largest."""
        if self.micro_batches:
            self._expect(max(self.micro_batches, key=self._needs.headroom))
            self._monitor.check()
        return self.micro_batches

    def _expect(self, micro_batch: MicroBatch) -> None:
        self.blamed, self._monitor.headroom = micro_batch, self._needs.headroom(micro_batch)


class Runner:
    """Follows a plan. It knows no loss and no model: training, scoring and Guard all use it."""

    def __init__(
        self,
        model: torch.nn.Module,
        budget: Budget,
        plan: Plan,
        *,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
        supports_checkpointing: bool = False,
        move_state: Callable[[str], bool] = lambda place: False,
        offload_weights: Callable[[], bool] = lambda: False,
        sleep: Callable[[float], None] = time.sleep,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        """All work runs inside `context`. `sleep` may raise, to end a wait for memory.

        `move_state` tries to move the optimizer state to a place, and says whether it could.
        `offload_weights` does the same for the weights that are still on the device.
        """
        self.budget, self.recoveries = budget, 0
        self.before_waiting: Callable[[], object] = lambda: None
        self.drop_graphs: Callable[[], bool] = lambda: False
        """Called whenever memory runs out. It says whether any graph held activations."""
        self._model, self._context = model, context
        self._supports_checkpointing, self._move_state = supports_checkpointing, move_state
        self._offload_weights, self._sleep, self._warn = offload_weights, sleep, warn
        self._warned: set[str] = set()
        # The settings that recovery has given up, which are tried again after some good batches.
        self._earlier_settings: list[MemorySettings] = []
        self._good_batches, self._good_batches_needed = 0, _BATCHES_BEFORE_RELAXING
        self._just_relaxed = self._waiting = False
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Take a new plan. If recovery has tightened the settings, they stay as they are."""
        baseline = sum(plan.memory.values()) - plan.memory["activations"]
        self.monitor = MemoryMonitor(self.budget, plan.peaks[self.budget.compute], baseline)
        self.needs, self._block_bytes = plan.needs, plan.block_bytes
        self._room = int((self.budget.compute.limit - baseline) / self.budget.device.min_slack)
        ram = self.budget.ram
        self._spare_ram = max(ram.limit - plan.peaks[ram], 0) if self.budget.vram else 0
        if not self._earlier_settings:
            self.settings = plan.settings

    def attempts(
        self, lengths: np.ndarray, by_blocks: MemorySettings | None = None
    ) -> Iterator[Attempt]:
        """Until one succeeds. Each has micro-batches that cover these rows once.

        With `by_blocks` they are all block-major, and start from those settings.
        """
        self._relax()
        failures_at_leanest, by_blocks = 0, by_blocks or self._block_major_to_score(lengths)
        for number in itertools.count():
            settings = by_blocks or self.settings
            micro_batches = split(lengths, settings, self.needs.layout, self.budget.device)
            yield (attempt := self._attempt(micro_batches, settings, is_retry=number > 0))
            if not attempt.ran_out_of_memory:
                break
            # Settings that were made for this batch are tightened for this batch alone.
            if by_blocks and attempt.blamed and (less := self._leaner(by_blocks, attempt.blamed)):
                self._free_memory()
                by_blocks = less
                continue
            failures_at_leanest += not self._recover(None if by_blocks else attempt.blamed)
            if failures_at_leanest == _TRIES_AT_LEANEST:
                raise RecoveryFailedError(self._explain(attempt.blamed))
        self._good_batches, self._waiting = self._good_batches + 1, False

    def revisit(self, micro_batches: Sequence[MicroBatch]) -> Iterator[Attempt]:
        """One attempt at an earlier attempt's micro-batches, which cannot be split anew.

        If it runs out of memory, the settings are tightened and the caller must start again.
        """
        yield (attempt := self._attempt(micro_batches, self.settings, is_retry=False))
        if attempt.ran_out_of_memory:
            self._recover(attempt.blamed)

    def _block_major_to_score(self, lengths: np.ndarray) -> MemorySettings | None:
        """Rows to score were not all known to the plan, so each batch chooses its own order.

        It goes block by block if a row would not fit whole, or if that streams the weights less.
        """
        needs = self.needs
        if torch.is_grad_enabled() or self.settings.block_major or not needs.block_major:
            return None
        longest = int(lengths.max(initial=1))
        if len(lengths) and (needs.inference_cost or needs.cost).peak([longest]) > self._room:
            return self.block_major_settings(lengths)
        tokens = max(self.settings.micro_batch_tokens, longest)
        if not self._block_bytes or lengths.sum() <= 2 * tokens:
            return None
        by_blocks = self.block_major_settings(lengths)
        if not by_blocks.block_bytes or by_blocks.micro_batch_tokens < longest:
            return None
        return replace(by_blocks, micro_batch_tokens=min(by_blocks.micro_batch_tokens, tokens))

    def block_major_settings(self, lengths: np.ndarray, reserved: int = 0) -> MemorySettings:
        """For these rows, in the room that the plan has left beside `reserved` bytes."""
        assert self.needs.block_major
        rooms = int((self._room - reserved) / ROOMY_SLACK), self._spare_ram // 2
        return self.needs.block_major.settings_within(
            *rooms, self.settings, lengths, self._block_bytes, self.budget.device
        )

    def _attempt(
        self, micro_batches: Sequence[MicroBatch], settings: MemorySettings, *, is_retry: bool
    ) -> Attempt:
        contexts = self.monitor.watching(self._model), self._context()
        return Attempt(
            micro_batches, settings, self.monitor, self.needs, contexts, is_retry=is_retry
        )

    def retry_on_oom(self, action: Callable[[], T]) -> T:
        """For an action that cannot be made smaller. It must be safe to repeat."""
        for attempt in range(10):
            try:
                return action()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._free_memory()
            time.sleep(0.1 * (2**attempt - 1))
        raise BudgetError(self._exhausted("updating or saving the weights"))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    def _free_memory(self) -> None:
        self.recoveries += 1
        if self.drop_graphs():
            self.warn_once("Memory ran short, so steps run without CUDA graphs while it is.")
        self.budget.release()

    def _recover(self, failed: MicroBatch | None) -> bool:
        """Tighten the settings, or wait for other programs. Returns False if neither can help."""
        self._free_memory()
        if self._just_relaxed:
            self._good_batches_needed *= 2
        self._good_batches, self._just_relaxed = 0, False
        if tighter := failed and self._tighter_settings(failed):
            self._earlier_settings.append(self.settings)
            self.settings = tighter
            return True
        if self._offload_weights():
            # The weights never come back, and a graph cannot stream them.
            self._earlier_settings = [replace(s, graph_tokens=0) for s in self._earlier_settings]
            self.budget.release()
            self.warn_once(
                "Memory ran short, so the weights have been moved off the device and are streamed "
                "from now on. That is slower, but gives the same result."
            )
            return True
        if self.monitor.others_hold_memory():
            self._wait()
            return True
        return False

    def _tighter_settings(self, failed: MicroBatch) -> MemorySettings | None:
        settings, training = self.settings, torch.is_grad_enabled()
        if settings.block_major:
            return self._leaner(settings, failed) or self._with_state_moved()
        if settings.graph_tokens:
            return replace(settings, graph_tokens=0)
        if training and (retained := settings.retained_tokens):
            return replace(settings, retained_tokens=retained // 2 if retained > 512 else 0)
        if len(failed.rows) > 1:
            return replace(settings, micro_batch_tokens=failed.tokens // 2)
        if training and self._supports_checkpointing and not failed.checkpointing:
            return replace(settings, checkpoint_from=failed.tokens)
        if (moved := self._with_state_moved()) or not self.needs.block_major:
            return moved
        return self._leaner(replace(settings, checkpoint_from=None, block_major=True), failed)

    def _leaner(self, by_blocks: MemorySettings, failed: MicroBatch) -> MemorySettings | None:
        """Give up the store on the device, then half of each chunk, and then the block's room."""
        if by_blocks.store_on_device:
            return replace(by_blocks, store_on_device=0)
        half = int(failed.lengths.sum()) // 2
        if half >= least_chunk(max(failed.tokens, int(self.needs.longest[0]))):
            return replace(by_blocks, micro_batch_tokens=half)
        return replace(by_blocks, block_bytes=0) if by_blocks.block_bytes else None

    def _with_state_moved(self) -> MemorySettings | None:
        places = list(self.budget.device.state_overhead)
        for place in places[places.index(self.settings.optimizer_state) + 1 :]:
            if self._move_state(place):
                return replace(self.settings, optimizer_state=place)
        return None

    def _relax(self) -> None:
        """Go back to the settings before the last recovery, once enough batches have gone well."""
        if not self._earlier_settings or self._good_batches < self._good_batches_needed:
            return
        if self.monitor.others_hold_memory():
            return
        place, self._good_batches = self._earlier_settings[-1].optimizer_state, 0
        if place == self.settings.optimizer_state or self._move_state(place):
            self.settings, self._just_relaxed = self._earlier_settings.pop(), True

    def _wait(self) -> None:
        """Until a little memory comes back, since one row may need far less than the plan did."""
        if not self._waiting:
            self._waiting = True
            self._warn("Other programs hold the memory that this job needs. Waiting for it.")
            self.before_waiting()
        pool = self.budget.compute
        enough = pool.usable + 32 * MIB
        while self.monitor.others_hold_memory() and pool.usable < enough:
            self._sleep(0.5)

    def _explain(self, failed: MicroBatch | None) -> str:
        """Blame the row only if it needs more than the process holds beyond the plan."""
        pool = self.budget.compute
        unplanned = (used := pool.used()) - self.monitor.baseline
        if failed and unplanned <= self.needs.headroom(failed):
            return self._exhausted(f"running one row of length {failed.tokens}")
        return (
            f"Memory ran out. With no row running, the process holds {show_size(used)} of "
            f"{pool.stated}, which is {show_size(unplanned)} more "
            "than was planned.\nAllow more memory, or free what else this process holds."
        )

    def _exhausted(self, doing: str) -> str:
        pool = self.budget.compute
        return (
            f"Memory ran out while {doing}, with nothing left to shrink. The process holds "
            f"{show_size(pool.used())} of {pool.stated}.\n"
            "Allow more memory, or use shorter rows or a smaller model."
        )
