"""The data and the options that a run stores, so that `snugfit train --out DIR` can repeat it."""

import itertools
from collections.abc import Mapping
from typing import Any

from snugfit.config.options import TrainOptions
from snugfit.data.sources import Files, Source, paths_in, training_files

_NOT_STORED = {"out", "config", "overwrite", "time_limit"}


def with_files(
    data: Any, options: TrainOptions, stored: Mapping[str, Any] | None
) -> tuple[Any, TrainOptions]:
    """Find the data's files. Those on the Hub are read at the commits of the `stored` command."""
    data, valid = training_files(data, options.valid, (stored or {}).get("hub_commits"))
    return data, options.updated(valid=valid)


def command_to_store(data: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`data` and the `given` options are as `with_files` returned them."""
    stored = {name: value for name, value in given.items() if name not in _NOT_STORED}
    commits: dict[str, str] = {}
    for files in (data, stored.get("valid")):
        commits |= files.commits if isinstance(files, Files) else {}
    if "valid" in stored:
        stored["valid"] = _flat(_names_by_source(stored["valid"]))
    names = _names_by_source(data)
    command = {"data": _flat(names), "options": stored, "hub_commits": commits}
    return command | {"source_sizes": list(map(len, names))}


def stored_data(stored: Mapping[str, Any]) -> Files | None:
    """None if the run was given in-memory rows."""
    if not (files := paths_in(stored["data"], "train", stored.get("hub_commits"))):
        return None
    # The files that a glob matched are stored one by one, but are one source.
    found, sources = iter(files.sources), []
    for size in stored.get("source_sizes") or [1] * len(files.sources):
        parts = list(itertools.islice(found, size))
        sources.append(Source([path for part in parts for path in part.paths], parts[0].address))
    return Files(sources, files.commits)


def _names_by_source(data: Any) -> list[list[str]]:
    return [
        [source.address] if source.address else [str(path.resolve()) for path in source.paths]
        for source in (data.sources if isinstance(data, Files) else ())
    ]


def _flat(names: list[list[str]]) -> list[str] | None:
    return list(itertools.chain(*names)) or None
