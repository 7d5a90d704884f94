"""Showing a job's events on standard error: a live bar on a terminal, plain lines in a log."""

import re
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from snugfit.records.events import Event, Notice, Reading, ScoredBefore, Started, Stepped, Validated
from snugfit.reporting.progress_line import ProgressLine
from snugfit.reporting.summaries import scores_line, start_summary

_SECONDS_BETWEEN_LINES = 15


def printable(text: str) -> str:
    """Escape control characters, so that the user's data cannot send terminal commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


class Terminal:
    def __init__(self, *, show_start: bool = True, live: bool = True) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._show_start = show_start
        self.start: Started | None = None
        self._last_line, self._has_progress = time.monotonic(), False
        self._rows_read = 0
        self._bar = Progress(
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._live = live and self._console.is_terminal
        self._task = self._bar.add_task("Starting", total=None)

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style, soft_wrap=True)

    def __call__(self, event: Event) -> None:
        match event:
            case Notice():
                self.say(f"Warning: {event.message}", "yellow")
            case Reading():
                self._rows_read = event.rows
                percent = f" ({event.fraction:.0%})" if event.fraction else ""
                self._progress(f"{event.rows:,} rows{percent}", event.fraction)
            case Started():
                self.start, self._progress_line = event, ProgressLine(event)
                if self._show_start:
                    self.say(start_summary(event))
                    self._bar.update(self._task, description="Training", total=1, completed=0)
            case Stepped():
                done = event.step / self._progress_line.start.steps
                self._progress(self._progress_line.after(event), done, now=done == 1)
            case ScoredBefore():
                self.say(f"Before training: {scores_line(event.scores)}")
            case Validated():
                best = "  (best)" if event.best and self.start and self.start.keeps_best else ""
                self.say(f"Step {event.step:,}: {scores_line(event.scores)}{best}")

    def finish_reading(self) -> None:
        """Print the final row count if a partial count was logged."""
        if self._has_progress:
            self.say(f"{self._rows_read:,} rows in all.")

    def _progress(self, text: str, fraction: float | None, *, now: bool = False) -> None:
        if self._live:
            total = None if fraction is None else 1
            self._bar.update(self._task, description=text, total=total, completed=fraction or 0)
        elif now or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.say(text)
            self._last_line, self._has_progress = time.monotonic(), True
