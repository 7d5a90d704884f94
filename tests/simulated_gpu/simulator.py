"""The simulated GPU as tests see it, and its installation in a process."""

import functools
import importlib
import os
import subprocess
import sys
import warnings

import torch

from snugfit.engine import devices
from snugfit.system.units import MIB
from tests.simulated_gpu import cuda, fused, graphs, library

DEVICE_TYPE = "simulated"
# The compute capability and the capacity of a T4 and of an A100.
ARCHITECTURES = {"turing": ((7, 5), 15 * 1024 * MIB), "ampere": ((8, 0), 40 * 1024 * MIB)}


class Simulator:
    """A test may change any attribute that `reset` sets."""

    def __init__(self, architecture):
        self.architecture, self.name = architecture, f"Simulated {architecture.title()}"
        self.library = library.load()
        self.memory = self.library.gpu_memory().contents
        self.copies = self.library.gpu_copies().contents
        self._waits = self.library.gpu_waits().contents
        self.last_error = self.library.gpu_last_error().contents
        torch.utils.rename_privateuse1_backend(DEVICE_TYPE)
        self.device = torch.device(DEVICE_TYPE, 0)
        self.reset()

    def reset(self):
        """An empty GPU, so that no test depends on what an earlier one left behind."""
        self.capability, self.memory.capacity = ARCHITECTURES[self.architecture]
        # As in PyPI's default build of torch.
        self.arch_list = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
        self.memory.context, self.memory.fraction = 300 * MIB, 1.0
        self.host_register_fails, self.last_error.value = False, 0
        self.library.gpu_reset()
        graphs.default_capture_stream.cache_clear()
        self.reset_copies()

    @property
    def waits(self):
        """How often the host has waited: for a blocking copy, a stream, an event or the device."""
        return self._waits.value

    @waits.setter
    def waits(self, count):
        self._waits.value = count

    def reset_copies(self):
        self.waits = 0
        for name, _ in self.copies._fields_:
            setattr(self.copies, name, 0)

    def run_command(self, *arguments, **options):
        """Run `snugfit` in a process of its own, on a fresh GPU of this architecture."""
        command = [sys.executable, "-m", "tests.simulated_gpu", self.architecture]
        paths = filter(None, [str(library.ROOT), os.environ.get("PYTHONPATH")])
        environment = options.pop("env", os.environ) | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.run(
            [*command, *map(str, arguments)],
            env=environment,
            **{"capture_output": True, "text": True} | options,
        )


def install(architecture):
    """Give this process a simulated GPU. This changes torch, and cannot be undone."""
    # peft imports it, and by then it would look for CUDA's own functions in torch.
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("bitsandbytes")
    simulator = Simulator(architecture)
    cuda.impersonate(simulator, DEVICE_TYPE)
    fused.register()
    _translate_device_names(simulator.device)
    return simulator


def _translate_device_names(device):
    """snugfit's own `find_device` and `Cuda` still run: only the device's name is exchanged."""
    initialize, find_device = devices.Cuda.__init__, devices.find_device

    @functools.wraps(initialize)
    def initialize_simulated(self, *arguments, **options):
        initialize(self, *arguments, **options)
        self.torch = device

    # `Guard` asks for the device that a model's weights are on.
    @functools.wraps(find_device)
    def find_simulated(name, *arguments, **options):
        if name is not None:
            name = str(name).replace(DEVICE_TYPE, "cuda")
        return find_device(name, *arguments, **options)

    devices.Cuda.__init__ = initialize_simulated
    for name, module in list(sys.modules.items()):
        if name.startswith("snugfit") and vars(module).get("find_device") is find_device:
            module.find_device = find_simulated
