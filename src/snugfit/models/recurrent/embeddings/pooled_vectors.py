"""The pooled variant's table: each word's least, largest or mean vector so far in the epoch."""

import itertools
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snugfit.disk import new_draft, writing_to
from snugfit.models.recurrent.embeddings.embedding import Sentences
from snugfit.models.recurrent.embeddings.key_value_file import KeyValueFile
from snugfit.run_files import POOLED_VECTORS

_COMBINE = {"min": np.minimum, "max": np.maximum, "mean": np.add}


class PooledVectors:
    """A word's cell holds its count, and then its vectors combined."""

    def __init__(self, how: str, capitalised: bool, saved: Path | None, *, learns: bool) -> None:
        self._how, self._capitalised = how, capitalised
        if saved and not learns:
            self.table = KeyValueFile(saved, read_only=True)
            return
        scratch = new_draft()
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        if saved:
            with writing_to(scratch.parent):
                shutil.copyfile(saved, scratch / POOLED_VECTORS)
        self.table = KeyValueFile(scratch / POOLED_VECTORS)
        # A checkpoint can then copy what is committed while a step is under way.
        self.table.do("PRAGMA journal_mode = WAL")
        self.table.do("PRAGMA synchronous = OFF")

    def _cells(self, sentences: Sentences) -> Iterator[tuple[bytes, list[int], np.ndarray | None]]:
        """Each word that is pooled: its key, where it stands, and its cell if it has one."""
        places: dict[str, list[int]] = {}
        for number, word in enumerate(itertools.chain(*sentences)):
            if word[:1].isupper() or not self._capitalised:
                places.setdefault(word, []).append(number)
        for word, own in places.items():
            found = self.table.get(key := word.encode(errors="surrogatepass"))
            yield key, own, np.frombuffer(found, "<f4") if found else None

    def _joined(self, cell: np.ndarray | None, vectors: np.ndarray) -> np.ndarray:
        combine, joined = _COMBINE[self._how], np.empty(1 + vectors.shape[1], "<f4")
        joined[0], joined[1:] = len(vectors), combine.reduce(vectors)
        if cell is not None:
            joined[0] += cell[0]
            combine(joined[1:], cell[1:], out=joined[1:])
        return joined

    def learn(self, sentences: Sentences, vectors: np.ndarray) -> None:
        self.table.put(
            (key, self._joined(cell, vectors[own]).tobytes())
            for key, own, cell in self._cells(sentences)
        )

    def read(
        self, sentences: Sentences, vectors: np.ndarray, out: np.ndarray, *, learnt: bool
    ) -> None:
        """Sentences that were not `learnt` are each pooled with the table, which stays as it is."""
        out[:], start = vectors, 0
        for group in [sentences] if learnt else ([sentence] for sentence in sentences):
            for _, places, cell in self._cells(group):
                own = start + np.array(places)
                if cell is None or not learnt:
                    cell = self._joined(cell, vectors[own])
                out[own] = cell[1:] / cell[0] if self._how == "mean" else cell[1:]
            start += sum(map(len, group))
