"""Everything that differs between a CPU, an NVIDIA GPU and Apple's GPU."""

import functools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import ClassVar

import torch

from snugfit.engine import host, onednn
from snugfit.engine.products import Products
from snugfit.errors import InputError
from snugfit.system import launch
from snugfit.system.units import MIB

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TORCH_PRODUCTS = Products()


class Device:
    """Measures and limits a device's memory. The defaults suit a device that uses the RAM."""

    option = "--ram"
    is_host = False
    """Whether its tensors are ordinary RAM, which numpy and files can use with no copy."""
    separate_memory = False
    """Whether it has memory of its own, which streams copy to and from through pinned RAM."""
    has_allocator_limit = False
    """Whether `limited_to` works. If not, memory use must be read between layers."""
    slice_numel = 2**22
    """The optimizer updates this many numbers at a time."""
    tile_numel = 2**24
    """A streamed matrix comes in tiles of this size. Each costs a GPU a copy and a few launches."""
    min_slack = 1.0
    """Bytes that the allocator holds for each byte of activations, however often it is trimmed."""
    launches_kernels = True
    """Whether the host only queues the work, and pays for each operation however small it is."""
    batches_launches = False
    """Whether one operation on several tensors, joined or in a list, beats one on each."""
    captures_graphs = False
    """Whether a step can be captured as a CUDA graph, and replayed."""
    has_fused_kernels = False
    """Whether the kernels in `models/fused` are worth a trial."""
    has_varlen_kernels = False
    """Whether torch has attention kernels for rows of any lengths, laid end to end."""
    has_fused_grad_scale = True
    """Whether torch's fused optimizers divide the gradients by their argument `grad_scale`."""
    has_float8 = True
    """Whether it can convert 8-bit floats to wider ones."""
    product_columns: int | None = None
    """A very wide product in fp32 is fastest this many columns at a time."""

    max_micro_batch_tokens: int
    # The planner prices time in tokens: an overhead of 48 takes as long as training on 48 tokens.
    # The prices are fixed and not measured, so that the same command always gets the same plan.
    micro_batch_overhead: int
    graph_overhead: int
    """What a micro-batch costs when it is replayed, if the device `captures_graphs`."""
    state_overhead: ClassVar[dict[str, int]]
    """Per step, for each place where the optimizer state can live. The fastest comes first."""

    def __init__(self, name: str = "cpu") -> None:
        self.torch = torch.device(name)

    def best_precision(self) -> str:
        return "fp32"

    def products(self, dtype: torch.dtype, shape: torch.Size | None = None) -> Products:
        """How to multiply tokens in `dtype` by a matrix of this shape, or by any wide one."""
        return _TORCH_PRODUCTS

    def uses_tf32(self) -> bool:
        """Whether its fp32 products are now rounded to TensorFloat-32."""
        return False

    def probing(self) -> AbstractContextManager[None]:
        """The context of a memory probe, in which products neither pad nor compile anything."""
        return nullcontext()

    def used(self) -> int:
        return host.resident()

    def available(self) -> int:
        return host.available()

    def total(self) -> int:
        return host.total()

    def release(self) -> None:
        """Return freed blocks to the system."""
        host.trim()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.torch)

    @contextmanager
    def limited_to(self, limit: int) -> Iterator[None]:
        """Make the allocator raise an error before it passes `limit`, where it can."""
        yield

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.torch], device_type=self.torch.type)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The context that a job runs in. It leaves the caller's random state as it was."""
        with onednn.switched(on=False), self.fork_rng():
            yield


class Cpu(Device):
    micro_batch_overhead = 48
    state_overhead: ClassVar[dict[str, int]] = {"device": 0, "disk": 400}
    # Larger micro-batches are no faster, and their tensors are too large for glibc to reuse.
    max_micro_batch_tokens = 2048
    slice_numel = 2**20
    tile_numel = 2**21
    is_host, launches_kernels = True, False
    # An LM head's logits take up to a third less time than in one product.
    product_columns = 1024

    def products(self, dtype: torch.dtype, shape: torch.Size | None = None) -> Products:
        if dtype not in onednn.HALF:
            return _TORCH_PRODUCTS
        is_wide = shape is None or onednn.is_wide(shape)
        return onednn.WIDE_PRODUCTS if is_wide else onednn.NARROW_PRODUCTS

    def probing(self) -> AbstractContextManager[None]:
        return onednn.probing()

    def synchronize(self) -> None:
        pass

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([])

    def best_precision(self) -> str:
        # Without these instructions bf16 is emulated, and far slower than fp32.
        cpu = Path("/proc/cpuinfo")
        native = cpu.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", cpu.read_text())
        return "bf16" if native and onednn.is_supported(torch.bfloat16) else "fp32"


class Cuda(Device):
    option = "--vram"
    separate_memory = has_allocator_limit = True
    batches_launches = captures_graphs = has_varlen_kernels = has_fused_kernels = True
    micro_batch_overhead = 1024
    graph_overhead = 128
    state_overhead: ClassVar[dict[str, int]] = {"device": 0, "ram": 5000, "disk": 30000}
    max_micro_batch_tokens = 65536
    # A segment goes back to the driver only when all of its blocks are free.
    min_slack = 1.25
    largest_context = _context = 768 * MIB
    """What is in use outside torch's allocator counts as this process's own, up to this much."""
    _limited = False

    def best_precision(self) -> str:
        major, _ = torch.cuda.get_device_capability(self.torch)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"

    def uses_tf32(self) -> bool:
        return torch.get_float32_matmul_precision() != "highest"

    def used(self) -> int:
        return torch.cuda.memory_reserved(self.torch) + self._context

    def available(self) -> int:
        # The driver does not say which process holds the memory outside torch's allocator. If we
        # are alone on the GPU, all of it is our CUDA context.
        if not self._limited:
            self._context = min(max(outside_the_allocator(self.torch), 0), self.largest_context)
        return torch.cuda.mem_get_info(self.torch)[0]

    def total(self) -> int:
        return torch.cuda.mem_get_info(self.torch)[1]

    def release(self) -> None:
        # It may make a CUDA context on the current GPU, which could be another process's.
        with torch.cuda.device(self.torch):
            torch.cuda.empty_cache()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        with torch.cuda.device(self.torch):
            torch.cuda.manual_seed(seed)

    @contextmanager
    def computing(self) -> Iterator[None]:
        # cuDNN's attention plans anew for every shape, and shapes differ between micro-batches.
        cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            # NCCL and new streams use the current GPU.
            with torch.cuda.device(self.torch), super().computing():
                yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)

    @contextmanager
    def limited_to(self, limit: int) -> Iterator[None]:
        before = torch.cuda.get_per_process_memory_fraction(self.torch)
        fraction = min(max((limit - self._context) / self.total(), 0.0), before)
        torch.cuda.set_per_process_memory_fraction(fraction, self.torch)
        # From here on, a program that starts on this GPU must not be mistaken for our context.
        self._limited = True
        try:
            yield
        finally:
            self._limited = False
            torch.cuda.set_per_process_memory_fraction(before, self.torch)


def outside_the_allocator(gpu: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    return total - free - torch.cuda.memory_reserved(gpu)


class Mps(Device):
    """Apple's GPU shares the RAM, so one budget covers both."""

    micro_batch_overhead = 256
    state_overhead: ClassVar[dict[str, int]] = {"device": 0, "disk": 2000}
    max_micro_batch_tokens = 8192
    # Before torch 2.13, its fused Adam ignores `grad_scale` and its fused SGD refuses it.
    has_fused_grad_scale = False
    has_float8 = False

    def used(self) -> int:
        return host.resident() + torch.mps.driver_allocated_memory()

    def release(self) -> None:
        torch.mps.empty_cache()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.mps.manual_seed(seed)


@functools.cache
def device_of(device: torch.device) -> Device:
    """For code that has only a tensor. Measure and limit memory through the budget's `Device`.

    Any other accelerator is driven as CUDA is.
    """
    return {"cpu": Cpu, "mps": Mps}.get(device.type, Cuda)(str(device))


def device_names(option: str | None) -> list[str]:
    """The devices that `--device` names, one for each process. No GPU is started to find them."""
    if option == "all":
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["auto"]
    names = [name.strip() for name in (option or "auto").split(",")]
    if len(names) == 1 or set(names) == {"cpu"}:
        return names
    if not all(re.fullmatch(r"cuda:(0|[1-9]\d*)", name) for name in names):
        raise InputError(
            f"--device {option} is not a list of GPUs such as cuda:0,cuda:1. Only NVIDIA GPUs work "
            "together, or processes on the CPU, as in cpu,cpu."
        )
    if len(set(names)) < len(names):
        raise InputError(f"--device {option} names a GPU twice.")
    if missing := [name for name in names if name not in device_names("all")]:
        raise _not_available(missing[0])
    return names


def find_device(option: str | None) -> Device:
    """Of several devices, this process's own."""
    name, *others = names = device_names(option)
    if others and len(names) != launch.local_processes():
        raise InputError(
            f"--device {option} names {len(names)} devices, but {launch.local_processes()} "
            "processes were started on this machine. Under torchrun, leave the option out."
        )
    name = names[launch.local_rank()] if others else name
    if name == "auto":
        accelerated = "mps" if torch.backends.mps.is_available() else "cpu"
        usable = torch.cuda.is_available() and not _missing_kernels(_default_gpu())
        name = "cuda" if usable else accelerated
    if name == "cpu":
        return Cpu()
    if name in ("mps", "mps:0") and torch.backends.mps.is_available():
        return Mps("mps")
    if (cuda := re.fullmatch(r"cuda(?::(\d+))?", name)) and torch.cuda.is_available():
        index = int(cuda[1] or _default_gpu())
        if problem := _missing_kernels(index):
            raise InputError(problem)
        if index < torch.cuda.device_count():
            return Cuda(f"cuda:{index}")
    raise _not_available(name)


def _not_available(name: str) -> InputError:
    return InputError(
        f"--device {name} is not available to torch {torch.__version__}. "
        "Give cpu, cuda, cuda:N, mps or all, or leave the option out."
    )


def idle_gpus_hint(option: str | None, device: Device) -> str | None:
    """For a job whose user chose no particular GPU."""
    if option not in (None, "auto", "cuda") or not device.separate_memory or launch.processes() > 1:
        return None
    count = torch.cuda.device_count()
    return f"This job uses 1 of {count} GPUs. --device all uses them all." if count > 1 else None


def _default_gpu() -> int:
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


def unusable_gpu_warning() -> str | None:
    if torch.cuda.is_available():
        problem = _missing_kernels(_default_gpu())
        return problem and f"The CPU is used. {problem}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (shutil.which("nvidia-smi") or Path("/dev/nvidia0").exists()):
        return None
    cause = "cannot reach its driver" if torch.version.cuda else "was built without CUDA"
    return (
        f"This machine seems to have an NVIDIA GPU, but torch {torch.__version__} {cause}, so "
        "the CPU is used. See https://pytorch.org/get-started/locally/ for a matching build."
    )
