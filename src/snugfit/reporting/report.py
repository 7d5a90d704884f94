"""A run's report.html: a single page with no scripts or network requests."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from snugfit.records.results import Scores
from snugfit.reporting.chart import DownsampledCurve, Line, chart
from snugfit.reporting.summaries import effective_recipe, scores_beside
from snugfit.reporting.task_info import TaskInfo
from snugfit.reporting.terminal import printable
from snugfit.system.units import MIB, show_duration, show_size

_MAX_UNSORTED = 18
_MAX_IN_MATRIX = 100
_FIRST_MISTAKES = 10
_COVERAGES = (1.0, 0.9, 0.8, 0.7, 0.5, 0.3, 0.1)


def report_page(
    record: dict[str, Any],
    log: Iterable[dict[str, Any]],
    review: dict[str, Any],
    task: type[TaskInfo],
    labels: Sequence[str],
) -> str:
    """Each item of `review["mistakes"]` must include its row's `text`."""
    return _page(
        *(record["options"]["model"], record["scores"], review, task, labels),
        beside=scores_beside(record),
        run=record,
        first_stage=record["rows"].get("first_stage"),
        recipe=effective_recipe(record, task),
        charts=_charts(record, log, task.error_metrics),
    )


def evaluation_page(
    model: str,
    data: str,
    scores: Scores,
    review: dict[str, Any],
    task: type[TaskInfo],
    labels: Sequence[str],
    first_stage: str | None = None,
) -> str:
    found = {
        name: value
        for name, value in (vars(scores) | scores.other).items()
        if isinstance(value, float)
    }
    spans = scores.by_label if task.scores_words else {}
    return _page(
        *(model, found, review, task, labels),
        beside={"baseline": scores.baseline},
        data=Path(data).name,
        counted=scores,
        first_stage=first_stage,
        spans=spans,
    )


@functools.cache
def _template() -> jinja2.Template:
    engine = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    engine.globals["f1_of"] = _f1
    engine.filters |= {"size": show_size, "duration": show_duration}
    return engine.from_string(
        resources.files(__package__).joinpath("report.html").read_text("utf-8")
    )


def _page(
    model: str,
    scores: dict[str, Any],
    review: dict[str, Any],
    task: type[TaskInfo],
    labels: Sequence[str],
    **more: Any,
) -> str:
    counts = sorted(review.get("labels", ()), key=lambda row: -row[1])
    # A label that is neither true of a row nor predicted has no F1, and comes last.
    seen, many = {row[0] for row in counts}, len(labels) > _MAX_UNSORTED
    unseen = [[label, 0, 0, 0] for label in range(len(labels)) if counts and label not in seen]
    by_label = sorted(counts, key=lambda row: _f1(*row[1:]) if many else row[0]) + unseen
    curve = review.get("coverage", []) if "min_score" in task.options else []
    pairs = {(true, predicted): count for true, predicted, count in review.get("pairs", ())}
    confused = [(*pair, n) for pair, n in pairs.items() if pair[0] != pair[1] and min(pair) >= 0]
    return _template().render(
        # Reports get shared, so do not reveal a local path.
        model=Path(model).name if Path(model).is_absolute() else model,
        scores=scores,
        tagger=task.scores_words,
        measure=task.mistake_measure,
        names=dict(enumerate(labels)) | {-1: "(none)"},
        many=many,
        by_label=by_label,
        never_predicted=sum(not predicted for _, true, predicted, _ in counts if true),
        coverage_chart=_coverage_chart(curve),
        cuts=_cuts(curve),
        first_mistakes=_FIRST_MISTAKES,
        matrix=sorted(counts[:_MAX_IN_MATRIX]) if not task.several_labels else [],
        pairs=pairs,
        confused=confused[:12],
        mistakes=review.get("mistakes", ()),
        **more,
    )


def _f1(true: int, predicted: int, correct: int) -> float:
    return 2 * correct / max(true + predicted, 1)


def _coverage_chart(curve: list[list[float]]) -> str:
    points = [(100 * coverage, 100 * accuracy) for _, coverage, accuracy in curve]
    return chart([Line("answers kept", points)], "coverage, %", "accuracy, %")


def _cuts(curve: list[list[float]]) -> list[list[float]]:
    """A few of the curve's points, by which to choose `--min-score`."""
    nearest = (min(curve, key=lambda p: abs(p[1] - wanted)) for wanted in _COVERAGES if curve)
    return [point for point, _ in itertools.groupby(nearest)]


def _charts(
    record: dict[str, Any], log: Iterable[dict[str, Any]], errors: Sequence[str]
) -> dict[str, str]:
    curves: dict[str, DownsampledCurve] = defaultdict(DownsampledCurve)
    before = {f"valid_{name}": value for name, value in (record["scores_before"] or {}).items()}
    for line in itertools.chain([{"step": 0} | before], log):
        for name, value in line.items():
            if value is not None:
                curves[name].add(line["step"], value / MIB if name.endswith("_bytes") else value)

    def drawn(y_label: str, **names: str) -> str:
        lines = [Line(name, curves[key].points) for name, key in names.items()]
        return chart(lines, "step", y_label)

    shown = dict.fromkeys([record["recipe"]["metric"], *record["scores"]])
    # Error metrics are not between 0 and 1, so they cannot share a chart with other scores.
    alone = record["recipe"]["metric"] in errors
    scores = [name for name in shown if name not in ("loss", "threshold", *errors)][:2]
    scores = [record["recipe"]["metric"]] if alone else scores
    # One validation makes no curve, and its scores are at the top of the page.
    scores = [name for name in scores if len(curves[f"valid_{name}"].points) > 1]
    charts = {
        "Loss": drawn("loss", training="loss", validation="valid_loss"),
        "Validation scores": drawn("score", **{name: f"valid_{name}" for name in scores}),
        "Learning rate": drawn("rate", rate="lr"),
    }
    for kind in ("ram", "vram"):
        if budget := record["plan"][f"{kind}_bytes"]:
            levels = {"budget": budget, "peak": record[f"peak_{kind}_bytes"]}
            lines = [Line("after each step", curves[f"{kind}_bytes"].points)] + [
                Line(name, [(step, size / MIB) for step in (0, record["step"])], dashed=True)
                for name, size in levels.items()
            ]
            charts[f"{kind.upper()} use and budget"] = chart(lines, "step", "MiB", from_zero=True)
    return {title: svg for title, svg in charts.items() if svg}
