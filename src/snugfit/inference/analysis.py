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
from snugfit.reporting.workbook import checked_cells
from snugfit.system.disk import writing_file
from snugfit.tasks.review import NONE
from snugfit.tasks.task import Task


def check_names(report: Path | None, mistakes: Path | None) -> None:
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report} must end in .html.")
    if mistakes:
        check_name(mistakes, "--mistakes")


def check_workbook(reader: Reader) -> None:
    """Before the rows are scored, since any of them may be a mistake."""
    for number, row in enumerate(reader.read_ahead(), start=1):
        checked_cells([row.text, row.pair], ["text", "text_pair"], number)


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
            path,
        )
