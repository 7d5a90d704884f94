"""Connecting the GPUs of several processes, before any memory is planned."""

import datetime
import functools
from typing import Any

import torch
import torch.distributed as dist

from snugfit.engine.devices import outside_the_allocator
from snugfit.errors import InputError

_TRIAL_TIMEOUT = datetime.timedelta(seconds=60)
# For each peer. NCCL may connect fewer of its channels for a small message.
_TRIAL_NUMEL = 2**20


@functools.cache
def connect(group: Any, device: torch.device) -> int:
    """Returns the bytes that NCCL holds on this GPU, where torch's allocator does not see them.

    It allocates them at the first exchange. That is also when it fails, or hangs, on a machine
    whose GPUs cannot reach each other.
    """
    size, rank = dist.get_world_size(), dist.get_rank()
    sent = torch.full((size, _TRIAL_NUMEL), float(rank), device=device)
    received, before = torch.full_like(sent, -1), outside_the_allocator(device)
    try:
        with torch.cuda.device(device):
            dist.all_to_all_single(received, sent, group=group, async_op=True).wait(_TRIAL_TIMEOUT)
        if not bool((received == torch.arange(size, device=device)[:, None]).all()):
            raise RuntimeError("The numbers that arrived are not those that were sent.")
    except RuntimeError as error:
        raise InputError(
            f"NCCL cannot connect this run's GPUs: {str(error).strip()[:600]}\n"
            "If that names /dev/shm, give the container more of it, as in --shm-size=1g. Otherwise "
            "try with NCCL_P2P_DISABLE=1 in the environment. NCCL_DEBUG=INFO says more."
        ) from error
    return max(outside_the_allocator(device) - before, 0)
