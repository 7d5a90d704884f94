"""`--hard-negatives`: mining them before step 1, and storing them beside the checkpoints.

A reranker's come from BM25, while the job is prepared. An embedding model mines its own once it is
loaded, so no second model is held, and one plan covers both the mining and the training.
"""

import functools
import itertools
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.config.recipe import Recipe
from snugfit.data.batch import EVAL_BATCH_TOKENS, Batch
from snugfit.data.derived import DerivedRows
from snugfit.data.encoders.encoder import Encoder
from snugfit.data.encoders.matches import MatchEncoder
from snugfit.data.negatives import NegativePool, SplitWithNegatives
from snugfit.data.reader import Reader
from snugfit.data.row import Row
from snugfit.data.schema import Target
from snugfit.data.splits import Split
from snugfit.data.store import OnProgress, open_store
from snugfit.data.text_tokens import TextTokens
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import DivergedError, InputError
from snugfit.models.sentences import SentenceSettings
from snugfit.models.spec import BaseModel
from snugfit.records.events import Listener, Notice, progress_to
from snugfit.records.run_files import MINED_NEGATIVES, MINING_VECTORS
from snugfit.system.disk import build_once, flush, replacing, stores_folder, writing_to
from snugfit.tasks.nearest import nearest, nearest_bytes
from snugfit.tasks.scoring_memory import TOKEN_BYTES
from snugfit.tasks.similarity import Similarity

FORMAT_VERSION = 1
_RERANKER_DEFAULT = 3
_TEXTS_AT_ONCE, _SECONDS_BETWEEN_SAVES = 256, 60


def recipe_for_mining(readers: list[Reader], recipe: Recipe, *, is_new: bool) -> Recipe:
    """Call it before the rows are tokenized, since mining has to read them again."""
    reader, is_reranker = readers[0], readers[0].schema.target is Target.RELEVANCE
    if is_new and is_reranker and reader.qrels and recipe.hard_negatives is None:
        # BEIR's qrels list only the relevant passages.
        lacks_negatives = all(row.value for row in reader.before_sampling())
        recipe = replace(recipe, hard_negatives=_RERANKER_DEFAULT) if lacks_negatives else recipe
    if not recipe.hard_negatives:
        reader.refuse_unused_corpus()
        return recipe
    if recipe.teacher and not is_reranker:
        raise InputError(
            "--hard-negatives does not go with --teacher for --task embed, since the student mines "
            "them after the teacher has run. Give the rows negatives, or leave one option out."
        )
    if not is_reranker and ("label" in reader.roles or "text-pair" not in reader.roles):
        kind = "pairs with scores" if "text-pair" in reader.roles else "texts with labels"
        raise InputError(f"--hard-negatives needs queries with their positives, not {kind}.")
    for each in readers:
        each.before_sampling()
    return recipe


@dataclass(frozen=True)
class Mining:
    """What a job keeps of it. `stored` is what the run's file holds, by each pool's digest."""

    pool: NegativePool
    stored: dict[str, np.ndarray]
    was_stored: bool
    """Whether this is a resumed run, whose file had the training rows' negatives."""
    search: "_Search | None"
    rows: Reader
    """Row n of the training split's store is its row n. Only a teacher may read it."""

    @property
    def summary(self) -> dict[str, Any]:
        """For run.json."""
        pool = self.pool
        counts = {"mined": int(pool.counts.sum()), "queries": len(pool.counts)}
        return counts | {"passages": pool.size, "digest": pool.digest}

    @property
    def held_bytes(self) -> int:
        """The RAM for the whole run. The mined numbers are held a few times as they are shared."""
        return 16 * int(self.pool.counts.sum())

    @property
    def search_bytes(self) -> int:
        return self.search.nbytes if self.search else 0

    def work(self, work_of: Callable[[np.ndarray], float]) -> float:
        """The arithmetic of the model's pass, given that for rows of some lengths."""
        sides = (self.search.queries, self.search.train.passages) if self.search else ()
        return sum(len(texts) * work_of(np.array([texts.tokens // len(texts)])) for texts in sides)

    def finish(
        self,
        predict: Callable[[Batch], np.ndarray],
        group: ProcessGroup,
        folder: Path | None,
        on_progress: OnProgress,
        *,
        is_trained: bool = False,
    ) -> None:
        """Before step 1. `on_progress` may raise, and a later call goes on from there.

        Without a `folder`, nothing is stored.
        """
        group.check_same(negatives=(self.pool.digest, self.was_stored))
        if is_trained and not self.was_stored:
            raise InputError(
                f"Cannot resume: {MINED_NEGATIVES} in {folder} is damaged or missing, and holds "
                "the hard negatives that the run has trained on. Copy the folder again, or start "
                "afresh with --overwrite."
            )
        digest, folder = self.pool.digest, folder if group.is_main else None
        if self.search and not self.was_stored:
            with closing(_Vectors(folder, digest, self.search.settings.width)) as vectors:
                self.stored[digest] = self.search.run(predict, vectors, group, on_progress)
        if self.search:
            self.search.train.mined = self.stored[digest]
        if folder and not self.was_stored:
            _save(folder, self.stored)
            (folder / MINING_VECTORS).unlink(missing_ok=True)


def with_negatives(
    readers: list[Reader],
    train: Split,
    valid: Split | None,
    recipe: Recipe,
    encoder: Encoder,
    base: BaseModel,
    resumed_from: Path | None,
    stack: ExitStack,
    listener: Listener,
) -> tuple[Split, Split | None, Mining]:
    """`resumed_from` is the folder of a stopped run's checkpoints. `stack` closes new stores."""
    saved, stored = _load(resumed_from), dict[str, np.ndarray]()

    on_progress = progress_to(listener)

    def pool_for(reader: Reader, split: Split, passages: Iterator[Row]) -> NegativePool:
        rows, per_row = _rows_of(reader, split), recipe.hard_negatives or 0
        all_rows = (row for each in readers for row in each.before_sampling())
        pool = NegativePool(rows, reader.corpus or passages, all_rows, per_row)
        if pool.digest in saved:
            stored[pool.digest] = saved[pool.digest]
        return pool

    def graded_rows(
        pool: NegativePool, reader: Reader, split: Split, grade: float | None = 0.0
    ) -> Reader:
        if pool.digest not in stored:
            # Cached, so that the other processes need not search too.
            folder = stores_folder() / f"negatives-{FORMAT_VERSION}-{pool.digest}-{recipe.seed}"
            draw = functools.partial(pool.drawn_from, pool.bm25_rankings(), recipe.seed)
            build_once(folder, lambda draft: _save(draft, {pool.digest: draw()}))
            stored.update(_load(folder))
        rows = pool.graded_rows(_rows_of(reader, split), stored[pool.digest], grade)
        return DerivedRows(rows, reader)

    def split_of(rows: Reader, split: Split) -> Split:
        store = stack.enter_context(open_store(rows, encoder, on_progress))
        return Split(store, np.arange(len(store)), (), shares=split.shares)

    first, last, search = readers[0], readers[-1], None
    pool = pool_for(first, train, _rows_of(first, train))
    _check_pool(pool, "--corpus" if first.corpus else "the training rows", listener)
    if isinstance(encoder, MatchEncoder):
        queries = TextTokens(pool.queries(), pool.digest, encoder.for_queries())
        documents = encoder.for_documents()
        passages = TextTokens(pool.passages(), pool.passages_digest, documents, on_progress)
        train = SplitWithNegatives(train, pool, passages)
        search = _Search(train, queries, base.sentence_settings, recipe.seed)
    else:
        if valid and not last.qrels and all(row.value for row in _rows_of(last, valid)):
            # Otherwise validation would have nothing to rank.
            both = itertools.chain(_rows_of(first, train), _rows_of(last, valid))
            valid = split_of(graded_rows(pool_for(last, valid, both), last, valid), valid)
        # A teacher grades the mined passages itself, since some of them are relevant.
        first = graded_rows(pool, first, train, None if recipe.teacher else 0.0)
        if recipe.teacher:
            first.read_ahead()
        train = split_of(first, train)
    return train, valid, Mining(pool, stored, pool.digest in saved, search, first)


def _rows_of(reader: Reader, split: Split) -> Iterator[Row]:
    wanted = np.zeros(len(split.store), dtype=bool)
    wanted[split.rows] = True
    return (row for row, is_in in zip(reader.read_ahead(), wanted, strict=True) if is_in)


def _check_pool(pool: NegativePool, source: str, listener: Listener) -> None:
    if not pool.counts.any():
        raise InputError(
            f"--hard-negatives has nothing to mine. It needs a query that has a positive, and a "
            f"passage in {source} that no row pairs with that query."
        )
    if short := int((pool.counts < pool.per_row).sum()):
        message = (
            f"{short:,} of {len(pool.counts):,} queries get fewer than {pool.per_row} hard "
            f"negatives, since there are only {pool.size:,} distinct passages in {source}."
        )
        listener(Notice(message))


def _load(folder: Path | None) -> dict[str, np.ndarray]:
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        if folder:
            with np.load(folder / MINED_NEGATIVES) as file:
                arrays = dict(file)
            return arrays if arrays.pop("format_version") == FORMAT_VERSION else {}
    return {}


def _save(folder: Path, arrays: dict[str, Any]) -> None:
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
        with replacing(folder / MINED_NEGATIVES) as draft, draft.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, **arrays)


class _Vectors:
    """The model's vectors so far, on disk, since a large corpus can take hours."""

    def __init__(self, folder: Path | None, digest: str, width: int) -> None:
        self._folder, self._key, self._width = folder, f"vectors-{digest}", width
        self.count, self._saved_at = 0, time.monotonic()
        if folder and (path := folder / MINING_VECTORS).exists():
            count = int(_load(folder).get(self._key, 0))
            self.count = min(count, path.stat().st_size // (4 * width))

    def read(self, first: int, count: int) -> np.ndarray:
        assert self._folder
        path, width = self._folder / MINING_VECTORS, self._width
        floats = np.fromfile(path, np.float32, count * width, offset=4 * first * width)
        return floats.reshape(count, width)

    def write(self, first: int, vectors: np.ndarray) -> None:
        if not self._folder:
            return
        with writing_to(self._folder):
            self._folder.mkdir(exist_ok=True)
            with (self._folder / MINING_VECTORS).open("ab") as file:
                file.truncate(4 * first * self._width)
                file.write(vectors.astype(np.float32).tobytes())
        self.count = first + len(vectors)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.close()

    def close(self) -> None:
        """Only vectors that have reached the disk are counted, so a power cut spoils none."""
        if self._folder and self.count:
            with writing_to(self._folder):
                flush(self._folder / MINING_VECTORS)
            _save(self._folder, {self._key: self.count})
        self._saved_at = time.monotonic()


@dataclass(frozen=True)
class _Search:
    train: SplitWithNegatives
    queries: TextTokens
    settings: SentenceSettings
    seed: int

    @property
    def nbytes(self) -> int:
        """The RAM that `run` takes outside the model."""
        width, longest = self.settings.width, max(self.queries.longest, self.train.passages.longest)
        batch = 16 * width * _TEXTS_AT_ONCE + TOKEN_BYTES * max(EVAL_BATCH_TOKENS, longest)
        return batch + nearest_bytes(width, self.train.pool.depth)

    def run(
        self,
        predict: Callable[[Batch], np.ndarray],
        vectors: _Vectors,
        group: ProcessGroup,
        on_progress: OnProgress,
    ) -> np.ndarray:
        """The processes share the model's work. Rank 0 searches, and tells the others."""
        pool, total = self.train.pool, len(self.queries) + len(self.train.passages)
        saved = group.from_main(lambda: vectors.count)

        def vectors_of(texts: TextTokens, done: int) -> Iterator[np.ndarray]:
            for batch in texts.in_order(_TEXTS_AT_ONCE):
                first, done = done, done + len(batch.ids)
                if done <= saved:
                    # This shows the waiting processes that rank 0 is alive.
                    group.sum()
                    yield from [vectors.read(first, done - first)] if group.is_main else ()
                    continue
                try:
                    vectors.write(first, found := predict(batch))
                except FloatingPointError:
                    raise DivergedError("starting model's output", 1) from None
                on_progress(done, done / total)
                yield found

        sides = vectors_of(self.queries, 0), vectors_of(self.train.passages, len(self.queries))
        mined = np.empty(0, dtype=np.int32)
        if group.is_main:
            rankings = nearest(*sides, Similarity(self.settings), pool.depth)
            mined = pool.drawn_from(rankings, self.seed)
        else:
            for _ in itertools.chain(*sides):
                pass
        return group.from_main(lambda: mined)
