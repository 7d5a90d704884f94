"""Small trials on the user's own rows, which show whether splitting would change their loss."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from snugfit.engine.monitor import is_out_of_memory
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_contexts import warn
from snugfit.integrations.user_batch import IGNORED, UserBatch
from snugfit.system import internals

_TRIAL_ROWS = 4
_MOST_CLASSES = 64


def _random_state() -> object:
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


def loss_adds_up(
    guarded: GuardedModel, rows: UserBatch, summed: Callable[[Any], tuple[Any, Any]]
) -> bool | None:
    """Whether a few rows' summed loss is that of their two halves. None if they cannot tell."""
    if rows.count < 2:
        return None
    chosen = rows.lengths.argsort(kind="stable")[:_TRIAL_ROWS]
    parts, width = [chosen, *np.array_split(chosen, 2), chosen], int(rows.lengths[chosen].max())
    try:
        with guarded.contexts.checking():
            before = _random_state()
            results = [summed(rows.micro_batch(part, width)) for part in parts]
            whole, first, second, again = (float(loss) if count else 0.0 for loss, count in results)
            is_random = before != _random_state() or abs(whole - again) > 1e-5 * abs(whole)
    except Exception as error:
        if isinstance(error, InputError):
            raise
        if is_out_of_memory(error):
            return None
        # It may work only in training mode. If it is simply wrong, the step itself will say so.
        is_random = True
    if is_random:
        warn("Whether loss_fn is a sum over rows could not be checked, so that is assumed.")
        return True
    if not (whole or first or second):
        return None
    tolerance = guarded.contexts.products.tolerance(1e-3)
    return abs(whole - first - second) <= tolerance * (abs(first) + abs(second))


def ignores_padding(guarded: GuardedModel, rows: UserBatch) -> bool | None:
    """Whether the shortest row's outputs stay the same without its padding. None if it has none."""
    row = rows.lengths.argmin(0, keepdims=True)
    if not rows.width or (length := int(rows.lengths[row[0]])) == rows.width:
        return None
    # Enough padding to show an effect, without a long row's logits.
    widths = length, min(length + 8, rows.width)
    try:
        with guarded.contexts.checking():
            outputs = [
                internals.tree_leaves(guarded.model(**rows.micro_batch(row, n))) for n in widths
            ]
    except Exception as error:
        return None if is_out_of_memory(error) else False
    tolerance = guarded.contexts.products.tolerance(1e-4)
    for trimmed, padded in zip(*outputs, strict=True):
        if isinstance(trimmed, torch.Tensor) and trimmed.is_floating_point():
            kept = padded[tuple(map(slice, trimmed.shape))].nan_to_num()
            if (trimmed.nan_to_num() - kept).norm() > tolerance * kept.norm():
                return False
    return True


def mean_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    loss = output[0] if isinstance(output, tuple) else loss
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise InputError(
            "The model returned no mean loss. Give it labels, or give Guard a "
            "loss_fn(model, micro_batch)."
        )
    return loss


class Denominator:
    """What a model's loss is the mean over: its labels, the labels after the first, or rows.

    That is known for transformers' classes. For any other, trials rule the wrong ones out.
    """

    def __init__(self, guarded: GuardedModel, remedy: str) -> None:
        model, self._guarded, self._remedy = guarded.model, guarded, remedy
        causal = getattr(model, "can_generate", bool)() and not user_model.is_encoder_decoder(model)
        self._candidates = (
            ["shifted", "labels", "rows"] if causal else ["labels", "shifted", "rows"]
        )
        self._tried_classes: set[int] = set()
        self._is_tried = False

    @property
    def is_shifted(self) -> bool:
        return self._candidates[0] == "shifted"

    def counts(self, rows: UserBatch) -> np.ndarray:
        """Each row's part of the denominator."""
        model = self._guarded.model
        if getattr(getattr(model, "config", None), "output_router_logits", False):
            raise InputError(
                "output_router_logits adds a load-balancing loss over the whole batch, so "
                "splitting would change it. Switch it off."
            )
        targets = {key for key in rows.values if "label" in key or key.endswith("_positions")}
        if not (
            user_model.is_stock(model)
            and targets in ({"labels"}, {"start_positions", "end_positions"})
        ):
            self._try(rows)
        return _counts(self._candidates[0], rows)

    def _try(self, rows: UserBatch) -> None:
        """Again whenever the candidates disagree, or a new class may have a weight of its own."""
        first, *others = (_counts(name, rows) for name in self._candidates)
        if len(usable := np.flatnonzero(first)) < 2:
            return
        trials = [] if self._is_tried else [usable[:_TRIAL_ROWS]]
        for other in others:
            if np.ptp(ratios := other[usable] / first[usable]) > 0:
                trials.append(usable[[ratios.argmin(), ratios.argmax()]])
        labels = rows.values.get("labels")
        if (
            isinstance(labels, torch.Tensor)
            and not labels.is_floating_point()
            and labels.max() < _MOST_CLASSES
        ):
            classes = [set(row.flatten().tolist()) - {IGNORED} for row in labels.cpu()]
            for row in usable:
                if classes[row] - self._tried_classes:
                    # Beside a row of other classes, since equal weights would cancel.
                    unlike = [n for n in usable.tolist() if classes[n] != classes[row]]
                    if unlike or labels.ndim > 1:
                        trials.append(np.array([row, (unlike or usable[usable != row])[0]]))
                        self._tried_classes |= classes[row]
        for chosen in trials:
            self._rule_out(rows, chosen)
        self._is_tried = True

    def _rule_out(self, rows: UserBatch, chosen: np.ndarray) -> None:
        guarded, width = self._guarded, rows.width or 1
        with guarded.contexts.checking():
            parts = (rows.micro_batch(part, width) for part in (chosen, *chosen[:, None]))
            whole, *alone = (float(mean_loss(guarded.model(**part))) for part in parts)
        tolerance = guarded.contexts.products.tolerance(2e-5)

        def explains(name: str) -> bool:
            counts = _counts(name, rows)[chosen]
            error = counts @ np.nan_to_num(alone) - whole * counts.sum()
            return abs(error) <= tolerance * abs(whole) * counts.sum()

        if not (remaining := [name for name in self._candidates if explains(name)]):
            raise InputError(
                f"{type(guarded.model).__name__}'s own loss is not a plain mean over its rows or "
                f"labels, so splitting the batch would change it. {self._remedy}"
            )
        self._candidates = remaining


def _counts(name: str, rows: UserBatch) -> np.ndarray:
    labels = rows.values.get("labels")
    if name == "shifted" and "shift_labels" in rows.values:
        labels, name = rows.values["shift_labels"], "labels"
    if name == "rows" or not isinstance(labels, torch.Tensor):
        return np.ones(rows.count, dtype=np.int64)
    labels = labels[:, 1:] if name == "shifted" and labels.ndim > 1 else labels
    return (labels != IGNORED).reshape(rows.count, -1).sum(1).cpu().numpy()
