"""A file's bytes as lines of text."""

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import chardet

from snugfit.data import limits
from snugfit.errors import InputError

_EVIDENCE_BYTES = 200_000
# No decoder gives a lone surrogate, so one can mark a bad byte until its line is known.
_BAD_BYTE = "\udcff"
codecs.register_error("snugfit", lambda error: (_BAD_BYTE, error.end))


def _unzipped(raw: io.BufferedReader) -> IO[bytes]:
    return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw


def _tells_encoding(content: bytes) -> bool:
    return not content.isascii() or b"\0" in content or b"\x1b$" in content


def _detect_encoding(path: Path) -> str:
    # chardet reads 200 kB, and the first accent may come later: show it the lines that tell.
    evidence = b""
    with path.open("rb") as raw, _unzipped(raw) as file:
        while len(evidence) < _EVIDENCE_BYTES and (block := file.read(2**16)):
            block += file.readline(_EVIDENCE_BYTES)
            if _tells_encoding(block):
                # In UTF-16 and UTF-32 a line does not end where its bytes seem to.
                lines = [block] if b"\0" in block else block.splitlines(keepends=True)
                evidence += b"".join(line for line in lines if _tells_encoding(line))
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(evidence, encoding_era=era, prefer_superset=True)["encoding"]
    if encoding is None:
        raise InputError("It is not text. If it is, name its --encoding.")
    return encoding.lower()


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or _detect_encoding(path)
        self.bytes_read = 0

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1, with their line ends."""
        for number, line in enumerate(self.parts(limits.LINE_CHARACTERS + 1), start=1):
            if len(line) > limits.LINE_CHARACTERS:
                raise limits.past(f"Line {number}", limits.LINE_CHARACTERS, "characters")
            yield number, line

    def parts(self, most: int) -> Iterator[str]:
        """Lines, of which a longer one than `most` characters comes in several parts."""
        with self.path.open("rb") as raw, self._decoded(raw) as file:
            number = 1
            while part := file.readline(most):
                if _BAD_BYTE in part:
                    raise InputError(
                        f"Line {number} has a byte that is not {self.encoding}. "
                        "Name the file's --encoding, such as utf-8, cp1252 or latin-1."
                    )
                if number % 256 == 0 or len(part) > 4096:
                    self.bytes_read = raw.tell()
                number += part[-1] in "\r\n"
                # Files that were joined keep a byte-order mark each.
                yield part.removeprefix("\ufeff")

    def _decoded(self, raw: io.BufferedReader) -> IO[str]:
        try:
            return io.TextIOWrapper(_unzipped(raw), self.encoding, "snugfit", newline="")
        except LookupError as error:
            raise InputError(
                f"--encoding {self.encoding} is unknown. Usual ones are utf-8, cp1252 and utf-16."
            ) from error
