"""Where scratch files live, and writing so that a kill leaves the old file or the new one."""

import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from safetensors import SafetensorError

from snugfit.errors import DiskError, InputError, SnugfitError
from snugfit.system.units import show_size

_UNUSED_SECONDS = 30 * 86400
_WAITS_FOR_A_FILE = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8)
_BAD_PATHS = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)


def real_path(path: Path) -> Path:
    """With every link followed. Before Python 3.13, `Path.resolve` fails on a loop of links."""
    return Path(os.path.realpath(path))


def is_within(path: Path, other: Path) -> bool:
    """Whether `path` is `other` or lies inside it, by whatever names and links they are given."""
    # A link lies in one folder, and may lead to another.
    target, place = real_path(path), real_path(path.parent) / path.name
    named = () if path.name == ".." else place.parents
    for candidate in {target, *target.parents, *named}:
        with suppress(OSError):
            if candidate.samefile(other):
                return True
    return target == real_path(other)


def cache_folder() -> Path:
    """For token stores and offloaded tensors. The temporary folder is often held in RAM."""
    folder = Path(os.environ.get("SNUGFIT_CACHE") or platformdirs.user_cache_dir("snugfit"))
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def stores_folder() -> Path:
    """For folders that can be made again, and are removed once they lie unused."""
    folder = cache_folder() / "stores"
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
    return folder


def new_draft() -> Path:
    """An empty folder among the stores, for its maker to remove."""
    with writing_to(stores := stores_folder()):
        for folder in stores.iterdir():
            with suppress(OSError):
                if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                    shutil.rmtree(folder)
        return Path(tempfile.mkdtemp(dir=stores, prefix="draft-"))


def build_once(folder: Path, build: Callable[[Path], object]) -> bool:
    """Make a folder among the stores appear whole. Says whether it had to be built."""
    with writing_to(folder.parent):
        if missing := not folder.exists():
            draft = new_draft()
            try:
                build(draft)
                # Another process may have built the same meanwhile.
                with suppress(OSError):
                    rename(draft, folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        os.utime(folder)
    return missing


def is_full_disk(error: BaseException) -> bool:
    """Also as Rust libraries and `tempfile` say it."""
    if isinstance(error, SnugfitError):
        return False
    spellings = ("No space left on device", "Disk quota exceeded", "No usable temporary directory")
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    return full or any(spelling in str(error) for spelling in spellings)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Explain a failure to write to this file or folder, such as a full disk."""
    try:
        yield
    except Exception as error:
        problem = f"Cannot write to {path}: {getattr(error, 'strerror', None) or error}."
        if is_full_disk(error):
            remedy = "Make room there (SNUGFIT_CACHE moves snugfit's cache)."
            raise DiskError(f"{problem}\n{remedy}") from error
        if not _is_failure_at(path, error):
            raise
        if isinstance(error, PermissionError):
            problem += "\nClose any program that has its files open, and check its permissions."
        is_bad_path = getattr(error, "errno", None) in _BAD_PATHS
        raise (InputError if is_bad_path else DiskError)(problem) from error


def _is_failure_at(path: Path, error: Exception) -> bool:
    """What is written may come from the user's generator, whose own files or network can fail."""
    if not isinstance(error, OSError):
        return isinstance(error, SafetensorError)
    if error.errno is None or isinstance(error, ConnectionError | TimeoutError):
        return False
    if not isinstance(name := error.filename2 or error.filename, str | Path):
        return True
    # A file's draft lies beside it, and a folder's parents may have to be made.
    nearby = real_path(path) if os.path.isdir(path) else real_path(path).parent
    return is_within(Path(name), nearby) or is_within(path, Path(name))


def require_space(sizes: dict[Path, int]) -> None:
    """Refuse now what would fill a disk later. Folders on one disk share its free space."""
    by_disk: dict[int, list[Path]] = {}
    for folder in (folder for folder, size in sizes.items() if size):
        by_disk.setdefault(folder.stat().st_dev, []).append(folder)
    for folders in by_disk.values():
        if (free := shutil.disk_usage(folders[0]).free) < sum(map(sizes.__getitem__, folders)):
            needs = " and ".join(f"{show_size(sizes[folder])} in {folder}" for folder in folders)
            raise DiskError(
                f"This job needs {needs}, but that disk has only {show_size(free)} free.\n"
                "Make room there, allow more memory, or use another disk (SNUGFIT_CACHE moves "
                "snugfit's cache)."
            )


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def rename(draft: Path, path: Path) -> None:
    """Windows refuses for as long as a virus scanner or a reader has either file open."""
    for seconds in _WAITS_FOR_A_FILE:
        try:
            draft.replace(path)
            return
        except PermissionError:
            # A folder that is in the way will not go.
            if path.is_dir():
                raise
            time.sleep(seconds)
    draft.replace(path)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Give a draft's path, which becomes `path` once it is written whole.

    What is not `durable` outlasts a kill, but may not outlast a power cut.
    """
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        if durable:
            flush(draft)
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_file(path: Path) -> Iterator[Path]:
    """As `replacing`, for a file that the user named. A link stays, and its target is written."""
    with writing_to(path), replacing(real_path(path)) as draft:
        yield draft


def link_or_copy(source: Path, target: Path, *, durable: bool) -> None:
    with replacing(target, durable=durable) as draft:
        try:
            os.link(source, draft)
        except OSError:
            # Memory sticks and cloud drives have no hard links.
            shutil.copyfile(source, draft)


def share_weight_files(folder: Path) -> None:
    """safetensors leaves its files readable by their owner alone."""
    for file in folder.rglob("*.safetensors"):
        with suppress(OSError):
            shutil.copymode(folder / "config.json", file)


def read_json(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
