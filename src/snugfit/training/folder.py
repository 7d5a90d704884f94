"""A run's folder: who may write to it, its record and its log."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from snugfit.disk import flush, replacing, write_json, writing_to
from snugfit.errors import InputError, listing
from snugfit.models.network import ADAPTER_FOLDER, EMBEDDINGS_FOLDER
from snugfit.results import REPORT
from snugfit.training.checkpoints import Checkpoints

# Version 1 is version 2 without the keys that only other tasks than classifying need.
FORMAT_VERSION = 2
_LOCK = ".snugfit.lock"
_NOT_CONTENT = {_LOCK, ".run.json.draft", ".DS_Store", ".ipynb_checkpoints", "Thumbs.db"}
# What another model leaves that transformers would take for part of this one.
_MODEL_FILES = (
    *("model*.safetensors*", "pytorch_model*.bin*", "adapter_config.json", "adapter_model.*"),
    *("config.json", "generation_config.json", "chat_template.jinja", "added_tokens.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json"),
    *(f"{ADAPTER_FOLDER}/adapter_config.json", f"{ADAPTER_FOLDER}/adapter_model.safetensors"),
    *("vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocabulary.json", "spm.model", "pooled.sqlite"),
)


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, if it is one of ours."""
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(record, dict) or record.get("made_by") != "snugfit":
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer snugfit. Upgrade snugfit to open it.")
    return {"kind": "classify"} | record


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path)
        self._log = path / "metrics.jsonl"

    @contextmanager
    def locked(self, *, overwrite: bool) -> Iterator[dict[str, Any] | None]:
        """Hold the folder, and give the record of the run to resume, if there is one."""
        existed = self.path.exists()
        if self.path.is_file():
            raise InputError(f"--out {self.path} is a file. Name a folder.")
        if existed and not overwrite:
            self._refuse_foreign()
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or name another --out."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write to --out {self.path}: {error.strerror}.") from error
        try:
            yield None if overwrite else read_record(self.path)
        finally:
            unused = not existed and not self._content()
            lock.release()
            if unused:
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def _content(self) -> list[str]:
        return sorted({file.name for file in self.path.iterdir()} - _NOT_CONTENT)

    def _refuse_foreign(self) -> None:
        if (content := self._content()) and not read_record(self.path):
            raise InputError(
                f"{self.path} holds something else: {listing(content, 4)}.\n"
                "Name another --out, or add --overwrite to write the model beside those files, "
                "in place of any model there."
            )

    def clear(self) -> None:
        """Remove an earlier run or model, and nothing else."""
        with writing_to(self.path):
            # First, so that a kill cannot leave a finished run's record without its model.
            (self.path / "run.json").unlink(missing_ok=True)
            self.checkpoints.remove()
            for pattern in (*_MODEL_FILES, self._log.name, REPORT):
                for file in self.path.glob(pattern):
                    file.unlink()
            shutil.rmtree(self.path / EMBEDDINGS_FOLDER, ignore_errors=True)
            with suppress(OSError):
                (self.path / ADAPTER_FOLDER).rmdir()

    def write_record(self, record: dict[str, Any]) -> None:
        with writing_to(self.path):
            head = {"made_by": "snugfit", "format_version": FORMAT_VERSION}
            write_json(self.path / "run.json", head | record)

    def write_card(self, card: str) -> None:
        path = self.path / "README.md"
        with writing_to(self.path):
            # A README without a card's front matter is the user's own.
            if path.exists() and not path.read_bytes().startswith(b"---"):
                path = self.path / "MODEL_CARD.md"
            with replacing(path) as draft:
                draft.write_text(card, encoding="utf-8")

    def write_report(self, page: str) -> None:
        with writing_to(self.path), replacing(self.path / REPORT) as draft:
            draft.write_text(page, encoding="utf-8")

    def logged(self) -> Iterator[dict[str, Any]]:
        with self._log.open(encoding="utf-8") as lines:
            yield from map(json.loads, lines)

    def rewind_log(self, size: int) -> None:
        """Drop the lines of steps that will be done again."""
        with writing_to(self.path):
            self._log.touch()
            os.truncate(self._log, min(size, self._log.stat().st_size))

    def log(self, line: dict[str, Any]) -> None:
        with writing_to(self.path), self._log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(line) + "\n")

    def flushed_log_bytes(self) -> int:
        with writing_to(self.path):
            flush(self._log)
            return self._log.stat().st_size
