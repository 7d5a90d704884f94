"""The `snugfit` command: its process, its errors and its exit status."""

import io
import os
import signal
import sys

import cyclopts

from snugfit.cli.commands import app
from snugfit.errors import SnugfitError
from snugfit.memory import host
from snugfit.reporting.terminal import printable


def run(arguments: list[str]) -> int:
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except cyclopts.CycloptsError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2
    except SnugfitError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return error.status
    except PermissionError as error:
        print(f"Error: No permission to use {printable(str(error.filename))}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. A training run goes on from its last checkpoint.", file=sys.stderr)
        return 4


def main() -> None:
    host.tune_process()
    # Outside the training loop there is nothing to save, but drafts to clear away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status)
