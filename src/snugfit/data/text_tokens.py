"""The tokens of a corpus or of its queries, on disk. Unlike a `Store`, it takes no RAM for each."""

import itertools
import json
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from snugfit.data.batch import Batch, eval_batches
from snugfit.data.encoders.matches import SideEncoder
from snugfit.data.row import Row
from snugfit.data.sources import digest_of_files
from snugfit.data.store import FORMAT_VERSION, OnProgress
from snugfit.system.disk import build_once, flush, stores_folder

_TEXTS_AT_ONCE = 2**14


class TextTokens:
    """The texts are numbered from 0, in the order in which they were given."""

    def __init__(
        self,
        texts: Iterable[str],
        key: str,
        encoder: SideEncoder,
        on_progress: OnProgress = lambda done, fraction: None,
    ) -> None:
        """`key` must differ for other texts, since later jobs reuse the tokens."""
        name = digest_of_files([], repr(("tokens", FORMAT_VERSION, key, encoder.identity())))
        folder = stores_folder() / name
        build_once(folder, lambda draft: _build(draft, texts, encoder, on_progress))
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self._size: int = about["texts"]
        self.tokens: int = about["tokens"]
        self.longest: int = about["longest"]
        self.cut: int = about["cut"]
        """How many texts were longer than the model reads."""
        self._prompt_length = np.array([encoder.prompt_length])
        self._ids, self._starts = ((folder / name).open("rb") for name in ("ids", "starts"))
        for file in (self._ids, self._starts):
            weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self._size

    def ids(self, number: int) -> np.ndarray:
        return self._ids_between(self._bounds(number, 1))[0]

    def in_order(self, most_rows: int) -> Iterator[Batch]:
        for first in range(0, self._size, _TEXTS_AT_ONCE):
            lengths = np.diff(bounds := self._bounds(first, _TEXTS_AT_ONCE))
            for rows in eval_batches(lengths, np.zeros_like(lengths), most_rows):
                ids = self._ids_between(bounds[rows.start : rows.stop + 1])
                prompts = [self._prompt_length] * len(ids)
                extras = {"lengths": list(lengths[rows, None]), "prompt_lengths": prompts}
                yield Batch(ids, extras=extras)

    def _bounds(self, first: int, count: int) -> np.ndarray:
        """Where each of these texts starts, and where the last one ends."""
        self._starts.seek(8 * int(first))
        return np.frombuffer(self._starts.read(8 * (count + 1)), dtype=np.int64)

    def _ids_between(self, bounds: np.ndarray) -> list[np.ndarray]:
        self._ids.seek(4 * int(bounds[0]))
        ids = np.frombuffer(self._ids.read(4 * int(bounds[-1] - bounds[0])), dtype=np.int32)
        return [ids[start:end] for start, end in itertools.pairwise((bounds - bounds[0]).tolist())]


def _build(
    folder: Path, texts: Iterable[str], encoder: SideEncoder, on_progress: OnProgress
) -> None:
    about = dict.fromkeys(("texts", "tokens", "longest", "cut"), 0)
    with (folder / "ids").open("wb") as ids, (folder / "starts").open("wb") as starts:
        starts.write(bytes(8))
        for _, examples in encoder.stream(Row(0, n, text) for n, text in enumerate(texts)):
            lengths = np.array([len(example.ids) for example in examples], dtype=np.int64)
            ids.write(array("i", [token for example in examples for token in example.ids]))
            starts.write((about["tokens"] + lengths.cumsum()).tobytes())
            about["texts"] += len(examples)
            about["tokens"] += int(lengths.sum())
            about["longest"] = max(about["longest"], int(lengths.max()))
            about["cut"] += sum(example.full_length > len(example.ids) for example in examples)
            on_progress(about["texts"], None)
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")
    for path in folder.iterdir():
        flush(path)
