"""Trials of a model's forward on a few rows, together and apart, which show if it may be split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.engine.monitor import is_out_of_memory
from snugfit.integrations import user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ModelCall, loss_of
from snugfit.integrations.proofs import TRIAL_ROWS, is_close
from snugfit.integrations.user_batch import BY_TOKEN, IGNORED, UserBatch, has_rows
from snugfit.system import internals

_MOST_CLASSES = 64
_EXCERPT_TOKENS = 32


class Denominator(NamedTuple):
    """What a loss is the mean over: one input's targets from a position on, or else the rows."""

    key: str | None = None
    start: int = 0

    def counts(self, rows: UserBatch) -> np.ndarray:
        if self.key is None:
            return np.ones(rows.count, dtype=np.int64)
        targets = rows.values[self.key].reshape(rows.count, -1)[:, self.start :]
        return (targets != IGNORED).sum(1).cpu().numpy()


class _ClassWeightWatch(torch.overrides.TorchFunctionMode):
    """A mean with class weights divides by their sum. A few rows may lack the unusual classes."""

    saw_weighted_mean = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("reduction") == "mean":
            weight = kwargs.get("weight")
            self.saw_weighted_mean |= weight is not None and len(weight.unique()) > 1
        return func(*args, **kwargs)


class RowTrials:
    """For one kind of call. They rule out denominators, until one is left or none."""

    def __init__(
        self, guarded: GuardedModel, rows: UserBatch, *, is_stock: bool, needs_outputs: bool
    ) -> None:
        """Stock code on listed inputs is tried once, and only for its loss."""
        self._guarded, self.is_stock = guarded, is_stock
        self._compares_outputs = needs_outputs and not is_stock
        self._is_causal = user_model.is_causal_lm(guarded.model)
        self.denominators = _denominators(guarded.model, rows)
        """The likeliest first. Without any, the batch cannot be split."""
        self.is_tried, self.rows_run_apart = False, True
        self._calls = 0
        self._tried_classes: set[tuple[str, int]] = set()

    def run(self, call: ModelCall, rows: UserBatch) -> None:
        """Again whenever the denominators disagree, or a new class may have a weight of its own.

        Also at calls 2, 4, 8 and so on: a term of the loss may start at zero, or be warmed up.
        """
        if not self.denominators or (self.is_tried and self.is_stock):
            return
        self._calls += 1
        if self._is_causal:
            rows = _excerpt(rows, may_repeat=self.is_stock)
        try:
            for chosen in self._telling_rows(rows):
                if self.denominators:
                    self._rule_out(call, rows, chosen)
                    self.is_tried = True
        except Exception as error:
            if not is_out_of_memory(error):
                # If the call is simply wrong, the whole batch will raise the same error.
                self.denominators, self.rows_run_apart = [], False

    def _telling_rows(self, rows: UserBatch) -> list[np.ndarray]:
        first, *others = (denominator.counts(rows) for denominator in self.denominators)
        if len(usable := np.flatnonzero(first)) < 2:
            return []
        is_due = not self.is_tried or self._calls.bit_count() == 1
        trials = [usable[: 2 if self.is_stock else TRIAL_ROWS]] if is_due else []
        for other in others:
            if np.ptp(ratios := other[usable] / first[usable]) > 0:
                trials.append(usable[[ratios.argmin(), ratios.argmax()]])
        if self.is_stock:
            # One pair that tells the first two apart does the work of all.
            return trials[1:2] or trials
        for key, labels in _integer_targets(rows).items():
            if labels.max() < _MOST_CLASSES:
                classes = [
                    {(key, n) for n in row.unique().tolist() if n != IGNORED}
                    for row in labels.cpu()
                ]
                for row in usable:
                    # Beside a row of other classes, since equal weights would cancel.
                    unlike = [n for n in usable.tolist() if classes[n] != classes[row]]
                    if classes[row] - self._tried_classes and (unlike or labels.ndim > 1):
                        trials.append(np.array([row, (unlike or usable[usable != row])[0]]))
                        self._tried_classes |= classes[row]
        return trials

    def _rule_out(self, call: ModelCall, rows: UserBatch, chosen: np.ndarray) -> None:
        guarded, width = self._guarded, rows.width or 1
        rows = UserBatch(
            rows.micro_batch(chosen, width), guarded.device, may_trim=False, by_row=rows.by_row
        )
        counts = self.denominators[0].counts(rows)
        items = None if call.items is None else float(counts.sum())
        call = ModelCall(call.forward, rows, counts, items, call.router)
        with guarded.contexts.checking(with_users_modes=True):
            with _ClassWeightWatch() as watch:
                together = call.unsplit(call.rows.whole())
            apart = [call(call.rows.micro_batch(row, 1)) for row in np.arange(rows.count)[:, None]]
        tolerance = guarded.contexts.products.tolerance
        if self._compares_outputs and not _are_rows_of(
            together, [part.outputs for part in apart], tolerance(1e-4)
        ):
            self.denominators = []
        if watch.saw_weighted_mean:
            self.denominators = []
        added = 0.0
        if call.router and "routing" in apart[0].sums:
            router_loss = call.router.loss(torch.stack([p.sums["routing"] for p in apart]).sum(0))
            added = call.router.coefficient * float(router_loss)
            # Rounding may send a token to another expert.
            if not is_close(router_loss, together["aux_loss"], tolerance(1e-2)):
                self.denominators = []
        if (loss := loss_of(together)) is None:
            self.denominators = self.denominators and [Denominator()]
            return
        shares = counts / counts.sum()
        means = np.nan_to_num([float(part.sums["loss"]) for part in apart]) / shares

        def explains(denominator: Denominator) -> bool:
            weights = denominator.counts(rows)
            found = torch.tensor(weights @ means / max(weights.sum(), 1) + added)
            return is_close(found, loss.cpu(), tolerance(2e-5))

        self.denominators = list(filter(explains, self.denominators))


def _denominators(model: torch.nn.Module, rows: UserBatch) -> list[Denominator]:
    shifts = [0, 1]
    # With virtual tokens before it, a row's first token is predicted too.
    if user_model.is_causal_lm(model) and not user_model.has_virtual_tokens(model):
        shifts.reverse()
    targets = {key: rows.values[key] for key in rows.by_row if has_rows(rows.values[key])}

    def over(key: str) -> list[Denominator]:
        is_sequence = targets[key].ndim == 2 and not targets[key].is_floating_point()
        return [Denominator(key, start) for start in (shifts if is_sequence else [0])]

    found = [Denominator("shift_labels")] if "shift_labels" in targets else []
    found += over("labels") if "labels" in targets else []
    others = sorted(_integer_targets(rows).keys() - {"labels", "shift_labels"})
    return [*found, Denominator(), *(d for key in others for d in over(key))]


def _integer_targets(rows: UserBatch) -> dict[str, torch.Tensor]:
    """The user's model may take its labels under any name."""
    return {
        key: value
        for key, value in rows.values.items()
        if key in rows.by_row and has_rows(value) and value.dtype == torch.int64
        if "labels" in key or not (key in BY_TOKEN or key.endswith(("input_ids", "mask")))
    }


def _excerpt(rows: UserBatch, *, may_repeat: bool) -> UserBatch:
    """A few rows, cut to the tokens before their last label, since a long row's logits are large.

    Every second row keeps only two labels, so that a wrong denominator shows.
    """
    tensors = {key: value for key, value in rows.values.items() if has_rows(value)}
    targets = [key for key in ("shift_labels", "labels") if key in tensors]
    shapes = {tensor.shape[:2] for tensor in tensors.values()}
    if not (rows.by_row == tensors.keys() <= BY_TOKEN and len(shapes) == 1 and len(*shapes) == 2):
        return rows
    ((count, width),) = shapes
    wanted = tensors[targets[0]].cpu() != IGNORED if targets else torch.ones(count, width).bool()
    if not len(chosen := wanted.any(1).nonzero()[:TRIAL_ROWS]):
        return rows
    chosen = chosen.repeat(2, 1) if len(chosen) == 1 and may_repeat else chosen
    ends = wanted.cumsum(1).argmax(1)[chosen] + 1
    columns = (ends - _EXCERPT_TOKENS).clamp(min=0) + torch.arange(min(_EXCERPT_TOKENS, width))
    excerpt = {key: tensor[chosen, columns] for key, tensor in tensors.items()}
    for key in targets:
        excerpt[key][1::2][(columns < ends - 2)[1::2]] = IGNORED
    return UserBatch(rows.values | excerpt, rows.device, may_trim=False, by_row=rows.by_row)


def _are_rows_of(together: Any, apart: list[Any], tolerance: float) -> bool:
    """Whether joining the rows' outputs gives those of the rows together."""
    leaves, structure = internals.tree_flatten(together)
    parts, structures = zip(*map(internals.tree_flatten, apart), strict=True)
    is_opaque = len(leaves) == 1 and not torch.is_tensor(leaves[0])
    if is_opaque or any(other != structure for other in structures):
        return False
    for whole, *rows in zip(leaves, *parts, strict=True):
        if has_rows(whole):
            has_shape = all(row.shape == (1, *whole.shape[1:]) for row in rows)
            is_same = has_shape and is_close(torch.cat(rows), whole, tolerance)
        elif isinstance(whole, torch.Tensor) or hasattr(whole, "get_seq_length"):
            # A number cannot be read from the joined outputs, and nothing reads a decoder's cache.
            is_same = True
        else:
            is_same = not isinstance(whole, np.ndarray | Mapping) and all(r == whole for r in rows)
        if not is_same:
            return False
    return True
