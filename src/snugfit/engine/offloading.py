"""The planner's sums for offloaded matrices: the bytes that each choice frees, moves and writes."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from snugfit.engine.activation_store import aligned
from snugfit.engine.microbatch import MemorySettings, MicroBatch
from snugfit.engine.profile import Offloadable

Traffic = tuple[int, int]
"""The bytes read, and the bytes written."""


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
        self.block_bytes = [0]
        """The most that any one block has off the device."""
        by_block: Counter[int | None] = Counter()
        for matrix in matrices:
            size = aligned(matrix.nbytes) + aligned(matrix.gradient_bytes)
            by_block[matrix.block] += size * (matrix.block is not None)
            self.block_bytes.append(max(self.block_bytes[-1], by_block[matrix.block]))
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

    def frozen_in_ram(self, settings: MemorySettings) -> range:
        return range(settings.on_disk, min(settings.offloaded, self.frozen))

    def bytes_of(self, matrices: range) -> int:
        return self.values[matrices.stop] - self.values[matrices.start] if matrices else 0

    def traffic(self, count: int, micro_batches: Sequence[MicroBatch], passes: int) -> Traffic:
        """The bytes that one step reads and writes for the first `count` matrices.

        A micro-batch reads each matrix `passes` times, and once more if it is checkpointed. In a
        block-major step, they all share those reads.
        """
        if by_blocks := micro_batches[0].block_major:
            micro_batches = micro_batches[:1]
        reads = sum(passes + m.checkpointing for m in micro_batches) * self._multiplied[count]
        # The first micro-batch writes the gradient, and each later one reads and rewrites it.
        rewrites = (len(micro_batches) - 1) * self._accumulated[count]
        if not by_blocks and self._head and self._head[0] < count:
            chunk = self._head[1].chunk_tokens or 1
            more_chunks = sum((m.tokens - 1) // chunk for m in micro_batches)
            reads += more_chunks * min(passes, 2) * self._head[1].nbytes
            rewrites += more_chunks * self._head[1].gradient_bytes
        # Clipping reads the gradients. The update reads them again, and rewrites the values.
        values, gradients = self._trained[count], self.gradients[count]
        return reads + rewrites + 2 * gradients + values, rewrites + gradients + values
