"""CSV and TSV. Wraps the `csv` module so that a stray quote cannot swallow later lines."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from snugfit.data import limits
from snugfit.data.formats.grid import count_names, table_of_grid
from snugfit.data.table import Record, Table, Unreadable, peek
from snugfit.data.text import TextFile

# Ties go to the earlier separator, which is less likely to be punctuation in the text.
_SEPARATORS = "\t;|,"

Line = tuple[int, str]


class Dialect(NamedTuple):
    """How well a separator fits the first lines. A better fit compares greater."""

    names: int
    regular: float
    preference: int
    separator: str
    width: int


def find_dialect(sample: list[str], expected: set[str], separators: str = _SEPARATORS) -> Dialect:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    lines = [line for line in sample if line.strip()]
    candidates = []
    for separator in separators:
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            try:
                options: dict[str, Any] = {"skipinitialspace": True, "quoting": quoting}
                rows = list(csv.reader(lines, delimiter=separator, **options))
            except csv.Error:
                continue
            widths = Counter(len(row) for row in rows if len(row) > 1)
            if not widths:
                continue
            header = max(rows[:20], key=lambda row: count_names(row, expected) * (len(row) > 1))
            names = count_names(header, expected) * (len(header) > 1)
            width = len(header) if names > 1 else widths.most_common(1)[0][0]
            regular = round(widths[width] / len(rows), 1)
            if names > 1 or regular >= 0.6:
                preference = -separators.index(separator)
                candidates.append(Dialect(names, regular, preference, separator, width))
    one_column = Dialect(0, 0, 0, separators[-1], 1)
    best = max(candidates, default=one_column)
    has_header = bool(lines) and count_names([lines[0].strip().strip('"')], expected)
    return one_column if has_header and best.names < 2 else best


def read_delimited(file: TextFile, expected: set[str], *, tabs_only: bool) -> Table:
    sample, lines = peek(file.lines())
    texts = [line for _, line in sample]
    dialect = find_dialect(texts, expected, "\t" if tabs_only else _SEPARATORS)
    parser = _Parser(dialect, texts)
    format = "tsv" if dialect.separator == "\t" else "csv"
    table = table_of_grid(format, parser.parse(lines), expected)
    table.details |= {"separator": dialect.separator, "quotes": not parser.quotes_are_text}
    return table


def read_without_header(file: TextFile) -> Iterator[Record]:
    """For a file that is known to have none. A tab in the first row settles the separator."""
    sample, lines = peek(file.lines())
    texts = [line for _, line in sample]
    has_tab = "\t" in next((text for text in texts if text.strip()), "")
    parser = _Parser(find_dialect(texts, set(), "\t" if has_tab else _SEPARATORS), texts)
    # Its texts may start with a quote, which must not join the lines up to the next one.
    parser.raw_tabs = has_tab
    return parser.parse(lines)


class _Parser:
    def __init__(self, dialect: Dialect, sample: list[str]) -> None:
        self._separator, self._width = dialect.separator, dialect.width
        plain = [self._split(line) for line in sample if '"' not in line]
        plain = [cells for cells in plain if len(cells) == self._width]
        self._seen = [set(filter(None, column)) for column in zip(*plain, strict=True)]
        # Detect hand-typed "a, b", where a space also comes before an opening quote.
        body = [line for line in sample if self._separator in line]
        spaced = sum(self._separator + " " in line for line in body) == len(body) > 0
        spaced = spaced and all(c[:1] in (" ", "") for cells in plain for c in cells[1:])
        self._spaced = spaced and self._width > 1
        self._dialect: dict[str, Any] = {
            "delimiter": self._separator,
            "skipinitialspace": self._spaced,
        }

        # A CSV writer quotes every cell that holds a quote and doubles it. Raw TSV does neither.
        cells = [cell for line in sample if '"' in line for cell in self._split(line)]
        written = sum(bool(re.fullmatch(r'"([^"]|"")*"', cell)) for cell in cells)
        typed = sum(bool(re.match(r'[^"]+"[^"]|"[^"]*"[^"]', cell)) for cell in cells)
        self.raw_tabs = self._separator == "\t" and not written and len(plain) >= 20
        self.quotes_are_text = (
            self._separator == "\t"
            and typed > 2 * written
            and all(len(self._split(line)) == self._width for line in sample if '"' in line)
        )

    def _split(self, line: str) -> list[str]:
        line = line.rstrip("\r\n")
        return line.split(self._separator) if self._width > 1 else [line]

    def parse(self, lines: Iterator[Line]) -> Iterator[Record]:
        pushed_back: deque[Line] = deque()
        taken: list[Line] = []

        def take() -> Line | None:
            return pushed_back.popleft() if pushed_back else next(lines, None)

        def feed() -> Iterator[str]:
            size = 0
            while line := take():
                taken.append(line)
                size = len(line[1]) + (size if len(taken) > 1 else 0)
                if size > limits.LINE_CHARACTERS or len(taken) > limits.CELL_LINES:
                    return
                yield line[1]

        quoted = csv.reader(feed(), strict=True, **self._dialect)
        while line := take():
            number, text = line
            if self.quotes_are_text or '"' not in text:
                yield number, self._plain(text)
                continue
            pushed_back.appendleft(line)
            taken.clear()
            try:
                cells = next(quoted)
            except csv.Error:
                cells = None
                quoted = csv.reader(feed(), strict=True, **self._dialect)
            if cells is None or (len(taken) > 1 and self._are_rows(taken, cells)):
                pushed_back.extendleft(reversed(taken[1:]))
                yield number, self._parse_bad_quotes(line, taken)
            else:
                yield number, cells if self._width > 1 or len(cells) == 1 else self._plain(text)

    def _plain(self, line: str) -> list[str]:
        if not line.strip("\r\n ") and self._width > 1:
            return []
        cells = self._split(line)
        return [cell.lstrip(" ") for cell in cells] if self._spaced else cells

    def _are_rows(self, lines: list[Line], joined: list[str]) -> bool:
        """Whether lines that `csv` joined at two stray quotes are more likely separate rows."""
        if self._width == 1:
            return False
        split = [self._split(line) for _, line in lines if line.strip()]
        rows = [cells for cells in split if len(cells) == self._width]
        if len(joined) > self._width or len(rows) < 0.8 * len(split):
            return len(joined) > self._width
        if len(joined) < self._width or self.raw_tabs:
            return True
        # Separate rows would have a label column, whose values repeat here or in the sample.
        for number, column in enumerate(zip(*rows, strict=True)):
            counts, seen = Counter(column), self._seen[number] if self._seen else set()
            labels = (cell for cell in column if cell and '"' not in cell)
            known = sum(cell in seen or counts[cell] > 1 for cell in labels)
            if known >= 0.8 * len(rows):
                return True
        return False

    def _parse_bad_quotes(self, line: Line, taken: list[Line]) -> list[str] | Unreadable:
        number, text = line
        if '\\"' in text:
            escaped = next(csv.reader([text], escapechar="\\", **self._dialect))
            if len(escaped) == self._width and not escaped[-1].endswith(("\n", "\r")):
                return escaped
        if len(cells := self._plain(text)) == self._width:
            return cells
        if len(taken) > limits.CELL_LINES:
            raise limits.exceeded(f"The cell on line {number}", limits.CELL_LINES, "lines")
        if sum(len(part) for _, part in taken) > limits.LINE_CHARACTERS:
            what = f"The cell that a quote opens on line {number}"
            raise limits.exceeded(what, limits.LINE_CHARACTERS, "characters")
        return Unreadable("has a quote that is not closed at the end of its cell")
