"""`--fit-head`: before step 1, a new head is fitted to the frozen model's vectors.

A random head sends noise down into the encoder, and a short run ends before it has learnt anything.
"""

import bisect
from collections.abc import Iterator

import numpy as np
import torch

from snugfit.data.batch import EVAL_BATCH_TOKENS, eval_batches
from snugfit.data.splits import Split
from snugfit.engine.transfer import move
from snugfit.errors import DivergedError
from snugfit.models.network import LinearHead, Network
from snugfit.records.events import Reading
from snugfit.tasks.scoring_memory import TOKEN_BYTES
from snugfit.training.job import Job
from snugfit.training.learner import Learner
from snugfit.training.linear_fit import HISTORY, LinearFit, Part, deviations_of

_MOST_ROWS, _LEAST_ROWS_PER_LABEL = 4096, 4


def fitted_rows(job: Job) -> int:
    return min(len(job.train), max(_MOST_ROWS, _LEAST_ROWS_PER_LABEL * len(job.task.labels)))


def head_fit_bytes(job: Job, network: Network) -> int:
    """In RAM, where the fit runs on any device."""
    if not (head := network.linear_head):
        return 0
    outputs, width, rows = head.outputs, head.width, fitted_rows(job)
    # The vectors as read, scaled and activated. A row's targets may have a number for each output.
    kept = 4 * rows * (3 * width + outputs)
    # L-BFGS has two arrays for each step that it remembers. Its search and the folds take 16 more.
    solving = 4 * max((2 * HISTORY + 16) * outputs, width) * width
    tokens = min(int(job.train.lengths.sum()), EVAL_BATCH_TOKENS)
    part = TOKEN_BYTES * tokens + 32 * min(rows, job.task.memory.rows_at_once) * outputs
    return kept + solving + part + 32 * len(job.train)


def fit_head(learner: Learner) -> Iterator[Reading]:
    """It reads only what comes before the head, so a run that stops here can do it again."""
    job, head = learner.job, learner.network.linear_head
    assert head
    rows, weights = sample_of(job.train, fitted_rows(job), job.recipe.seed)
    vectors = torch.empty(len(rows), head.width)
    # No more rows at once than the plan has for a step.
    for start in range(0, len(rows), job.recipe.batch_size):
        stop = min(start + job.recipe.batch_size, len(rows))
        try:
            with head.giving_vectors():
                found = learner.predict(job.train.batch(rows[start:stop]))
        except FloatingPointError:
            raise DivergedError("loss", 1) from None
        vectors[start:stop] = torch.from_numpy(found)
        yield Reading(stop, stop / len(rows))
    # Every process has all the vectors. Machines may round differently, so all take rank 0's fit.
    solution = learner.runner.retry_on_oom(lambda: _solve(learner, head, vectors, rows, weights))
    weight, bias = map(torch.from_numpy, learner.group.from_main(lambda: solution))
    learner.runner.retry_on_oom(lambda: head.assign(weight, bias))


def _solve(
    learner: Learner, head: LinearHead, vectors: torch.Tensor, rows: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    train, task, parts, weights = learner.job.train, learner.job.task, [], weights.copy()
    sizes = train.lengths[rows], train.field_sizes[rows]
    for part in eval_batches(*sizes, task.memory.rows_at_once):
        batch = task.with_targets(train.batch(rows[part]), 0)
        parts.append(Part(part, move(task.loss.targets(batch), torch.device("cpu"))))
        if of_rows := batch.extras.get("weights"):
            weights[part] *= np.concatenate(of_rows)
    fit = LinearFit(
        *(head.pass_on(vectors, deviations_of(vectors)), parts, task.loss, head.outputs),
        has_bias=head.has_bias,
        before_pass=learner.before_micro_batch,
    )
    # As in a step, only the ratios of the weights matter.
    weight, bias = fit.solve(torch.from_numpy(weights / (weights.mean() or 1)))
    return weight.numpy(), bias.numpy()


def sample_of(train: Split, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """So many rows, sorted by label, and how many rows of training each stands for.

    Rows are drawn from each label and source in turn, so that no rare one is left out.
    """
    store = train.store
    strata = np.zeros(len(train), np.int32) if store.several_labels else store.labels[train.rows]
    strata, shares = strata.astype(np.int64) + 1, np.ones(len(train), np.float32)
    for number, indices in enumerate(train.by_source() if train.shares else ()):
        strata[indices] = strata[indices] * len(train.shares) + number
        shares[indices] = float(train.shares[number]) / max(len(indices), 1)
    sizes = np.bincount(strata)
    random = np.random.default_rng([seed, 7])
    by_stratum = random.permutation(len(train)).astype(np.int32)
    by_stratum = by_stratum[np.argsort(strata[by_stratum], kind="stable")]
    # The fewest rows of each that give enough in all.
    each = 1 + bisect.bisect_left(range(1, count + 1), count, key=lambda n: sizes.clip(max=n).sum())
    taken = sizes.clip(max=each)
    taken[np.flatnonzero(taken == each)[: taken.sum() - count]] -= 1
    starts = sizes.cumsum() - sizes
    rows = np.concatenate([by_stratum[at : at + n] for at, n in zip(starts, taken, strict=True)])
    return rows, shares[rows] * sizes[strata[rows]] / taken[strata[rows]]
