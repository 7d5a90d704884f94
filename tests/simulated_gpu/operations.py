"""Counting the operations that a GPU would have to launch."""

from collections import Counter

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

# These only allocate, or only change how a tensor is looked at.
_FREE = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "resize_")


class Operations(TorchDispatchMode):
    """Copies count. An operation on a list of tensors counts once, and so does fused attention.

    A graph's replay counts three: its launch, and two fills for the generator's seed and offset.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        values = _pytree.tree_leaves((args, result))
        on_device = any(isinstance(value, torch.Tensor) and not value.is_cpu for value in values)
        if on_device and not func.is_view and not name.startswith(_FREE):
            self.counts[name] += 1
        return result


def note(name):
    """For a kernel that the simulator computes out of a dispatch mode's sight."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Operations):
            mode.counts[name] += 1
