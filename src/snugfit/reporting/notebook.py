"""Showing a job's events in a notebook, as one output that is redrawn."""

import html
import sys
import time
from typing import Any

from snugfit.records.events import Event, Reading, ScoredBefore, Started, Stepped, Validated
from snugfit.reporting.chart import DownsampledCurve, Line, chart
from snugfit.reporting.progress_line import ProgressLine
from snugfit.reporting.summaries import scores_line, start_summary

_SECONDS_BETWEEN_DRAWINGS = 2


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class Notebook:
    def __init__(self) -> None:
        self._output: Any = None
        self._lines = {"start": "", "progress": "", "scores": ""}
        self._losses = {"training": DownsampledCurve(), "validation": DownsampledCurve()}
        self._drawn_at = 0.0

    def __call__(self, event: Event) -> None:
        urgent = isinstance(event, Started | Validated)
        match event:
            case Reading():
                self._lines["progress"] = f"Reading: {event.rows:,} rows"
            case Started():
                self._progress_line = ProgressLine(event)
                self._lines |= {"start": start_summary(event), "progress": ""}
            case Stepped():
                self._lines["progress"] = self._progress_line.after(event)
                self._losses["training"].add(event.step, event.loss)
                urgent = event.step == self._progress_line.start.steps
            case ScoredBefore():
                self._lines["scores"] = f"Before training: {scores_line(event.scores)}"
                self._losses["validation"].add(0, event.scores["loss"] or 0.0)
            case Validated():
                self._lines["scores"] = f"Step {event.step:,}: {scores_line(event.scores)}"
                self._losses["validation"].add(event.step, event.scores["loss"] or 0.0)
            case _:
                return
        if urgent or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
            self._draw()

    def _draw(self) -> None:
        text = "\n".join(filter(None, self._lines.values()))
        lines = [Line(name, curve.points) for name, curve in self._losses.items()]
        curves = chart(lines, "step", "loss")
        shown = {"text/html": f"<pre>{html.escape(text)}</pre>{curves}", "text/plain": text}
        if self._output:
            self._output.update(shown, raw=True)
        else:
            self._output = sys.modules["IPython"].display.display(shown, raw=True, display_id=True)
        self._drawn_at = time.monotonic()
