"""Tokenized rows on disk. RAM holds only a few numbers a row."""

import hashlib
import itertools
import json
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from snugfit.data import limits
from snugfit.data.account import Account
from snugfit.data.reader import Reader
from snugfit.data.tokenizing import Encoder
from snugfit.disk import cache_folder, flush, writing_to
from snugfit.options import ReadOptions

# Raise it when the layout, or what a reader makes of a file, changes. Stores are then rebuilt.
FORMAT_VERSION = 1
_UNUSED_SECONDS = 30 * 86400
_COLUMNS = {"lengths": "i", "labels": "i", "held_out": "b"}

OnProgress = Callable[[int, float | None], None]


class Store:
    def __init__(self, folder: Path, *, reused: bool) -> None:
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self.reused = reused
        self.label_places: dict[str, str] = about["label_places"]
        """Where each label is first seen. `labels` numbers them in this order."""
        self.account = Account(**about["account"])
        self.cut: int = about["cut"]
        self.digest: str = about["digest"]
        self.lengths, self.labels, self.held_out = (
            np.fromfile(folder / name, dtype=kind) for name, kind in _COLUMNS.items()
        )
        self._starts = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])
        # Read, not mapped: mapped pages would count against the budget.
        self._ids = (folder / "ids").open("rb", buffering=0)

    def __len__(self) -> int:
        return len(self.lengths)

    def ids(self, start: int, stop: int) -> np.ndarray:
        """The ids of a range of rows, end to end."""
        self._ids.seek(4 * int(self._starts[start]))
        size = 4 * int(self._starts[stop] - self._starts[start])
        return np.frombuffer(self._ids.read(size), dtype=np.int32)

    def distinct_ids(self, rows: np.ndarray) -> np.ndarray:
        wanted = np.zeros(len(self), dtype=bool)
        wanted[rows] = True
        distinct = np.empty(0, dtype=np.int32)
        stride = max(1, 2**20 // int(self.lengths.max()))
        for start in range(0, len(self), stride):
            stop = min(start + stride, len(self))
            ids = self.ids(start, stop)[np.repeat(wanted[start:stop], self.lengths[start:stop])]
            distinct = np.union1d(distinct, np.flatnonzero(np.bincount(ids)))
        return distinct

    def close(self) -> None:
        self._ids.close()


@contextmanager
def open_store(reader: Reader, encoder: Encoder, on_progress: OnProgress) -> Iterator[Store]:
    """Reuse the store of the same files, tokenizer and options, or build it."""
    stores = cache_folder() / "stores"
    kept = stores / _key(reader, encoder) if reader.paths else None
    draft = None
    try:
        with writing_to(stores):
            stores.mkdir(exist_ok=True)
            if not (kept and kept.exists()):
                _prune(stores)
                draft = Path(tempfile.mkdtemp(dir=stores, prefix="draft-"))
                _build(draft, reader, encoder, on_progress)
                if kept:
                    # Another process may have built the same store meanwhile.
                    with suppress(OSError):
                        draft.rename(kept)
            folder = kept if kept and kept.exists() else draft
            assert folder is not None
            os.utime(folder)
        store = Store(folder, reused=draft is None)
        try:
            yield store
        finally:
            store.close()
    finally:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)


def _key(reader: Reader, encoder: Encoder) -> str:
    options = reader.options.given(ReadOptions)
    if not reader.options.max_rows:
        options.pop("seed", None)
    options.pop("max_length", None)
    key = hashlib.sha256(
        repr((FORMAT_VERSION, options, reader.valid_column, encoder.identity())).encode()
    )
    for path in reader.paths or []:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            key.update(os.fsencode(file.resolve()))
            # A file that cannot be read is the reader's to explain.
            with suppress(OSError), file.open("rb") as content:
                key.update(hashlib.file_digest(content, "sha256").digest())
    return key.hexdigest()[:32]


def _build(folder: Path, reader: Reader, encoder: Encoder, on_progress: OnProgress) -> None:
    numbers: dict[str | None, int] = {}
    places: dict[str | None, str] = {}
    digests = {name: hashlib.sha256() for name in ("ids", *_COLUMNS)}
    done = cut = 0
    for rows, encoded in encoder.stream(reader):
        for row in rows:
            if row.label not in numbers:
                numbers[row.label] = len(numbers)
                places[row.label] = reader.place(row.source, row.number)
        limits.check_labels(len(numbers), reader.name)
        columns = {
            "ids": itertools.chain.from_iterable(encoded.ids),
            "lengths": map(len, encoded.ids),
            "labels": (numbers[row.label] for row in rows),
            "held_out": (row.held_out for row in rows),
        }
        for name, values in columns.items():
            content = array(_COLUMNS.get(name, "i"), list(values)).tobytes()
            digests[name].update(content)
            with (folder / name).open("ab") as file:
                file.write(content)
        cut += sum(length > encoder.max_length for length in encoded.uncut)
        done += len(rows)
        on_progress(done, reader.fraction())
    whole = repr(([digest.hexdigest() for digest in digests.values()], list(places)))
    about = {
        "label_places": places,
        "account": asdict(reader.account),
        "cut": cut,
        "digest": hashlib.sha256(whole.encode()).hexdigest(),
    }
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")
    for file_path in folder.iterdir():
        flush(file_path)


def _prune(stores: Path) -> None:
    for folder in stores.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)
