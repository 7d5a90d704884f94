"""A run's folder: who may write to it, its record and its log."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from snugfit.config.options import TrainOptions
from snugfit.data.sources import paths_in
from snugfit.errors import InputError, listing
from snugfit.models.model_files import adapted_model, model_files
from snugfit.records.run_files import (
    ADAPTER_FOLDER,
    CARDS,
    CHECKPOINT_FOLDER,
    DENSE_WEIGHTS,
    FOLDS,
    LOG,
    OUT_OF_FOLD,
    RECORD,
    RECORD_VERSION,
    REPORT,
    SENTENCE_FILES,
    holds_a_run,
    read_record,
)
from snugfit.reporting.card import model_card
from snugfit.system.disk import flush, is_within, real_path, replacing, write_json, writing_to
from snugfit.system.locks import FOLDER_LOCK, locked_folder
from snugfit.tasks.registry import task_of_kind
from snugfit.training import checkpoints, ownership

_NOT_CONTENT = {FOLDER_LOCK, f".{RECORD}.draft", f".{FOLDS}.draft"}
_NOT_CONTENT |= {".DS_Store", ".ipynb_checkpoints", "Thumbs.db"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = checkpoints.Checkpoints(path)
        self._log = path / LOG

    @classmethod
    def named(cls, out: str | None) -> Self:
        if out is None:
            raise InputError("Name the folder for the trained model with --out.")
        return cls(Path(os.path.expanduser(out)))

    def refuse_to_replace_inputs(self, data: Any, options: TrainOptions) -> None:
        """The models in `options` have their full names."""
        model, out = options.model or "", real_path(self.path)
        if model == str(out):
            raise InputError("--model and --out are the same folder. Name another --out.")
        if model and (base := adapted_model(model)) and real_path(Path(base)) == out:
            raise InputError(
                f"--model is an adapter of the model in {self.path}. Name another --out."
            )
        given = data, options.valid, options.corpus, options.queries
        read = {f"The data {path}": [path] for each in given for path in paths_in(each) or ()}
        for what, (path,) in read.items():
            if is_within(self.path, path) and path.is_dir():
                raise InputError(f"{what} would hold --out {self.path}. Name a folder outside it.")
        read[f"--model {model}"] = [*model_files(model).values()] if model else []
        if teacher := options.teacher:
            read[f"--teacher {teacher}"] = [*model_files(teacher).values()]
        for name in options.embeddings:
            read[f"--embeddings {name}"] = [Path(name), *model_files(name).values()]
        for what, files in read.items():
            # Most runs read nothing from --out, and need not find out what is in it.
            if inside := [file for file in files if is_within(file, out)]:
                folders = [out, *self._earlier_folds(cross_validating=bool(options.folds))]
                earlier = [path for folder in folders for path in ownership.earlier_files(folder)]
                if any(is_within(file, path) for file in inside for path in earlier):
                    raise InputError(
                        f"{what} is the model in --out, or a part of its run. Name another --out."
                    )

    @contextmanager
    def locked(self, *, overwrite: bool) -> Iterator[dict[str, Any] | None]:
        """Hold the folder, and give the record of the run to resume, if there is one."""
        with locked_folder(self.path):
            if overwrite:
                self._refuse_files_in_the_way(ownership.RESERVED)
            else:
                self._refuse_foreign()
            yield None if overwrite else read_record(self.path)

    def content(self) -> list[str]:
        return sorted({file.name for file in self.path.iterdir()} - _NOT_CONTENT)

    def _refuse_foreign(self) -> None:
        if not (content := self.content()) or read_record(self.path):
            return
        if holds_a_run(self.path):
            raise InputError(
                f"{self.path / RECORD} is damaged or missing, so its run cannot be resumed. "
                "Nothing has been changed.\nPut that file back from a copy, or train on from the "
                f"saved weights: --model {self.path} with another --out."
            )
        raise InputError(
            f"{self.path} holds something else: {listing(content, 4)}.\n"
            "Name another --out, or add --overwrite to write the model beside those files, "
            "in place of any model there."
        )

    def _refuse_files_in_the_way(self, names: Iterable[str]) -> None:
        earlier = ownership.earlier_files(self.path)
        present = (name for name in dict.fromkeys(names) if os.path.lexists(self.path / name))
        if found := [name for name in present if self.path / name not in earlier]:
            raise InputError(
                f"{self.path} holds files that are not an earlier run's or model's, under names "
                f"that the new model needs: {listing(found)}.\n"
                "Move them, or name another --out. Nothing has been changed."
            )

    def clear(self, new_files: Collection[str] = ()) -> None:
        """Remove an earlier run, cross-validation or model, and nothing else.

        `new_files` are what this model will write beyond the usual.
        """
        dense = [name.partition("/")[0] for name in new_files if "_Dense/" in name]
        weights = (f"{place}/{DENSE_WEIGHTS[0]}" for place in dense)
        self._refuse_files_in_the_way([*ownership.RESERVED, *new_files, *weights])
        self._remove_earlier(self._earlier_folds(cross_validating=False))

    def clear_for_folds(self) -> None:
        self._refuse_files_in_the_way([FOLDS, OUT_OF_FOLD])
        folds = self._earlier_folds(cross_validating=True)
        for fold in folds:
            RunFolder(fold)._refuse_files_in_the_way([*ownership.RESERVED, OUT_OF_FOLD])
        self._remove_earlier(folds)

    def _earlier_folds(self, *, cross_validating: bool) -> list[Path]:
        """Without folds.json they are the user's own runs, and go only if they are in the way."""
        if cross_validating or ownership.holds_folds(self.path):
            return ownership.fold_folders(self.path)
        return []

    def _remove_earlier(self, folds: list[Path]) -> None:
        """A card is the earlier run's only while it is as that run wrote it."""
        with ExitStack() as stack:
            for fold in folds:
                stack.enter_context(locked_folder(fold))
            for fold in folds:
                RunFolder(fold)._remove_earlier([])
        written = self._earlier_cards()
        cards = [self.path / name for name in CARDS if any(self._says(name, c) for c in written)]
        with writing_to(self.path):
            for path in (*ownership.earlier_files(self.path), *cards):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        inner = (self.path / ADAPTER_FOLDER, (self.path / SENTENCE_FILES[-1]).parent)
        for emptied in (*inner, *self.path.glob("[0-9]*_Dense"), *folds):
            with suppress(OSError):
                emptied.rmdir()

    def _earlier_cards(self) -> list[str]:
        """As an earlier run here wrote it. Earlier releases did not escape the user's texts."""
        with suppress(InputError):
            if (record := read_record(self.path)) and record["finished"]:
                recipe = {
                    k: tuple(v) if isinstance(v, list) else v for k, v in record["recipe"].items()
                }
                record, task = record | {"recipe": recipe}, task_of_kind(record["kind"])
                return [model_card(record, task), model_card(record, task, shown=str)]
        return []

    def _says(self, name: str, text: str) -> bool:
        path = self.path / name
        return path.is_file() and path.read_text(encoding="utf-8", errors="replace") == text

    def write_record(self, record: dict[str, Any]) -> None:
        record = {"made_by": "snugfit", "format_version": RECORD_VERSION} | record
        with writing_to(self.path):
            if self.checkpoints.latest():
                write_json(self.path / CHECKPOINT_FOLDER / RECORD, record)
            write_json(self.path / RECORD, record)

    def write_card(self, card: str) -> bool:
        """Under the first name that is free. Says whether there was one."""
        for name in CARDS:
            if not os.path.lexists(self.path / name) or self._says(name, card):
                with writing_to(self.path), replacing(self.path / name) as draft:
                    draft.write_text(card, encoding="utf-8")
                return True
        return False

    def write_report(self, page: str) -> bool:
        """Says whether its name was free."""
        path = self.path / REPORT
        if os.path.lexists(path) and not ownership.is_report(path):
            return False
        with writing_to(self.path), replacing(path) as draft:
            draft.write_text(page, encoding="utf-8")
        return True

    def logged(self) -> Iterator[dict[str, Any]]:
        """A power cut can leave lines of zeros, which are passed over."""
        with self._log.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    if isinstance(entry := json.loads(line), dict) and "step" in entry:
                        yield entry

    def rewind_log(self, size: int) -> bool:
        """Drop the lines of steps that will be done again. Says whether all the rest were there."""
        with writing_to(self.path):
            self._log.touch()
            whole = 0
            with self._log.open("rb") as lines:
                for line in lines:
                    if whole + len(line) > size or not line.endswith(b"\n"):
                        break
                    whole += len(line)
            os.truncate(self._log, whole)
        return whole == size

    def log(self, line: dict[str, Any]) -> None:
        with writing_to(self.path), self._log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(line) + "\n")

    def flushed_log_bytes(self) -> int:
        with writing_to(self.path):
            flush(self._log)
            return self._log.stat().st_size
