"""The on-disk cache of tokenized rows. RAM holds only a few numbers per row."""

import functools
import hashlib
import itertools
import json
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.config.options import TASK_OPTIONS, ReadOptions
from snugfit.data import limits
from snugfit.data.account import Account
from snugfit.data.encoders.coverage import Coverage
from snugfit.data.encoders.encoder import Encoder, Example
from snugfit.data.groups import content_key, input_key, key_of
from snugfit.data.reader import Reader
from snugfit.data.row import Row
from snugfit.data.schema import Target
from snugfit.data.sources import digest_of_files
from snugfit.system.disk import build_once, flush, new_draft, stores_folder, writing_to

# Increase this when the layout or the parsing of any format changes, to rebuild cached stores.
FORMAT_VERSION = 12
_COLUMNS = {"lengths": "i", "labels": "i", "held_out": "b"}
# These are file names, so they cannot change. "letters" holds `Example.characters`.
_OPTIONAL = {"extras": "extra_lengths", "letters": "letter_lengths", "fields": "field_lengths"}
_DTYPES = (
    _COLUMNS
    | dict.fromkeys(("ids", "letters", "fields", *_OPTIONAL.values()), "i")
    | {"extras": "f"}
)
_EXCERPT_CHARACTERS = 400

OnProgress = Callable[[int, float | None], None]


class _Ragged:
    """A file of variable-length rows. Not memory-mapped: mapped pages count against the budget."""

    def __init__(self, path: Path, lengths: np.ndarray) -> None:
        self._starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        self._dtype = _DTYPES[path.name]
        self.file = path.open("rb", buffering=0)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, concatenated."""
        self.file.seek(4 * int(self._starts[start]))
        size = 4 * int(self._starts[stop] - self._starts[start])
        return np.frombuffer(self.file.read(size), dtype=self._dtype)


class Store:
    def __init__(self, folder: Path, *, reused: bool) -> None:
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self.reused, self._folder = reused, folder
        self.label_places: dict[str, str] = about["label_places"]
        """The location where each label first occurs. Label ids in `labels` follow this order."""
        self.account = Account(**about["account"])
        self.read: int = about["read"]
        """How many input rows were used. A language model joins and splits them into other rows."""
        self.cut: int = about["cut"]
        self.several_labels: bool = about["several_labels"]
        self.weighted: bool = about["weighted"]
        self.mostly_lost: str | None = about["mostly_lost"]
        """A message, if the tokenizer loses too much of the rows to train on them."""
        self.digest: str = about["digest"]
        self.lengths, self.labels, self.held_out = (
            np.fromfile(folder / name, dtype=dtype) for name, dtype in _COLUMNS.items()
        )
        self.ids = _Ragged(folder / "ids", self.lengths)
        self.field_ranges: dict[str, list[int]] = about["field_ranges"]
        """For each of the `Example.fields`, the lowest and highest of the rows' first values."""
        self._extras, self.characters, self._fields = (
            _Ragged(folder / name, np.fromfile(folder / lengths, dtype="i"))
            if (folder / name).exists()
            else None
            for name, lengths in _OPTIONAL.items()
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def extras(self, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A row's token type ids, its positions, its targets and its weight."""
        type_ids = positions = targets = np.empty(0, dtype=np.int64)
        if self._extras and len(found := self._extras(row, row + 1)):
            type_ids, positions, targets = np.split(found[2:], found[:2].astype(np.int64).cumsum())
        weight: np.ndarray = np.ones(1, dtype=np.float32)
        # With --weight, every row has one. A chat need not, and has no stored targets.
        if self.weighted and len(targets):
            targets, weight = targets[:-1], targets[-1:]
        if self.labels[row] >= 0:
            targets = self.labels[row : row + 1]
        return type_ids.astype(np.int64), positions.astype(np.int64), targets, weight

    def fields(self, row: int) -> dict[str, np.ndarray]:
        """A row's `Example.fields`."""
        if not self._fields:
            return {}
        lengths, values = np.split(self._fields(row, row + 1), [len(self.field_ranges)])
        return dict(zip(self.field_ranges, np.split(values, lengths.cumsum()), strict=False))

    def field_sizes(self) -> np.ndarray:
        """How many numbers each row's fields hold."""
        if not self._fields:
            return np.zeros_like(self.lengths)
        return np.fromfile(self._folder / "field_lengths", dtype="i") - len(self.field_ranges)

    def row_indices(self) -> np.ndarray:
        """Each row's `Row.index`."""
        return np.fromfile(self._folder / "row_indices", dtype=np.int64)

    def mix_sources(self) -> np.ndarray:
        """Each row's `Row.mix_source`."""
        return np.fromfile(self._folder / "mix_sources", dtype="i")

    def groups(self) -> np.ndarray:
        """[rows, 2]: a key for each row's input, and one for its `--group` value, or 0 for none.

        Rows that share a key in either column must stay on one side of a split.
        """
        return np.fromfile(self._folder / "groups", dtype=np.int64).reshape(-1, 2)

    def content_keys(self) -> np.ndarray:
        """The `content_key` of the input row that each row came from."""
        return np.fromfile(self._folder / "content_keys", dtype=np.int64)

    def text_keys(self) -> np.ndarray:
        """[rows, 3]: the `keys_of` each row's anchor, its positive, and its anchor as a document.

        Only an embedding model's rows have them. A text without a positive is its own.
        """
        return np.fromfile(self._folder / "text_keys", dtype=np.int64).reshape(-1, 3)

    def excerpts(self, rows: Iterable[int]) -> dict[int, str]:
        """The start of each row's text, for the report. A tagged row's words are tab-separated."""
        wanted = set(rows)
        with (self._folder / "excerpts").open("rb") as lines:
            numbered = zip(range(max(wanted, default=-1) + 1), lines, strict=False)
            return {row: line[:-1].decode() for row, line in numbered if row in wanted}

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
        for rows in filter(None, (self.ids, self._extras, self.characters, self._fields)):
            rows.file.close()


@contextmanager
def open_store(reader: Reader, encoder: Encoder, on_progress: OnProgress) -> Iterator[Store]:
    """Reuse the store of the same files, tokenizer and options, or build it."""
    build = functools.partial(_build, reader=reader, encoder=encoder, on_progress=on_progress)
    with ExitStack() as stack:
        if reader.paths:
            folder = stores_folder() / _key(reader, encoder)
            if reader.resuming and not folder.exists():
                # A new run must not reuse rows that it would have refused.
                folder = folder.with_name(digest_of_files([], f"resumed {folder.name}"))
            reused = not build_once(folder, build)
        else:
            folder, reused = new_draft(), False
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            with writing_to(folder.parent):
                build(folder)
        reader.close()
        # Free the tokenizer: this generator's locals live as long as the store is open.
        del encoder, build
        yield stack.enter_context(closing(Store(folder, reused=reused)))


def _key(reader: Reader, encoder: Encoder) -> str:
    options = reader.options.given(ReadOptions)
    if not reader.options.max_rows:
        options.pop("seed", None)
    for name in ("max_length", *TASK_OPTIONS):
        # Where these change the tokens, they are part of the encoder's identity.
        options.pop(name, None)
    options |= {texts.name: texts.digest for texts in reader.collections}
    columns = (reader.valid_column, reader.group, reader.weight, reader.trained_on)
    mix = (reader.mix_sources, reader.options.max_rows and reader.shares)
    reading = (options, reader.schema, columns, mix, reader.one_label, reader.teacher_labels)
    return digest_of_files(reader.paths or [], repr((FORMAT_VERSION, reading, encoder.identity())))


def _extras(example: Example, label_ids: dict[str, int]) -> list[float]:
    """Pack a row's type ids, positions, targets and weight as float32. One label is kept apart."""
    row = example.row
    targets = [label_ids[name] for name in row.tags or row.labels or ()]
    values: Iterable[float] = targets if row.value is None else [row.value]
    weight = [] if row.weight is None else [row.weight]
    parts = [*example.type_ids, *example.positions, *values, *weight]
    return [len(example.type_ids), len(example.positions), *parts] if parts else []


def _fields(example: Example) -> Sequence[int]:
    """Each field's length, and then their values. A list would take ten times the memory."""
    fields = example.fields.values()
    return array("i", itertools.chain(map(len, fields), *fields)) if fields else ()


def _groups(examples: list[Example], encoder: Encoder, target: Target) -> Iterator[int]:
    row, keys = None, (0, 0)
    for example in examples:
        if example.row is not row:
            row = example.row
            keys = 0 if encoder.joins_rows else input_key(row, target), key_of([row.group])
        yield from keys


def _content_keys(examples: list[Example]) -> Iterator[int]:
    row, key = None, 0
    for example in examples:
        # A long row gives many examples.
        if example.row is not row:
            row, key = example.row, content_key(example.row)
        yield key


def _excerpt(row: Row) -> str:
    if row.tags and row.words:
        text = "\t".join(word.replace("\t", " ") for word in row.words[:_EXCERPT_CHARACTERS])
    elif row.pair is not None:
        text = f"{row.text[: _EXCERPT_CHARACTERS // 2]} | {row.pair[:_EXCERPT_CHARACTERS]}"
    else:
        text = row.text
    cut = "…" if len(text) > _EXCERPT_CHARACTERS else ""
    return text[:_EXCERPT_CHARACTERS].replace("\n", " ") + cut + "\n"


def _build(folder: Path, reader: Reader, encoder: Encoder, on_progress: OnProgress) -> None:
    label_ids: dict[str, int] = {}
    locations: dict[str, str] = {}
    digests = {name: hashlib.sha256() for name in _DTYPES}
    counts = {"read": 0, "cut": 0, "several_labels": False, "weighted": False}
    ranges: dict[str, list[int]] = {}
    coverage = Coverage(encoder.tokenizer, reader.place)
    for rows, encoded in encoder.stream(coverage.sampling(reader)):
        examples = reader.account_for(encoded)
        for row in rows:
            for name in row.names:
                if name not in label_ids:
                    label_ids[name] = len(label_ids)
                    locations[name] = reader.place(row.source, row.number)
        limits.check_labels(len(label_ids), reader.name)
        extras = [_extras(example, label_ids) for example in examples]
        fields = list(map(_fields, examples))
        for name in examples[0].fields if examples else ():
            firsts = [*ranges.get(name, ()), *(n for e in examples for n in e.fields[name][:1])]
            ranges[name] = [min(firsts), max(firsts)] if firsts else []
        columns: dict[str, Iterable[Any]] = {
            "ids": itertools.chain.from_iterable(example.ids for example in examples),
            "lengths": (len(example.ids) for example in examples),
            "labels": (label_ids.get(example.row.label or "", -1) for example in examples),
            "held_out": (example.row.held_out for example in examples),
            "extras": itertools.chain.from_iterable(extras),
            "extra_lengths": map(len, extras),
            "letters": itertools.chain.from_iterable(example.characters for example in examples),
            "letter_lengths": (len(example.characters) for example in examples),
            "fields": itertools.chain.from_iterable(fields),
            "field_lengths": map(len, fields),
        }
        for name, values in columns.items():
            # Going through a list is quicker, but a field may hold a huge text.
            content = array(_DTYPES[name], values if name == "fields" else list(values)).tobytes()
            digests[name].update(content)
            with (folder / name).open("ab") as file:
                file.write(content)
        with (folder / "excerpts").open("ab") as file:
            lines = "".join([_excerpt(example.row) for example in examples])
            file.write(lines.encode(errors="replace"))
        with (folder / "row_indices").open("ab") as file:
            file.write(array("q", [example.row.index for example in examples]).tobytes())
        with (folder / "mix_sources").open("ab") as file:
            file.write(array("i", [example.row.mix_source for example in examples]).tobytes())
        with (folder / "groups").open("ab") as file:
            file.write(array("q", _groups(examples, encoder, reader.schema.target)).tobytes())
        with (folder / "content_keys").open("ab") as file:
            file.write(array("q", _content_keys(examples)).tobytes())
        with (folder / "text_keys").open("ab") as file:
            file.write(array("q", [key for e in examples for key in e.text_keys]).tobytes())
        counts["read"] += len(rows) - (len(encoded) - len(examples))
        counts["cut"] += sum(example.full_length > len(example.ids) for example in examples)
        counts["several_labels"] |= any(row.labels is not None for row in rows)
        counts["weighted"] |= any(row.weight is not None for row in rows)
        on_progress(counts["read"], reader.fraction())
    if not counts["read"]:
        reader.account.check(reader.name, 1.0)
    reader.account.remarks += coverage.warnings()
    # Resuming compares this digest, so it must be computed the same way in every release.
    hashed = ["ids", *_COLUMNS]
    for name, lengths in _OPTIONAL.items():
        if (folder / name).stat().st_size:
            hashed += [lengths, name]
        else:
            (folder / name).unlink()
            (folder / lengths).unlink()
    summary = repr(([digests[name].hexdigest() for name in hashed], list(locations)))
    about = counts | {
        "label_places": locations,
        "field_ranges": ranges,
        "mostly_lost": coverage.refusal(),
        "account": asdict(reader.account),
        "digest": hashlib.sha256(summary.encode()).hexdigest(),
    }
    (folder / "about.json").write_text(json.dumps(about), encoding="utf-8")
    for file_path in folder.iterdir():
        flush(file_path)
