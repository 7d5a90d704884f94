"""What the plans of several processes have in common. Every process must make the same calls.

Each process plans for its own device. But the job fits only if it fits for all of them, and those
of one machine hold one copy of the frozen matrices that they stream, and pay equal parts of it.
"""

from dataclasses import replace

from snugfit.engine.budget import Budget
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.planner import Planner
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.shared_weights import Machine


def plan_jointly(
    needs: MemoryNeeds, budget: Budget, stored: MemorySettings | None, machine: Machine
) -> tuple[Plan, dict[str, str]]:
    """This process's plan, and the places of the matrices that it reads from the one copy."""
    planner = Planner(replace(needs, sharers=len(machine.ranks)), budget)
    plan = planner.plan(stored)
    if machine.group.size == 1:
        return plan, {}
    wanted = [*filter(None, machine.all_gather(planner.frozen_in_ram(plan.settings)))]
    # A process that streams little must pay for its neighbour's matrices too. Those that one of
    # the processes cannot afford go to disk for all, from the first on.
    start = min((matrices.start for matrices in wanted), default=0)
    stop = max((matrices.stop for matrices in wanted), default=0)
    affordable = {n for n in range(start, stop) if planner.affords(plan.settings, range(n, stop))}
    in_ram = range(min(set.intersection(*machine.all_gather(affordable)), default=stop), stop)
    if wanted and plan.fits:
        plan = replace(planner.plan_sharing(plan.settings, in_ram), minimums=plan.minimums)

    frozen = [matrix for matrix in needs.offloadable if not matrix.gradient_bytes]
    on_disk = [m for m in frozen[: plan.settings.on_disk] if m.copied_to_disk]
    places = {m.name: "ram" for m in frozen[in_ram.start : stop] if plan.places[m.name] == "ram"}
    places |= {matrix.name: "disk" for matrix in on_disk}
    copied = sum(matrix.nbytes for matrix in on_disk)
    copies, others = zip(*machine.all_gather((copied, plan.cache_bytes - copied)), strict=True)
    plan = replace(plan, cache_bytes=max(copies) + sum(others))
    return with_one_verdict(plan, machine.group), places if len(machine.ranks) > 1 else {}


def with_one_verdict(plan: Plan, group: ProcessGroup) -> Plan:
    """It fits if every process's plan does, and its least budgets are enough for each of them."""
    if group.size == 1:
        return plan
    least = map(max, zip(*group.all_gather(list(plan.minimums.values())), strict=True))
    plan = replace(plan, minimums=dict(zip(plan.minimums, least, strict=True)))
    causes = [*filter(None, group.all_gather(None if plan.fits else plan.causes()))]
    joined = {subject: line for theirs in reversed(causes) for subject, line in theirs.items()}
    return replace(plan, fits=not causes, causes_of_all=joined)
