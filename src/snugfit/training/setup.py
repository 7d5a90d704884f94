"""Setting up a run, for `train`, `plan` and `find-lr` alike.

The stages are: options → task → data → ModelSpec (all in `job.py`) → plan → model → learner.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugfit.config.options import TrainOptions
from snugfit.config.user_code import NO_CODE, UserCode
from snugfit.data.batch import Batch
from snugfit.data.sources import training_files
from snugfit.engine import host
from snugfit.engine.budget import Budget
from snugfit.engine.graphs import driver_bytes
from snugfit.engine.joint_plan import with_one_verdict
from snugfit.engine.parameters import ParameterStore
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner
from snugfit.errors import InputError
from snugfit.inference import loader
from snugfit.inference.generation import Generator
from snugfit.models.network import FastPaths, Network
from snugfit.models.registry import open_model
from snugfit.records.events import Listener, Notice, Started
from snugfit.records.results import Forecast
from snugfit.training.disk_use import DiskUse
from snugfit.training.job import Job, open_readers, prepare_job, with_full_names
from snugfit.training.learner import Learner
from snugfit.training.memory_needs import training_needs, training_refusal
from snugfit.training.resume import StoredRun
from snugfit.training.schedule import update_rule
from snugfit.training.signals import StopRequest
from snugfit.training.teacher import Teacher
from snugfit.training.teaching import Teaching, one_after_the_other

_FEW_TOKENS, _LONG_ROW = 8, 200


@dataclass(frozen=True)
class Prepared:
    """A job whose data is tokenized."""

    job: Job
    budget: Budget
    precision: str
    merges: bool
    """Whether it ends by merging a LoRA adapter into the model."""
    group: ProcessGroup


@dataclass(frozen=True)
class Planned(Prepared):
    plan: Plan
    network: Network | None
    """None if the plan does not fit, or was all that was asked for."""
    disk: DiskUse
    teacher_seconds: float = 0.0
    """A forecast of the teacher's pass, if that was only timed."""

    by_device: Sequence[Forecast] = ()

    def forecast(self, **more: Any) -> Forecast:
        own, ram, each = self.own_forecast(**more), self.budget.ram, self.by_device
        if not each:
            return own
        together: dict[str, Any] = {"by_device": [*each]}
        if self.budget.shares_ram:
            together |= {
                "device": ",".join(one.device for one in each),
                "ram_bytes": ram.in_all(ram.limit),
                "peak_ram_bytes": ram.set_aside + sum(one.peak_ram_bytes for one in each),
            }
        for name in ("vram_bytes", "peak_vram_bytes"):
            together[name] = max(getattr(one, name) or 0 for one in each) or None
        return replace(own, **together, min_ram_bytes=ram.least(own.min_ram_bytes))

    def own_forecast(self, **more: Any) -> Forecast:
        ram, vram, plan, settings = self.budget.ram, self.budget.vram, self.plan, self.plan.settings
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
            packed=not plan.needs.layout.padded,
            piece_tokens=settings.micro_batch_tokens,
            recompute_from=settings.checkpoint_from,
            moments=settings.optimizer_state,
            kept_tokens=settings.retained_tokens,
            half_copies=settings.half_copies,
            graph_tokens=settings.graph_tokens,
            offloaded=plan.offloaded,
            offloaded_matrices=settings.offloaded,
            matrices_on_disk=settings.on_disk,
            block_major=settings.block_major,
            saved_activations=plan.stored,
            disk_bytes=self.disk.space,
            written_bytes=self.disk.written,
            steps=self.job.steps,
            mix=self.job.rows["mix"],
            fit_head=self.job.recipe.fit_head,
            mean_pooling=self.job.recipe.mean_pooling,
            valid_rows=self.job.rows["valid"],
            **more,
        )

    def started(self, model: str | None = None, step: int = 0, **more: Any) -> Started:
        job = self.job
        name = model or job.base.name
        forecast = self.forecast(**more)
        return Started(name, job.rows, job.recipe, forecast, step, job.steps, job.keeps_best)


def prepare(
    data: Any,
    options: TrainOptions,
    stack: ExitStack,
    listener: Listener,
    stored: StoredRun | None = None,
    group: ProcessGroup | None = None,
    code: UserCode = NO_CODE,
) -> Prepared:
    if data is None or options.model is None:
        raise InputError("Name the data and --model.")
    options, group = with_full_names(options), group or ProcessGroup()
    # Before the model is fetched, so that a mistyped name fails at once.
    data, valid = training_files(data, options.valid)
    options = options.updated(valid=valid)
    budget = loader.open_budget(options, listener, group)
    base = stored.open_model(options) if stored else open_model(str(options.model))
    # A resumed run keeps its task, even if a later release would guess another.
    task = stored.record["task"] if stored else options.task
    one_label = bool(stored and stored.skipped_label_lists)
    teacher = Teacher.open(options.teacher, task, base) if options.teacher else None
    readers = open_readers(
        data, options, base, task, teacher, one_label=one_label, resuming=bool(stored)
    )
    precision = loader.choose_precision(options, base, budget, listener, group)
    stack.enter_context(budget.device.computing())
    recipe = stored.recipe if stored else None
    job = group.local_main_first(
        lambda: prepare_job(readers, options, base, teacher, recipe, stack, listener, code)
    )
    group.check_same(rows=job.rows["digests"], recipe=job.recipe, precision=precision)
    return Prepared(job, budget, precision, bool(job.recipe.lora and not options.no_merge), group)


def plan_and_load(
    prepared: Prepared,
    listener: Listener,
    stored: StoredRun | None = None,
    out: Path | None = None,
    *,
    load: bool = True,
    stop: StopRequest | None = None,
) -> Planned:
    """`out` is the folder that the run will write to.

    A teacher runs first, until `stop` is due. Without a `stop` it is only timed, for a forecast.
    """
    if teaching := prepared.job.teaching:
        planned = _teach_then_load(prepared, teaching, listener, stored, out, load=load, stop=stop)
    else:
        planned = _plan_and_load(prepared, listener, stored, out, load=load)
    if prepared.group.size == 1:
        return planned
    return replace(planned, by_device=prepared.group.all_gather(planned.own_forecast()))


def _teach_then_load(
    prepared: Prepared,
    teaching: Teaching,
    listener: Listener,
    stored: StoredRun | None,
    out: Path | None,
    *,
    load: bool,
    stop: StopRequest | None,
) -> Planned:
    budget, group = prepared.budget, prepared.group
    teacher, both, seconds = teaching.open(budget, prepared.precision, listener), None, 0.0
    if group.sum(not teacher.is_done):
        # A teacher may take hours, so a student that will not fit is refused before it starts.
        planned = _plan_and_load(prepared, listener, stored, out, load=False)
        both = with_one_verdict(teacher.plan_before(planned.plan), group)
        if not (both.fits and load):
            return replace(planned, plan=both)
        seconds = 0.0 if stop else teacher.seconds()
    if stop:
        teacher.run(stop, group)
    del teacher
    budget.release()
    teaching.hand_over(stand_ins=not stop)
    planned = _plan_and_load(prepared, listener, stored, out, load=load, with_teacher=both)
    return replace(planned, teacher_seconds=seconds)


def _plan_and_load(
    prepared: Prepared,
    listener: Listener,
    stored: StoredRun | None,
    out: Path | None,
    *,
    load: bool,
    with_teacher: Plan | None = None,
) -> Planned:
    """`with_teacher` is the plan that was made for both models, before the teacher ran."""
    job, budget, precision = prepared.job, prepared.budget, prepared.precision
    saved_bytes, processes = [0, 0], prepared.group.size

    def measure(network: Network) -> MemoryNeeds:
        merged = network.saver.saved_bytes(merged=True) if prepared.merges else 0
        saved_bytes[:] = network.saver.saved_bytes(), merged
        needs = training_needs(job, network, budget, processes)
        # The teacher took what the budget allowed, which says nothing of what the job needs.
        return replace(needs, peak_so_far=0) if with_teacher else needs

    def disk_use(plan: Plan) -> DiskUse:
        return DiskUse(job, plan, saved_bytes[0], saved_bytes[1], processes)

    planned = loader.plan_and_load(
        *(job.spec, budget, precision),
        measure=measure,
        listener=listener,
        stored=stored.memory_settings if stored else None,
        fast_paths=FastPaths(chunked_logits=not job.task.loss.needs_whole_logits),
        check_disk=lambda plan: disk_use(plan).require_space(out),
        load=load,
        group=prepared.group,
    )
    disk = disk_use(planned.plan)
    if planned.plan.fits and not with_teacher and (warning := disk.wear_warning()):
        listener(Notice(warning))
    plan = one_after_the_other(with_teacher, planned.plan) if with_teacher else planned.plan
    return Planned(**vars(prepared), plan=plan, network=planned.network, disk=disk)


def start_learner(
    planned: Planned,
    stack: ExitStack,
    listener: Listener,
    stop: StopRequest,
    *,
    is_brief: bool = False,
) -> Learner:
    """Allocate everything that lasts for the whole run, and make a dry run, which may be brief."""
    job, budget, plan, network = planned.job, planned.budget, planned.plan, planned.network
    if network is None:
        raise training_refusal(job, plan)
    tokens = plan.settings.graph_tokens
    for_driver = driver_bytes(plan.needs.graph_pool_bytes(tokens, budget.device)) if tokens else 0
    stack.enter_context(budget.device.limited_to(budget.compute.limit - for_driver))
    host.trim()
    with loader.explaining_oom("making room for the optimizer"):
        store = ParameterStore(
            network.weights.trained,
            state_arrays=update_rule(job.recipe).state_arrays,
            state_place=plan.settings.optimizer_state,
            slice_numel=budget.device.slice_numel,
            offloadable=plan.places.keys(),
            group=planned.group,
        )
    stack.callback(store.state.close)
    stack.enter_context(planned.group.serving(store.state.read))
    planned.group.check_same(weights=[bucket.span for bucket in store.layout.buckets])

    def move_state(place: str) -> bool:
        pool = {"device": budget.compute, "ram": budget.ram}.get(place)
        budget.release()
        if pool and pool.used() + plan.needs.optimizer_state > pool.usable:
            return False
        return loader.attempt(lambda: store.state.move(place))

    recovery: dict[str, Any] = {
        "offload_weights": lambda: loader.offload_weights(network, budget, plan, store.gradients),
        "sleep": stop.sleep,
        "warn": lambda message: loader.warn_of_device(listener, message),
    }
    runner = Runner(
        *(network.module, budget, plan),
        context=network.running,
        supports_checkpointing=network.supports_checkpointing,
        move_state=move_state,
        **recovery,
    )
    generator = Generator(network, budget, plan, **recovery)
    learner = Learner(
        job, network, store, runner, generator, before_micro_batch=stop.raise_if_signalled
    )
    _dry_run(job, learner, is_brief=is_brief)
    learner.capture_update()
    stack.callback(learner.drop_graphs)
    # Each process has run its dry run's rows alone.
    learner.group = planned.group
    return learner


def _dry_run(job: Job, learner: Learner, *, is_brief: bool) -> None:
    """The longest row, an update and a validation. If any is to fail, it does so before step 1.

    A long row can take minutes. So a few tokens stand in for it if its length makes no difference
    to memory, or if the run begins with such a row anyway.
    """
    network, needs, task = learner.network, learner.runner.needs, job.task
    is_brief |= learner.runner.settings.block_major
    longest = job.train.batch([int(job.train.lengths.argmax())])
    if chunk := network.layout.chunk_length:
        longest = replace(longest, ids=[longest.ids[0][: 2 * chunk]])
    if (is_brief or needs.batches[0].max() == needs.longest[0]) and _is_long(longest) and not chunk:
        with network.abridged():
            learner.backward(learner.dummy_batch(_FEW_TOKENS), 0)
    else:
        learner.backward(task.with_targets(longest, 0), 0)
    learner.runner.retry_on_oom(learner.store.gradients.zero)
    learner.update(step=0, lr=0.0, scale=1.0, decays=False)
    if not job.valid:
        return
    longest = job.valid.batch([int(job.valid.lengths.argmax())])
    # A model that knows its task is scored before step 1.
    if not ((is_brief or network.knows_task) and _is_long(longest)):
        # If the weights give no finite output, step 1 will report it.
        with suppress(FloatingPointError):
            learner.predict(longest)
            learner.with_generated(longest, max_tokens=2)


def _is_long(row: Batch) -> bool:
    return int(row.lengths[0]) > _LONG_ROW
