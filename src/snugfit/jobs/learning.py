"""What training demands of a budget, and setting up a learner inside it."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from snugfit.errors import BudgetError, DiskError, InputError
from snugfit.events import Listener, Notice
from snugfit.jobs.fitting import (
    Fitted,
    explaining_shortage,
    fit,
    inference_cost,
    network_demand,
    open_budget,
    probed_cost,
    settle_precision,
)
from snugfit.jobs.preparing import Job, open_readers, prepare, with_full_names
from snugfit.memory import host
from snugfit.memory.budget import Budget
from snugfit.memory.cost import Cost
from snugfit.memory.pieces import Rung
from snugfit.memory.plan import Demand
from snugfit.memory.watch import is_out_of_memory
from snugfit.models.network import Network, Setup
from snugfit.models.opening import open_model
from snugfit.options import TrainOptions
from snugfit.tasks.task import TOKEN_BYTES
from snugfit.training.learner import Learner
from snugfit.training.optimizer import Optimizer, optimizer_bytes
from snugfit.training.stopping import Stop
from snugfit.training.team import Team

_BATCHES_FORESEEN = 100


def fitted_job(
    data: Any, options: TrainOptions, stack: ExitStack, listener: Listener
) -> tuple[Job, Fitted]:
    """For a trial that has no folder."""
    if data is None or options.model is None:
        raise InputError("Name the data and --model.")
    options = with_full_names(options)
    readers, budget = open_readers(data, options), open_budget(options, listener)
    model = open_model(str(options.model))
    precision = settle_precision(options, model, budget, listener)
    stack.enter_context(budget.device.computing())
    job = prepare(readers, options, stack, listener, model=model)
    return job, fit_training(job, budget, precision, listener)


def fit_training(
    job: Job, budget: Budget, precision: str, listener: Listener, stored: Rung | None = None
) -> Fitted:
    active_ids = job.train.store.distinct_ids(job.train.rows)
    return fit(
        *(job.model, budget, precision, listener),
        measure=lambda network: _training_demand(job, network, budget),
        setup=Setup(job.sample, job.recipe.max_length, job.recipe, active_ids),
        stored=stored,
    )


def _training_demand(job: Job, network: Network, budget: Budget) -> Demand:
    recipe, task, train, valid = job.recipe, job.task, job.train, job.valid
    if not network.weights:
        raise InputError(f"--freeze {recipe.freeze} leaves nothing of this model to train.")

    multiplied: set[Any] = set()

    def training_cost(recompute: bool) -> Cost:
        def work(lengths: list[int]) -> None:
            batch = task.probe(network.made_up_rows(lengths))
            with torch.enable_grad():
                # At a scale of 0, a vocabulary's large gradient is not even touched.
                task.backward(network(batch, recompute=recompute), batch, 0.0)

        network.module.train()
        return probed_cost(network, work, recipe.max_length, multiplied)

    order = train.order(recipe.batch_size, recipe.seed)
    foreseen = min(job.steps, _BATCHES_FORESEEN, max(1, 20_000 // recipe.batch_size))
    inference = inference_cost(network, task, recipe.max_length)
    longest = np.sort(train.lengths)[-recipe.batch_size :]
    # Scoring and a training batch take their turns.
    in_hand = max(task.scoring_bytes(valid.lengths) if valid else 0, TOKEN_BYTES * longest.sum())
    cost, layout = training_cost(recompute=False), network.layout
    longest_valid = layout.held(task.posed_lengths(valid.lengths)).max() if valid else 0
    # A kept token takes its share of what one more row adds to a chunk.
    chunk = [layout.reach or 1]
    keeping = (cost.kept(chunk * 2) - cost.kept(chunk)) // layout.reach if layout.reach else 0
    return Demand(
        keeping_a_token=keeping,
        **network_demand(job.model, network),
        **optimizer_bytes(network.weights, recipe, budget.device.slice_numbers),
        bookkeeping=8 * len(train) + int(in_hand),
        cost=cost,
        recomputed_cost=training_cost(recompute=True) if network.can_recompute else None,
        inference_cost=inference,
        validation=inference.peak([int(longest_valid)]) if valid else 0,
        validation_tokens=int(valid.lengths.sum()) if valid else 0,
        batches=[
            task.posed_lengths(train.lengths[order.positions(step)]) for step in range(foreseen)
        ],
        longest=np.sort(task.posed_lengths(longest))[::-1],
    )


def training_refusal(job: Job, fitted: Fitted) -> BudgetError:
    memory, longest = fitted.plan.memory, int(fitted.demand.longest[0])
    choices = [f"a smaller model (this one's weights are {memory['weights'] >> 20}MiB)"]
    if longest > 64 and not fitted.demand.layout.recurrent:
        choices.append(f"a --max-length below the longest row's {longest} tokens")
    if not job.recipe.lora and memory["gradients"] > memory["weights"] / 4:
        lora = "--lora 16 or " * ("lora" in job.model.own_options)
        choices.append(f"{lora}--freeze, to train fewer weights")
    if "kernels" in memory:
        choices.append("--precision fp32, which needs no kernels")
    return fitted.plan.refusal(
        f"It would take less with {', or '.join(choices)}. --batch-size makes no difference."
    )


def start_learner(
    job: Job, fitted: Fitted, stack: ExitStack, listener: Listener, stop: Stop, team: Team
) -> Learner:
    """Allocate all that lasts, and rehearse the hardest moments of the run before step 1."""
    if fitted.network is None:
        raise training_refusal(job, fitted)
    network, budget = fitted.network, fitted.budget
    host.trim()
    with explaining_shortage("making room for the optimizer"):
        place, slice_numbers = fitted.plan.rung.moments, budget.device.slice_numbers
        optimizer = Optimizer(
            network.weights, job.recipe, steps=job.steps, place=place, slice_numbers=slice_numbers
        )
    stack.callback(optimizer.close)

    def move_moments(place: str) -> bool:
        pool = {"device": budget.working, "ram": budget.ram}.get(place)
        budget.release()
        if pool and pool.used() + fitted.demand.moments > pool.line:
            return False
        try:
            optimizer.move_moments(place)
        except Exception as error:
            if not (isinstance(error, DiskError) or is_out_of_memory(error)):
                raise
            return False
        return True

    runner = fitted.runner(
        can_recompute=network.can_recompute,
        move_moments=move_moments,
        pause=stop.pause,
        notify=lambda message: listener(Notice(message)),
    )
    scales_loss = fitted.precision == "fp16"
    learner = Learner(
        network, job.task, optimizer, runner, job.recipe, scales_loss, stop.raise_if_signalled
    )
    longest = job.train.batch([int(job.train.lengths.argmax())])
    if reach := network.layout.reach:
        longest = replace(longest, ids=[longest.ids[0][: 2 * reach]])
    learner.accumulate(longest, step=0)
    runner.persist(optimizer.drop_gradients)
    learner.update(step=0, lr=0.0, scale=0.0)
    if job.valid:
        # Weights that give no finite output are step 1's to report.
        with suppress(FloatingPointError):
            learner.read(job.valid.batch([int(job.valid.lengths.argmax())]))
    return replace(learner, team=team)
