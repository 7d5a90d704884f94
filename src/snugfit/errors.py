"""Expected failures. Each carries its cause, its remedy and the command's exit status."""

import difflib
from collections.abc import Iterable
from typing import Any


class SnugfitError(Exception):
    """Any failure that snugfit explains."""

    status = 2

    def __reduce__(self) -> tuple[Any, ...]:
        """To pass between processes, whatever arguments a subclass's constructor takes."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class InputError(SnugfitError, ValueError):
    """The data, the model, a folder or an option cannot be used."""


class BudgetError(SnugfitError):
    """The job does not fit. The minimums are the least budgets that do, where they are known."""

    status = 3

    def __init__(
        self, message: str, *, min_ram_bytes: int | None = None, min_vram_bytes: int | None = None
    ) -> None:
        super().__init__(message)
        self.min_ram_bytes = min_ram_bytes
        self.min_vram_bytes = min_vram_bytes


class RecoveryFailedError(BudgetError):
    """Not even one row fits any longer. No weight has changed, so the run can be saved."""


class DivergedError(SnugfitError):
    """The loss, a gradient or a weight is no longer a finite number."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"The {what} is not finite at step {step}, so training stopped. "
            "What was saved before is untouched.\n"
            "Try a lower --lr, a longer --warmup or --clip 1, with --overwrite."
        )


class DiskError(SnugfitError):
    """A file could not be written. A run can be resumed from its last checkpoint."""

    status = 4


class FolderError(DiskError):
    """The saved folder does not give the trained model's outputs."""

    def __init__(self, folder: object, cause: str) -> None:
        super().__init__(
            f"The model in {folder} is not the one that was trained: {cause.rstrip('.')}.\n"
            "Do not use it. The run is not marked as finished, so the same command goes on from "
            "its last checkpoint. If this happens again on a sound disk, it is a bug in snugfit."
        )


class Interrupted(SnugfitError):
    """A step or a validation was abandoned before it changed any weight."""

    status = 4

    def __init__(
        self, why: str = "Stopped while waiting for memory, before the first step."
    ) -> None:
        super().__init__(why)


class LostProcessError(SnugfitError):
    """One of several processes has failed or was killed. Its optimizer state went with it."""

    status = 4

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause.rstrip('.')}.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote a few names for a message, however many and long they are."""
    shown = [repr(name if len(str(name)) <= 40 else f"{str(name)[:40]}…") for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
