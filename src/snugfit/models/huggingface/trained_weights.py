"""A transformer's weights: which of them train, and their depths."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.slices import TrainedWeight
from snugfit.errors import InputError
from snugfit.models import layers
from snugfit.models.head import Head
from snugfit.models.huggingface import mean_pooling
from snugfit.models.lm_head import ChunkedLogits
from snugfit.models.spec import TrainingSetup
from snugfit.models.token_rows import TokenRows


def depths_of(model: Any) -> dict[torch.nn.Parameter, int]:
    """0 for the head, 1 for the top layer, and so on down to the embeddings."""
    blocks = layers_of(model.base_model)[: -1 if mean_pooling.has_layer(model.config) else None]
    inside = {p: len(blocks) - n for n, block in enumerate(blocks) for p in block.parameters()}
    tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    depths, depth = dict.fromkeys(model.parameters(), 0), len(blocks) + 1
    for parameter in model.base_model.parameters():
        depth = inside.get(parameter, depth)
        if parameter in tables and parameter not in inside:
            depths[parameter] = len(blocks) + 1
        # What follows the top layer, such as a last norm or a pooler, counts as head.
        elif parameter in inside or depth > 1 or not blocks:
            depths[parameter] = depth
    return depths


def trained_weights(
    model: Any,
    output: torch.Tensor | ChunkedLogits,
    head: Head,
    training: TrainingSetup,
    sample: np.ndarray,
) -> list[TrainedWeight]:
    """As in a plain loop, a parameter that the output does not depend on is left alone.

    If it can, the input table trains only the rows of the data's tokens and of `sample`.
    """
    traced = output.hidden if isinstance(output, ChunkedLogits) else output
    depths, users = depths_of(model), users_of_parameters(traced)
    if isinstance(output, ChunkedLogits):
        for parameter in output.head.layer.parameters():
            users[id(parameter)].append("head")
    # SGD's steps follow the gradient's size, and LAMB's the weight's.
    token_rows = model.modules() if training.recipe.optimizer == "adamw" else ()
    factors = {m.values: m.adam_lr_factor for m in token_rows if isinstance(m, TokenRows)}
    weights = [
        TrainedWeight(name, parameter, depths[parameter], lr_factor=factors.get(parameter, 1.0))
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and id(parameter) in users
    ]
    table = model.get_input_embeddings()
    # A table with any other user, such as a decoder or a tied head, may have a gradient in any row.
    only_looked_up = users[id(table.weight)] == ["LookupBackward"]
    # Masking puts random tokens into rows, and SGD's momentum accumulates every row's decay.
    needs_all_rows = head.type == "MaskedLM" or training.recipe.couples_decay
    if type(table) is layers.Embedding and only_looked_up and not needs_all_rows:
        (weight,) = (weight for weight in weights if weight.parameter is table.weight)
        probed = [model.config.get_text_config().pad_token_id or 0, *sample]
        ids = np.union1d(training.active_ids, probed)
        # CPM-Ant, for one, looks up ids of its own, which are in no row.
        lookups = (node for node in _operations(traced) if getattr(node, "layer", None) is table)
        if all(np.isin(node.ids.cpu().numpy(), ids).all() for node in lookups):
            table.train_only(weight, ids)
    return weights


def check_vocabulary(model: Any, ids: np.ndarray) -> None:
    if ids.max() >= (rows := len(model.get_input_embeddings().weight)):
        raise InputError(
            f"The tokenizer gives the id {ids.max()}, but the model has only {rows} embeddings. "
            "Save the model with its own tokenizer."
        )


def users_of_parameters(output: torch.Tensor) -> dict[int, list[str]]:
    """The operations that read each parameter on the way to `output`, by the parameter's id."""
    users: dict[int, list[str]] = defaultdict(list)
    for node in _operations(output):
        for source, _ in node.next_functions:
            if hasattr(source, "variable"):
                users[id(source.variable)].append(node.name())
    return users


def _operations(output: torch.Tensor) -> Iterator[Any]:
    """Each node of its autograd graph, once."""
    waiting: list[Any] = [output.grad_fn] if output.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                waiting.append(source)
