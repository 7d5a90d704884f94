"""Launching a kernel that is written in Python, so that capture and streams see it too."""

import contextlib

import torch
from torch.utils._python_dispatch import _disable_current_modes

# The Python kernels of the graph that was last begun, by their places in it.
recorded = {}


@contextlib.contextmanager
def unseen():
    """Hides the simulator's own work from a mode that counts operations or tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def host_view(tensor):
    with unseen():
        return torch.ops.simulated_gpu.host_view(tensor.detach())


def launch(name, compute, inputs, outputs):
    """`compute` gets CPU views of the inputs, and gives the values of the first outputs.

    It must hold no device tensor, since a graph keeps it. Any further outputs are workspace.
    """
    check_devices([*inputs, *outputs])
    reads, writes = [*map(host_view, inputs)], [*map(host_view, outputs)]

    def run():
        for target, values in zip(writes, compute(*reads), strict=False):
            target.detach().copy_(values.detach())

    with unseen():
        place = torch.ops.simulated_gpu.launch(name, reads, writes)
        if place < 0:
            run()
        else:
            recorded[place] = run


def check_devices(tensors):
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")


def dropout_seed(rate, device, shape=()):
    """Drawn on the device, so each replay draws again. Without dropout nothing is drawn."""
    with unseen():
        seed = torch.empty(shape, dtype=torch.int64, device=device)
        return seed.random_(2**62) if rate else seed


def widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
