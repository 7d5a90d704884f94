"""Claiming a file that the user named as an output, so that writing it destroys nothing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from snugfit.errors import InputError
from snugfit.models.model_files import adapted_model, is_setting, local_path, model_files
from snugfit.records import run_files
from snugfit.system.disk import is_within, read_json, real_path, writing_to
from snugfit.system.locks import locked_file

_RUN_FILES = (
    *(run_files.RECORD, run_files.LOG, run_files.REPORT, *run_files.CARDS),
    *(run_files.FOLDS, run_files.OUT_OF_FOLD, run_files.CHECKPOINT_FOLDER),
    *(f"{run_files.ADAPTER_FOLDER}/{name}" for name in run_files.ADAPTER_FILES),
)


@contextmanager
def claimed(
    path: Path, option: str, inputs: Iterable[Path], models: Iterable[str | None]
) -> Iterator[None]:
    """Hold `path` against other writers, unless it is an input or belongs to one of the models."""
    with writing_to(path):
        target = real_path(path)
        if not target.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InputError(f"{option} {path} must be a file in a folder that exists.")
    for what, files in _protected(target, inputs, models):
        for file in files:
            if is_within(path, file):
                relation = "is inside" if file.is_dir() else "is"
                raise InputError(f"{option} {path} {relation} {what}. Name another file.")
    with locked_file(path):
        yield


def _protected(
    target: Path, inputs: Iterable[Path], models: Iterable[str | None]
) -> Iterator[tuple[str, Iterable[Path]]]:
    yield "the input", inputs
    # A model leads on to those that it was made from.
    names = list(filter(None, models))
    for name in names:
        if (folder := local_path(name)) is None:
            continue
        # Even a new file would change the model, if it has the name of a setting.
        new = [folder / target.name] * is_setting(target.name)
        yield f"a part of the model {name}", [*model_files(name).values(), *new]
        folder = real_path(folder)
        # An adapter's folder lies in its run's, and a fold's lies in the cross-validation's.
        origins = [adapted_model(name), str(folder.parent) if _record(folder.parent) else None]
        if record := _record(folder):
            data = map(Path, [*(record["data"] or ()), *(record["options"].get("valid") or ())])
            yield f"the data that {name} was trained on", filter(os.path.exists, data)
            yield f"a part of the run in {name}", (folder / file for file in _RUN_FILES)
            origins.append(record["options"]["model"])
        names += [origin for origin in origins if origin and origin not in names]


def _record(folder: Path) -> run_files.Record | None:
    """Of a run, or of a cross-validation."""
    summary = read_json(folder / run_files.FOLDS)
    return run_files.read_record(folder) or (
        summary if summary.get("made_by") == "snugfit" else None
    )
