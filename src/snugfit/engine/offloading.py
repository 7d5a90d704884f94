"""The planner's sums for offloaded matrices: the bytes that each choice frees, moves and writes."""

from collections.abc import Callable, Sequence

import numpy as np

from snugfit.engine.microbatch import MemorySettings, MicroBatch
from snugfit.engine.profile import Offloadable

# Device.state_overhead is the price of reading and writing 16 bytes for each parameter.
_PRICED_BYTES = 16
# A read overlaps with the products, and a write does not.
_READ_PRICE = 0.5


class Offloading:
    """Matrices leave the device in their given order, so each total is a cumulative sum."""

    def __init__(self, matrices: Sequence[Offloadable]) -> None:
        def totals(size: Callable[[Offloadable], int]) -> list[int]:
            return np.cumsum([0, *map(size, matrices)]).tolist()

        self.matrices, self.count = matrices, len(matrices)
        self.values = totals(lambda m: m.nbytes)
        self.gradients = totals(lambda m: m.gradient_bytes)
        self.half_copies = totals(lambda m: m.half_copy_bytes)
        self.on_disk = totals(lambda m: m.nbytes * m.copied_to_disk + m.gradient_bytes)
        self.frozen = sum(not m.gradient_bytes for m in matrices)
        """They come first."""
        self.parameters = totals(lambda m: m.numel * m.multiplied)[-1]
        self._trained = totals(lambda m: m.nbytes * bool(m.gradient_bytes))
        self._multiplied = totals(lambda m: m.nbytes * m.multiplied)
        self._accumulated = totals(lambda m: m.gradient_bytes * m.multiplied)
        self._head = next(((n, m) for n, m in enumerate(matrices) if m.chunk_tokens), None)

    def places(self, settings: MemorySettings) -> dict[str, str]:
        return {
            matrix.name: "disk"
            if n < settings.on_disk
            else "ram"
            if n < settings.offloaded
            else "device"
            for n, matrix in enumerate(self.matrices)
        }

    def traffic(
        self, count: int, micro_batches: Sequence[MicroBatch], passes: int
    ) -> tuple[int, int]:
        """The bytes that one step reads and writes for the first `count` matrices.

        A micro-batch reads each matrix `passes` times, and once more if it is checkpointed.
        """
        reads = sum(passes + m.checkpointing for m in micro_batches) * self._multiplied[count]
        # The first micro-batch writes the gradient, and each later one reads and rewrites it.
        rewrites = (len(micro_batches) - 1) * self._accumulated[count]
        if self._head and self._head[0] < count and (chunk := self._head[1].chunk_tokens):
            more_chunks = sum((m.tokens - 1) // chunk for m in micro_batches)
            reads += more_chunks * min(passes, 2) * self._head[1].nbytes
            rewrites += more_chunks * self._head[1].gradient_bytes
        # Clipping reads the gradients. The update reads them again, and rewrites the values.
        values, gradients = self._trained[count], self.gradients[count]
        return reads + rewrites + 2 * gradients + values, rewrites + gradients + values

    def time(
        self,
        settings: MemorySettings,
        micro_batches: Sequence[MicroBatch],
        passes: int,
        prices: dict[str, int],
    ) -> float:
        """What offloading adds to a step, in tokens."""

        def moved(count: int) -> float:
            reads, writes = self.traffic(count, micro_batches, passes)
            return (_READ_PRICE * reads + writes) / max(self.parameters, 1) / _PRICED_BYTES

        if not settings.offloaded:
            return 0.0
        to_disk = moved(settings.on_disk)
        return prices["disk"] * to_disk + prices.get("ram", 0) * (
            moved(settings.offloaded) - to_disk
        )
