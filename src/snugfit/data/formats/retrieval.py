"""The files of a search benchmark: texts with ids, and qrels. BEIR, TREC and MS MARCO have them."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.data.cells import Unusable, as_text
from snugfit.data.columns import plain_name
from snugfit.data.formats.delimited import read_without_header
from snugfit.data.formats.grid import is_blank
from snugfit.data.passages import joined
from snugfit.data.schema import Target
from snugfit.data.sources import open_table
from snugfit.data.table import Cells, Record, Table, Unreadable, extra_keys, peek
from snugfit.data.text import TextFile
from snugfit.errors import InputError, listing

# In each of these, an earlier name wins.
_QUERY_IDS = ("query_id", "qid", "queryid", "q_id", "topic_id", "question_id")
_PASSAGE_IDS = (
    *("corpus_id", "passage_id", "pid", "doc_id", "docid", "document_id", "docno", "did"),
)
_GRADES = ("score", "relevance", "rel", "grade", "label", "judgment")
_PASSAGE_TEXTS = ("text", "contents", "passage", "body", "content", "document", "abstract")
_QUERY_TEXTS = ("text", "query", "question", "title")
_QRELS_NAMES = {*_QUERY_IDS, *_PASSAGE_IDS, *_GRADES}
_QRELS_FORM = (
    "With --corpus and --queries, each line must have a query's id, a passage's id and a grade, "
    "under a header such as query-id, corpus-id, score, or as in TREC: 7 0 doc12 1."
)
_RUN_COLUMNS, _HIGHEST_USUAL_GRADE = 6, 5
_ANOTHER_ROW = re.compile(r"\n\S+\t")
_TREC_LINE = re.compile(r"\s*\S+\s+Q?0\s+\S+\s+-?\d+\s*")


class Text(NamedTuple):
    number: int
    """Its line or row."""
    id: str
    text: str


class Judgment(NamedTuple):
    query: str
    passage: str
    grade: float


def as_id(cell: Any) -> str:
    """Ids are text, so 007 is not 7. pandas and Excel turn whole numbers into floats."""
    return (
        str(int(cell)) if isinstance(cell, float) and cell.is_integer() else as_text(cell).strip()
    )


def _column(table: Table, names: Sequence[str]) -> int | None:
    plain = [plain_name(name) for name in table.columns] if table.named else []
    return next((plain.index(name) for name in names if name in plain), None)


def _open(path: Path, names: Collection[str], **how: Any) -> Table:
    if path.is_dir():
        raise InputError("It is a folder. Name a file in it.")
    how = {"format": None, "sheet": None} | how
    return open_table(path, Target.MATCH, set(names), None, has_columns=True, **how)


def read_texts(
    path: Path, encoding: str | None, unread: set[str], *, queries: bool
) -> Iterator[Text]:
    """No line is skipped, since a corpus that lacks some passages has other scores.

    `unread` gains the other columns whose names say that they hold a passage's text.
    """
    id_names = ("_id", *(_QUERY_IDS if queries else _PASSAGE_IDS), "id")
    text_names = _QUERY_TEXTS if queries else _PASSAGE_TEXTS
    table = _open(path, {*id_names, *text_names, "title"}, encoding=encoding)
    ids, texts = _column(table, id_names), _column(table, text_names)
    titles = None if queries else _column(table, ["title"])
    if not queries:
        found = (_column(table, [name]) for name in (*text_names, "headline"))
        unread.update(table.columns[n] for n in found if n is not None and n != texts)
    records = table.records
    if ids is None and texts is None and table.format in ("csv", "tsv"):
        records = _ids_and_texts(TextFile(path, table.details["encoding"]))
        ids, texts, titles = 0, 1, None
    for number, cells in records:
        try:
            if isinstance(cells, Unreadable):
                raise Unusable(cells.reason)
            if is_blank(cells) and not extra_keys(cells):
                continue
            if ids is None or texts is None:
                raise InputError(
                    f"It needs a column of ids, called {id_names[0]} or {id_names[1]}, and one "
                    f"called text. It has {listing(table.columns)}."
                )
            if not (name := as_id(cells[ids])):
                raise Unusable("has no id")
            # The first thousand passages may all lack a title.
            title = extra_keys(cells).get("title") if titles is None else cells[titles]
            text = joined("" if queries else as_text(title), as_text(cells[texts]))
            if table.format == "tsv" and _ANOTHER_ROW.search(text):
                raise Unusable(
                    "opens a quote that takes in the rows after it. Remove the quote, or save the "
                    "file as JSON Lines"
                )
            yield Text(number, name, text)
        except Unusable as reason:
            raise InputError(f"{table.unit.capitalize()} {number} {reason}.") from None


def _ids_and_texts(file: TextFile) -> Iterator[Record]:
    for number, cells in read_without_header(file):
        if isinstance(cells, Unreadable) or is_blank(cells):
            pass
        elif len(cells) < 2 or not is_blank(cells[2:]):
            cells = Unreadable(
                "is not an id and a text, with a tab between them. If the file has other columns, "
                "give it a header that names id, title and text"
            )
        yield number, cells


def open_qrels(path: Path, **how: Any) -> Table:
    """`how` holds the options `format`, `encoding` and `sheet`."""
    table = _open(path, _QRELS_NAMES, **how)
    if table.format not in ("csv", "tsv", "text") or _column(table, _PASSAGE_IDS) is not None:
        return table
    # TREC's files have no header, and any white space between their cells.
    lines = TextFile(path, table.details["encoding"]).lines()
    sample, records = peek((number, _split(line)) for number, line in lines)
    line, first = next(((number, cells) for number, cells in sample if cells), (0, []))
    details = {key: table.details[key] for key in ("encoding", "encoding_given")}
    if _QRELS_NAMES.intersection(map(plain_name, first)):
        body = (record for record in records if record[0] > line)
        return Table("qrels", first, body, details=details)
    columns = [str(n) for n in range(len(first))]
    return Table("qrels", columns, records, named=False, details=details)


def refuse_qrels(table: Table, sample: Sequence[Cells], *, for_search: bool) -> None:
    """Without their corpus and queries, the ids of a qrels file would be read as its texts."""
    if table.named and table.format != "text":
        names = set(map(plain_name, table.columns))
        has_ids = all(names.intersection(ids) for ids in (_QUERY_IDS, _PASSAGE_IDS))
        is_qrels = has_ids and names <= {*_QRELS_NAMES, "iteration"}
    else:
        lines = (" ".join(map(str, cells)) for cells in sample)
        is_qrels = for_search and bool(sample) and all(map(_TREC_LINE.fullmatch, lines))
    if is_qrels:
        raise InputError(
            "It is a qrels file, which has ids and no texts. Name the files of the texts with "
            "--corpus and --queries."
        )


def _split(line: str) -> list[str]:
    """An id may hold a space if tabs separate the cells."""
    if len(cells := re.split(r" *\t\s*", line.strip())) > 2 or len(words := line.split()) == 2:
        return cells if len(cells) > 2 else words
    return words if len(words) != 1 else re.split("[,;]", words[0])


def judgments(table: Table) -> Iterator[tuple[int, Judgment | Unreadable | None]]:
    """Each line's number and its judgment, or None if it is blank."""
    places = None
    for number, cells in table.records:
        if isinstance(cells, Unreadable):
            yield number, cells
        elif is_blank(cells):
            yield number, None
        else:
            places = places or _places(table)
            try:
                judgment = _judgment(cells, len(table.columns), *places)
            except Unusable as reason:
                yield number, Unreadable(str(reason))
            else:
                _check_grade(table, number, judgment.grade)
                yield number, judgment


def _check_grade(table: Table, number: int, grade: float) -> None:
    """MS MARCO's triples of ids, and a search's results, have as many cells as qrels have."""
    is_high = len(table.columns) == 3 and grade > _HIGHEST_USUAL_GRADE
    if not table.named and (is_high or grade % 1):
        raise InputError(
            f"{table.unit.capitalize()} {number} ends in {grade:.10g}, which looks like an id, a "
            "rank or a model's score, and not like a grade. If it is one, give the file a header "
            "such as query-id, corpus-id, score."
        )


def _places(table: Table) -> tuple[int, int, int | None]:
    """The columns of the query, the passage and the grade."""
    if not table.named:
        if len(table.columns) == _RUN_COLUMNS:
            raise InputError(f"It has six columns, like a TREC run's results. {_QRELS_FORM}")
        if places := {2: (0, 1, None), 3: (0, 1, 2), 4: (0, 2, 3)}.get(len(table.columns)):
            return places
        raise InputError(f"Its first row has {len(table.columns)} cells. {_QRELS_FORM}")
    query, passage = _column(table, _QUERY_IDS), _column(table, _PASSAGE_IDS)
    grade = _column(table, _GRADES)
    # A third column that is left unread could mark passages as irrelevant.
    if query is None or passage is None or (grade is None and len(table.columns) > 2):
        raise InputError(f"Its columns are {listing(table.columns)}. {_QRELS_FORM}")
    return query, passage, grade


def _judgment(cells: Cells, width: int, query: int, passage: int, grade: int | None) -> Judgment:
    if len(cells) != width:
        raise Unusable(f"does not have {width} cells, as the first row has")
    if not all(ids := (as_id(cells[query]), as_id(cells[passage]))):
        raise Unusable("lacks an id")
    cell = 1 if grade is None else cells[grade]
    try:
        value = float(cell if isinstance(cell, bool) else as_text(cell))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise Unusable("has a grade that is not a number")
    return Judgment(*ids, value)
