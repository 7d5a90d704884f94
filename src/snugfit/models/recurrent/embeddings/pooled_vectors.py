"""Pooled embeddings: the min, max or mean of each word's vectors so far in the epoch."""

import itertools
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snugfit.models.recurrent.embeddings.embedding import Sentences
from snugfit.models.recurrent.embeddings.key_value_file import KeyValueFile
from snugfit.records.run_files import POOLED_VECTORS
from snugfit.system.disk import new_draft, writing_to

_COMBINE = {"min": np.minimum, "max": np.maximum, "mean": np.add}


class PooledVectors:
    """A word's entry is [1 + width] floats: its count, then the min, max or sum of its vectors."""

    def __init__(self, mode: str, capitalised: bool, saved: Path | None, *, trains: bool) -> None:
        self._mode, self._capitalised = mode, capitalised
        if saved and not trains:
            self.table = KeyValueFile(saved, read_only=True)
            return
        scratch = new_draft()
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        if saved:
            with writing_to(scratch.parent):
                shutil.copyfile(saved, scratch / POOLED_VECTORS)
        self.table = KeyValueFile(scratch / POOLED_VECTORS)
        # With WAL, a checkpoint can copy the committed entries in the middle of a step.
        self.table.execute("PRAGMA journal_mode = WAL")
        self.table.execute("PRAGMA synchronous = OFF")

    def _find(self, sentences: Sentences) -> Iterator[tuple[bytes, list[int], np.ndarray | None]]:
        """For each distinct pooled word: its key, its positions, and its entry if it has one."""
        positions_of: dict[str, list[int]] = {}
        for position, word in enumerate(itertools.chain(*sentences)):
            if word[:1].isupper() or not self._capitalised:
                positions_of.setdefault(word, []).append(position)
        for word, positions in positions_of.items():
            found = self.table.get(key := word.encode(errors="surrogatepass"))
            yield key, positions, np.frombuffer(found, "<f4") if found else None

    def _merge(self, entry: np.ndarray | None, vectors: np.ndarray) -> np.ndarray:
        combine, merged = _COMBINE[self._mode], np.empty(1 + vectors.shape[1], "<f4")
        merged[0], merged[1:] = len(vectors), combine.reduce(vectors)
        if entry is not None:
            merged[0] += entry[0]
            combine(merged[1:], entry[1:], out=merged[1:])
        return merged

    def update(self, sentences: Sentences, vectors: np.ndarray) -> None:
        self.table.put(
            (key, self._merge(entry, vectors[positions]).tobytes())
            for key, positions, entry in self._find(sentences)
        )

    def read(
        self, sentences: Sentences, vectors: np.ndarray, out: np.ndarray, *, in_table: bool
    ) -> None:
        """Sentences not yet `in_table` are pooled with it one by one. The table is not changed."""
        out[:], start = vectors, 0
        for group in [sentences] if in_table else ([sentence] for sentence in sentences):
            for _, positions, entry in self._find(group):
                rows = start + np.array(positions)
                if entry is None or not in_table:
                    entry = self._merge(entry, vectors[rows])
                out[rows] = entry[1:] / entry[0] if self._mode == "mean" else entry[1:]
            start += sum(map(len, group))
