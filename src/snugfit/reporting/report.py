"""A run's report.html: one page, with no script and nothing from the network."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from snugfit.reporting.chart import Line, Thinned, chart
from snugfit.reporting.summaries import recipe_that_applied
from snugfit.reporting.task_info import TaskInfo
from snugfit.reporting.terminal import printable
from snugfit.units import MIB, show_duration, show_size

_MOST_IN_ORDER = 18
_MOST_IN_MATRIX = 100
_MOST_IN_TABLE = 1000


def report_page(
    record: dict[str, Any],
    log: Iterable[dict[str, Any]],
    review: dict[str, Any],
    task: type[TaskInfo],
    labels: Sequence[str],
) -> str:
    """Each of the review's mistakes comes with its row's `text`."""
    engine = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    engine.globals["f1_of"] = _f1
    engine.filters |= {"size": show_size, "duration": show_duration}
    page = engine.from_string(
        resources.files(__package__).joinpath("report.html").read_text("utf-8")
    )
    model = record["options"]["model"]
    counts = sorted(review.get("labels", ()), key=lambda own: -own[1])
    pairs = {(true, guess): count for true, guess, count in review.get("pairs", ())}
    return page.render(
        run=record,
        # A report gets shared, and a local path is nobody else's business.
        model=Path(model).name if Path(model).is_absolute() else model,
        recipe=recipe_that_applied(record, task),
        charts=_charts(record, log, task.error_metrics),
        tagger=task.scores_words,
        numbers=not labels,
        names=dict(enumerate(labels)) | {-1: "(none)"},
        many=(many := len(counts) > _MOST_IN_ORDER),
        by_label=sorted(counts[:_MOST_IN_TABLE], key=lambda own: _f1(*own[1:]) if many else own[0]),
        left_out=max(len(counts) - _MOST_IN_TABLE, 0),
        matrix=sorted(counts[:_MOST_IN_MATRIX]) if not task.several_labels else [],
        pairs=pairs,
        confused=[(*pair, n) for pair, n in pairs.items() if pair[0] != pair[1] and min(pair) >= 0][
            :12
        ],
        mistakes=review.get("mistakes", ()),
    )


def _f1(true: int, guessed: int, right: int) -> float:
    return 2 * right / (true + guessed)


def _charts(
    record: dict[str, Any], log: Iterable[dict[str, Any]], errors: Sequence[str]
) -> dict[str, str]:
    curves: dict[str, Thinned] = defaultdict(Thinned)
    for line in log:
        for name, value in line.items():
            if value is not None:
                curves[name].add(line["step"], value / MIB if name.endswith("_bytes") else value)

    def drawn(up: str, **names: str) -> str:
        return chart([Line(name, curves[key].points) for name, key in names.items()], "step", up)

    shown = dict.fromkeys([record["recipe"]["metric"], *record["scores"]])
    # Scores on other scales than 0 to 1 would flatten the rest.
    alone = record["recipe"]["metric"] in errors
    scores = [name for name in shown if name not in ("loss", *errors)][:2]
    scores = [record["recipe"]["metric"]] if alone else scores
    charts = {
        "Loss": drawn("loss", training="loss", validation="valid_loss"),
        "Validation scores": drawn("score", **{name: f"valid_{name}" for name in scores}),
        "Learning rate": drawn("rate", rate="lr"),
    }
    for pool in ("ram", "vram"):
        if budget := record["plan"][f"{pool}_bytes"]:
            levels = {"budget": budget, "peak": record[f"peak_{pool}_bytes"]}
            lines = [Line("after each step", curves[f"{pool}_bytes"].points)] + [
                Line(name, [(step, size / MIB) for step in (0, record["step"])], dashed=True)
                for name, size in levels.items()
            ]
            charts[f"{pool.upper()} against the budget"] = chart(
                lines, "step", "MiB", from_zero=True
            )
    return {title: svg for title, svg in charts.items() if svg}
