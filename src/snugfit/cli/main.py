"""The `snugfit` command: its process, its errors and its exit status."""

import io
import os
import signal
import sys
from contextlib import redirect_stderr
from typing import IO, cast

import cyclopts

from snugfit.cli.commands import app
from snugfit.cli.streams import ProgressStream, ResultStream, discard
from snugfit.config.trainer_options import trainer_hint
from snugfit.engine import host
from snugfit.errors import DiskError, SnugfitError
from snugfit.reporting.terminal import printable
from snugfit.system.disk import is_full_disk

_CHECKPOINT_IS_WHOLE = "\nAny checkpoint is whole, and the same command goes on from it."


def _fail(message: object, status: int) -> int:
    print(f"Error: {printable(str(message))}", file=sys.stderr)
    return status


def _run(arguments: list[str]) -> int:
    try:
        status = app(arguments, exit_on_error=False, print_error=False) or 0
        ResultStream(sys.stdout).flush()
        return status
    except cyclopts.CycloptsError as error:
        for name in (word.partition("=")[0] for word in arguments if word.startswith("--")):
            if hint := trainer_hint(name):
                return _fail(f"Unknown option {name}.{hint}", 2)
        return _fail(error, 2)
    except SnugfitError as error:
        resumable = isinstance(error, DiskError) and arguments[:1] == ["train"]
        return _fail(f"{error}{_CHECKPOINT_IS_WHOLE * resumable}", error.status)
    except PermissionError as error:
        return _fail(f"No permission to use {error.filename}.", 2)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough.
        discard(sys.stdout)
        return 0
    except KeyboardInterrupt:
        resumes = " The run goes on from its last checkpoint." * (arguments[:1] == ["train"])
        print(f"Stopped.{resumes}", file=sys.stderr)
        return 4
    except Exception as error:
        # torch and transformers write to the temporary folder and their caches as they please.
        if is_full_disk(error):
            return _fail(
                f"A disk is full: {error}\nMake room there. TMPDIR moves the temporary folder, "
                "HF_HOME the downloaded models and SNUGFIT_CACHE snugfit's cache.",
                DiskError.status,
            )
        if isinstance(error, OSError) and error.filename:
            return _fail(f"Cannot use {error.filename}: {error.strerror}.", 2)
        raise


def run(arguments: list[str]) -> int:
    with redirect_stderr(cast(IO[str], ProgressStream(sys.stderr))):
        return _run(arguments)


def main() -> None:
    host.tune_process()
    # Outside the training loop there is nothing to save, but drafts to clear away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Python has None for a stream that was closed before it started.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    host.exit_without_unloading_libraries(run(sys.argv[1:]))
