"""`snugfit compare`: what runs scored, how they differ, and whether their scores compare."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from snugfit.config.options import TrainOptions, flag
from snugfit.errors import InputError
from snugfit.records.export_files import holds_an_export
from snugfit.records.run_files import (
    RECORD,
    Record,
    holds_a_run,
    read_folds,
    read_record,
    stored_recipe,
)

_SPLIT_OPTIONS = ("seed", "valid_size", "group", "split_by_row", "folds", "fold")


@dataclass(frozen=True, kw_only=True)
class ComparedRun:
    out: str
    task: str | None
    """None for a cross-validation that has not started its first fold."""
    finished: bool
    step: int
    steps: int
    seconds: float
    train_rows: int
    """In a cross-validation, those of its first fold."""
    valid_rows: int
    scores: dict[str, float | None]
    """Of the saved weights. A cross-validation's are the means over its finished folds."""
    spread: dict[str, float | None] = field(default_factory=dict)
    options: dict[str, Any]
    """Those that differ between the runs, with their defaults filled in."""


@dataclass(frozen=True)
class _Folder:
    name: str
    summary: Record
    """Its run.json or folds.json."""
    records: list[Record]
    """Its run.json, or that of each fold that has started."""

    @property
    def is_folds(self) -> bool:
        return "spread" in self.summary

    @property
    def scored(self) -> list[Record]:
        """The records of the runs that its scores come from."""
        return [record for record in self.records if record["finished"] or not self.is_folds]

    @property
    def valid_rows(self) -> int:
        return sum(record["rows"]["valid"] for record in self.scored)

    def options(self) -> dict[str, Any]:
        found = {"data": self.summary["data"], "model": None} | self.summary["options"]
        for record in self.records[:1]:
            recipe = asdict(stored_recipe(record))
            found |= {k: v for k, v in recipe.items() if k in TrainOptions.__dataclass_fields__}
            found["task"], found["precision"] = record["task"], record["plan"]["precision"]
            found["loss_fn"] = record.get("own_code", {}).get("loss_fn")
        if self.is_folds:
            found["fold"] = None
        return {k: list(v) or None if isinstance(v, tuple | list) else v for k, v in found.items()}

    def compared(self, options: dict[str, Any]) -> ComparedRun:
        steps = [record["steps"] for record in self.records]
        unstarted = self.summary["options"]["folds"] - len(steps) if self.is_folds else 0
        return ComparedRun(
            out=self.name,
            task=self.records[0]["task"] if self.records else None,
            finished=self.summary["finished"],
            step=sum(record["step"] for record in self.records),
            steps=sum(steps) + unstarted * max(steps, default=0),
            seconds=sum(record["seconds"] for record in self.records),
            train_rows=self.records[0]["rows"]["train"] if self.records else 0,
            valid_rows=self.valid_rows,
            scores=self.summary["scores"],
            spread=self.summary.get("spread", {}),
            options=options,
        )


def _open(name: str) -> _Folder:
    path = Path(os.path.expanduser(name))
    if summary := read_folds(path):
        folds = (read_record(path / f"fold-{n + 1}") for n in range(summary["options"]["folds"]))
        return _Folder(name, summary, list(filter(None, folds)))
    if record := read_record(path):
        return _Folder(name, record, [record])
    if holds_a_run(path):
        raise InputError(f"{path / RECORD} is damaged or missing, so its run cannot be compared.")
    if holds_an_export(path):
        raise InputError(f"{name} is an export, which has no scores. Use snugfit evaluate on it.")
    cause = f"has no {RECORD}" if os.path.isdir(path) else "is not a folder"
    raise InputError(f"{name} {cause}. Name the folders that snugfit train was given as --out.")


def compare_runs(names: Sequence[str]) -> tuple[list[ComparedRun], list[str], list[str]]:
    """The runs, the reasons why their scores cannot be compared, and other remarks."""
    if not names:
        raise InputError("Name the runs to compare: the folders that were given as --out.")
    folders = list(map(_open, names))
    options = [folder.options() for folder in folders]
    differing = [
        name
        for name in dict.fromkeys(itertools.chain(*options))
        if any(one.get(name) != options[0].get(name) for one in options)
    ]
    runs = [
        folder.compared({name: one.get(name) for name in differing})
        for folder, one in zip(folders, options, strict=True)
    ]
    scored = [folder for folder in folders if folder.summary["scores"]]
    return runs, list(_obstacles(scored)), [*_remarks(runs), *_partial_obstacles(scored)]


def _remarks(runs: list[ComparedRun]) -> Iterator[str]:
    for run in runs:
        if not run.scores:
            cause = "had no validation rows" if run.finished else "has not been validated yet"
            yield f"{run.out} {cause}, so it has no scores."
        elif not run.finished:
            yield f"{run.out} is unfinished. Its scores are those so far."


def _partial_obstacles(folders: list[_Folder]) -> Iterator[str]:
    """The scores that do not compare, even between runs whose other scores do."""
    records = [record for folder in folders for record in folder.scored[:1]]
    if len({stored_recipe(r).beta for r in records if r["task"] == "preference"}) > 1:
        yield "--beta scales loss and margin, so compare these runs by accuracy."
    for task in ("seq2seq", "qa"):
        if len({r["rows"]["digests"][-1] for r in records if r["task"] == task}) > 1:
            yield f"The loss of --task {task} depends on the tokens, which differ between runs."


def _obstacles(folders: list[_Folder]) -> Iterator[str]:
    """Each run joins the first group that it can be compared with. A message for each other one."""
    groups: list[list[_Folder]] = []
    for folder in folders:
        if group := next((g for g in groups if not _obstacle(g[0], folder)), None):
            group.append(folder)
        else:
            groups.append([folder])
    for group in groups[1:]:
        first, other = (", ".join(one.name for one in each) for each in (groups[0], group))
        reason = _obstacle(groups[0][0], group[0])
        yield f"The scores of {other} cannot be compared with those of {first}: {reason}."


def _obstacle(one: _Folder, other: _Folder) -> str | None:
    remedy = ". Score them on one file with snugfit evaluate"
    if not (one.scored and other.scored):
        return f"a fold's {RECORD} is missing, so its validation rows are not known"
    first, second = one.scored[0], other.scored[0]
    if first["task"] != second["task"]:
        return f"the tasks differ ({second['task']} and {first['task']})"
    if first["kind"] != second["kind"] and "binary" not in (first["kind"], second["kind"]):
        return f"the tasks differ ({second['kind']} and {first['kind']})"
    same: list[bool | None] = [False]
    if len(one.scored) == len(other.scored):
        same = list(map(_has_same_rows, one.scored, other.scored))
    if False in same:
        # That digest covers the corpus's texts, wherever its files lie.
        searches = " or against another corpus" * bool(first["rows"].get("search_digest"))
        return f"they were validated on different rows{searches}{remedy}"
    if None in same:
        return f"an earlier snugfit stored too little to show that the rows are the same{remedy}"
    if first["task"] == "lm" and first["rows"]["digests"][-1] != second["rows"]["digests"][-1]:
        return "they are scored by token, and their files were not cut into the same tokens"
    pair = first, second
    if first["kind"] == "masked" and len({stored_recipe(r).mask_rate for r in pair}) > 1:
        return "another --mask-rate masks other tokens"
    for name in dict.fromkeys(_scored_against(first) + _scored_against(second)):
        if first["options"].get(name) != second["options"].get(name):
            return f"each is scored against its {flag(name)}, and those differ"
    return None


def _scored_against(record: Record) -> list[str]:
    """The options that name what a score is measured against, besides the validation rows."""
    is_dpo, lacks_labels = record["task"] == "preference", "agreement" in record["scores"]
    return ["model"] * is_dpo + ["teacher"] * lacks_labels


def _has_same_rows(first: Record, second: Record) -> bool | None:
    """None if the records cannot show it."""
    a, b = first["rows"], second["rows"]
    if a.get("valid_digest") and b.get("valid_digest"):
        return a["valid_digest"] == b["valid_digest"]
    # Earlier records have only digests of tokens, which another tokenizer or length would change.
    if a["digests"][-1] != b["digests"][-1]:
        return None
    if a["valid"] != b["valid"]:
        return False
    if len(a["digests"]) > 1 and len(b["digests"]) > 1:
        return True
    if "held_out" in a and "held_out" in b:
        return a["held_out"] == b["held_out"]
    recipes = stored_recipe(first), stored_recipe(second)
    same = all(getattr(recipes[0], name) == getattr(recipes[1], name) for name in _SPLIT_OPTIONS)
    return same or None
