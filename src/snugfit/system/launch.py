"""What `torchrun`, or snugfit's own supervisor, tells a process about the others."""

import os

STORE, SUPERVISOR_RAM = "SNUGFIT_STORE", "SNUGFIT_SUPERVISOR_RAM"


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def _told(name: str, alone: int) -> int:
    return int(os.environ.get(name, alone)) if processes() > 1 else alone


def rank() -> int:
    return _told("RANK", 0)


def local_rank() -> int:
    return _told("LOCAL_RANK", 0)


def local_processes() -> int:
    return _told("LOCAL_WORLD_SIZE", 1)


def supervisor_ram() -> int:
    """The part of `--ram` that is set aside for the process that started the others."""
    return _told(SUPERVISOR_RAM, 0)
