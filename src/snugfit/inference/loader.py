"""Loading a model inside a budget: plan it without its weights, and read them only if it fits."""

import functools
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snugfit.config.options import BudgetOptions, UseOptions
from snugfit.data.batch import Batch, Rows
from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost, fit_cost, probe_lengths
from snugfit.engine.devices import (
    DTYPES,
    device_names,
    device_of,
    find_device,
    idle_gpus_hint,
    unusable_gpu_warning,
)
from snugfit.engine.gradients import Gradients
from snugfit.engine.joint_plan import plan_jointly
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.monitor import is_out_of_memory
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.profile import LogitChunks
from snugfit.engine.shared_weights import Machine
from snugfit.engine.tensors import allocate, reserve
from snugfit.errors import BudgetError, DiskError, InputError, RecoveryFailedError
from snugfit.inference.forward import predict_rows
from snugfit.models.network import FastPaths, Network
from snugfit.models.spec import BaseModel, ModelSpec
from snugfit.records.events import Listener, Notice
from snugfit.records.run_files import read_record
from snugfit.system import launch
from snugfit.system.disk import cache_folder, require_space
from snugfit.tasks.task import Task

_ALL_FAST_PATHS = FastPaths()
# For each pair of a row's tokens: a mask in fp32, and the comparisons that it is made from.
_MASK_BYTES = 8


def open_budget(
    options: BudgetOptions, listener: Listener, group: ProcessGroup | None = None
) -> Budget:
    """Memory is measured from this call on. `group` is one that will exchange gradients."""
    device = find_device(options.device)
    if group:
        group.connect(device)
    if options.device is None and (warning := unusable_gpu_warning()):
        listener(Notice(warning))
    if hint := idle_gpus_hint(options.device, device):
        listener(Notice(hint))
    is_one_of_several = len(device_names(options.device)) > 1
    budget = Budget(device, ram=options.ram, vram=options.vram, shares_ram=is_one_of_several)
    if options.vram and device.is_host:
        listener(Notice("--vram has no effect, since this job runs on the CPU. --ram limits it."))
    return budget


def warn_of_device(listener: Listener, message: str) -> None:
    """For what happens on this process's device, and may not on another's."""
    if launch.processes() == 1:
        listener(Notice(message))
    else:
        listener(Notice(f"Process {launch.rank()}: {message}", launch.rank()))


def report_overruns(budget: Budget, listener: Listener) -> None:
    for warning in budget.overruns():
        warn_of_device(listener, warning)


def choose_precision(
    options: BudgetOptions,
    model: BaseModel,
    budget: Budget,
    listener: Listener,
    group: ProcessGroup,
) -> str:
    device = budget.device
    if not model.supports_half_precision:
        if options.precision not in (None, "auto", "fp32"):
            raise InputError(f"{model.family} models run in fp32. Leave --precision out.")
        return "fp32"
    # Of an older and a newer card, the older one decides.
    best = min(group.all_gather(device.best_precision()), key=["fp32", "fp16", "bf16"].index)
    if options.precision in (None, "auto"):
        predicts = isinstance(options, UseOptions)
        return "fp32" if predicts and _loses_update(Path(model.name), best) else best
    precision = str(options.precision)
    if device.is_host and precision not in (best, "fp32"):
        listener(Notice(f"{precision} is emulated on this CPU, and far slower than {best}."))
    return precision


def _loses_update(folder: Path, precision: str) -> bool:
    """A run without LoRA multiplied by these very weights, so its own precision loses nothing."""
    from snugfit.models.huggingface.rounding import would_lose_update

    record = read_record(folder)
    as_run = record and not record["recipe"].get("lora") and record["plan"]["precision"]
    return precision not in ("fp32", as_run) and would_lose_update(folder, DTYPES[precision])


def model_needs(spec: ModelSpec, network: Network, budget: Budget) -> dict[str, Any]:
    """The fields of MemoryNeeds that training and inference share."""
    weights, logits = network.weights.nbytes(), network.lm_head.nbytes if network.lm_head else 0
    casting, streaming = network.weights.streaming_bytes()
    return {
        "layout": network.layout,
        "offloadable": network.weights.offloadable(),
        "streaming_buffers": streaming,
        "weights": weights,
        # On their way to a GPU, compact matrices are converted in RAM.
        "loading": spec.loading_bytes(weights) + (casting if budget.vram else 0),
        "logit_chunks": network.lm_head.chunk_sizes() if network.lm_head else LogitChunks(),
        "half": network.weights.half_precision_needs(),
        "buffers": {"logits": logits, "embedding": network.embedding_bytes, "casting": casting},
        "peak_so_far": budget.peak_ram(),
    }


def measure_cost(
    network: Network,
    work: Callable[[list[int]], object],
    max_length: int,
    seen_products: set[Any],
    *,
    generating: bool = False,
) -> Cost:
    """Fit the cost model to `work`, which runs the network on rows of the given lengths."""

    def probe(lengths: list[int]) -> None:
        with device_of(network.device).probing(), network.running(generating=generating):
            work(lengths)

    # Past a chunk's length, memory stops growing with a row's length. That would bend the fit.
    probes = probe_lengths(
        min(max_length, network.layout.chunk_length or max_length), network.device
    )
    padded = generating or network.layout.padded
    cost = fit_cost(network.module, probe, probes, padded=padded, seen_products=seen_products)
    if (limit := network.layout.longest_dense_row) < max_length:
        # The short probes have not run the sparse attention, whose memory is linear in the tokens.
        sparse = fit_cost(
            network.module, probe, [[int(limit) + 1]], padded=padded, seen_products=seen_products
        )
        cost = cost.at_least(sparse)
    if length := network.layout.scan_length:
        # The probes' rows are shorter than that, so they have seen a scan's cost once for each row.
        cost = cost.in_multiples_of(length)
    masks = _MASK_BYTES * network.has_window_masks(max_length, generating=generating)
    return cost.with_workspace(network.weights.half_precision_needs().workspace, per_pair=masks)


def task_cost(
    network: Network,
    task: Task,
    work: Callable[[Batch], None],
    max_length: int,
    seen_products: set[Any],
) -> Cost:
    """The cost of `work` on the costliest of the task's dummy batches."""

    def probe(dummy_batch: Callable[[Rows], Batch], lengths: list[int]) -> None:
        work(dummy_batch(network.dummy_rows(lengths)))

    costs = (
        measure_cost(network, functools.partial(probe, dummy_batch), max_length, seen_products)
        for dummy_batch in task.dummy_batches()
    )
    return functools.reduce(Cost.at_least, costs)


def inference_cost(network: Network, task: Task, max_length: int) -> Cost:
    @torch.no_grad()
    def work(batch: Batch) -> None:
        predict_rows(network, task, batch)

    network.module.eval()
    return task_cost(network, task, work, max_length, set())


@contextmanager
def explaining_oom(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise BudgetError(
            f"Memory ran out while {doing}. Close other programs, and try again."
        ) from None


def offload_weights(
    network: Network, budget: Budget, plan: Plan, gradients: Gradients | None = None
) -> bool:
    """For recovery: move what is still on the device to RAM or disk. Says whether it did.

    Any gradients are lost.
    """
    if (size := network.weights.bytes_to_offload()) <= plan.needs.streaming_buffers:
        return False
    ram = budget.ram
    place = "ram" if budget.vram and ram.used() + size <= ram.usable else "disk"
    if place == "disk" and shutil.disk_usage(cache_folder()).free < size:
        return False
    if gradients:
        gradients.free()
    moved = attempt(lambda: network.weights.offload(place))
    budget.release()
    if gradients and not attempt(gradients.allocate):
        raise RecoveryFailedError("Memory ran out, and the weights could not be moved elsewhere.")
    return moved


def attempt(action: Callable[[], object]) -> bool:
    """False if it ran out of memory or disk space."""
    try:
        action()
    except Exception as error:
        if not (isinstance(error, DiskError) or is_out_of_memory(error)):
            raise
        return False
    return True


@dataclass(frozen=True)
class PlannedModel:
    plan: Plan
    network: Network | None
    """None if the plan does not fit, or was all that was asked for."""


def plan_and_load(
    spec: ModelSpec,
    budget: Budget,
    precision: str,
    measure: Callable[[Network], MemoryNeeds],
    listener: Listener,
    stored: MemorySettings | None = None,
    fast_paths: FastPaths = _ALL_FAST_PATHS,
    check_disk: Callable[[Plan], None] = lambda plan: require_space(
        {cache_folder(): plan.cache_bytes}
    ),
    load: bool = True,
    group: ProcessGroup | None = None,
) -> PlannedModel:
    """`measure` is given a network without weights. `stored` are a resumed run's settings.

    Every process of a `group` must call it, and either all get a network or none does.
    """
    device, dtype, group = budget.device.torch, DTYPES[precision], group or ProcessGroup()
    while True:
        with explaining_oom(f"loading {spec.name}"), ExitStack() as files:
            network = spec.build_without_weights(device, dtype, fast_paths)
            fast_paths, needs = network.fast_paths, measure(network)
            del network
            machine = Machine(group, needs.offloadable, budget, files)
            plan, to_share = plan_jointly(needs, budget, stored, machine)
            if not (plan.fits and load):
                return PlannedModel(plan, None)
            assumed, spec = spec, spec.with_files()
            if group.sum(spec is not assumed):
                continue
            check_disk(plan)
            # The seed decides the weights of a new head.
            budget.device.seed(spec.training.recipe.seed if spec.training else 0)
            network = spec.with_places(
                plan.places,
                half_copies=plan.settings.half_copies,
                shared=machine.share(to_share),
            ).build(device, dtype, fast_paths)
            if not group.sum(network.fast_paths != fast_paths):
                if network.lm_head and plan.settings.head_tokens:
                    network.lm_head.resize(plan.settings.head_tokens)
                if plan.settings.half_copies:
                    gone = needs.offloadable[: plan.settings.offloaded]
                    copies = needs.half.copies - sum(matrix.half_copy_bytes for matrix in gone)
                    reserve(device, [copies * (dtype != torch.float32)])
                    network.weights.keep_half_copies(
                        lambda shape, kind: allocate(shape, device, kind)
                    )
                return PlannedModel(plan, network)
        # The real weights have shown that packing is wrong for this model, so plan again.
        listener(Notice("A fast path does not match this model's own forward, so rows are padded."))
        fast_paths = network.fast_paths
        del network
