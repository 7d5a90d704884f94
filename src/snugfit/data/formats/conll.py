"""CoNLL and CoNLL-U: one word per line, with blank lines between sentences.

A record is a sentence, and each cell is the list of one column's values.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise

from snugfit.data import limits
from snugfit.data.schema import TAGGED_WORDS
from snugfit.data.table import Cells, Record, Table, Unreadable, peek
from snugfit.data.text import TextFile

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = {"word", "words", "token", "tokens", "form", "text"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos", "upos"}
_PREFIXED = re.compile(r"O|[BIESLU]-\S.*")
_METADATA = re.compile(r"#\s*[\w.:-]+( id)?\s*=\s")


def _split(line: str) -> list[str]:
    line = line.strip(" \r\n").rstrip("\t ")
    # str.split would also split a word at a no-break space.
    return re.split(r" *\t[\t ]*" if "\t" in line else " +", line) if line else []


def looks_like_conllu(sample: list[str], *, named_as_table: bool) -> bool:
    """GLUE's tables also have a number and nine more columns, but no sentences."""
    lines = [line for line in sample if line.strip() and line[0] != "#"]
    words = [line for line in lines if re.match(r"\d[-.\d]*(\t[^\t]*){9}", line)]
    if len(words) <= len(lines) / 2:
        return False
    has_header = words[0] != lines[0]
    has_sentences = sum(word.startswith("1\t") for word in words) > 1
    is_divided = any(not line.strip() for line in sample)
    return (has_sentences and is_divided) or not (named_as_table or has_header)


def is_numbered_words(sample: list[str]) -> bool:
    """Whether lines hold just an index, a word and a tag or two, as some .conllu files do."""
    return _width([cells for line in sample if line[0] != "#" and (cells := _split(line))]) <= 4


def _width(words: list[list[str]]) -> int:
    """The number of columns. Lines tagged O take priority, since other tags may contain spaces."""
    outside = [cells for cells in words if cells[-1] == "O" and len(cells) > 1]
    usual = _commonest_width(words)
    if outside and (width := _commonest_width(outside)) < usual:
        fitting = sum(len(_rejoin_tag(cells, width)) == width for cells in words)
        return width if fitting >= 0.9 * len(words) else usual
    return usual


def _commonest_width(words: list[list[str]]) -> int:
    return Counter(map(len, words)).most_common(1)[0][0] if words else 1


def _rejoin_tag(cells: list[str], width: int) -> list[str]:
    """Rejoin a last tag with a space, such as `B-Job Title`, unless the next cell is also a tag."""
    if width < 2 or len(cells) <= width or cells[width - 1] == "O":
        return cells
    first, *rest = (bool(_PREFIXED.fullmatch(cell)) for cell in cells[width - 1 :])
    return [*cells[: width - 1], " ".join(cells[width - 1 :])] if first and not any(rest) else cells


def looks_like_conll(sample: list[str], known_tags: Collection[str] | None = None) -> bool:
    """`known_tags` is given when predicting, where the file may hold plain sentences instead."""
    lines = [_split(line) for line in sample if not _METADATA.match(line)]
    words = [cells for cells in lines if cells]
    width = _width(words)
    words = [_rejoin_tag(cells, width) for cells in words]
    regular = sum(len(cells) == width for cells in words) >= 0.8 * len(words)
    if width == 1 or not regular:
        return regular and known_tags is not None
    tags = [cells[-1] for cells in words]
    sentences = sum(bool(cells) and not above for above, cells in pairwise([[], *lines]))
    prefixed = sum(bool(_PREFIXED.fullmatch(tag)) for tag in tags) > 0.9 * len(tags)
    spaced = sum(" " in cell for cells in words for cell in cells[: width - prefixed])
    tagged = 1 < sentences < 0.7 * len(words) and len(set(tags)) <= 0.6 * len(tags)
    if known_tags is not None and not prefixed:
        # Plain sentences can also have equal lengths and endings, so look for real tags.
        tabbed = sum("\t" in line for line in sample) >= 0.8 * len(words)
        known = sum(tag in known_tags for tag in tags) > 0.5 * len(tags)
        capitals = not any(map(str.islower, "".join(tags))) and any(map(str.isupper, tags))
        tagged = known or (tagged and (tabbed or capitals))
    return spaced < 0.1 * len(words) and (prefixed or tagged)


def read_conllu(file: TextFile) -> Table:
    def word(line: str, first: bool) -> list[str] | None:
        cells = line.strip().split("\t")
        # Skip comments, multiword tokens (3-4) and empty nodes (5.1).
        return None if line[0] == "#" or re.fullmatch(r"\d+[-.]\d+", cells[0]) else cells

    records = _sentences(file.lines(), word, len(_CONLLU))
    return Table("conllu", _CONLLU, records, schema=TAGGED_WORDS, roles={"text": 1, "label": 3})


def read_conll(file: TextFile) -> Table:
    sample, lines = peek(file.lines())
    words = [(n, _split(line)) for n, line in sample if line.strip() and not _METADATA.match(line)]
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
        cells = _split(line) if "\t" in line else _rejoin_tag(_split(line), width)
        # A word can start with "#" too, so a comment must also not look like a word line.
        comment = first and line[0] == "#" and (len(cells) != width or _METADATA.match(line))
        return None if comment or cells[0].upper() == "-DOCSTART-" else cells

    roles = {"text": text} | ({"label": width - 1} if width - 1 > text else {})
    records = _sentences(lines, word, width)
    return Table("conll", columns, records, named, schema=TAGGED_WORDS, roles=roles)


def _sentences(
    lines: Iterator[tuple[int, str]], word: Callable[[str, bool], list[str] | None], width: int
) -> Iterator[Record]:
    words: list[list[str]] = []
    start = size = 0
    bad_line: int | None = None

    def record() -> Record:
        cells: Cells = [list(column) for column in zip(*words, strict=False)]
        if bad_line:
            return bad_line, Unreadable("has a word with too few or too many columns")
        return start, cells

    for number, line in lines:
        if not line.strip():
            if words:
                yield record()
            words, bad_line, size = [], None, 0
        elif (cells := word(line, not words)) is not None:
            start, size = start if words else number, size + len(line)
            bad_line = bad_line or (number if len(cells) != width else None)
            words.append(cells[:width])
            if len(words) > limits.SENTENCE_WORDS or size > limits.LINE_CHARACTERS:
                what = f"The sentence on line {start}"
                remedy = "A blank line must end each sentence."
                raise limits.exceeded(what, limits.SENTENCE_WORDS, "words", remedy)
    if words:
        yield record()
