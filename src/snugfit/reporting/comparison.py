"""Several runs as one table."""

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rich.cells import cell_len, set_cell_size

from snugfit.config.options import flag
from snugfit.records.comparison import ComparedRun, compare_runs
from snugfit.reporting.frames import data_frame
from snugfit.system.units import show_duration

_ABOUT = ("out", "finished", "step", "steps", "seconds", "train_rows", "valid_rows")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Runs in the order given, with their scores and the options that differ."""

    runs: list[ComparedRun]
    comparable: bool
    """Whether all runs that have scores are known to share their task and validation rows."""
    warnings: list[str]

    @classmethod
    def of(cls, folders: Sequence[str]) -> Self:
        runs, obstacles, remarks = compare_runs(folders)
        return cls(runs=runs, comparable=not obstacles, warnings=obstacles + remarks)

    def _score_names(self) -> list[str]:
        names = (name for run in self.runs for name, v in run.scores.items() if v is not None)
        return list(dict.fromkeys(names))

    def to_frame(self) -> Any:
        """A pandas DataFrame with a line for each run, and a column for each score and option."""
        scores = self._score_names()
        # `threshold` is both.
        options = {name: f"option_{name}" if name in scores else name for name in self._options}
        lines = (
            {name: getattr(run, name) for name in _ABOUT}
            | {options[name]: value for name, value in run.options.items()}
            | {name: run.scores.get(name) for name in scores}
            for run in self.runs
        )
        return data_frame(lines, [*_ABOUT, *scores, *options.values()])

    @property
    def _options(self) -> list[str]:
        return list(self.runs[0].options)

    def _cells(self) -> list[list[str]]:
        runs, columns = self.runs, {"run": [run.out for run in self.runs]}
        for name in self._options:
            heading = name if name in ("data", "loss_fn") else flag(name)
            columns[heading] = _shown([run.options[name] for run in runs])
        columns |= {name: [_score(run, name) for run in runs] for name in self._score_names()}
        columns["train rows"] = [f"{run.train_rows:,}" for run in runs]
        columns["valid rows"] = [f"{run.valid_rows:,}" for run in runs]
        columns["steps"] = [f"{r.step:,}" + f" of {r.steps:,}" * (not r.finished) for r in runs]
        columns["time"] = [show_duration(run.seconds) for run in runs]
        return [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def text(self, width: int | None = None) -> str:
        """A line for each run, or a column for each if only that fits in `width` characters."""
        rows = self._cells()
        tables = _aligned(rows), _aligned(list(zip(*rows, strict=True)))
        fitting = (lines for lines in tables if not width or max(map(cell_len, lines)) <= width)
        return "\n".join(next(fitting, tables[0]))

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for n, row in enumerate(self._cells())
            for tag in ["td" if n else "th"]
        )
        warnings = "".join(f"<p>{html.escape(warning)}</p>" for warning in self.warnings)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>{warnings}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]


def _score(run: ComparedRun, name: str) -> str:
    if (score := run.scores.get(name)) is None:
        return "-"
    return f"{score:.4f}" + ("" if (spread := run.spread.get(name)) is None else f" ± {spread:.4f}")


def _shown(values: list[Any]) -> list[str]:
    """One option's values. Paths lose the folder that they all share."""
    lists = [value if isinstance(value, list) else [value] for value in values]
    paths = [part for parts in lists for part in parts if str(part).startswith(os.sep)]
    shared = os.path.commonpath([Path(path).parent for path in paths] or [Path(os.sep)])

    def show(part: Any) -> str:
        if isinstance(part, float):
            return f"{part:.10g}"
        if part in paths:
            return os.path.relpath(part, shared) if shared != os.sep else part
        return "-" if part is None else " ".join(str(part).split())

    return [",".join(map(show, parts)) for parts in lists]
