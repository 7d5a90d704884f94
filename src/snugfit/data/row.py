"""One row of the user's data, as read from any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from snugfit.data.messages import Message, is_learnt

LONG_ROW_CHARACTERS = 100_000
"""Up to this length, a row fits in what every plan sets aside for rows in flight."""


@dataclass(slots=True)
class Row:
    source: int
    number: int
    """With `source`, where the row is: see `Reader.place`."""
    text: str = ""
    pair: str | None = None
    label: str | None = None
    labels: list[str] | None = None
    value: float | None = None
    words: list[str] | None = None
    tags: list[str] | None = None
    messages: list[Message] | None = None
    prompt_messages: int = 0
    """How many of the messages are only context, whoever says them."""
    tools: list[dict[str, Any]] | None = None
    is_line: bool = False
    """Of running text, rather than a document of its own."""
    held_out: bool = False
    kept: dict[str, Any] | None = None
    skipped: str | None = None
    notes: Sequence[str] = ()
    """What was changed or dropped in reading it. Each completes "a row whose"."""

    @property
    def learnt_turns(self) -> list[int]:
        turns = enumerate(self.messages or ())
        return [n for n, own in turns if n >= max(self.prompt_messages, 1) and is_learnt(own)]

    @property
    def names(self) -> list[str]:
        """Its label, labels or tags."""
        return self.tags or self.labels or ([self.label] if self.label else [])
