"""One row per line: plain text, and fastText's labelled lines."""

import re

from snugfit.data.schema import TEXTS_OR_CHATS
from snugfit.data.table import Cells, Table
from snugfit.data.text import TextFile

LABEL_MARK = re.compile(r"(?<!\S)__label__(\S*)[ \t]*", re.IGNORECASE)


def read_plain_text(file: TextFile) -> Table:
    records = ((number, [line.rstrip("\r\n")]) for number, line in file.lines())
    return Table("text", ["text"], records, schema=TEXTS_OR_CHATS)


def read_fasttext(file: TextFile) -> Table:
    records = ((number, _labelled(line)) for number, line in file.lines())
    return Table("fasttext", ["text", "label"], records)


def _labelled(line: str) -> Cells:
    if not line.strip():
        return []
    labels = LABEL_MARK.findall(line)
    return [LABEL_MARK.sub("", line).strip(), labels if len(labels) > 1 else "".join(labels)]
