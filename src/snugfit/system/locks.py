"""One writer for an output at a time. The system releases the lock of a process that is killed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snugfit.errors import InputError
from snugfit.system.disk import real_path, writing_to

FOLDER_LOCK = ".snugfit.lock"


@contextmanager
def locked_file(path: Path) -> Iterator[None]:
    """Every link to one file leads to the same lock."""
    target = real_path(path)
    with _locked(target.with_name(f".{target.name}{FOLDER_LOCK}"), path):
        yield


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """A folder that is missing is made, and removed again if nothing is written to it."""
    target = real_path(path)
    with writing_to(path):
        if (existed := target.exists()) and not target.is_dir():
            raise InputError(f"--out {path} is a file. Name a folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from error
    try:
        with _locked(target / FOLDER_LOCK, path):
            yield
    finally:
        if not existed:
            with suppress(OSError):
                target.rmdir()


@contextmanager
def _locked(lock_file: Path, output: Path) -> Iterator[None]:
    # Imported late, since it takes memory from the budget of a job that writes no file.
    import filelock

    lock = filelock.FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another run of snugfit is writing to {output}. Wait for it, or name another output."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error.strerror}.") from error
    try:
        yield
    finally:
        # Before the release, or this could remove the next writer's lock. Windows refuses to,
        # and there filelock removes the file.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
