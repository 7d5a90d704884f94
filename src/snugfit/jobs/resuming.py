"""Matching a command against the run that its folder already holds."""

from dataclasses import replace
from typing import Any

from snugfit.data.sources import paths_in
from snugfit.errors import InputError
from snugfit.memory.devices import find_device
from snugfit.memory.pieces import Rung
from snugfit.options import ReadOptions, TrainOptions, flag
from snugfit.recipe import Recipe

_THIS_INVOCATION_ONLY = {"out", "config", "overwrite", "time_limit"}


def full_paths(data: Any) -> list[str] | None:
    paths = paths_in(data)
    return [str(path.resolve()) for path in paths] if paths else None


def options_to_store(options: TrainOptions) -> dict[str, Any]:
    stored = {k: v for k, v in options.given().items() if k not in _THIS_INVOCATION_ONLY}
    if "valid" in stored:
        stored["valid"] = full_paths(stored["valid"])
    return stored


def stored_recipe(record: dict[str, Any]) -> Recipe:
    stored = record["recipe"]
    return Recipe(**stored | {name: tuple(v) for name, v in stored.items() if isinstance(v, list)})


def stored_rung(record: dict[str, Any]) -> Rung:
    return Rung(**{key: value for key, value in record["plan"].items() if key in vars(Rung(0))})


def skipped_label_lists(record: dict[str, Any] | None) -> bool:
    """A run with one label a row may have skipped lists of them, and must again to resume."""
    return bool(record and record["kind"] == "classify" and record["rows"]["skipped"])


def resumed_options(options: TrainOptions, record: dict[str, Any]) -> TrainOptions:
    """The stored options under the given ones, which may change the budget but not the result."""
    before = vars(stored_recipe(record)) | {"model": record["options"]["model"]}
    before["task"] = record["task"]
    before["precision"] = record["plan"]["precision"]
    given = options.given()
    if given.get("precision") == "auto":
        del given["precision"]
    changes = [
        f"{flag(name)} {given[name]} (it was {'not given' if was is None else was})"
        for name, was in before.items()
        if given.get(name, was) != was
    ]
    if changes:
        raise another_run(options, f"this command has {', '.join(changes)}")
    stored = TrainOptions.of(record["options"]).given()
    try:
        find_device(stored.get("device"))
    except InputError:
        # The run has moved to another machine.
        del stored["device"]
    return replace(options, **stored | given | {"precision": before["precision"]})


def check_same_rows(
    options: TrainOptions, record: dict[str, Any], rows: dict[str, Any]
) -> str | None:
    """Returns a notice if the rows differ only as a correction to reading explains."""
    old = record["rows"]
    if rows["digests"] == old["digests"]:
        return None
    if _is_corrected(old, rows) and not _changed_reading_options(options, record):
        return (
            "This version of snugfit corrects how some of this run's rows are read, and the run "
            f"goes on with the corrected ones ({old['train']:,} training rows, now "
            f"{rows['train']:,}). Earlier steps are not redone, and rows that they trained on may "
            "now validate. For a clean result, train again in another --out."
        )
    which = "training" if rows["digests"][0] != old["digests"][0] else "validation"
    counts = (f"{n['train']:,} training and {n['valid']:,} validation rows" for n in (old, rows))
    changed = _changed_reading_options(options, record)
    cause = f", and {', '.join(changed)} differs" if changed else ""
    raise another_run(options, f"its {which} data has changed ({', now '.join(counts)}{cause})")


def _changed_reading_options(options: TrainOptions, record: dict[str, Any]) -> list[str]:
    reading = options.given(ReadOptions).keys() - {"seed", "max_length"}
    before = TrainOptions.of(record["options"])
    return [flag(n) for n in sorted(reading) if getattr(options, n) != getattr(before, n)]


def _is_corrected(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """A run from before a correction has no digest of its files, so this goes by their rows.

    There must be as many as before, of a kind that is now read differently: chats, rows that are
    left out, or rows that could not be read.
    """
    if old.get("reading", 1) == new["reading"]:
        return False
    before, now = (rows["train"] + rows["valid"] + rows["skipped"] for rows in (old, new))
    return before == now and bool(new["answers"] or new["skipped"] != old["skipped"])


def another_run(options: TrainOptions, difference: str) -> InputError:
    return InputError(
        f"{options.out} holds another run: {difference}.\n"
        "Resume it as it was, name another --out, or start afresh with --overwrite."
    )
