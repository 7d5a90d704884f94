"""The planner's sums for a block-major pass, in which all the rows go through one block at a time.

A micro-batch is then called a chunk, and a row that is longer than one is cut into several.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from snugfit.engine.cost import Cost
from snugfit.engine.devices import Device
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.profile import BlockSizes
from snugfit.system.units import MIB

CHUNK_SIZES = (32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
# Attention's tiles number the square of a row's chunks. So a long row's least chunk is larger.
_MOST_CHUNKS, _LARGEST_LEAST_CHUNK = 64, 512
# A chunk's input and its gradient, as each is fetched, used and sent back.
_STATES_IN_FLIGHT = 6


def least_chunk(longest: int) -> int:
    wanted = min(longest / _MOST_CHUNKS, _LARGEST_LEAST_CHUNK)
    return next(size for size in CHUNK_SIZES if size >= wanted)


def chunk_sizes(longest: int, device: Device) -> list[int]:
    return [n for n in CHUNK_SIZES if least_chunk(longest) <= n <= device.max_micro_batch_tokens]


@dataclass(frozen=True)
class BlockMajorNeeds:
    sizes: BlockSizes
    cost: Cost
    """Of one chunk in one block."""

    @classmethod
    def of(cls, sizes: BlockSizes, cost: Cost) -> Self:
        """`cost` is that of a checkpointed micro-batch, or of one without gradients.

        Either holds one block's activations at a time. The first also holds the lower blocks'
        inputs, which are now in the store.
        """
        in_store = max(sizes.saved_blocks - 2, 0) * sizes.hidden_bytes
        in_flight = _STATES_IN_FLIGHT * sizes.hidden_bytes
        return cls(sizes, cost.holding_less(in_store).with_workspace(0, per_token=in_flight))

    def headroom(self, lengths: np.ndarray, *, is_cut: bool) -> int:
        """The most that a chunk allocates between two layers."""
        sizes = self.sizes
        tiles = sizes.attention_bytes * int(lengths[0]) + sizes.score_bytes(int(lengths[0]))
        in_head = sizes.head_bytes(int(lengths.sum()))
        return max(self.cost.headroom(lengths) + tiles * is_cut, in_head)

    def working_bytes(self, chunk: int, lengths: np.ndarray) -> int:
        """On the device for a pass over these rows, apart from the store and the weights."""
        sizes, longest, total = self.sizes, int(lengths.max()), int(lengths.sum())
        length = min(longest, chunk)
        rows, rest = divmod(min(chunk, total), length)
        fullest = np.array([length] * rows + [rest] * bool(rest))
        peak = self.cost.retained(fullest) + self.headroom(fullest, is_cut=longest > chunk)
        return peak + sizes.index_bytes * total + sizes.output_bytes * longest

    def least_bytes(self, lengths: np.ndarray) -> int:
        return self.working_bytes(least_chunk(int(lengths.max())), lengths)

    def _key_bytes(self, chunk: int, lengths: np.ndarray) -> int:
        """What the store holds for attention, which takes one cut row at a time."""
        longest = int(lengths.max())
        return self.sizes.key_bytes * -(-longest // chunk) * chunk * (longest > chunk)

    def store_sizes(self, chunk: int, lengths: np.ndarray) -> list[int]:
        """To hold nothing; the keys; also the states that each block rewrites; and everything."""
        keys, sizes, total = self._key_bytes(chunk, lengths), self.sizes, int(lengths.sum())
        parts = keys, keys + sizes.hidden_bytes * total, keys + sizes.stored_bytes * total
        # With a little for the alignment of each slot.
        return [0, *(-(-(size + size // 64) // MIB) * MIB for size in parts)]

    def traffic(self, chunk: int, lengths: np.ndarray, held: int) -> tuple[int, int]:
        """The bytes that a pass reads and writes beyond the first `held` bytes of the store."""
        sizes, keys = self.sizes, self._key_bytes(chunk, lengths)
        # Each chunk of a row reads the keys of those that it sees, and adds to their gradients.
        cut = lengths[lengths > chunk].astype(np.float64)
        seen = (cut @ (cut / chunk + 1)) / 2 * max(keys - held, 0) / max(keys, 1)
        tiles = seen * sizes.key_bytes * sizes.blocks
        total, held = int(lengths.sum()), max(held - keys, 0)
        states = max(sizes.hidden_bytes * total - held, 0) * sizes.blocks
        others = max(sizes.stored_bytes * total - held, 0)
        return int(2 * tiles + states + 2 * others), int(tiles + states + others)

    def settings_within(
        self,
        room: int,
        spare_ram: int,
        base: MemorySettings,
        lengths: np.ndarray,
        block_bytes: int,
        device: Device,
    ) -> MemorySettings:
        """For rows that `base` was not planned for. Weights and state stay where they are."""
        least, longest = self.least_bytes(lengths), int(lengths.max())
        base = replace(
            base,
            block_bytes=block_bytes if least + block_bytes <= room else 0,
            prefetches_block=least + 2 * block_bytes <= room,
        )
        blocks = base.block_buffer_bytes(device)
        # Half of what is to spare is left for the store.
        for_chunk = (room - blocks + least) // 2
        fitting = (
            size
            for size in chunk_sizes(longest, device)
            if self.working_bytes(size, lengths) <= for_chunk
        )
        chunk = max(fitting, default=least_chunk(longest))
        spare = max(room - blocks - self.working_bytes(chunk, lengths), 0)
        # Generation keeps the keys of every block.
        _, keys, _, total = self.store_sizes(chunk, lengths)
        total += keys * self.sizes.blocks
        return replace(
            base,
            micro_batch_tokens=chunk,
            checkpoint_from=None,
            graph_tokens=0,
            block_major=True,
            store_on_device=min(spare, total),
            store_in_ram=min(spare_ram, max(total - spare, 0)),
        )
