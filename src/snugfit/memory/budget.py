"""What the user allows of each kind of memory, and how much of it is in use."""

import gc
from collections.abc import Iterator

from snugfit import launch
from snugfit.errors import BudgetError
from snugfit.memory import host
from snugfit.memory.devices import Cpu, Device
from snugfit.units import MIB, parse_size, show_size

# Left to the system, however large the budget is.
_SYSTEM_MARGIN = 128 * MIB
_LEAST_STEP = 16 * MIB


def least_budget(need: int) -> int:
    """The resident set at the start varies a little, and a stated budget must work next time."""
    return (need // _LEAST_STEP + 2) * _LEAST_STEP


class Pool:
    """One kind of memory: RAM, or a card's own."""

    def __init__(self, meter: Device, sizes: dict[str, str | int | None]) -> None:
        self.meter = meter
        self.peak = 0
        asked = [
            parse_size(size, total=meter.total(), option=option)
            for option, size in sizes.items()
            if size is not None
        ]
        # Forked workers share most of their pages, so they count only against a stated budget.
        self._counts_children = bool(asked) and not meter.separate_memory
        self._in_children = host.resident_in_children() if self._counts_children else 0
        free = meter.available()
        self.held_at_start = self.used()
        # More than is free cannot be had, whatever the user allows.
        self.most = self.held_at_start + free - _SYSTEM_MARGIN
        self.limit = min(*asked, self.most) if asked else self.most - free // 20
        if not asked and not meter.separate_memory:
            spare = self.limit - self.held_at_start
            self.limit = self.held_at_start + spare // launch.local_processes()
        self.line = self.limit
        self.look_around()

    def used(self) -> int:
        used = self.meter.used() + self._in_children
        self.peak = max(self.peak, used)
        return used

    def look_around(self) -> None:
        """Lower the line by what other programs have taken. Far slower than `used`."""
        if self._counts_children:
            self._in_children = host.resident_in_children()
        self.line = min(self.limit, self.meter.available() + self.used() - _SYSTEM_MARGIN)


class Budget:
    def __init__(self, device: Device, *, ram: str | int | None, vram: str | int | None) -> None:
        self.device = device
        self._peak_before = host.lifetime_peak()
        # What an earlier job in this process left behind is not this one's to pay for.
        gc.collect()
        host.trim()
        device.release()
        self.vram: Pool | None = None
        if device.separate_memory:
            self.vram = Pool(device, {"--vram": vram})
            self.ram = Pool(Cpu(), {"--ram": ram})
        else:
            shared = None if device.torch.type == "cpu" else vram
            self.ram = Pool(device, {"--ram": ram, "--vram": shared})
        self.working = self.vram or self.ram
        """The pool that holds weights and activations."""
        self.pools = [self.ram, self.vram] if self.vram else [self.ram]
        self._crossed: set[Pool] = set()

    def release(self) -> None:
        gc.collect()
        for pool in self.pools:
            pool.meter.release()

    def make_room(self, size: int, use: str, *, with_the_rest: int = 0) -> None:
        """Refuse before `size` bytes of RAM are taken for something that no plan could foresee.

        `with_the_rest` is the most that the same work may need in all, for the advice.
        """
        if self.ram.used() + size > self.ram.limit:
            self.release()
        if (used := self.ram.used()) + size > self.ram.limit:
            least = least_budget(used + max(size, with_the_rest))
            raise BudgetError(
                f"{use} needs {show_size(size)} beside the {show_size(used)} that the process "
                f"holds, which does not fit in --ram {show_size(self.ram.limit)}. The least that "
                f"works is --ram {least // MIB}MiB.",
                min_ram_bytes=least,
            )

    def overruns(self) -> Iterator[str]:
        """A warning for each kind of memory whose budget has been crossed. Each is given once."""
        for pool, peak in zip(self.pools, (self.peak_ram(), self.peak_vram()), strict=False):
            if peak and peak > pool.limit and pool not in self._crossed:
                self._crossed.add(pool)
                yield (
                    f"The process crossed its budget: it reached {show_size(peak)} with "
                    f"{pool.meter.option} {show_size(pool.limit)}. The results are not affected."
                )

    def peak_ram(self) -> int:
        # The system's mark misses nothing, but is this job's only if it moved since the start.
        mark = host.lifetime_peak()
        return max(self.ram.peak, mark if mark > self._peak_before else 0)

    def peak_vram(self) -> int | None:
        return self.vram.peak if self.vram else None
