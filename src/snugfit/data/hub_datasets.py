"""Fetching the files of `hf://datasets/OWNER/NAME[@REVISION][/PATH]` into the Hub's cache."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from snugfit.data.hub_layout import Use, choose_files, class_folder
from snugfit.errors import DiskError, InputError
from snugfit.system.disk import cache_folder, read_json, write_json, writing_to

Commits = dict[str, str]
"""The commit that each `OWNER/NAME@REVISION` stands for."""

_ADDRESS = re.compile(
    r"hf:/+datasets/([\w.-]+/[\w.-]+)(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)
_SECONDS_TO_ANSWER = 30


def is_address(name: str | os.PathLike[str]) -> bool:
    """A `Path` turns the two slashes into one."""
    return bool(re.match(r"hf:[/\\]", os.fspath(name)))


def fetch(address: str, use: Use, commits: Commits) -> list[Path]:
    """A revision that is in `commits` is read at that commit. Any other is added to it."""
    if not (parts := _ADDRESS.fullmatch(address.replace("\\", "/"))):
        raise InputError(
            f"{address[:200]} is not a data set's address. Write it as "
            "hf://datasets/OWNER/NAME[@REVISION][/PATH]."
        )
    # Imported late, since it takes memory from the budget.
    from huggingface_hub import hf_hub_download

    name, revision, path = parts[1], unquote(parts[2] or "main"), (parts[3] or "").strip("/")
    repository = f"hf://datasets/{name}" + (f"@{parts[2]}" if parts[2] else "")
    with _explaining_failures(address):
        found = _contents(name, commits.get(f"{name}@{revision}", revision))
        commit = commits[f"{name}@{revision}"] = found["commit"]
        files = choose_files(repository, path, found["files"], found["configs"], use)
        paths = [
            Path(hf_hub_download(name, file, repo_type="dataset", revision=commit))
            for file in files
        ]
    is_folder = not re.search(r"[*?[]", path) and class_folder(files) is not None
    return [paths[0].parent.parent] if is_folder else paths


def _contents(name: str, revision: str) -> dict[str, Any]:
    """A revision's commit, files and configs. They are cached, so a run can resume offline."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    def cached(revision: str) -> Path:
        return folder / (hashlib.sha256(f"{name}@{revision}".encode()).hexdigest()[:32] + ".json")

    folder = cache_folder() / "hub"
    earlier, api = read_json(cached(revision)), HfApi()
    if earlier.get("commit") == revision:
        return earlier
    try:
        about = api.dataset_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
        commit = about.sha or revision
        found = read_json(cached(commit)) or {
            "commit": commit,
            "files": api.list_repo_files(name, repo_type="dataset", revision=commit),
            "configs": about.card_data and about.card_data.get("configs"),
        }
    except Exception as error:
        if not earlier or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
            raise
        return earlier
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
        with FileLock(folder / "lock"):
            write_json(cached(commit), found)
            write_json(cached(revision), found)
    return found


@contextmanager
def _explaining_failures(address: str) -> Iterator[None]:
    from huggingface_hub import constants, errors, is_offline_mode

    try:
        with writing_to(Path(constants.HF_HUB_CACHE)):
            yield
    except InputError as error:
        raise InputError(f"{address}: {error}") from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"{address} is gated. Accept its terms on its page on the Hugging Face Hub, and log "
            "in with `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{address}: The Hugging Face Hub has no such data set. Check its spelling or, if it "
            "is private, log in with `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{address}: The data set has no such branch, tag or commit.") from error
    except DiskError:
        raise
    except Exception as error:
        # The errors of the network are those of whichever HTTP library huggingface_hub uses.
        if is_offline_mode():
            raise InputError(
                f"{address} is not whole in the cache, and HF_HUB_OFFLINE forbids downloading it. "
                "Unset that variable for one run."
            ) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot fetch {address} from the Hugging Face Hub: {cause}\n"
            "Check the network, and HF_ENDPOINT if you have set it."
        ) from error
