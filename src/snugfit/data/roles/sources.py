"""Tables of a source text and the target text to write from it."""

from collections.abc import Sequence
from typing import Any

from snugfit.data import columns, content, suspects
from snugfit.data.cells import Unusable, as_list, as_text, as_texts, is_list_of_texts
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import SOURCE_AND_TARGET_NAMES
from snugfit.data.suspects import Suspect
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, listing

_USUAL_SOURCE_NAMES = {source for source, _ in SOURCE_AND_TARGET_NAMES} | columns.USUAL_NAMES
_LIST_NAMES = {"references", "refs", "summaries", "translations"}


class SourceRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, sample, request)
        found = self._given_columns("text", "text-pair", for_training=["label"], several="label")
        # simpletransformers keeps each row's task prefix in a column.
        for column in columns.by_name(table, self._free(found), [{"prefix"}]):
            found["prefix"] = column
        found = self._with_usual_names(found)
        if "text" not in found and "label" not in found and not request.predicting:
            found |= self._in_order(sample, found)
        for role in ["text"] if request.predicting else ["text", "label"]:
            if role not in found:
                taken = {*found.values(), *self._several.get("label", ())}
                found[role] = columns.find_column(role, table, sample, request.schema, taken)
        self._use({r: n for r, n in found.items() if r != "label" or not request.predicting})
        self._parses_lists = not request.predicting and self._holds_lists_as_text()

    def _holds_lists_as_text(self) -> bool:
        """pandas writes a list with single quotes. JSON may be what the model is to write."""
        name, values = self._column("label")
        by_pandas = any(str(value).startswith("['") for value in values)
        by_pandas &= self._table.format in ("csv", "tsv", "excel") and not _are_words(values)
        is_meant = by_pandas or columns.plain_name(name) in _LIST_NAMES
        return is_meant and all(map(is_list_of_texts, values))

    def check_content(self) -> None:
        # Under a source's name, numbers and JSON are data to be put into words.
        has_usual_name = columns.plain_name(self.names["text"]) in _USUAL_SOURCE_NAMES
        if not has_usual_name and not self._is_named("text"):
            self._check_texts("text")
        name, values = self._column("label")
        lists = [v for v in values if not isinstance(v, str) and as_list(v) is not None]
        if _are_words(lists) or content.not_texts(lists, called_text=True) == "numbers":
            raise InputError(
                f"The column {name!r} holds lists of words or numbers, such as "
                f"{listing(lists[:1])}. Each item of a list would be a whole target, so join each "
                "list into one text, or name another --label."
            )

    def _suspects(self) -> list[Suspect]:
        # Beside a review and its summary, a score or a label judges the product.
        is_summary = columns.plain_name(self.names.get("label")) == "summary"
        judgements = () if is_summary else suspects.JUDGEMENTS
        return [suspects.PROMPT, suspects.UNWRITTEN_ANSWER, suspects.REFERENCE, *judgements]

    def _with_usual_names(self, found: dict[str, int]) -> dict[str, int]:
        table = self._table
        if pair := columns.named_pair(table, SOURCE_AND_TARGET_NAMES):
            usual = {"text": pair[0], "label": pair[1]}
        elif pair := columns.named_pair(table, [("input", "output")]):
            usual = columns.usual_prompt_and_answer(table, set(), needs_answer=True)
            usual = usual or {"text": pair[0], "label": pair[1]}
        else:
            needs_answer = not self._request.predicting and "label" not in found
            usual = columns.usual_prompt_and_answer(table, set(), needs_answer=needs_answer)
        if found.get("text", usual.get("text")) != usual.get("text"):
            usual.pop("text-pair", None)
        taken = {*found.values(), *self._several.get("label", ())}
        return {role: n for role, n in usual.items() if n not in taken} | found

    def _in_order(self, sample: Sequence[Cells], found: dict[str, int]) -> dict[str, int]:
        """Of two columns of text, the first is the source, unless it is called the label."""
        free = self._free(found)
        if columns.by_name(self._table, free, columns.LABEL_NAMES):
            return {}
        texts = free if len(free) == 2 else columns.prose_columns(sample, free)
        if len(texts) != 2:
            raise InputError(
                "Name the source with --text and the target with --label. The columns are "
                f"{listing(self._table.all_names)}."
            )
        return {"text": texts[0], "label": texts[1]}

    def _read_input(self, row: Row, cells: Cells) -> None:
        parts = [self._text(cells, role) for role in ("text", "text-pair") if role in self._found]
        row.text = "\n\n".join(filter(None, parts))
        if "prefix" in self._found and (prefix := as_text(cells[self._found["prefix"]]).strip()):
            row.text = f"{prefix.removesuffix(':')}: {row.text}"

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        self._text(cells, "text", "text")
        self._read_input(row, cells)
        targets = (as_texts(c, parse=self._parses_lists) for c in self._cells(cells, "label"))
        if not (references := [text for texts in targets for text in texts]):
            raise Unusable("has no target")
        row.target, row.references = references[0], references if references[1:] else ()
        return [row]


def _are_words(cells: Sequence[Any]) -> bool:
    """Whether these lists are sentences that were split, and not lists of references."""
    items = [str(item) for cell in cells for item in as_list(cell) or ()]
    return len(items) > 3 * len(cells) and not any(" " in item or len(item) > 20 for item in items)
