"""The files that `evaluate` writes: the report, and the table of all mistakes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snugfit.data.reader import Reader
from snugfit.data.row import Row, rows_at
from snugfit.data.spool import Spool
from snugfit.data.store import Store
from snugfit.errors import InputError
from snugfit.reporting.prediction_file import check_name
from snugfit.reporting.predictions import write_rows
from snugfit.system.disk import writing_file
from snugfit.tasks.review import NONE
from snugfit.tasks.task import Task


def check_outputs(report: Path | None, mistakes: Path | None, inputs: list[Path]) -> None:
    for option, path in {"--report": report, "--mistakes": mistakes}.items():
        if path and path.exists() and any(path.samefile(file) for file in inputs):
            raise InputError(f"{option} {path} is the input. Name another file.")
        if path and (not path.parent.is_dir() or (path.exists() and not path.is_file())):
            raise InputError(f"{option} {path} must be a file in a folder that exists.")
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report} must end in .html.")
    if mistakes:
        check_name(mistakes, "--mistakes")


def write_report(path: Path, page: str) -> None:
    with writing_file(path) as draft:
        draft.write_text(page, encoding="utf-8")


def write_mistakes(
    path: Path, mistakes: Spool[dict[str, Any]], task: Task, store: Store, reader: Reader
) -> None:
    """A line for each wrong row, or for each of its wrong words or labels."""
    names = ["place", "text", *["text_pair"] * ("text-pair" in reader.roles)]
    names += [
        *["word", "word_number"] * task.scores_words,
        "true",
        "predicted",
        task.mistake_measure,
    ]
    indices = store.row_indices()
    rows = rows_at(reader.read_ahead(), [int(indices[mistake["row"]]) for mistake in mistakes])

    def shown(value: Any) -> Any:
        return (
            (None if value == NONE else task.labels[value])
            if task.labels and isinstance(value, int)
            else value
        )

    def cells(mistake: dict[str, Any], row: Row) -> Iterator[Any]:
        yield from (reader.place(row.source, row.number), row.text)
        if "text_pair" in names:
            yield row.pair
        if task.scores_words:
            yield from ((row.words or [])[mistake["place"]], mistake["place"] + 1)
        yield from (shown(mistake["true"]), shown(mistake["guess"]), mistake["sureness"])

    with writing_file(path) as draft:
        write_rows(
            (list(cells(mistake, row)) for mistake, row in zip(mistakes, rows, strict=True)),
            names,
            draft,
            path.suffix,
        )
