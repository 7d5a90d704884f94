"""CUDA graphs: the device's work for a step, recorded once and then launched by a single call.

A base-size model on a GPU waits for the host to launch its kernels, and not for their arithmetic.
A graph repeats the recorded kernels on the same addresses and with the same Python numbers. So
whatever changes from step to step must be in a tensor, and no tensor that it uses may move.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from snugfit.engine.budget import Budget
from snugfit.engine.devices import outside_the_allocator
from snugfit.engine.slices import TrainedWeight
from snugfit.engine.transfer import DeviceInputs, move, signature
from snugfit.system import internals
from snugfit.system.units import MIB

WORKSPACE_BYTES = 80 * MIB
"""For the graphs' inputs, and for cuBLAS: up to 32 MiB for each pass on the capturing stream."""
_MOST_GRAPHS = 64
_CAPTURE_AFTER = 2
# The driver reports the whole GPU's memory. More than this for one graph is another program's.
_MOST_DRIVER_BYTES_A_GRAPH = 32 * MIB
# Kernels add in another order from run to run, so even two eager runs differ a little.
_RELATIVE_TOLERANCE, _TOLERANCE_OF_LARGEST = 1e-2, 1e-4


def driver_bytes(pool_bytes: int) -> int:
    """What the driver may hold for all graphs, outside torch's allocator.

    That grows with the number of kernels, and a model with more layers also has a larger pool.
    """
    return max(128 * MIB, pool_bytes // 8)


class ReplayDiffersError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("a replay gave another result")


def check_replay(replayed: torch.Tensor, eager: torch.Tensor) -> None:
    """Both are vectors on the CPU."""
    least = _TOLERANCE_OF_LARGEST * float(eager.abs().max())
    if not torch.allclose(replayed, eager, _RELATIVE_TOLERANCE, least):
        raise ReplayDiffersError


class Recorder:
    """Captures graphs. After any failure it says so once, and captures no more."""

    def __init__(self, budget: Budget, warn: Callable[[str], None]) -> None:
        self.budget, self.device, self._warn = budget, budget.device.torch, warn
        self.has_failed = False

    @contextmanager
    def on_stream(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """CUDA captures only on a side stream. The work must first have run there eagerly, since
        libraries set up their workspaces for each stream, which they cannot do under capture."""
        main_stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            main_stream.wait_stream(stream)

    def capture(
        self, work: Callable[[], object], pool: Any, stream: torch.cuda.Stream
    ) -> torch.cuda.CUDAGraph:
        """Nothing runs yet. What `work` allocates comes from a pool that only graphs can use.

        Graphs that share a stream must be dropped together, since dropping any of them frees that
        stream's cuBLAS workspace.
        """
        # Under capture, the allocator cannot free its cache to make room.
        self.budget.device.synchronize()
        self.budget.device.release()
        with self.on_stream(stream):
            try:
                return self._record(work, pool)
            except BaseException:
                # torch leaves its allocator in capture mode, and also the random generator, which
                # is set free by the next capture that ends well.
                internals.stop_allocating_to_pool(self.device, pool)
                with suppress(RuntimeError):
                    self._record(lambda: torch.zeros(1, device=self.device), None)
                raise

    def _record(self, work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # By default, another thread's use of CUDA, such as NCCL's, would end the capture.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return graph

    @contextmanager
    def trying(self) -> Iterator[None]:
        """For a capture and its check. An error ends the block, and the run goes on eagerly."""
        try:
            yield
        except Exception as error:
            self.has_failed = True
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")[:120]
            self._warn(f"CUDA graphs are off, so steps are slower but the same. Cause: {cause}.")


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: DeviceInputs[Any]


class BucketGraphs:
    """A graph of the forward and backward pass for each bucket that recurs.

    They share one memory pool, which is safe since none keeps a tensor from one replay to the next.
    """

    def __init__(
        self,
        recorder: Recorder,
        forward_backward: Callable[[Any], torch.Tensor],
        dtype: torch.dtype,
        weights: Sequence[TrainedWeight],
        *,
        pool_bytes: int,
    ) -> None:
        """`forward_backward` takes inputs on the device, and returns a loss.

        It multiplies in `dtype`, and adds to the gradients of `weights`.
        """
        self.recorder, self._forward_backward, self._dtype = recorder, forward_backward, dtype
        self._weights, self._pool_bytes = weights, pool_bytes
        self._loss = torch.zeros((), device=recorder.device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._recurring: dict[Hashable, Any] = {}
        self._pool: Any = None
        self._stream = torch.cuda.Stream(recorder.device)

    @property
    def holds_memory(self) -> bool:
        return bool(self._graphs)

    def can_run(self, dtype: torch.dtype) -> bool:
        """A step that is redone in fp32 would not fit the pool."""
        return dtype == self._dtype and not self.recorder.has_failed

    def run(self, inputs: Any) -> torch.Tensor:
        """Replay these prepared inputs if their bucket has a graph, or else run them eagerly."""
        if captured := self._graphs.get(key := signature(inputs)):
            captured.inputs.load(inputs)
            captured.graph.replay()
            return self._loss.clone()
        self._seen[key] += 1
        if self._seen[key] >= _CAPTURE_AFTER:
            self._recurring[key] = inputs
        return self._forward_backward(move(inputs, self.recorder.device))

    def capture_recurring(self) -> None:
        """Call it between steps. The check of a graph needs zero gradients, and leaves them so."""
        while self._recurring:
            key, inputs = self._recurring.popitem()
            if self._has_room and not self.recorder.has_failed:
                with self.recorder.trying(), self.recorder.budget.device.fork_rng():
                    self._capture(key, inputs)
                if self.recorder.has_failed:
                    self.clear()
                    self._zero_gradients()

    @property
    def _has_room(self) -> bool:
        """Another graph is taken to need as much of the driver as each one so far."""
        count, held = len(self._graphs), self.recorder.budget.compute.in_driver
        return count < _MOST_GRAPHS and held + held // max(count, 1) <= driver_bytes(
            self._pool_bytes
        )

    def _capture(self, key: Hashable, prepared: Any) -> None:
        recorder = self.recorder
        inputs = DeviceInputs(prepared, recorder.device)

        def work() -> None:
            self._loss.copy_(self._forward_backward(inputs.tensors))

        def work_in_a_new_pool() -> None:
            # Later allocations split this one block. Without it, each bucket that is larger than
            # the earlier ones would add segments of its own to the pool.
            torch.empty(self._pool_bytes, dtype=torch.uint8, device=recorder.device)
            work()

        # The cache holds blocks of the main stream, which the side stream cannot use.
        recorder.budget.device.release()
        if not self._graphs:
            # An autograd graph that is garbage would still tie the weights to the main stream.
            gc.collect()
        with recorder.on_stream(self._stream):
            eager = self._result_of(work)
        if not eager.isfinite().all():
            # These rows overflow in fp16 and prove nothing. The bucket will come again.
            return
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()
        outside = outside_the_allocator(recorder.device)
        recorded = work if self._graphs else work_in_a_new_pool
        graph = recorder.capture(recorded, self._pool, self._stream)
        replayed = self._result_of(graph.replay)
        check_replay(replayed[:1], eager[:1])
        check_replay(replayed[1:], eager[1:])
        self._graphs[key] = _Graph(graph, inputs)
        taken = outside_the_allocator(recorder.device) - outside
        recorder.budget.compute.in_driver += min(max(taken, 0), _MOST_DRIVER_BYTES_A_GRAPH)

    def _result_of(self, run: Callable[[], None]) -> torch.Tensor:
        """The loss, and the norm of each weight's gradient. Equal seeds give equal dropout."""
        self.recorder.budget.device.seed(0)
        self._loss.fill_(torch.nan)
        run()
        result = torch.stack([self._loss, *internals.foreach_norm(self._gradients())]).cpu()
        self._zero_gradients()
        return result

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.gradient for weight in self._weights if weight.gradient is not None]

    def _zero_gradients(self) -> None:
        internals.foreach_zero_(self._gradients())

    def clear(self) -> None:
        """Drop every graph, to free the pool or since the work has changed."""
        if self._graphs:
            # A replay may still be running, on memory that is about to be freed.
            self.recorder.budget.device.synchronize()
        self._graphs.clear()
        self._recurring.clear()
        self.recorder.budget.compute.in_driver = 0
