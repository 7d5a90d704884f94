"""Running a function over a batch's pieces, and again in smaller ones when memory runs short."""

import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from snugfit.errors import BudgetError
from snugfit.memory.pieces import Layout, Piece, Rung, split
from snugfit.memory.watch import Watch, is_out_of_memory
from snugfit.units import MIB, show_size

T = TypeVar("T")

_CALM_BATCHES = 8
_TRIES_AT_THE_BOTTOM = 4


class ShortageError(BudgetError):
    """Not even one row fits any longer. No weight has changed, so the run can be saved."""


class Runner:
    """Knows no loss and no model family: training, scoring and Guard all run on it."""

    def __init__(
        self,
        model: torch.nn.Module,
        watch: Watch,
        rung: Rung,
        *,
        layout: Layout,
        leap: Callable[[Piece], int],
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
        can_recompute: bool = False,
        move_moments: Callable[[str], bool] = lambda place: False,
        pause: Callable[[float], None] = time.sleep,
        notify: Callable[[str], None] = lambda message: None,
    ) -> None:
        """All work runs inside `context`. `move_moments` says whether it could move them.

        `pause` may raise, to end a wait for memory.
        """
        self.watch, self.rung = watch, rung
        self.recoveries = 0
        self.before_waiting: Callable[[], object] = lambda: None
        self._model, self._layout, self._leap = model, layout, leap
        self._can_recompute, self._move_moments = can_recompute, move_moments
        self._context, self._pause, self._notify = context, pause, notify
        self._rungs_above: list[Rung] = []
        self._warned: set[str] = set()
        self._calm, self._calm_needed = 0, _CALM_BATCHES
        self._on_trial = self._waiting = False

    def run(
        self,
        lengths: np.ndarray,
        work: Callable[[Piece], T],
        *,
        reset: Callable[[], None] = lambda: None,
        then: Callable[[list[tuple[Piece, T]]], object] = lambda done: None,
    ) -> list[tuple[Piece, T]]:
        """Call `work` on pieces that cover every row once. `reset` undoes an abandoned try.

        `then` gets all their results, and is redone with them if it runs out of memory.
        """
        if not len(lengths):
            return []
        self._climb()
        stuck = 0
        for attempt in itertools.count():
            pieces = split(lengths, self.rung, self._layout, self.watch.budget.device)
            done: list[tuple[Piece, T]] = []
            try:
                with self.watch.over(self._model), self._context():
                    if attempt:
                        reset()
                    for piece in pieces:
                        self.watch.leap = self._leap(piece)
                        self.watch.check()
                        done.append((piece, work(piece)))
                    self.watch.leap = self._leap(pieces[0])
                    then(done)
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the except block, whose traceback holds the piece's tensors.
            failed = pieces[len(done) % len(pieces)]
            done.clear()
            stuck = self._recover(failed, stuck)
        self._calm, self._waiting = self._calm + 1, False
        return done

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._notify(message)

    def replan(self, rung: Rung) -> None:
        """Take a new rung, unless a shortage still holds the runner lower."""
        if not self._rungs_above:
            self.rung = rung

    def persist(self, action: Callable[[], T]) -> T:
        """Repeat an action that cannot shrink, and is safe to repeat, until it finds memory."""
        for attempt in range(10):
            try:
                return action()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.recoveries += 1
            self.watch.budget.release()
            time.sleep(0.1 * (2**attempt - 1))
        raise BudgetError(self._exhausted("updating or saving the weights"))

    def _recover(self, failed: Piece, stuck: int) -> int:
        """Make another try worthwhile. Returns how many there have been with nothing to give."""
        self.recoveries += 1
        self.watch.budget.release()
        if self._on_trial:
            self._calm_needed *= 2
        self._calm, self._on_trial = 0, False
        if lower := self._rung_below(failed):
            self._rungs_above.append(self.rung)
            self.rung = lower
            return stuck
        if self.watch.crowded():
            self._wait()
            return stuck
        if stuck + 1 == _TRIES_AT_THE_BOTTOM:
            raise ShortageError(self._explain_shortage(failed))
        return stuck + 1

    def _explain_shortage(self, failed: Piece) -> str:
        """Blame the row only if it needs more than has been taken from it."""
        pool = self.watch.budget.working
        unplanned = (used := pool.used()) - self.watch.lasting
        if not self.watch.lasting or unplanned <= self._leap(failed):
            return self._exhausted(f"running one row of length {failed.tokens}")
        return (
            f"Memory ran out. With no row running, the process holds {show_size(used)} of "
            f"{pool.meter.option} {show_size(pool.limit)}, which is {show_size(unplanned)} more "
            "than was planned.\nAllow more memory, or free what else this process holds."
        )

    def _wait(self) -> None:
        """Until some memory comes back. One row may need far less than the plan did."""
        if not self._waiting:
            self._waiting = True
            self._notify("Other programs hold the memory that this job needs. Waiting for it.")
            self.before_waiting()
        pool = self.watch.budget.working
        enough = pool.line + 32 * MIB
        while self.watch.crowded() and pool.line < enough:
            self._pause(0.5)

    def _rung_below(self, failed: Piece) -> Rung | None:
        if (kept := self.rung.kept_tokens) and torch.is_grad_enabled():
            return replace(self.rung, kept_tokens=kept // 2 if kept > 512 else 0)
        if len(failed.rows) > 1:
            return replace(self.rung, piece_tokens=failed.tokens // 2)
        if self._can_recompute and not failed.recompute and torch.is_grad_enabled():
            return replace(self.rung, recompute_from=failed.tokens)
        places = list(self.watch.budget.device.moments_price)
        for place in places[places.index(self.rung.moments) + 1 :]:
            if self._move_moments(place):
                return replace(self.rung, moments=place)
        return None

    def _climb(self) -> None:
        if not self._rungs_above or self._calm < self._calm_needed or self.watch.crowded():
            return
        above = self._rungs_above[-1]
        self._calm = 0
        if above.moments == self.rung.moments or self._move_moments(above.moments):
            self.rung, self._on_trial = self._rungs_above.pop(), True

    def _exhausted(self, doing: str) -> str:
        pool = self.watch.budget.working
        return (
            f"Memory ran out while {doing}, with nothing left to shrink. The process holds "
            f"{show_size(pool.used())} of {pool.meter.option} {show_size(pool.limit)}.\n"
            "Allow more memory, or use shorter rows or a smaller model."
        )
