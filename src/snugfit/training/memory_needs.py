"""Measuring what a training job needs, and advising when it does not fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import EVAL_BATCH_TOKENS, Batch
from snugfit.engine.block_major import BlockMajorNeeds
from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost
from snugfit.engine.parameters import store_bytes
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.processes import owners_of
from snugfit.engine.transfer import move
from snugfit.errors import BudgetError, InputError
from snugfit.inference.generation import generation_cost
from snugfit.inference.loader import inference_cost, model_needs, task_cost
from snugfit.models.network import Network
from snugfit.tasks.customised import UserLoss
from snugfit.tasks.scoring_memory import TOKEN_BYTES
from snugfit.training.calibration import calibration_bytes
from snugfit.training.head_fit import head_fit_bytes
from snugfit.training.job import Job
from snugfit.training.objective import Objective
from snugfit.training.schedule import update_rule

_BATCHES_PLANNED = 100


def training_needs(job: Job, network: Network, budget: Budget, processes: int) -> MemoryNeeds:
    recipe, task, train, valid, layout = job.recipe, job.task, job.train, job.valid, network.layout
    if not network.weights.trained:
        raise InputError(f"--freeze {recipe.freeze} leaves nothing of this model to train.")
    if network.routers and task.name != "lm":
        raise InputError(
            f"The routers' loss does not apply to --task {task.name}. To train without it, switch "
            "off 'output_router_logits' in the model's config.json."
        )
    seen_products: set[Any] = set()
    order = train.order(recipe.batch_size, recipe.seed)
    objective, longest = Objective(network, task), order.longest_batch(train.most_lengths)
    longest_inputs = np.sort(task.input_lengths(longest))[::-1]
    if network.lm_head:
        network.lm_head.skips_weight_gradient = True

    def training_cost(*, checkpointing: bool) -> Cost:
        @torch.enable_grad()
        def work(batch: Batch) -> None:
            prepared = objective.prepare(batch, 0.0, checkpointing=checkpointing)
            objective.forward_backward(move(prepared, network.device))

        network.module.train()
        cost = task_cost(network, task, work, recipe.max_length, seen_products)
        per_row, per_token = network.attention_workspace(int(longest_inputs[0]))
        return cost.with_workspace(0, per_row=per_row, per_token=per_token)

    if isinstance(task.loss, UserLoss):
        with torch.no_grad(), budget.device.probing(), network.running():
            dummy = task.dummy_batch(network.dummy_rows([min(4, recipe.max_length)] * 2))
            targets = move(task.loss.targets(dummy), network.device)
            task.loss.refuse_if_it_couples_rows(network(dummy), targets)
    cost = training_cost(checkpointing=False)
    # Asked in training mode, since a kernel may lack dropout.
    has_varlen = network.has_varlen_attention(int(longest_inputs[0]))
    inference = inference_cost(network, task, recipe.max_length)
    checkpointed = training_cost(checkpointing=True) if network.supports_checkpointing else None

    steps = range(min(job.steps, _BATCHES_PLANNED, max(1, 20_000 // recipe.batch_size)))
    batches = [task.input_lengths(train.lengths[order.indices(step)]) for step in steps]
    batches = [_largest_share(lengths, processes) for lengths in batches]
    validation, generation, blocks, scored = 0, None, None, np.zeros(0, np.int64)
    if network.block_major and checkpointed and not task.loss.couples_rows:
        blocks = BlockMajorNeeds.of(network.block_major.sizes(), checkpointed)
    valid_tokens = valid_bytes = 0
    if valid:
        lengths, valid_tokens = task.input_lengths(valid.lengths), int(valid.lengths.sum())
        valid_bytes = task.memory.scoring_bytes(valid)
        if search := job.search:
            lengths, valid_tokens = np.append(lengths, search.longest), valid_tokens + search.tokens
            valid_bytes += search.nbytes
        longest_valid = int(layout.in_memory(lengths).max())
        validation = inference.peak([longest_valid])
        count = min(valid_tokens, EVAL_BATCH_TOKENS) // longest_valid
        scored = np.full(max(count, 1), longest_valid)
        validation = min(validation, blocks.least_bytes(scored)) if blocks else validation
        if task.prompts_to_score(valid.batch([0])):
            generation = generation_cost(network, recipe.max_length, recipe.beams or 1)
            length = min(longest_valid, recipe.max_length) + (recipe.max_target_length or 0)
            validation = max(validation, generation.peak([length]))
    needs = model_needs(job.spec, network, budget)
    needs["buffers"]["loss"] = task.loss.device_bytes(len(longest_inputs))
    # A training batch and a validation batch are never in RAM together.
    batch_bytes = max(valid_bytes, TOKEN_BYTES * longest.sum())
    batch_bytes += job.teaching.batch_bytes(recipe.batch_size) if job.teaching else 0
    batch_bytes += calibration_bytes(job, network)
    if job.mining:
        batch_bytes = job.mining.held_bytes + max(batch_bytes, job.mining.search_bytes)
    batch_bytes = max(batch_bytes, head_fit_bytes(job, network))
    state_arrays = update_rule(recipe).state_arrays
    store = store_bytes(network.weights.trained, state_arrays, budget.device.slice_numel, processes)
    return MemoryNeeds(
        **needs,
        **store,
        training=True,
        batches=batches,
        # Padding may make a process's rows as large as the whole batch's.
        longest=_most_of_one_process(longest_inputs, 1 if layout.padded else processes),
        cost=cost,
        checkpointed_cost=checkpointed,
        inference_cost=inference,
        generation_cost=generation,
        block_major=blocks,
        longest_scored=scored,
        bytes_per_retained_token=_retained_bytes(cost, network, batches * task.loss.couples_rows),
        replayable=budget.device.captures_graphs
        and task.loss.can_be_replayed
        and network.can_be_replayed,
        replay_pads_rows=not has_varlen,
        validation=validation,
        validation_tokens=valid_tokens,
        bookkeeping=(12 if recipe.mix else 8) * len(train) + int(batch_bytes),
        staging=store["optimizer_scratch"] + network.embedding_bytes,
    )


def _largest_share(lengths: np.ndarray, processes: int) -> np.ndarray:
    """The rows of the process that gets the most tokens, and so sets the pace."""
    owners = owners_of(lengths, processes)
    return lengths[owners == np.bincount(owners, lengths).argmax()]


def _most_of_one_process(longest_first: np.ndarray, processes: int) -> np.ndarray:
    """A process gets its last row while it has no more than an equal part of the tokens."""
    before = longest_first.cumsum() - longest_first
    return longest_first[before < longest_first.sum() / processes + longest_first[0]]


def _retained_bytes(cost: Cost, network: Network, batches: list[np.ndarray]) -> int:
    """What gradient caching pays to keep one token's activations, or 0 if it is not used."""
    if chunk := network.layout.chunk_length:
        # What one more row adds to a chunk is what retaining that many tokens takes.
        return (cost.retained([chunk, chunk]) - cost.retained([chunk])) // chunk
    # Micro-batches hold rows of similar length, so they are padded far less than a whole batch.
    unpadded = replace(cost, padded=False)
    return max((unpadded.retained(rows) // int(rows.sum()) for rows in batches), default=0)


def training_refusal(job: Job, plan: Plan) -> BudgetError:
    memory, longest = plan.memory, int(plan.needs.longest[0])
    choices = [f"a smaller model (this one's weights are {plan.needs.weights >> 20}MiB)"]
    if longest > 64 and not (job.base.carries_state or job.base.has_crf):
        choices.append(f"a --max-length below the longest row's {longest} tokens")
    if not job.recipe.lora and memory["gradients"] > memory["weights"] / 4:
        lora = "--lora 16 or " * ("lora" in job.base.options)
        choices.append(f"{lora}--freeze, to train fewer weights")
    if "kernels" in memory:
        choices.append("--precision fp32, which needs no kernels")
    return plan.refusal(
        f"It would take less with {', or '.join(choices)}. --batch-size makes no difference."
    )
