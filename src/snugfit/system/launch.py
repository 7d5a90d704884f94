"""What `torchrun` tells a process about the others."""

import os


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
