"""`torch.cuda`, as it would answer if the simulated device were the machine's one GPU."""

import contextlib
import enum
import types

import torch

from tests.simulated_gpu import graphs, kernels


class CudaError(enum.IntEnum):
    success = 0
    memory_allocation = 2
    host_memory_not_registered = 713


class Runtime:
    """What `torch.cuda.cudart()` gives. Like the real one, it has no `cudaGetLastError`."""

    cudaError = CudaError

    def __init__(self, simulator):
        self._simulator = simulator

    def cudaHostRegister(self, address, size, flags):
        if self._simulator.host_register_fails:
            return self._failed(CudaError.memory_allocation)
        self._simulator.library.gpu_pin(address, size)
        return CudaError.success

    def cudaHostUnregister(self, address):
        if not self._simulator.library.gpu_unpin(address):
            return self._failed(CudaError.host_memory_not_registered)
        return CudaError.success

    def _failed(self, error):
        self._simulator.last_error.value = error
        return error


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch._C._get_privateuse1_backend_name())


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, torch._C._get_privateuse1_backend_name())


def _always(value):
    return lambda *arguments, **options: value


def _device_functions(simulator):
    def properties(device=None):
        major, minor = simulator.capability
        total = simulator.memory.capacity
        return types.SimpleNamespace(
            name=simulator.name, major=major, minor=minor, total_memory=total
        )

    def is_bf16_supported(including_emulation=True):
        return including_emulation or simulator.capability >= (8, 0)

    return {
        "is_available": _always(True),
        "is_initialized": _always(True),
        "device_count": _always(1),
        "current_device": _always(0),
        "set_device": _always(None),
        "device": _always(contextlib.nullcontext()),
        "get_device_name": lambda device=None: simulator.name,
        "get_device_capability": lambda device=None: simulator.capability,
        "get_device_properties": properties,
        "get_arch_list": lambda: list(simulator.arch_list),
        "is_bf16_supported": is_bf16_supported,
        "cudart": _always(Runtime(simulator)),
    }


def _stream_functions(simulator):
    library = graphs.CUDAGraph.library = simulator.library

    def stream_of(number):
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)
        return Stream(stream_id=number, device_index=0, device_type=device_type)

    @contextlib.contextmanager
    def on_stream(stream):
        before = library.gpu_current_stream()
        library.gpu_set_stream(before if stream is None else stream.stream_id)
        try:
            yield
        finally:
            library.gpu_set_stream(before)

    def synchronize(device=None):
        with kernels.unseen():
            torch.ops.simulated_gpu.synchronize()

    return {
        "Stream": Stream,
        "Event": Event,
        "default_stream": lambda device=None: stream_of(0),
        "current_stream": lambda device=None: stream_of(library.gpu_current_stream()),
        "set_stream": lambda stream: library.gpu_set_stream(stream.stream_id),
        "stream": on_stream,
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: library.gpu_is_capturing(),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.graph_pool_handle,
    }


def _memory_functions(simulator):
    memory = simulator.memory

    def mem_get_info(device=None):
        return max(memory.capacity - memory.context - memory.reserved, 0), memory.capacity

    def reset_peak_memory_stats(device=None):
        memory.max_allocated, memory.max_reserved = memory.allocated, memory.reserved

    def set_per_process_memory_fraction(fraction, device=None):
        if not isinstance(fraction, float):
            raise TypeError("Invalid type for fraction argument, must be `float`")
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        memory.fraction = fraction

    def empty_cache():
        simulator.library.gpu_empty_cache()

    return {
        "memory_allocated": lambda device=None: memory.allocated,
        "memory_reserved": lambda device=None: memory.reserved,
        "max_memory_allocated": lambda device=None: memory.max_allocated,
        "max_memory_reserved": lambda device=None: memory.max_reserved,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "mem_get_info": mem_get_info,
        "empty_cache": empty_cache,
        "get_per_process_memory_fraction": lambda device=None: memory.fraction,
        "set_per_process_memory_fraction": set_per_process_memory_fraction,
    }


def _random_functions():
    generator = torch.Generator()
    torch.ops.simulated_gpu.use_generator(generator)
    functions = {
        "initial_seed": generator.initial_seed,
        "manual_seed": lambda seed: generator.manual_seed(int(seed)),
        "manual_seed_all": lambda seed: generator.manual_seed(int(seed)),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
    }
    return {name: _refused_under_capture(name, function) for name, function in functions.items()}


def _refused_under_capture(name, function):
    def checked(*arguments, **options):
        with kernels.unseen():
            torch.ops.simulated_gpu.refuse_under_capture(f"the generator's {name}")
        return function(*arguments, **options)

    return checked


def _watched(tolist):
    """`tolist` reads pinned memory without calling an operator."""

    def watched(tensor):
        with kernels.unseen():
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                torch.ops.simulated_gpu.read_on_host("tolist", tensor)
        return tolist(tensor)

    return watched


def impersonate(simulator, device_type):
    memory = _memory_functions(simulator)
    functions = _device_functions(simulator) | _stream_functions(simulator)
    functions |= memory | _random_functions()
    vars(torch.cuda).update(functions)
    vars(torch.cuda.memory).update(memory)
    torch._C._cuda_releasePool = lambda device, pool: simulator.library.gpu_release_pool(pool[1])
    torch.accelerator.empty_cache = memory["empty_cache"]
    torch.Tensor.tolist = _watched(torch.Tensor.tolist)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == device_type)

    # Checkpointing, `fork_rng` and autocast look for a module named after the device's type.
    module = types.ModuleType(f"torch.{device_type}")
    vars(module).update(
        functions,
        _initialized=True,
        _is_in_bad_fork=_always(False),
        get_amp_supported_dtype=_always([torch.float16, torch.bfloat16]),
    )
    torch._register_device_module(device_type, module)
