"""The time that a step would take with any given settings, at the device's fixed prices."""

import numpy as np

from snugfit.engine import buckets
from snugfit.engine.footprint import ROOMY_SLACK, Footprint
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.offloading import Traffic

_BATCHES_PRICED = 8
# Device.state_overhead is the price of reading and writing 16 bytes for each parameter.
_PRICED_BYTES = 16
# A read overlaps with the products, and a write does not.
_READ_PRICE = 0.5
# A block-major step computes each block twice, and the keys and the LM head once more than that.
_BLOCK_MAJOR_WORK = 1.4
# A tile of attention launches this share of the operations that a chunk does in a block.
_TILE_OVERHEAD = 1 / 8


def step_time(job: Footprint, settings: MemorySettings) -> int:
    """In tokens: a time of 48 is that of training on 48 tokens."""
    batches, prices = job.needs.batches[:_BATCHES_PRICED], job.device.state_overhead
    time = sum(_computing(job, settings, rows) + _moving(job, settings, rows) for rows in batches)
    # The price is for 8 bytes of state a parameter. LoRA has far fewer.
    state = min(1, job.needs.optimizer_state / 8 / (job.offloading.parameters or 1))
    trimming = 1 if job.fits(settings, ROOMY_SLACK) else 1.05
    return round((time / len(batches) + prices[settings.optimizer_state] * state) * trimming)


def written_per_step(job: Footprint, settings: MemorySettings) -> int:
    batches = job.needs.batches[:_BATCHES_PRICED]
    writes = [_traffic(job, settings, lengths, beyond="ram")[1] for lengths in batches]
    return sum(writes) // len(writes) + job.state_in(settings, "disk")


def _computing(job: Footprint, settings: MemorySettings, lengths: np.ndarray) -> float:
    layout, device, time = job.needs.layout, job.device, 0.0
    # Casting every matrix again takes about as long as a micro-batch's other overhead.
    casting = 1 if settings.half_copies else 2
    overhead = casting * layout.overhead_factor * device.micro_batch_overhead
    for micro_batch in job.split(lengths, settings):
        rows = lengths[micro_batch.rows]
        tokens = int(rows.sum()) if layout.chunk_length else micro_batch.tokens
        chunks = int(rows[0]) / int(micro_batch.lengths[0])
        if micro_batch.replayable:
            time += buckets.round_up(tokens) + casting * device.graph_overhead
        elif micro_batch.block_major:
            tiles = chunks * (chunks - 1) / 2
            time += tokens * _BLOCK_MAJOR_WORK + overhead * (chunks + _TILE_OVERHEAD * tiles)
        else:
            time += tokens * (4 / 3 if micro_batch.checkpointing else 1) + overhead * chunks
    return time


def _moving(job: Footprint, settings: MemorySettings, lengths: np.ndarray) -> float:
    prices, parameters = job.device.state_overhead, job.offloading.parameters
    priced = _PRICED_BYTES * (parameters or job.needs.weights // 4 or 1)
    traffic = (_traffic(job, settings, lengths, beyond=place) for place in ("device", "ram"))
    read_price = _READ_PRICE if settings.prefetches_block else 1
    off_device, on_disk = ((read_price * reads + writes) / priced for reads, writes in traffic)
    return prices["disk"] * on_disk + prices.get("ram", 0) * (off_device - on_disk)


def _traffic(
    job: Footprint, settings: MemorySettings, lengths: np.ndarray, *, beyond: str
) -> Traffic:
    """Of a step's weights, gradients and saved activations that are beyond `device` or `ram`."""
    count, held = settings.offloaded, settings.store_on_device
    if beyond == "ram":
        count, held = settings.on_disk, held + settings.store_in_ram
    reads = writes = 0
    if count:
        micro_batches = job.split(lengths, settings)
        reads, writes = job.offloading.traffic(count, micro_batches, job.needs.passes)
    if settings.block_major and (blocks := job.needs.block_major):
        of_store = blocks.traffic(settings.micro_batch_tokens, lengths, held)
        reads, writes = reads + of_store[0], writes + of_store[1]
    return reads, writes
