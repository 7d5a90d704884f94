"""Tables of a source text and the target text to write from it."""

from collections.abc import Sequence

from snugfit.data import columns
from snugfit.data.cells import as_text
from snugfit.data.prompts import PromptColumns
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import SOURCE_AND_TARGET_NAMES
from snugfit.data.table import Cells, Table
from snugfit.errors import InputError, listing


class SourceRoles(Roles):
    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, request)
        found = self._given_columns("text", "text-pair", for_training=["label"])
        # simpletransformers keeps each row's task prefix in a column.
        for column in columns.by_name(table, self._free(found), [{"prefix"}]):
            found["prefix"] = column
        found = self._with_usual_names(found)
        if "text" not in found and "label" not in found and not request.predicting:
            found |= self._in_order(sample, found)
        for role in ["text"] if request.predicting else ["text", "label"]:
            if role not in found:
                taken = set(found.values())
                found[role] = columns.find_column(role, table, sample, request.schema, taken)
        self._use({r: n for r, n in found.items() if r != "label" or not request.predicting})
        self._prompt = PromptColumns(table, set(found.values()))

    def _free(self, found: dict[str, int]) -> list[int]:
        return columns.free_columns(self._table, set(found.values()))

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
        return {role: n for role, n in usual.items() if n not in found.values()} | found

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
        row.notes = self._prompt.unused(cells, row.text)

    def _read_example(self, row: Row, cells: Cells) -> None:
        self._text(cells, "text", "text")
        self._read_input(row, cells)
        row.target = self._text(cells, "label", "target")
