"""A word a line, with blank lines between sentences: CoNLL columns and CoNLL-U.

A record is a sentence, and each of its cells is a column's values.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from snugfit.data import limits
from snugfit.data.table import Cells, Record, Table, Unreadable, peek
from snugfit.data.text import TextFile

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = {"word", "words", "token", "tokens", "form", "text"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}
_SETTING = re.compile(r"#\s*[\w.:-]+( id)?\s*=\s")


def _split(line: str) -> list[str]:
    line = line.strip(" \r\n").rstrip("\t ")
    # Not str.split, which would take a word apart at a no-break space.
    return re.split(r" *\t[\t ]*" if "\t" in line else " +", line) if line else []


def looks_like_conllu(sample: list[str]) -> bool:
    words = [line for line in sample if line.strip() and line[0] != "#"]
    return sum(bool(re.match(r"\d[-.\d]*(\t[^\t]*){9}", w)) for w in words) > len(words) / 2


def looks_like_conll(sample: list[str]) -> bool:
    lines = [_split(line) for line in sample if not _SETTING.match(line)]
    words = [cells for cells in lines if cells]
    if not words:
        return False
    width, count = Counter(map(len, words)).most_common(1)[0]
    tags = [cells[-1] for cells in words]
    sentences = sum(
        bool(cells) and not above for above, cells in zip([[], *lines], lines, strict=False)
    )
    spaced = sum(" " in cell for cells in words for cell in cells)
    prefixed = sum(bool(re.fullmatch(r"O|[BIESLU]-\S+", tag)) for tag in tags) > 0.9 * len(tags)
    parted = 1 < sentences < 0.7 * len(words) and len(set(tags)) <= 0.6 * len(tags)
    return (
        width > 1
        and count >= 0.8 * len(words)
        and spaced < 0.1 * len(words)
        and (prefixed or parted)
    )


def read_conllu(file: TextFile) -> Table:
    def word(line: str, first: bool) -> list[str] | None:
        cells = line.strip().split("\t")
        # A range such as 3-4 spells two words that follow, and 5.1 is a word that was left out.
        return None if line[0] == "#" or re.fullmatch(r"\d+[-.]\d+", cells[0]) else cells

    records = _sentences(file.lines(), word, len(_CONLLU))
    return Table("conllu", _CONLLU, records, task="tag", roles={"text": 1, "label": 3})


def read_conll(file: TextFile) -> Table:
    sample, lines = peek(file.lines())
    words = [(n, _split(line)) for n, line in sample if line.strip() and not _SETTING.match(line)]
    width = Counter(len(cells) for _, cells in words).most_common(1)[0][0] if words else 1
    limits.check_width(width)
    columns = [str(number) for number in range(width)]
    header = [cell.casefold() for cell in words[0][1]] if words else []
    named = len(header) == width and bool(_WORD_NAMES & {*header} and _TAG_NAMES & {*header})
    if named:
        columns, lines = words[0][1], (line for line in lines if line[0] > words[0][0])
        text = next(number for number, name in enumerate(header) if name in _WORD_NAMES)
    else:
        # Some files number the words in their first column.
        text = int(width > 2 and sum(cells[0].isdecimal() for _, cells in words) > 0.8 * len(words))

    def word(line: str, first: bool) -> list[str] | None:
        cells = _split(line)
        # "#" starts words too, so a comment must also not have a word's shape.
        comment = first and line[0] == "#" and (len(cells) != width or _SETTING.match(line))
        return None if comment or cells[0].upper() == "-DOCSTART-" else cells

    roles = {"text": text} | ({"label": width - 1} if width - 1 > text else {})
    return Table("conll", columns, _sentences(lines, word, width), named, task="tag", roles=roles)


def _sentences(
    lines: Iterator[tuple[int, str]], word: Callable[[str, bool], list[str] | None], width: int
) -> Iterator[Record]:
    words: list[list[str]] = []
    start = size = 0
    odd_line: int | None = None

    def record() -> Record:
        cells: Cells = [list(column) for column in zip(*words, strict=False)]
        if odd_line:
            return odd_line, Unreadable("has a word with too few or too many columns")
        return start, cells

    for number, line in lines:
        if not line.strip():
            if words:
                yield record()
            words, odd_line, size = [], None, 0
        elif (cells := word(line, not words)) is not None:
            start, size = start if words else number, size + len(line)
            odd_line = odd_line or (number if len(cells) != width else None)
            words.append(cells[:width])
            if len(words) > limits.SENTENCE_WORDS or size > limits.LINE_CHARACTERS:
                remedy = "A blank line must end each sentence."
                raise limits.past(
                    f"The sentence on line {start}", limits.SENTENCE_WORDS, "words", remedy
                )
    if words:
        yield record()
