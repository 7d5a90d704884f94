"""The untrained model's outputs, for a loss that compares with them.

They are computed before step 1 and stored beside the checkpoints, so no second model is ever held.
"""

import time
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from snugfit.data.splits import Split
from snugfit.errors import DivergedError, InputError
from snugfit.records.events import Reading
from snugfit.system.disk import replacing, writing_to
from snugfit.training.learner import Learner

FORMAT_VERSION = 1
_ROWS_AT_ONCE = 128
_SECONDS_BETWEEN_SAVES = 60


class ReferenceOutputs:
    def __init__(self, learner: Learner, path: Path | None) -> None:
        """Without a `path`, nothing is stored."""
        job = learner.job
        self._learner, self._path, self._done = learner, path, 0
        order = job.train.order(job.recipe.batch_size, job.recipe.seed)
        # A short run never draws some of the rows.
        self._splits = [(job.train, order.used(job.steps))]
        self._splits += [(job.valid, np.arange(len(job.valid)))] if job.valid else []

    def compute(self, *, is_trained: bool) -> Generator[Reading, None, None]:
        """Fill in each split's `computed["reference"]`. It may be stopped at any yield."""
        self._load()
        parts, saved_at = list(self._parts()), time.monotonic()
        if is_trained and self._done < len(parts):
            raise InputError(
                f"Cannot resume: {self._path} is damaged or missing, and the weights have changed "
                "since it was computed. Copy the folder again, or start afresh with --overwrite."
            )
        rows_done = sum(len(rows) for _, rows in parts[: self._done])
        rows_in_all = sum(len(rows) for _, rows in parts)
        try:
            for split, rows in parts[self._done :]:
                try:
                    split.computed["reference"][rows] = self._learner.predict(split.batch(rows))
                except FloatingPointError:
                    raise DivergedError("reference's output", 1) from None
                self._done, rows_done = self._done + 1, rows_done + len(rows)
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved_at = time.monotonic()
                yield Reading(rows_done, rows_done / rows_in_all)
        finally:
            if not is_trained:
                self._save()

    def _parts(self) -> Iterator[tuple[Split, np.ndarray]]:
        for split, rows in self._splits:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                yield split, rows[start : start + _ROWS_AT_ONCE]

    def _load(self) -> None:
        """Rank 0 reads the file, and tells the others."""
        group, found = self._learner.group, None
        try:
            if self._path and group.is_main:
                with np.load(self._path) as file:
                    found = dict(file) if file["format_version"] == FORMAT_VERSION else None
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            pass
        if found := group.all_gather(found)[0]:
            self._done = int(found["parts_done"])
            for name, (split, _) in zip(("train", "valid"), self._splits, strict=False):
                split.computed["reference"][:] = found[name]

    def _save(self) -> None:
        if not (self._path and self._learner.group.is_main):
            return
        outputs = (split.computed["reference"] for split, _ in self._splits)
        arrays = dict(zip(("train", "valid"), outputs, strict=False))
        with writing_to(self._path.parent):
            self._path.parent.mkdir(exist_ok=True)
            with replacing(self._path) as draft, draft.open("wb") as file:
                np.savez(file, format_version=FORMAT_VERSION, parts_done=self._done, **arrays)
