"""Every private name of torch that snugfit uses. A test names the one that a release has moved."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def flash_attention(*arguments: Any, **options: Any) -> Any:
    return torch.ops.aten._flash_attention_forward(*arguments, **options)


def efficient_attention(*arguments: Any, **options: Any) -> Any:
    return torch.ops.aten._efficient_attention_forward(*arguments, **options)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """After a capture has failed. From torch 2.13 on, that has been done already."""
    with suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextmanager
def trial_context(device: torch.device) -> Iterator[None]:
    """Plain autograd for trying a kernel out, wherever its first use happens to be.

    That may be under autocast or `no_grad`, or in a memory probe, which skips products and drops
    what autograd saves. The random state is left as it was.
    """
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        yield
