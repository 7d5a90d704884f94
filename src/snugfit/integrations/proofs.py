"""Small trials on the user's own rows, which show whether a shortcut would change their result."""

import random
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch

from snugfit.engine.monitor import is_out_of_memory
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.documents import Documents
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_contexts import warn
from snugfit.integrations.user_batch import UserBatch
from snugfit.system import internals

TRIAL_ROWS = 4


def is_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (found, expected))
    # A loss near zero still has the rounding of its logits.
    scale = expected.norm() + (0 if expected.ndim else 0.1)
    return bool((found - expected).norm() <= tolerance * scale)


def _random_state() -> object:
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


def loss_adds_up(
    guarded: GuardedModel, rows: UserBatch, summed: Callable[[Any], tuple[Any, Any]]
) -> bool | None:
    """Whether a few rows' summed loss is that of their two halves. None if they cannot tell."""
    if rows.count < 2:
        return None
    chosen = rows.lengths.argsort(kind="stable")[:TRIAL_ROWS]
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
        # It may work only in training mode.
        _refuse_failing(guarded, summed, rows.micro_batch(chosen[:1], int(rows.lengths[chosen[0]])))
        is_random = True
    if is_random:
        warn("Whether loss_fn is a sum over rows could not be checked, so that is assumed.")
        return True
    if not (whole or first or second):
        return None
    tolerance = guarded.contexts.products.tolerance(1e-3)
    return abs(whole - first - second) <= tolerance * (abs(first) + abs(second))


def _refuse_failing(guarded: GuardedModel, loss_fn: Callable[[Any], Any], one_row: Any) -> None:
    try:
        with guarded.budget.device.fork_rng():
            loss_fn(one_row)
    except Exception as error:
        if not is_out_of_memory(error):
            raise InputError(
                f"loss_fn fails on one row of the batch, with {error!r}. Every tensor and list "
                "that is as long as the batch is split with it, so keep one that all rows share, "
                "such as class weights, out of the batch."
            ) from error


class PaddingTrials:
    """Micro-batches lose their padding only where that has been shown to change nothing."""

    def __init__(self, guarded: GuardedModel) -> None:
        self._guarded = guarded
        self._ignores_padding: dict[Hashable, bool | None] = {}
        self._tried_lengths: dict[Hashable, int] = {}

    def rows(
        self,
        batch: Any,
        function: Callable[[Any], Any],
        kind: Hashable,
        *,
        may_trim: bool = True,
        by_row: Collection[Any] | None = None,
    ) -> UserBatch:
        """For `function(micro_batch)`. Functions of one kind share their trial."""
        guarded = self._guarded
        if may_trim and not user_model.is_encoder_decoder(guarded.model):
            rows = UserBatch(batch, guarded.device, may_trim=True, by_row=by_row)
            if not rows.width or rows.lengths.min() == rows.width:
                return rows
            # In a convolution, padding reaches the first token only if the row is short.
            known, shortest = self._ignores_padding.get(kind), int(rows.lengths.min())
            if known is None or (known and 2 * shortest <= self._tried_lengths[kind]):
                self._tried_lengths[kind] = shortest
                self._ignores_padding[kind] = _ignores_padding(guarded, rows, function)
            if self._ignores_padding[kind]:
                return rows
        return UserBatch(batch, guarded.device, may_trim=False, by_row=by_row)


def _ignores_padding(
    guarded: GuardedModel, rows: UserBatch, function: Callable[[Any], Any]
) -> bool | None:
    """Whether the shortest row's outputs stay the same without its padding."""
    row = rows.lengths.argmin(0, keepdims=True)
    # Enough padding to show an effect, without a long row's logits.
    widths = (length := int(rows.lengths[row[0]])), min(length + 8, rows.width or 1)
    try:
        with guarded.contexts.checking(with_users_modes=True):
            outputs = [internals.tree_leaves(function(rows.micro_batch(row, n))) for n in widths]
        tolerance = guarded.contexts.products.tolerance(1e-4)
        return all(
            is_close(trimmed, padded[tuple(map(slice, trimmed.shape))], tolerance)
            if isinstance(trimmed, torch.Tensor)
            else not isinstance(trimmed, int | float) or trimmed == padded
            for trimmed, padded in zip(*outputs, strict=True)
        )
    except Exception as error:
        return None if is_out_of_memory(error) else False


def keeps_documents_apart(
    guarded: GuardedModel, documents: Documents, function: Callable[[Any], Any]
) -> bool | None:
    """Whether two documents in one row give what they give in a row each. None if unknown."""
    rows = Documents(packed := documents.packed_sample(), guarded.device)
    try:
        with guarded.contexts.checking():
            outputs = [internals.tree_leaves(function(batch)) for batch in (packed, rows.whole())]
        tolerance = guarded.contexts.products.tolerance(1e-4)
        for whole, part in zip(*outputs, strict=True):
            if not (isinstance(part, torch.Tensor) and part.is_floating_point()):
                continue
            if part.shape[:1] == (rows.count,):
                if rows.joined_shape(part) != whole.shape:
                    return False
                in_whole, in_part = rows.place(np.arange(rows.count), part, whole)
                if not is_close(part[in_part], whole[in_whole], tolerance):
                    return False
    except Exception as error:
        return None if is_out_of_memory(error) else False
    return True
