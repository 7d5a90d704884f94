"""A word a line, with blank lines between sentences: CoNLL columns and CoNLL-U.

A record is a sentence, and each of its cells is a column's values.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from snugfit.data import limits
from snugfit.data.schema import TAGGED_WORDS
from snugfit.data.table import Cells, Record, Table, Unreadable, peek
from snugfit.data.text import TextFile

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = {"word", "words", "token", "tokens", "form", "text"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}
_PREFIXED = re.compile(r"O|[BIESLU]-\S.*")
_SETTING = re.compile(r"#\s*[\w.:-]+( id)?\s*=\s")


def _split(line: str) -> list[str]:
    line = line.strip(" \r\n").rstrip("\t ")
    # Not str.split, which would take a word apart at a no-break space.
    return re.split(r" *\t[\t ]*" if "\t" in line else " +", line) if line else []


def looks_like_conllu(sample: list[str]) -> bool:
    words = [line for line in sample if line.strip() and line[0] != "#"]
    return sum(bool(re.match(r"\d[-.\d]*(\t[^\t]*){9}", w)) for w in words) > len(words) / 2


def is_numbered_words(sample: list[str]) -> bool:
    """A number, a word and a tag or two, which people also call CoNLL-U."""
    return _width([cells for line in sample if line[0] != "#" and (cells := _split(line))]) <= 4


def _width(words: list[list[str]]) -> int:
    """A tag with a space makes its line wider, so the lines that are tagged O count first."""
    outside = [cells for cells in words if cells[-1] == "O" and len(cells) > 1]
    usual = _commonest_width(words)
    if outside and (width := _commonest_width(outside)) < usual:
        fitting = sum(len(_with_whole_tag(cells, width)) == width for cells in words)
        return width if fitting >= 0.9 * len(words) else usual
    return usual


def _commonest_width(words: list[list[str]]) -> int:
    return Counter(map(len, words)).most_common(1)[0][0] if words else 1


def _with_whole_tag(cells: list[str], width: int) -> list[str]:
    """Join a last tag such as `B-Job Title` again, unless what follows is a tag itself."""
    if width < 2 or len(cells) <= width or cells[width - 1] == "O":
        return cells
    first, *rest = (bool(_PREFIXED.fullmatch(cell)) for cell in cells[width - 1 :])
    return [*cells[: width - 1], " ".join(cells[width - 1 :])] if first and not any(rest) else cells


def looks_like_conll(sample: list[str], known_tags: Collection[str] | None = None) -> bool:
    """A model's `known_tags` are given for a file to predict on, which may well be sentences."""
    lines = [_split(line) for line in sample if not _SETTING.match(line)]
    words = [cells for cells in lines if cells]
    width = _width(words)
    words = [_with_whole_tag(cells, width) for cells in words]
    regular = sum(len(cells) == width for cells in words) >= 0.8 * len(words)
    if width == 1 or not regular:
        return regular and known_tags is not None
    tags = [cells[-1] for cells in words]
    sentences = sum(
        bool(cells) and not above for above, cells in zip([[], *lines], lines, strict=False)
    )
    prefixed = sum(bool(_PREFIXED.fullmatch(tag)) for tag in tags) > 0.9 * len(tags)
    spaced = sum(" " in cell for cells in words for cell in cells[: width - prefixed])
    parted = 1 < sentences < 0.7 * len(words) and len(set(tags)) <= 0.6 * len(tags)
    if known_tags is not None and not prefixed:
        # Sentences of one length can end alike too, but not in tags.
        tabbed = sum("\t" in line for line in sample) >= 0.8 * len(words)
        known = sum(tag in known_tags for tag in tags) > 0.5 * len(tags)
        capitals = not any(map(str.islower, "".join(tags))) and any(map(str.isupper, tags))
        parted = known or (parted and (tabbed or capitals))
    return spaced < 0.1 * len(words) and (prefixed or parted)


def read_conllu(file: TextFile) -> Table:
    def word(line: str, first: bool) -> list[str] | None:
        cells = line.strip().split("\t")
        # A range such as 3-4 spells two words that follow, and 5.1 is a word that was left out.
        return None if line[0] == "#" or re.fullmatch(r"\d+[-.]\d+", cells[0]) else cells

    records = _sentences(file.lines(), word, len(_CONLLU))
    return Table("conllu", _CONLLU, records, schema=TAGGED_WORDS, roles={"text": 1, "label": 3})


def read_conll(file: TextFile) -> Table:
    sample, lines = peek(file.lines())
    words = [(n, _split(line)) for n, line in sample if line.strip() and not _SETTING.match(line)]
    width = _width([cells for _, cells in words])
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
        cells = _split(line) if "\t" in line else _with_whole_tag(_split(line), width)
        # "#" starts words too, so a comment must also not have a word's shape.
        comment = first and line[0] == "#" and (len(cells) != width or _SETTING.match(line))
        return None if comment or cells[0].upper() == "-DOCSTART-" else cells

    roles = {"text": text} | ({"label": width - 1} if width - 1 > text else {})
    return Table(
        "conll", columns, _sentences(lines, word, width), named, schema=TAGGED_WORDS, roles=roles
    )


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
