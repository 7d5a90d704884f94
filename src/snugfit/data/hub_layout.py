"""Which files of a data set's repository an address means. Only their names are looked at."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from snugfit.errors import InputError

Use = Literal["train", "validation"] | None
"""The split to take from a folder that has several. With None, the user must name one."""

_READABLE = r"(csv|tsv|tab|jsonl?|ndjson|parquet|xlsx|txt|conll\w*|iob2?|bio)(\.gz)?"
# These count as data too, so that a small sample beside them is never taken in their place.
_UNREADABLE = re.compile(r".*\.(arrow|zip|zst|zstd|bz2|xz|7z|rar|tar|tgz|tar\.gz|xls|pkl)", re.I)
_DATA = re.compile(rf".*\.{_READABLE}|{_UNREADABLE.pattern}", re.I)
_ABOUT_THE_DATA = re.compile(
    r"(.*/)?(\..*|__.*|(readme|licen[cs]e|requirements|citation)\.txt"
    r"|(dataset_(infos?|dict)|config|state)\.json)",
    re.I,
)
# A name with the words of two splits, such as train_test.csv, goes by the first here.
_SPLIT_WORDS = {
    "test": {"test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"},
    "validation": {"validation", "valid", "val", "dev", "devset"},
    "train": {"train", "training", "trainset"},
}
_HELD_OUT = ("test", "validation")
_SHARD = re.compile(r"(.*?)(\d+)(-of-\d+)([^./]*)(\.[^/]*)")
# After any other word, as in train_fold_1.csv or train-v1.1.json, a number is no shard's.
_NUMBERED = re.compile(
    r"(|.*/|.*(?:part|shard|chunk|data|train|test|validation|valid|dev)[-_.]?)"
    r"(\d+)()()(\.[a-z][^/]*)"
)
_CHOICES_SHOWN = 20


class _Choice(NamedTuple):
    """Files that are read together, such as a split's shards."""

    patterns: Sequence[str]
    split: str | None
    files: list[str]


def choose_files(
    repository: str, path: str, names: Sequence[str], configs: Any, use: Use
) -> list[str]:
    """`names` are all the repository's files, and `configs` is that key of its card.

    `repository` is its address, for the messages.
    """
    if path in names:
        chosen = [path]
    else:
        data = sorted(n for n in names if _DATA.fullmatch(n) and not _ABOUT_THE_DATA.fullmatch(n))
        if re.search(r"[*?[]", path):
            choices = [_Choice([path], None, _matching([path], data))]
        else:
            choices = _declared(configs, path, data) or _by_name(data, path)
        if not any(choice.files for choice in choices):
            raise _nothing_at(repository, path, names, data)
        chosen = _only_choice(repository, path, choices, use).files
    held_out = [name for name in chosen if _split_of(name) in _HELD_OUT]
    is_asked_for = held_out == chosen and _split_of(path) in _HELD_OUT
    if use == "train" and held_out and not is_asked_for:
        cause = f"{held_out[0]} seems to be for testing or validation, and would be trained on"
        raise _refusal(cause, repository, _sets_of_shards(chosen, ""))
    for name in filter(_UNREADABLE.fullmatch, chosen):
        raise InputError(f"The format of {name} cannot be read. {_converted(repository)}")
    return chosen


def class_folder(files: Sequence[str]) -> str | None:
    """The folder that holds these, if they are text files in a subfolder for each class."""
    classes = set(map(posixpath.dirname, files))
    above = set(map(posixpath.dirname, classes))
    if len(classes) < 2 or len(above) > 1 or "" in classes:
        return None
    (folder,) = above
    inside = (name.removeprefix(folder) for name in files)
    return folder if all(n.endswith(".txt") and not _split_of(n) for n in inside) else None


def _only_choice(repository: str, path: str, choices: list[_Choice], use: Use) -> _Choice:
    fitting = [choice for choice in choices if use and choice.split == use]
    if len(fitting) == 1:
        return fitting[0]
    if len(choices) > 1:
        raise _refusal("It holds several sets of files", repository, fitting or choices)
    if use == "train" and choices[0].split in _HELD_OUT and _split_of(path) not in _HELD_OUT:
        raise _refusal(f"It holds only {choices[0].split} rows", repository, choices)
    return choices[0]


def _split_of(name: str) -> str | None:
    """By the innermost part of a path that names one."""
    for part in reversed(name.split("/")):
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)}
        if split := next((s for s, usual in _SPLIT_WORDS.items() if words & usual), None):
            return split
    return None


def _is_split(folder: str) -> bool:
    return any(posixpath.basename(folder).lower() in usual for usual in _SPLIT_WORDS.values())


def _by_name(files: Sequence[str], folder: str) -> list[_Choice]:
    """A split's folder is one choice for each format. Elsewhere, only shards go together."""
    files = [name for name in files if _is_inside(name, folder)]
    if files and class_folder(files) == folder:
        return [_Choice([folder], None, files)]
    in_folders, others = defaultdict(list), []
    for name in files:
        above = (name[: slash.start()] for slash in re.finditer("/", name))
        if split := next((f for f in above if len(f) >= len(folder) and _is_split(f)), None):
            suffix = posixpath.splitext(name.removesuffix(".gz"))[1] + ".gz" * name.endswith(".gz")
            in_folders[split, suffix].append(name)
        else:
            others.append(name)
    return [
        _Choice([f"{split}/**/*{suffix}"], _split_of(split), names)
        for (split, suffix), names in in_folders.items()
    ] + _sets_of_shards(others, folder)


def _sets_of_shards(files: Iterable[str], folder: str) -> list[_Choice]:
    shards = defaultdict(list)
    for name in files:
        if found := _SHARD.fullmatch(name) or _NUMBERED.fullmatch(name):
            start, number, total, digest, suffix = found.groups()
            pattern = f"{start}[0-9]*{total}{'*' * bool(digest)}{suffix}"
            shards[pattern].append((int(number), name))
        else:
            shards[name].append((0, name))
    sets: dict[str, Sequence[str]] = {}
    for pattern, numbered in shards.items():
        numbers, names = zip(*sorted(numbered), strict=True)
        # Shards count up from 0 or 1. train_100.csv and train_1000.csv are two data sets.
        are_shards = numbers[0] < 2 and numbers == tuple(range(numbers[0], numbers[-1] + 1))
        sets |= {pattern: names} if are_shards and names[1:] else {n: (n,) for n in names}
    return [
        _Choice([pattern], _split_of(names[0].removeprefix(folder)), sorted(names))
        for pattern, names in sets.items()
    ]


def _declared(configs: Any, path: str, files: Sequence[str]) -> list[_Choice]:
    """The card's splits: those of the config that `path` names, or else those inside `path`."""
    configs = [c for c in configs if isinstance(c, Mapping)] if isinstance(configs, list) else []
    named = [config for config in configs if config.get("config_name") == (path or "default")]
    if not path:
        named = [config for config in configs if config.get("default")] or named
    choices: list[_Choice] = []
    for config in named or configs:
        folder, entries = str(config.get("data_dir") or "").strip("/"), config.get("data_files")
        entries = _as_list(entries or "**")
        if not all(isinstance(entry, Mapping) for entry in entries):
            choices += _by_name(_matching(_patterns(folder, entries), files), "")
            continue
        for entry in entries:
            patterns = _patterns(folder, entry.get("path"))
            split = _split_of(str(entry.get("split")))
            choices.append(_Choice(patterns, split, _matching(patterns, files)))
    inside = (c for c in choices if named or all(_is_inside(name, path) for name in c.files))
    # Several configs may share a split's files.
    return list({(c.split, *c.files): c for c in inside if c.files}.values())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _patterns(folder: str, declared: Any) -> list[str]:
    return [posixpath.normpath(posixpath.join(folder, str(one))) for one in _as_list(declared)]


def _is_inside(name: str, folder: str) -> bool:
    return not folder or name.startswith(f"{folder}/")


def _matching(patterns: Sequence[str], files: Iterable[str]) -> list[str]:
    def matches(parts: list[str], wanted: list[str]) -> bool:
        if wanted[:1] == ["**"]:
            return any(matches(parts[n:], wanted[1:]) for n in range(len(parts) + 1))
        if not parts or not wanted:
            return parts == wanted
        return fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])

    return [f for f in files if any(matches(f.split("/"), p.split("/")) for p in patterns)]


def _refusal(cause: str, repository: str, choices: Sequence[_Choice]) -> InputError:
    lines = [" ".join(f'"{repository}/{p}"' for p in choice.patterns) for choice in choices]
    if more := lines[_CHOICES_SHOWN:]:
        lines[_CHOICES_SHOWN:] = [f"and {len(more):,} more"]
    return InputError("\n  ".join([f"{cause}. Name the files to read:", *lines]))


def _converted(repository: str) -> str:
    copy = f"{repository.partition('@')[0]}@refs/convert/parquet"
    return f"The Hub keeps a Parquet copy of most data sets: try {copy}."


def _nothing_at(repository: str, path: str, names: Sequence[str], data: list[str]) -> InputError:
    if data:
        return _refusal(f"It has no data file at {path}", repository, _by_name(data, ""))
    scripts = [name for name in names if name.endswith(".py")]
    script = f", only the script {scripts[0]}, and snugfit never runs one" if scripts else ""
    return InputError(f"It has no data files{script}. {_converted(repository)}")
