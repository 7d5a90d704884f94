"""Fitting a model into a budget: plan it on a stand-in, then load the real model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.errors import BudgetError, InputError
from snugfit.events import Listener, Notice
from snugfit.memory import onednn
from snugfit.memory.budget import Budget
from snugfit.memory.cost import Cost, fit_cost, tiny_probes
from snugfit.memory.devices import DTYPES, find_device, lasting, reserve, unusable_card_warning
from snugfit.memory.pieces import Piece, Rung
from snugfit.memory.plan import Demand, Plan, Planner
from snugfit.memory.runner import Runner
from snugfit.memory.watch import Watch, is_out_of_memory
from snugfit.models.network import Network, Setup, Shortcuts
from snugfit.models.source import Source
from snugfit.options import BudgetOptions
from snugfit.results import Forecast
from snugfit.tasks.task import Task


def open_budget(options: BudgetOptions, listener: Listener) -> Budget:
    """It is metered from now on."""
    device = find_device(options.device)
    if options.device is None and (warning := unusable_card_warning()):
        listener(Notice(warning))
    budget = Budget(device, ram=options.ram, vram=options.vram)
    if options.vram and device.torch.type == "cpu":
        listener(Notice("--vram has no effect, since this job runs on the CPU. --ram limits it."))
    return budget


def report_overruns(budget: Budget, listener: Listener) -> None:
    for warning in budget.overruns():
        listener(Notice(warning))


def settle_precision(
    options: BudgetOptions, model: Source, budget: Budget, listener: Listener
) -> str:
    device = budget.device
    if not model.takes_half_precision:
        if options.precision not in (None, "auto", "fp32"):
            raise InputError(f"{model.family} models run in fp32. Leave --precision out.")
        return "fp32"
    best = device.best_precision()
    precision = best if options.precision in (None, "auto") else str(options.precision)
    if device.torch.type == "cpu" and precision not in (best, "fp32"):
        listener(Notice(f"{precision} is emulated on this CPU, and far slower than {best}."))
    return precision


def network_demand(model: Source, network: Network) -> dict[str, Any]:
    weights = network.weight_bytes()
    logits = network.head.nbytes if network.head else 0
    demand: dict[str, Any] = {"logits": logits}
    demand |= {"weights": weights, "loading": model.loading_bytes(weights)}
    demand |= {"half": network.half_precision_needs()}
    return demand | {"layout": network.layout, "embedding": network.embedding_bytes}


def probed_cost(
    network: Network,
    work: Callable[[list[int]], object],
    max_length: int,
    multiplied: set[Any],
    *,
    generating: bool = False,
) -> Cost:
    def run(lengths: list[int]) -> None:
        with onednn.probing(), network.running(generating=generating):
            work(lengths)

    # Memory stops growing with a row's length at the network's reach, which would bend the fit.
    probes = tiny_probes(min(max_length, network.layout.reach or max_length), network.device)
    padded = generating or not network.packed
    cost = fit_cost(network.module, run, probes, padded=padded, multiplied=multiplied)
    return cost.with_workspace(network.half_precision_needs().workspace)


def inference_cost(network: Network, task: Task, max_length: int) -> Cost:
    def work(lengths: list[int]) -> None:
        with torch.no_grad():
            batch = task.probe(network.made_up_rows(lengths))
            task.read(network(batch), batch)

    network.module.eval()
    return probed_cost(network, work, max_length, set())


def generation_cost(network: Network, max_length: int) -> Cost:
    """Unlike a forward pass, generation keeps every layer's keys and values."""

    def work(lengths: list[int]) -> None:
        with torch.no_grad():
            network.generate(network.made_up_rows(lengths), 1, ())

    network.module.eval()
    return probed_cost(network, work, max_length, set(), generating=True)


@dataclass
class Fitted:
    budget: Budget
    precision: str
    packed: bool
    demand: Demand
    plan: Plan
    network: Network | None
    """None if the plan does not fit."""

    def runner(self, cost: Cost | None = None, **how: Any) -> Runner:
        """`cost` is for work that is neither training nor scoring."""
        assert self.network is not None
        cost_of = self.demand.cost_of

        def leap(piece: Piece) -> int:
            training = torch.is_grad_enabled()
            own = cost_of(piece.recompute) if training else self.demand.inference_cost
            return (cost or own).leap(piece.lengths)

        lasting_bytes = sum(self.plan.memory.values()) - self.plan.memory["activations"]
        watch = Watch(self.budget, self.plan.peaks[self.budget.working], lasting_bytes)
        how.setdefault("layout", self.demand.layout)
        how.setdefault("context", self.network.running)
        return Runner(self.network.module, watch, self.plan.rung, leap=leap, **how)

    def forecast(self, steps: int, **more: Any) -> Forecast:
        ram, vram, plan = self.budget.ram, self.budget.vram, self.plan
        return Forecast(
            fits=plan.fits,
            ram_bytes=ram.limit,
            vram_bytes=vram.limit if vram else None,
            peak_ram_bytes=plan.peaks[ram],
            peak_vram_bytes=plan.peaks[vram] if vram else None,
            min_ram_bytes=plan.minimums[ram],
            min_vram_bytes=plan.minimums[vram] if vram else None,
            memory=plan.memory,
            device=str(self.budget.device.torch),
            precision=self.precision,
            packed=self.packed,
            piece_tokens=plan.rung.piece_tokens,
            recompute_from=plan.rung.recompute_from,
            moments=plan.rung.moments,
            kept_tokens=plan.rung.kept_tokens,
            half_copies=plan.rung.half_copies,
            steps=steps,
            **more,
        )


@contextmanager
def explaining_shortage(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise BudgetError(
            f"Memory ran out while {doing}. Close other programs, and try again."
        ) from None


def fit(
    model: Source,
    budget: Budget,
    precision: str,
    listener: Listener,
    *,
    measure: Callable[[Network], Demand],
    setup: Setup,
    stored: Rung | None = None,
) -> Fitted:
    """`measure` finds the demand on a stand-in."""
    device, dtype = budget.device.torch, DTYPES[precision]
    shortcuts = Shortcuts()
    while True:
        with explaining_shortage(f"loading {model.name}"):
            stand_in = model.stand_in(device, dtype, setup, shortcuts)
            shortcuts, packed, demand = stand_in.shortcuts, stand_in.packed, measure(stand_in)
            del stand_in
            plan = Planner(demand, budget).plan(stored)
            if not plan.fits:
                return Fitted(budget, precision, packed, demand, plan, None)
            # A new head starts from the seed.
            budget.device.seed(setup.recipe.seed if setup.recipe else 0)
            network = model.load(device, dtype, setup, shortcuts)
            if network.shortcuts == shortcuts and plan.rung.half_copies:
                reserve(device, [demand.half.copies])
                network.keep_half_copies(lambda shape, kind: lasting(shape, device, kind))
        if network.shortcuts == shortcuts:
            return Fitted(budget, precision, packed, demand, plan, network)
        lost = "rows are padded" if network.packed != packed else "all its logits are made at once"
        listener(Notice(f"A shortcut does not match this model's own forward, so {lost}."))
        shortcuts = network.shortcuts
        del network
