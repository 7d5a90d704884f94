"""`--calibrate`: dividing the head's last layer by a temperature, in the saved model alone.

Training and its checkpoints never see the temperature, so the run takes the steps, and keeps the
weights, that it would without the option.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import EVAL_BATCH_TOKENS, Batch
from snugfit.engine.transfer import move
from snugfit.errors import InputError
from snugfit.models.network import Network
from snugfit.tasks.task import Task
from snugfit.training.folder_check import sketch_of_outputs
from snugfit.training.job import Job

# A logit as it is gathered, spooled and divided, and three arrays of float64 in the fit.
_LOGIT_BYTES = 48


def giving_logits(task: Task) -> Task:
    """A copy whose predictions are the model's outputs as they are."""
    task = copy.copy(task)
    vars(task)["predict"] = lambda outputs, targets: outputs
    return task


def predictions_at(temperature: float, task: Task, logits: np.ndarray, batch: Batch) -> np.ndarray:
    """What `task.predict` gives once the head is divided by the temperature."""
    targets = move(task.prediction_targets(task.with_targets(batch, None)), torch.device("cpu"))
    return task.predict(torch.from_numpy(logits) / temperature, targets).numpy()


def _last_layer(network: Network, job: Job) -> list[torch.nn.Parameter]:
    head, trained = job.spec.head, {weight.parameter for weight in network.weights.trained}
    outputs = 1 if head.has_one_output else len(head.labels)
    layers = [m for m in network.module.modules() if getattr(m, "out_features", None) == outputs]
    # An adapter's file holds only what trains.
    if not layers or not trained.issuperset(layers[-1].parameters()):
        raise _refusal(job)
    return list(layers[-1].parameters())


def _refusal(job: Job) -> InputError:
    return InputError(
        "--calibrate needs a head that ends in a linear layer and trains it whole, which this "
        f"{job.base.family} model's does not. Leave --calibrate out."
    )


def calibration_bytes(job: Job, network: Network) -> int:
    """The RAM for a copy of the last layer, or for a validation batch's logits."""
    if not (job.recipe.calibrate and job.valid):
        return 0
    outputs, lengths = min(len(job.valid), job.task.memory.rows_at_once), job.valid.lengths
    if job.task.head.per_token:
        outputs = max(min(int(lengths.sum()), EVAL_BATCH_TOKENS), int(lengths.max()))
    layer = sum(parameter.nbytes for parameter in _last_layer(network, job))
    return max(layer, _LOGIT_BYTES * outputs * len(job.task.labels))


@contextmanager
def head_divided(network: Network, job: Job, temperature: float) -> Iterator[None]:
    """The weights come back from a copy, since multiplying them again would round."""
    parameters: list[Any] = _last_layer(network, job) if temperature != 1 else []
    copies = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data.div_(temperature)
        yield
    finally:
        for parameter, values in zip(parameters, copies, strict=True):
            parameter.data.copy_(values)


def check_head(network: Network, job: Job, rows: list[Batch]) -> None:
    """Before training: halving the last layer must halve the logits."""
    whole = np.array(sketch_of_outputs(network, job.spec.head, rows))
    with head_divided(network, job, 2.0):
        half = np.array(sketch_of_outputs(network, job.spec.head, rows))
    if np.linalg.norm(whole - 2 * half) > 1e-4 * np.linalg.norm(whole):
        raise _refusal(job)
