"""Expanding paths and globs to files, detecting their format, and opening them as tables."""

import glob
import gzip
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.data.formats import conll, delimited, folder, jsons, lines
from snugfit.data.hub_datasets import Commits, fetch, is_address
from snugfit.data.hub_layout import Use
from snugfit.data.messages import holds_messages
from snugfit.data.schema import Target
from snugfit.data.table import Table
from snugfit.data.text import TextFile
from snugfit.errors import InputError, did_you_mean, listing

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_DATA_SUFFIXES = _TABLE_SUFFIXES | {".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".conllu"}
_OTHER_SPREADSHEETS = "It is an old, encrypted or OpenDocument workbook. Save it as .xlsx or CSV."
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": _OTHER_SPREADSHEETS,
    b"BZh91AY": "It is compressed with bzip2. Unpack it, or use gzip.",
    b"\xfd7zXZ": "It is compressed with xz. Unpack it, or use gzip.",
    b"\x28\xb5\x2f\xfd": "It is compressed with zstd. Unpack it, or use gzip.",
}


class Source(NamedTuple):
    """What one of the user's names stands for. A glob or an address may mean several files."""

    paths: list[Path]
    address: str | None = None
    """If the files were fetched from the Hub."""

    @property
    def name(self) -> str:
        more = f" and {len(self.paths) - 1:,} more" if self.paths[1:] else ""
        return self.address or self.paths[0].name + more


class Files(list[Path]):
    """The files of all the sources, in order."""

    def __init__(self, sources: Iterable[Source], commits: Commits) -> None:
        self.sources, self.commits = list(sources), commits
        super().__init__(path for source in self.sources for path in source.paths)


def paths_in(
    data: Any, use: Use = None, commits: Commits | None = None, *, strings_are_texts: bool = False
) -> Files | None:
    """The files that `data` names, or None if `data` is in-memory rows.

    `use` and `commits` choose among the files of a data set on the Hub.
    """
    if isinstance(data, Files):
        return data
    names = data if isinstance(data, list | tuple) and data else [data]
    kinds = os.PathLike if strings_are_texts and names is data else str | os.PathLike
    if not all(isinstance(name, kinds) for name in names):
        return None
    commits = dict(commits or {})
    sources = [
        Source(fetch(os.fspath(name), use, commits), os.fspath(name))
        if is_address(name)
        else Source(_expand(os.path.expanduser(name)))
        for name in names
    ]
    return Files(sources, commits)


def full_name(name: str) -> str:
    """A file's name or a glob that means the same in any working folder."""
    # Not resolved, since a link in the Hub's cache leads to a name without its suffix.
    return name if is_address(name) else str(Path(os.path.expanduser(name)).absolute())


def training_files(data: Any, valid: Any, commits: Commits | None = None) -> tuple[Any, Any]:
    """The training and the validation data, each as `Files` unless it is in-memory rows."""
    files = paths_in(data, "train", commits)
    commits = (commits or {}) | (files.commits if files else {})
    return files or data, paths_in(valid, "validation", commits) or valid


def mix_sources(files: Files | None, shares: int) -> list[int]:
    """The number of each file's source. There must be a source for each of so many shares."""
    if files is None:
        raise InputError("--mix needs a list of files, one for each share. Save the rows to files.")
    if len(files.sources) != shares:
        raise InputError(
            f"--mix needs one share for each data source, but there are {shares} for these "
            f"{len(files.sources)}: {listing(source.name for source in files.sources)}.\n"
            "A quoted glob is one source, however many files it matches."
        )
    return [number for number, source in enumerate(files.sources) for _ in source.paths]


def _expand(name: str) -> list[Path]:
    path = Path(name)
    if not os.path.exists(name):
        found = sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if matches := list(filter(os.path.exists, found)):
            return [path for match in matches for path in _expand(match)]
        siblings = glob.glob(glob.escape(str(path.parent)) + "/*")  # noqa: PTH207
        hint = did_you_mean(path.name, (Path(other).name for other in siblings))
        raise InputError(f"There is no file {name[:200]}.{hint}")
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device. Give - to read standard input.")
    inside = [path / entry for entry in folder.visible_names(path)]
    tables = [entry for entry in inside if _suffix(entry) in _DATA_SUFFIXES]
    if tables and not any(entry.is_dir() for entry in inside):
        # Reading them all would mix a test file in with the training rows.
        raise InputError(
            f"{path} holds data files, not a folder for each class. Name one, such as {tables[0]}, "
            "or several with a glob."
        )
    return [path]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_table(
    path: Path,
    target: Target | None,
    expected: set[str],
    known_tags: Collection[str] | None,
    *,
    format: str | None,
    encoding: str | None,
    sheet: str | None,
    has_columns: bool,
) -> Table:
    """`expected` holds the column names given by the user or by the trained model.

    `known_tags` holds a tagger's tags when the file is opened for prediction. `has_columns`
    says that the user named a column, so that the file must be a table.
    """
    if path.is_dir():
        return folder.read_folder(path, encoding, keep_line_ends=target is Target.TAGS)
    # pyarrow and openpyxl are imported lazily, since they take memory from the budget.
    match format or _binary_format(path):
        case "parquet":
            from snugfit.data.formats.parquet import read_parquet

            return read_parquet(path)
        case "excel":
            from snugfit.data.formats.excel import read_excel

            return read_excel(path, sheet, expected)
    file = TextFile(path, encoding)
    format = format or _text_format(file, target, expected, known_tags, has_columns=has_columns)
    if format in ("csv", "tsv"):
        table = delimited.read_delimited(file, expected, tabs_only=format == "tsv")
    else:
        table = {
            "jsonl": jsons.read_json_lines,
            "json": lambda file: jsons.read_json(file, target),
            "conll": conll.read_conll,
            "conllu": conll.read_conllu,
            "fasttext": lines.read_fasttext,
            "text": lines.read_plain_text,
        }[format](file)
    table.details |= {"encoding": file.encoding, "encoding_given": bool(encoding)}
    table.bytes_read = lambda: file.bytes_read
    return table


def _binary_format(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(100)
    for magic, message in _UNREADABLE.items():
        if start.startswith(magic):
            raise InputError(message)
    if start.startswith(b"PK\x03\x04"):
        if b"opendocument" in start:
            raise InputError(_OTHER_SPREADSHEETS)
        if _suffix(path) == ".zip":
            raise InputError("It is a zip archive. Unpack it first.")
        return "excel"
    return "parquet" if start.startswith(b"PAR1\x15") or _suffix(path) == ".parquet" else None


def _text_format(
    file: TextFile,
    target: Target | None,
    expected: set[str],
    known_tags: Collection[str] | None,
    *,
    has_columns: bool,
) -> str:
    """Detect the format from the content where possible, since files are often misnamed."""
    suffix = _suffix(file.path)
    sample = list(itertools.islice(file.parts(2**14), 300))
    content = [line.strip() for line in sample if line.strip()]
    if not content:
        return "text"
    starts_like_json = re.match(r'(\[\s*)?\{\s*"|\[\s*\[', "".join(content[:3]))
    if starts_like_json or suffix in (".json", ".jsonl", ".ndjson"):
        return _json_format(content, suffix)
    labelled = sum(bool(lines.LABEL_MARK.match(line)) for line in content) > len(content) / 2
    if labelled and not (suffix == ".csv" and re.match(r"\S*?[,;]", content[0])):
        return "fasttext"
    if conll.looks_like_conllu(sample, named_as_table=suffix in _TABLE_SUFFIXES):
        return "conllu"
    if suffix == ".conllu":
        return "conll" if conll.is_numbered_words(sample) else "conllu"
    if re.search(r"\.(conll\w*|iob2?|bio)\b", file.path.name.lower()):
        return "conll"
    tagged = target in (None, Target.TAGS) and suffix != ".csv"
    if tagged and conll.looks_like_conll(sample, None if suffix in _TABLE_SUFFIXES else known_tags):
        return "conll"
    if suffix in _TABLE_SUFFIXES or has_columns:
        return "csv"
    # Prose has commas too, so require a header or another separator to treat it as a table.
    dialect = delimited.find_dialect(sample, expected)
    regular = dialect.separator != "," and dialect.regular >= 0.9
    if dialect.names > 1 or regular:
        return "csv"
    return "conll" if target is Target.TAGS and known_tags is None else "text"


def _json_format(content: list[str], suffix: str) -> str:
    # One line that is a list of turns is one chat.
    if len(content) == 1 and suffix != ".json" and holds_messages(content[0]):
        return "jsonl"
    if len(content) < 2 or content[0] in ("[", "{"):
        return "json"
    whole_lines = sum(bool(re.fullmatch(r'\{.*\}|\[.*\]|".*"', line)) for line in content[:20])
    named_lines = suffix in (".jsonl", ".ndjson") and not re.match(r"\[\s*\{", content[0])
    return "jsonl" if named_lines or whole_lines > len(content[:20]) / 2 else "json"


@contextmanager
def reading(path: Path | None) -> Iterator[None]:
    """Name the file in every error."""
    if path is None:
        yield
        return
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or cut short: {error}.") from error
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}.") from error


def digest_of_files(paths: Iterable[Path], settings: str) -> str:
    key = hashlib.sha256(settings.encode())
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            key.update(os.fsencode(file.resolve()))
            # The reader reports unreadable files later, with a better message.
            with suppress(OSError), file.open("rb") as content:
                key.update(hashlib.file_digest(content, "sha256").digest())
    return key.hexdigest()[:32]
