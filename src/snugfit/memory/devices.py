"""All that differs between a CPU, an NVIDIA card and Apple's GPU."""

import contextlib
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from snugfit import launch
from snugfit.errors import InputError
from snugfit.memory import host, onednn
from snugfit.units import MIB

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def sent_to(
    device: torch.device, values: np.ndarray, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    tensor = torch.tensor(values, dtype=dtype)
    if device.type in ("cpu", "mps"):
        return tensor.to(device)
    # A copy from memory that is not pinned would wait for all that the GPU has queued.
    return tensor.pin_memory().to(device, non_blocking=True)


def lasting(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """An unfilled tensor for a whole run. numpy asks Linux for huge pages, which fill faster."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    if size < 2 * MIB:
        return torch.empty(shape, dtype=dtype)
    block = np.empty(size + 64, dtype=np.uint8)
    # As torch aligns its own, since alignment can change a product's rounding.
    return torch.from_numpy(block[-block.ctypes.data % 64 :][:size]).view(dtype).view(shape)


def reserve(device: torch.device, sizes: Iterable[int]) -> None:
    """Have a GPU's allocator lay the next tensors, of these sizes in bytes, end to end.

    It gives a tensor of 1 to 10 MiB part of a 20 MiB segment, and rounds a larger one up to a
    multiple of 2 MiB. On a model's weights that wastes hundreds of MiB. But it splits a free block
    before it asks for a new segment, so one block of the total size is allocated and freed.
    """
    if device.type not in ("cpu", "mps"):
        torch.cuda.empty_cache()
        # Tensors of up to 1 MiB come from another pool.
        total = sum(-(-size // 512) * 512 for size in sizes if size > MIB)
        torch.empty(total, dtype=torch.uint8, device=device)


class Cpu:
    """Also the meter of RAM, whichever device computes."""

    option = "--ram"
    separate_memory = False
    refuses_at_limit = False
    """Whether `held_to` works, which spares reading the meter between layers."""
    # The planner's prices, as a number of tokens that take as long. They are fixed rather than
    # timed, so that a plan follows from the options and the budget alone.
    piece_price = 48
    moments_price: ClassVar[dict[str, int]] = {"device": 0, "disk": 400}
    # Larger pieces are no faster, and their blocks pass the size that glibc will reuse.
    most_piece_tokens = 2048
    slice_numbers = 2**20
    least_slack = 1.0
    """What the allocator takes for each byte of activations, however often it is trimmed."""

    def __init__(self, name: str = "cpu") -> None:
        self.torch = torch.device(name)

    def best_precision(self) -> str:
        # Without these instructions bf16 is emulated, and far slower than fp32.
        cpu = Path("/proc/cpuinfo")
        native = cpu.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", cpu.read_text())
        return "bf16" if native and onednn.is_supported(torch.bfloat16) else "fp32"

    def used(self) -> int:
        return host.resident()

    def available(self) -> int:
        return host.available()

    def total(self) -> int:
        return host.total()

    def release(self) -> None:
        host.trim()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def synchronize(self) -> None:
        if self.torch.type != "cpu":
            torch.accelerator.synchronize(self.torch)

    @contextlib.contextmanager
    def held_to(self, limit: int) -> Iterator[None]:
        """Make the allocator itself refuse to pass `limit`, where it can."""
        yield

    def keeping_randomness(self) -> contextlib.AbstractContextManager[None]:
        if self.torch.type == "cpu":
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.torch], device_type=self.torch.type)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Settings for a job's arithmetic, which leave the caller's random state as it was."""
        with onednn.switched(on=False), self.keeping_randomness():
            yield


class Cuda(Cpu):
    option = "--vram"
    separate_memory = True
    refuses_at_limit = True
    piece_price = 1024
    moments_price: ClassVar[dict[str, int]] = {"device": 0, "ram": 5000, "disk": 30000}
    most_piece_tokens = 65536
    slice_numbers = 2**22
    # A segment goes back to the driver only when all of its blocks are free.
    least_slack = 1.25
    _LARGEST_CONTEXT = 768 * MIB
    _context = _LARGEST_CONTEXT
    _held = False

    def best_precision(self) -> str:
        major, _ = torch.cuda.get_device_capability(self.torch)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"

    def used(self) -> int:
        return torch.cuda.memory_reserved(self.torch) + self._context

    def available(self) -> int:
        free, total = torch.cuda.mem_get_info(self.torch)
        # The driver does not say whose the rest is. Alone on the card, it is all our context.
        rest = total - free - torch.cuda.memory_reserved(self.torch)
        if not self._held:
            self._context = min(max(rest, 0), self._LARGEST_CONTEXT)
        return free

    def total(self) -> int:
        return torch.cuda.mem_get_info(self.torch)[1]

    def release(self) -> None:
        torch.cuda.empty_cache()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        with torch.cuda.device(self.torch):
            torch.cuda.manual_seed(seed)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        # NCCL and new streams go to the current card.
        with torch.cuda.device(self.torch), super().computing():
            yield

    @contextlib.contextmanager
    def held_to(self, limit: int) -> Iterator[None]:
        before = torch.cuda.get_per_process_memory_fraction(self.torch)
        share = min(max((limit - self._context) / self.total(), 0.0), before)
        torch.cuda.set_per_process_memory_fraction(share, self.torch)
        # A program that starts later must not pass for more of our context.
        self._held = True
        try:
            yield
        finally:
            self._held = False
            torch.cuda.set_per_process_memory_fraction(before, self.torch)


class Mps(Cpu):
    """Apple's GPU draws on RAM, so one meter covers both."""

    piece_price = 256
    moments_price: ClassVar[dict[str, int]] = {"device": 0, "disk": 2000}
    most_piece_tokens = 8192
    slice_numbers = 2**22

    def best_precision(self) -> str:
        return "fp32"

    def used(self) -> int:
        return host.resident() + torch.mps.driver_allocated_memory()

    def release(self) -> None:
        torch.mps.empty_cache()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.mps.manual_seed(seed)


Device = Cpu


def find_device(name: str | None) -> Device:
    if name in (None, "auto"):
        accelerated = "mps" if torch.backends.mps.is_available() else "cpu"
        usable = torch.cuda.is_available() and not _missing_kernels(_own_gpu())
        name = "cuda" if usable else accelerated
    if name == "cpu":
        return Cpu()
    if name in ("mps", "mps:0") and torch.backends.mps.is_available():
        return Mps("mps")
    if (cuda := re.fullmatch(r"cuda(?::(\d+))?", str(name))) and torch.cuda.is_available():
        index = int(cuda[1] or _own_gpu())
        if problem := _missing_kernels(index):
            raise InputError(problem)
        if index < torch.cuda.device_count():
            return Cuda(f"cuda:{index}")
    raise InputError(
        f"--device {name} is not available to torch {torch.__version__}. "
        "Give cpu, cuda, cuda:N or mps, or leave the option out."
    )


def _own_gpu() -> int:
    return launch.local_rank() if launch.processes() > 1 else torch.cuda.current_device()


def _missing_kernels(index: int) -> str | None:
    """torch calls a GPU available even when its build has no code that the GPU can run."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not built or index >= torch.cuda.device_count():
        return None
    major, minor = torch.cuda.get_device_capability(index)
    # Machine code (sm) also runs on later GPUs of its major version, and PTX on any later GPU.
    if any(
        int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major)
        for kind, number in built
    ):
        return None
    version = torch.__version__.partition("+")[0]
    problem = (
        f"This build of torch {version} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {major}.{minor})."
    )
    if major < 5:
        return f"{problem} No current build supports so old a GPU."
    cuda = "cu126" if major < 10 else "cu130"
    return (
        f"{problem} Install the build that has them: pip install --force-reinstall "
        f"torch=={version} --index-url https://download.pytorch.org/whl/{cuda}"
    )


def unusable_card_warning() -> str | None:
    if torch.cuda.is_available():
        problem = _missing_kernels(_own_gpu())
        return problem and f"The CPU is used. {problem}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (shutil.which("nvidia-smi") or Path("/dev/nvidia0").exists()):
        return None
    cause = "cannot reach its driver" if torch.version.cuda else "was built without CUDA"
    return (
        f"This machine seems to have an NVIDIA card, but torch {torch.__version__} {cause}, so "
        "the CPU is used. See https://pytorch.org/get-started/locally/ for a matching build."
    )
