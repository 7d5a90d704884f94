"""Making memory run out on cue."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SPELLINGS = [
    (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 20.00 MiB"),
    (MemoryError, ""),
    (RuntimeError, "CUDA error: out of memory"),
    (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    (RuntimeError, "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    (OSError, "[WinError 1455] The paging file is too small for this operation to complete"),
    (RuntimeError, "MPS backend out of memory (MPS allocated: 5.05 GB)"),
    (RuntimeError, "Invalid buffer size: 12.00 GB"),
    (RuntimeError, "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    (RuntimeError, "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes"),
]


class FailingOperation(TorchDispatchMode):
    """Counts torch's operations, views apart, and makes one of them run out of memory."""

    def __init__(self, number=None, spelling=0):
        super().__init__()
        self.number, self.spelling = number, SPELLINGS[spelling % len(SPELLINGS)]
        self.seen = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += not func.is_view
        if self.seen - 1 == self.number and not func.is_view:
            kind, message = self.spelling
            raise kind(message)
        return func(*args, **(kwargs or {}))
