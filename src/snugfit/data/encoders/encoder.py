"""The base class of encoders, which tokenize a stream of rows into examples."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.row import LONG_ROW_CHARACTERS, Row

# A tokenizer needs about 100 times its input's size in memory, so it gets small chunks.
_CHUNK_CHARACTERS = 100_000
_CHUNK_ROWS = 2048


@dataclass(slots=True)
class Example:
    """A tokenized row."""

    row: Row
    ids: list[int]
    type_ids: Sequence[int] = ()
    positions: Sequence[int] = ()
    """The positions with a target: one token for each word to tag, or an answer's tokens."""
    characters: Sequence[int] = ()
    """The words' code points, for a model without a vocabulary. `ids` then holds word lengths."""
    fields: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Anything else that the task needs, by name. It becomes `Batch.extras`."""
    text_keys: Sequence[int] = ()
    """For an embedding model. See `Store.text_keys`."""
    full_length: int = 0
    """The length before truncation. A lower bound for a huge text, which is partly tokenized."""
    left_out: str | None = None
    """Why it cannot be trained on. Follows "Skipped a row that" in a warning."""
    notes: Sequence[str] = ()
    """Which parts the model will not see. Each follows "A row whose" in a warning."""


class Encoder(ABC):
    tokenizer: Tokenizer | None = None
    """If the model has a vocabulary. A file is checked for characters that it lacks."""
    streamed = False
    """Whether each example continues the one before, so that they must stay in order."""
    joins_rows = False
    """Whether an example may hold the text of several rows, of which `Example.row` is one."""
    stop_ids: Sequence[int] = ()
    """The tokens that end an answer."""

    def warnings(self) -> list[str]:
        return []

    @abstractmethod
    def identity(self) -> str:
        """A cache key that differs between any two encoders whose output could differ."""

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[Example]: ...

    def finish(self) -> list[Example]:
        """Flush any partial examples that `encode` has buffered."""
        return []

    def stream(
        self, rows: Iterable[Row], most_rows: int = _CHUNK_ROWS
    ) -> Iterator[tuple[list[Row], list[Example]]]:
        """Yield chunks of rows with their examples. One is tokenized while the next is read."""
        self.finish()
        with ThreadPoolExecutor(1) as worker:
            pending: tuple[list[Row], Future[list[Example]]] | None = None
            for chunk in chunks(rows, min(most_rows, _CHUNK_ROWS)):
                started = chunk, worker.submit(self.encode, chunk)
                if pending:
                    yield pending[0], pending[1].result()
                pending = started
                # Finish a huge row before reading on, so that two are never in memory together.
                if chunk[-1].size > LONG_ROW_CHARACTERS:
                    yield pending[0], pending[1].result()
                    pending = None
            if pending:
                yield pending[0], pending[1].result() + self.finish()
            elif buffered := self.finish():
                yield [], buffered


def chunks(rows: Iterable[Row], most_rows: int = _CHUNK_ROWS) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if size >= _CHUNK_CHARACTERS or len(chunk) == most_rows:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
