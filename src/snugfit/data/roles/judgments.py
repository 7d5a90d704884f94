"""Qrels, once their ids are replaced by texts."""

from collections.abc import Sequence

from snugfit.data.cells import LeftOut, Unusable
from snugfit.data.roles.base import Request, Roles
from snugfit.data.row import Row
from snugfit.data.schema import Target
from snugfit.data.suspects import Suspect
from snugfit.data.table import Cells, Table

_QUERY, _PASSAGE, _GRADE, _QUERY_ID, _PASSAGE_ID = range(5)


class JudgmentRoles(Roles):
    """An embedding model learns from the relevant pairs. Any other gets every pair's grade."""

    takes_weights = False

    def __init__(self, table: Table, sample: Sequence[Cells], request: Request) -> None:
        super().__init__(table, sample, request)
        self._graded = request.schema.target is not Target.MATCH
        # A query's rows stay on one side of a split.
        table.group = _QUERY_ID
        self._use(
            {"text": _QUERY, "text-pair": _PASSAGE} | ({"label": _GRADE} if self._graded else {})
        )

    def check_content(self) -> None:
        """The files' own readers have done that."""

    def _suspects(self) -> list[Suspect]:
        return []

    def _keys_read(self) -> list[str]:
        return ["grade", "corpus_id"]

    def _read_input(self, row: Row, cells: Cells) -> None:
        for text, id, what, option in (
            (cells[_QUERY], cells[_QUERY_ID], "query", "--queries"),
            (cells[_PASSAGE], cells[_PASSAGE_ID], "passage", "--corpus"),
        ):
            if not text:
                # A corpus is often cut down to its relevant passages and a sample of the rest.
                skip = Unusable if (cells[_GRADE] or 0) > 0 else LeftOut
                raise skip(
                    f"names a {what} that is {'empty' if text == '' else 'not'} in {option}", id
                )
        # As from a file of pairs, an embedding model predicts the first text's vector.
        reads_pair = self._graded or not self._request.predicting
        row.text, row.pair = cells[_QUERY], cells[_PASSAGE] if reads_pair else None

    def _examples(self, row: Row, cells: Cells) -> list[Row]:
        if cells[_GRADE] is None:
            raise LeftOut("repeats an earlier judgment")
        self._read_input(row, cells)
        if cells[_GRADE] <= 0 and not self._graded:
            raise LeftOut("has a grade of 0 or below, so it is not a matching pair")
        row.value = max(cells[_GRADE], 0.0) if self._graded else None
        return [row]
