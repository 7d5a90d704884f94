"""What the user allows of each kind of memory, and how much of it is in use."""

import gc
import weakref
from collections.abc import Iterator

from snugfit.engine import host
from snugfit.engine.devices import Cpu, Device
from snugfit.errors import BudgetError
from snugfit.system import launch
from snugfit.system.units import MIB, parse_size, show_size

# Left to the system, however large the budget is.
_SYSTEM_MARGIN = 128 * MIB
_BUDGET_STEP = 16 * MIB


def min_budget(need: int) -> int:
    """Rounded up, since the process's size at the start varies and the figure must work again."""
    return (need // _BUDGET_STEP + 2) * _BUDGET_STEP


class MemoryPool:
    """One kind of memory: RAM, or a GPU's own."""

    def __init__(
        self, device: Device, sizes: dict[str, str | int | None], *, is_shared: bool = False
    ) -> None:
        """If `is_shared`, the sizes are for all of this machine's processes, in equal parts."""
        self.device = device
        self._parts = launch.local_processes() if is_shared else 1
        self.set_aside = launch.supervisor_ram() if is_shared else 0
        self.peak = 0
        self.in_driver = 0
        """What the GPU's driver holds for CUDA graphs, which torch's allocator does not see."""
        self.paid_by_others = 0
        """Of the pages that this process shares with others, the part in their budgets."""
        asked = [
            parse_size(size, total=device.total(), option=option)
            for option, size in sizes.items()
            if size is not None
        ]
        if asked:
            own, remainder = divmod(min(asked) - self.set_aside, self._parts)
            asked, self.set_aside = [own], self.set_aside + remainder
        # Forked workers share most of their pages, so they count only against a stated budget.
        self._counts_children = bool(asked) and not device.separate_memory
        self._in_children = host.resident_in_children() if self._counts_children else 0
        free = device.available()
        self.held_at_start = self.used()
        # More than is free cannot be had, whatever the user allows.
        divides = (is_shared or not asked) and not device.separate_memory
        neighbours = launch.local_processes() if divides else 1
        self.attainable = self.held_at_start + (free - _SYSTEM_MARGIN) // neighbours
        margin = free // 20 // neighbours
        self.limit = min(*asked, self.attainable) if asked else self.attainable - margin
        self.usable = self.limit
        """The limit, or less while other programs hold the memory."""
        self.refresh()

    def in_all(self, size: int) -> int:
        """What the user must allow, for this process to have `size`."""
        return size * self._parts + self.set_aside

    def least(self, size: int) -> int:
        """As `in_all`, in whole MiB so that it can be given as an option."""
        return -(-self.in_all(size) // MIB) * MIB

    @property
    def stated(self) -> str:
        """The budget as the user gave it, such as `--ram 2GiB`."""
        whole = f"{self.device.option} {show_size(self.in_all(self.limit))}"
        if self._parts == 1:
            return whole
        return f"{whole} ({show_size(max(self.limit, 0))} for each of {self._parts} processes)"

    def used(self) -> int:
        used = self.device.used() + self._in_children + self.in_driver - self.paid_by_others
        self.peak = max(self.peak, used)
        return used

    def refresh(self) -> None:
        """Account for what other programs have taken. This is far slower than `used`."""
        if self._counts_children:
            self._in_children = host.resident_in_children()
        self.usable = min(self.limit, self.device.available() + self.used() - _SYSTEM_MARGIN)


class Budget:
    def __init__(
        self,
        device: Device,
        *,
        ram: str | int | None,
        vram: str | int | None,
        shares_ram: bool = False,
    ) -> None:
        """With `shares_ram`, `ram` is for all of this machine's processes together."""
        self.device, self.shares_ram = device, shares_ram
        self.peak_of_others = 0
        """The other processes' peaks of RAM, added up, as they last reported them."""
        self._peak_before, self._most_paid_by_others = host.lifetime_peak(), 0
        # Free what an earlier job in this process left behind, or it would count against us.
        gc.collect()
        host.trim()
        device.release()
        self.vram: MemoryPool | None = None
        if device.separate_memory:
            self.vram = MemoryPool(device, {"--vram": vram})
            self.ram = MemoryPool(Cpu(), {"--ram": ram}, is_shared=shares_ram)
        else:
            shared = None if device.is_host else vram
            self.ram = MemoryPool(device, {"--ram": ram, "--vram": shared}, is_shared=shares_ram)
        self.compute = self.vram or self.ram
        """The pool that holds weights and activations."""
        self.pools = [self.ram, self.vram] if self.vram else [self.ram]
        self._crossed: set[MemoryPool] = set()

    def release(self) -> None:
        gc.collect()
        for pool in self.pools:
            pool.device.release()

    def leave_out(self, size: int, *, while_alive: object) -> None:
        """Other processes pay for `size` of the shared bytes that this one is about to read."""
        ram = self.ram
        ram.peak = self.peak_ram()
        ram.paid_by_others += size
        self._most_paid_by_others = max(self._most_paid_by_others, ram.paid_by_others)

        def count_again() -> None:
            ram.paid_by_others -= size

        weakref.finalize(while_alive, count_again)

    def require(self, size: int, use: str, *, total: int = 0) -> None:
        """Refuse before `size` bytes of RAM are taken for something that no plan could foresee.

        `total` is the most that the same work may need in all, for the advice.
        """
        if self.ram.used() + size > self.ram.limit:
            self.release()
        if (used := self.ram.used()) + size > self.ram.limit:
            least = self.ram.least(min_budget(used + max(size, total)))
            raise BudgetError(
                f"{use} needs {show_size(size)} beside the {show_size(used)} that the process "
                f"holds, which does not fit in {self.ram.stated}. The least that "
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
                    f"{pool.stated}. The results are not affected."
                )

    def peak_ram(self) -> int:
        # The system's high-water mark misses no spike, but may date from before this job.
        mark = host.lifetime_peak()
        return max(
            self.ram.peak, mark - self._most_paid_by_others if mark > self._peak_before else 0
        )

    def peak_ram_in_all(self) -> int:
        """The figure that compares with `--ram`."""
        return self.peak_ram() + (self.peak_of_others + self.ram.set_aside) * self.shares_ram

    def peak_vram(self) -> int | None:
        return self.vram.peak if self.vram else None
