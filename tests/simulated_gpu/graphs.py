"""`torch.cuda.CUDAGraph` and its helpers. The recording itself is in extension/graphs.h."""

import contextlib
import functools
import itertools

import torch

from tests.simulated_gpu import kernels, operations

_CAPTURE_MODES = ("global", "thread_local", "relaxed")
_numbers = itertools.count(1)


def graph_pool_handle():
    return 0, next(_numbers)


class CUDAGraph:
    library = None  # Set when the simulator is installed.

    def __init__(self):
        self._number, self._pool, self._kernels, self._captured = 0, None, {}, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self._captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if capture_error_mode not in _CAPTURE_MODES:
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        self.reset()
        number, pool = next(_numbers), pool or graph_pool_handle()
        mode = _CAPTURE_MODES.index(capture_error_mode)
        with kernels.unseen():
            torch.ops.simulated_gpu.begin_capture(number, pool[1], mode)
        self._number, self._pool, kernels.recorded = number, pool, self._kernels

    def capture_end(self):
        with kernels.unseen():
            torch.ops.simulated_gpu.end_capture(self._number)
        self._captured = True

    def replay(self):
        self._check_captured("replay")
        # The host sets the generator's seed and offset on the device, then launches the graph.
        for name in ("fill_", "fill_", "graph launch"):
            operations.note(name)
        with kernels.unseen(), torch.inference_mode(False), torch.no_grad():
            torch.ops.simulated_gpu.begin_replay(self._number)
            place = -1
            while (place := torch.ops.simulated_gpu.replay_from(self._number, place + 1)) >= 0:
                self._kernels[place]()

    def pool(self):
        self._check_captured("pool")
        return self._pool

    def reset(self):
        self.library.gpu_destroy_graph(self._number)
        # As up to torch 2.13, a capture that failed keeps its pool for good.
        if self._captured:
            self.library.gpu_release_pool(self._pool[1])
        self._number, self._kernels, self._captured = 0, {}, False

    def __del__(self):
        self.reset()

    def _check_captured(self, method):
        if not self._captured:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream or default_capture_stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


@functools.cache
def default_capture_stream():
    return torch.cuda.Stream()
