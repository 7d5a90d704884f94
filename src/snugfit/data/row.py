"""One row of the user's data, as read from any format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from snugfit.data.messages import Message, is_trained

LONG_ROW_CHARACTERS = 100_000
"""Rows up to this length fit in the memory that every plan reserves for reading."""
# However short it is, each text of a list costs as much as so many characters to tokenize.
_ITEM_CHARACTERS = 64
# Each reference also gets a copy of the source's tokens, which are cut to the model's length.
_SOURCE_CHARACTERS = 2000


class Answer(NamedTuple):
    text: str
    start: int | None
    """Where it is in the context, in characters."""


@dataclass(slots=True)
class Row:
    source: int
    number: int
    """The line or row number in the file with index `source`. See `Reader.place`."""
    text: str = ""
    pair: str | None = None
    label: str | None = None
    labels: list[str] | None = None
    value: float | None = None
    words: list[str] | None = None
    tags: list[str] | None = None
    messages: list[Message] | None = None
    weight: float | None = None
    """How many times it counts in the training loss. None counts once."""
    prompt_messages: int = 0
    """How many leading messages are excluded from the loss, even if they are the assistant's."""
    tools: list[dict[str, Any]] | None = None
    target: str | None = None
    """The text to generate. For a preference, the chosen one."""
    references: Sequence[str] = ()
    """If several texts are equally good to generate: all of them, with `target` first."""
    negatives: Sequence[str] = ()
    """Texts that do not belong with `text`. For a preference, the rejected answer."""
    rejected_messages: list[Message] | None = None
    """For a preference: the whole conversation again, with the rejected answer."""
    answers: list[Answer] | None = None
    """To the question in `text`, from the context in `pair`. The first is trained on."""
    index: int = 0
    """Among all of the data's records, from 0. A line number can be shared, but this cannot."""
    is_line: bool = False
    """Whether this is one line of continuous text, rather than a whole document."""
    held_out: bool = False
    group: str = ""
    """Its value in the column of `--group`."""
    mix_source: int = 0
    """With `--mix`, the number of its source, which may have several files."""
    kept: dict[str, Any] | None = None
    skipped: str | None = None
    notes: Sequence[str] = ()
    """What was changed or dropped while reading. Each follows "A row whose" in a warning."""

    @property
    def size(self) -> int:
        """The characters of all its texts, and an allowance for each text of a list."""
        size = len(self.text) + len(self.pair or "") + len(self.target or "")
        if self.negatives:
            size += sum(map(len, self.negatives)) + _ITEM_CHARACTERS * len(self.negatives)
        if self.references:
            for_each = _ITEM_CHARACTERS + min(len(self.text), _SOURCE_CHARACTERS)
            size += sum(map(len, self.references[1:])) + for_each * len(self.references)
        return size

    @property
    def trained_turns(self) -> list[int]:
        turns = enumerate(self.messages or ())
        return [n for n, turn in turns if n >= max(self.prompt_messages, 1) and is_trained(turn)]

    @property
    def names(self) -> list[str]:
        """Its label, labels or tags."""
        return self.tags or self.labels or ([self.label] if self.label else [])


def rows_at(rows: Iterator[Row], indices: Iterable[int]) -> Iterator[Row]:
    """The row of each `Row.index`. The indices must be in order, and may repeat."""
    row = None
    for index in indices:
        if row is None or row.index != index:
            row = next(later for later in rows if later.index == index)
        yield row
