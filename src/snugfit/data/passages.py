"""Cells that hold passages: as texts, as objects with a title and a text, or as a corpus's ids."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from snugfit.data.cells import Malformed, as_group, as_list, as_text, as_texts
from snugfit.data.columns import plain_name
from snugfit.data.messages import parsed
from snugfit.errors import InputError, listing

_TEXT_KEYS = ("text", "contents", "content", "passage", "body")
_ID_KEYS = ("docid", "doc_id", "passage_id", "psg_id", "pid", "_id", "id")
_GRADE_KEYS = (
    *("label", "grade", "relevance", "relevance_score", "rel", "relevant", "is_relevant"),
    *("selected", "is_selected", "positive", "is_positive", "has_answer"),
)
_OBJECTS_NAME = re.compile(r".*_(passages|ctxs)")
_IDS_NAME = re.compile(r".*_(doc|p)?ids")
_SERIALIZED = re.compile(r"""\s*\[\s*\{\s*["']""")
_MOST_UNUSED_KEYS = 50


class NotAPassage(Malformed):
    option = "--text-pair and --negative"


def joined(title: str, text: str) -> str:
    """As BEIR and Tevatron give a passage to a model."""
    return " ".join(part for part in (title.strip(), text.strip()) if part)


class PassageColumn:
    def __init__(self, name: str, text_of: Callable[[str], str] | None) -> None:
        """`text_of` finds an id in the corpus, if there is one."""
        self._name, self._text_of = name, text_of
        self.holds_ids = bool(_IDS_NAME.fullmatch(plain_name(name)))
        # Under any other name, a text that looks like JSON may be the passage itself.
        self._parses = bool(_OBJECTS_NAME.fullmatch(plain_name(name)))
        self.unused: dict[str, None] = {}
        """The full names of the objects' keys that nothing has read, such as `score`."""

    def texts(self, cell: Any) -> list[str]:
        """An object or an id whose passage is empty gives an empty text."""
        return [self._text(item) for item in self._items(cell)]

    def marks(self, cell: Any, ignored: Collection[str]) -> tuple[str, list[Any]] | None:
        """If the objects say how relevant they are: that key's full name, and each one's value.

        A column such as `positive_ctxs` has said so already, whatever scores its objects have.
        """
        if re.match(r"pos(itives?)?(_|$)", plain_name(self._name)):
            return None
        objects = [
            {plain_name(str(key)): value for key, value in item.items()}
            if isinstance(item, Mapping)
            else {}
            for item in self._items(cell)
        ]
        for key in (*_GRADE_KEYS, "score"):
            name, values = f"{self._name}.{key}", [one.get(key) for one in objects]
            if any(value is not None for value in values) and plain_name(name) not in ignored:
                return name, values
        return None

    def _items(self, cell: Any) -> list[Any]:
        if self._parses and isinstance(cell, str) and _SERIALIZED.match(cell):
            cell = parsed(cell, "passages")
        if isinstance(cell, Mapping):
            cell = _objects_in(cell)
        items = as_list(cell) if self.holds_ids or not isinstance(cell, str) else None
        if items is None or not (self.holds_ids or any(isinstance(i, Mapping) for i in items)):
            items = as_texts(cell)
        return [item for item in items if item is not None]

    def _text(self, item: Any) -> str:
        if not isinstance(item, Mapping):
            return self._from_corpus(item) if self.holds_ids else as_text(item)
        values = {plain_name(str(key)): value for key, value in item.items() if value is not None}
        text_key = next((key for key in _TEXT_KEYS if key in values), None)
        id_key = next((key for key in _ID_KEYS if key in values), None)
        if text_key and (as_text(values[text_key]).strip() or not (id_key and self._text_of)):
            text = joined(as_text(values.pop("title", "")), as_text(values.pop(text_key)))
        elif id_key:
            text = self._from_corpus(values.pop(id_key))
        else:
            raise NotAPassage("has a passage with no `text` and no `docid`", listing(list(item)))
        if len(self.unused) < _MOST_UNUSED_KEYS:
            self.unused |= dict.fromkeys(f"{self._name}.{key}" for key in values)
        return text

    def _from_corpus(self, id_: Any) -> str:
        if not self._text_of:
            raise InputError(
                f"{self._name!r} gives passages by their ids, such as {as_group(id_)!r}. Name the "
                "file that holds their texts with --corpus."
            )
        return self._text_of(as_group(id_))


def _objects_in(cell: Mapping[Any, Any]) -> list[Any]:
    """One object, or a list of them as `datasets` stores it: with a list under each key."""
    lists = [None if isinstance(value, str) else as_list(value) for value in cell.values()]
    columns = [items for items in lists if items is not None]
    if len(columns) < len(lists) or len(set(map(len, columns))) != 1:
        return [cell]
    return [dict(zip(cell, values, strict=True)) for values in zip(*columns, strict=True)]
