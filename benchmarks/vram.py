"""A process's peak VRAM, read from outside through NVML, so that its CUDA context counts."""

import psutil
import torch


class VramPeak:
    """Make it before the process starts, and call `read` while the process runs."""

    def __init__(self, nvml, card) -> None:
        self._nvml, self._card = nvml, card
        self._used_before = nvml.nvmlDeviceGetMemoryInfo(card).used
        self._process_peak = self._card_growth = 0

    @classmethod
    def of_gpu(cls, device: torch.device) -> "VramPeak | None":
        """None without NVML's Python package."""
        try:
            import pynvml
        except ImportError:
            return None
        pynvml.nvmlInit()
        # NVML numbers the cards without regard to CUDA_VISIBLE_DEVICES.
        uuid = torch.cuda.get_device_properties(device).uuid
        return cls(pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))

    def read(self, process: psutil.Process) -> None:
        for listed in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._card):
            if listed.pid == process.pid:
                self._process_peak = max(self._process_peak, listed.usedGpuMemory or 0)
        used = self._nvml.nvmlDeviceGetMemoryInfo(self._card).used
        self._card_growth = max(self._card_growth, used - self._used_before)

    @property
    def bytes(self) -> int:
        """The card's growth stands in where NVML cannot tell, as in a container or on Windows."""
        return self._process_peak or self._card_growth
