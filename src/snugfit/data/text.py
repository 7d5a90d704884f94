"""A file's bytes as lines of text."""

import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import chardet

from snugfit.data import limits
from snugfit.errors import InputError

# Far more than chardet's default, since a file's first accent may come late.
_DETECTION_BYTES = 48 * 2**20
_ISO_2022_ESCAPE = re.compile(rb"\x1b(?:\$|\([IJ]|N)")


def _unzipped(raw: io.BufferedReader) -> IO[bytes]:
    return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as raw, _unzipped(raw) as file:
        start = file.read(_DETECTION_BYTES)
    # Plain ASCII is no evidence, so chardet is given none. It would answer Windows-1252, which
    # garbles any later UTF-8 without an error, or call a text with a few control characters binary.
    # UTF-16 and ISO-2022 can also keep below 128, but they show by their zeros and escapes.
    is_plain = start.isascii() and b"\0" not in start and not _ISO_2022_ESCAPE.search(start)
    found = chardet.detect(
        b"" if is_plain else start,
        max_bytes=len(start) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        empty_input_encoding="utf-8",
    )
    if found["encoding"] is None:
        raise InputError("It is not text. If it is, name its --encoding.")
    return found["encoding"].lower()


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or _detect_encoding(path)
        self.bytes_read = 0

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1, with their line ends."""
        for number, line in enumerate(self.parts(limits.LINE_CHARACTERS + 1), start=1):
            if len(line) > limits.LINE_CHARACTERS:
                raise limits.exceeded(f"Line {number}", limits.LINE_CHARACTERS, "characters")
            yield number, line

    def parts(self, max_characters: int) -> Iterator[str]:
        """The file's lines. One that is longer than `max_characters` comes in several parts."""
        with self.path.open("rb") as raw, self._decoded(raw) as file:
            number = 1
            try:
                while part := file.readline(max_characters):
                    if number % 256 == 0 or len(part) > 4096:
                        self.bytes_read = raw.tell()
                    number += part[-1] in "\r\n"
                    # Files that were joined keep a byte-order mark each.
                    yield part.removeprefix("\ufeff")
            except UnicodeDecodeError as error:
                # The decoder works a block ahead of the line that is being read.
                number += error.object.count(b"\n", 0, error.start)
                raise InputError(
                    f"Line {number} has a byte that is not {self.encoding}. "
                    "Name the file's --encoding, such as utf-8, cp1252 or latin-1."
                ) from error

    def _decoded(self, raw: io.BufferedReader) -> IO[str]:
        try:
            return io.TextIOWrapper(_unzipped(raw), self.encoding, newline="")
        except LookupError as error:
            raise InputError(
                f"--encoding {self.encoding} is unknown. Usual ones are utf-8, cp1252 and utf-16."
            ) from error
