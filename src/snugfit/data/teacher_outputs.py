"""A teacher's outputs for every row of a file. They stay on disk, and a batch reads its own."""

import hashlib
import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snugfit.data.row import Row
from snugfit.system.disk import build_once, require_space, stores_folder, writing_to

FORMAT_VERSION = 1
"""Part of the folder's name. Raise it when the layout or the meaning of the numbers changes."""
# The file starts with the number of rows that are done. Their outputs follow, as float32.
_HEADER_BYTES = 8


class TeacherOutputs:
    def __init__(self, rows: Iterable[Row], outputs_of: Callable[[Row], int], width: int) -> None:
        """`outputs_of` counts a row's outputs: one, or one for each of its words or texts."""
        digest, starts, self.characters = hashlib.sha256(), array("q", [0]), 0
        for row in rows:
            # Only what the teacher reads, so another student or a corrected label finds the cache.
            inputs = row.text, row.pair, list(row.negatives), row.words, row.value is None
            digest.update(ascii(inputs if row.pair else inputs[:-1]).encode())
            starts.append(starts[-1] + outputs_of(row))
            self.characters += row.size
        self._digest, self._starts = digest.hexdigest(), np.asarray(starts)
        self._width, self._path = width, Path()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def most_in(self, rows: int) -> int:
        """The most outputs that so many rows have."""
        return int(np.sort(np.diff(self._starts))[-rows:].sum())

    def locate(self, teacher: str) -> None:
        """`teacher` must differ between any two teachers whose outputs could differ."""
        key = hashlib.sha256(repr((teacher, self._width, self._digest)).encode()).hexdigest()[:32]
        self._path = stores_folder() / f"teacher-{FORMAT_VERSION}-{key}/outputs"

    def _offset(self, row: int) -> int:
        return _HEADER_BYTES + 4 * self._width * int(self._starts[row])

    def rows_done(self) -> int:
        """None of them, if the file is missing or shorter than it claims."""
        try:
            with self._path.open("rb") as file:
                done = int.from_bytes(file.read(_HEADER_BYTES), "little")
                is_whole = done <= len(self) and file.seek(0, os.SEEK_END) >= self._offset(done)
            # Keep it from being cleared away as unused.
            os.utime(self._path.parent)
        except OSError:
            return 0
        return done * is_whole

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """Go on after the rows that are done. Two runs may do so at once: they write the same."""
        folder, done = self._path.parent, self.rows_done()
        build_once(folder, lambda draft: None)
        require_space({folder: self._offset(len(self)) - self._offset(done)})
        with writing_to(folder):
            self._path.touch()
            with self._path.open("r+b") as file:
                # Before the file grows again, a count that it could not back must go.
                writer = Writer(file, done, self._offset)
                writer.save()
                try:
                    yield writer
                finally:
                    writer.save()

    def read(self, rows: Iterable[int]) -> list[np.ndarray]:
        """[outputs, width] for each row."""
        found = []
        with self._path.open("rb", buffering=0) as file:
            for row in rows:
                start = file.seek(self._offset(row))
                content = file.read(self._offset(row + 1) - start)
                found.append(np.frombuffer(content, "<f4").reshape(-1, self._width))
        return found

    def stand_ins(self, rows: Iterable[int]) -> list[np.ndarray]:
        """As `read`, but all zeros. They serve to time a step before the teacher has run."""
        counts = (self._starts[row + 1] - self._starts[row] for row in rows)
        return [np.zeros((count, self._width), np.float32) for count in counts]


class Writer:
    def __init__(self, file: BinaryIO, rows_done: int, offset: Callable[[int], int]) -> None:
        self._file, self.rows_done, self._offset = file, rows_done, offset

    def add(self, outputs: np.ndarray, rows: int) -> None:
        start, stop = self._offset(self.rows_done), self._offset(self.rows_done + rows)
        assert 4 * outputs.size == stop - start, "The outputs must line up with the rows."
        self._file.seek(start)
        self._file.write(outputs.astype("<f4").tobytes())
        self.rows_done += rows

    def save(self) -> None:
        """The count is written last, so that after a kill it never covers missing outputs."""
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.seek(0)
        self._file.write(self.rows_done.to_bytes(_HEADER_BYTES, "little"))
        self._file.flush()
