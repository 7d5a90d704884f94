"""What all encoders share: their result, and streaming."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from snugfit.data.row import LONG_ROW_CHARACTERS, Row

# A tokenizer takes about a hundred times the size of the text that it is given at once.
_CHUNK_CHARACTERS = 100_000
_CHUNK_ROWS = 2048


@dataclass(slots=True)
class Example:
    """A row as the model reads it."""

    row: Row
    ids: list[int]
    type_ids: Sequence[int] = ()
    positions: Sequence[int] = ()
    """The tokens that stand for a word to tag, or that belong to an answer."""
    characters: Sequence[int] = ()
    """For a model that reads whole words, their code points. `ids` are then their lengths."""
    uncut: int = 0
    """Its length before any cut. For a huge text, only as far as it was tokenized."""
    left_out: str | None = None
    """Why nothing can be learnt from it. Completes "a row that"."""
    notes: Sequence[str] = ()
    """What of it the model will not see. Each completes "a row whose"."""


class Encoder(ABC):
    streamed = False
    """Whether each example continues the one before, so that they must stay in order."""
    stop_ids: Sequence[int] = ()
    """The tokens that end an answer."""

    def warnings(self) -> list[str]:
        return []

    @abstractmethod
    def identity(self) -> str:
        """Differs between any two encoders that could make something else of a row."""

    @abstractmethod
    def encode(self, rows: Sequence[Row]) -> list[Example]: ...

    def finish(self) -> list[Example]:
        """What `encode` has held back in the hope of more rows."""
        return []

    def stream(
        self, rows: Iterable[Row], most_rows: int = _CHUNK_ROWS
    ) -> Iterator[tuple[list[Row], list[Example]]]:
        """One chunk is tokenized, on all cores, while the next is read."""
        self.finish()
        with ThreadPoolExecutor(1) as worker:
            ahead: tuple[list[Row], Future[list[Example]]] | None = None
            for chunk in chunks(rows, min(most_rows, _CHUNK_ROWS)):
                started = chunk, worker.submit(self.encode, chunk)
                if ahead:
                    yield ahead[0], ahead[1].result()
                ahead = started
                # A huge row is done with before the next is read.
                if len(chunk[-1].text) > LONG_ROW_CHARACTERS:
                    yield ahead[0], ahead[1].result()
                    ahead = None
            if ahead:
                yield ahead[0], ahead[1].result() + self.finish()
            elif held_back := self.finish():
                yield [], held_back


def chunks(rows: Iterable[Row], most_rows: int = _CHUNK_ROWS) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += len(row.text) + len(row.pair or "")
        if size >= _CHUNK_CHARACTERS or len(chunk) == most_rows:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
