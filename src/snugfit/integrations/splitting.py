"""Choosing how a call of the model is split: by documents, by rows, or not at all."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from snugfit.errors import listing
from snugfit.integrations import proofs, user_model
from snugfit.integrations.documents import BOUNDARIES, Documents
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ModelCall, with_items
from snugfit.integrations.router_loss import RouterLoss
from snugfit.integrations.row_trials import Denominator, RowTrials
from snugfit.integrations.stock_code import ModelCode
from snugfit.integrations.user_batch import BY_TOKEN, UserBatch, WholeBatch, has_entries, has_rows

BY_ROW = BY_TOKEN | {"decoder_input_ids", "decoder_attention_mask", "global_attention_mask"}
BY_ROW |= {"start_positions", "end_positions", "adapter_names", "task_ids"}
"""The inputs that are known to have an entry for each row."""
_SHARED = {"logits_to_keep", "cache_position"}
_SETTINGS = bool | int | float | str | None


class Splitting:
    def __init__(
        self, guarded: GuardedModel, forward: Callable[..., Any], *, needs_outputs: bool
    ) -> None:
        """Without `needs_outputs`, only the loss is read."""
        self._guarded, self._forward, self._needs_outputs = guarded, forward, needs_outputs
        self._padding = proofs.PaddingTrials(guarded)
        self._trials: dict[Hashable, RowTrials] = {}
        self._keeps_documents_apart: dict[Hashable, bool | None] = {}

    def rows(
        self, inputs: Mapping[str, Any], code: ModelCode, items: float | None, *, may_trim: bool
    ) -> UserBatch:
        """What the inputs alone allow. The model may still turn out to compare rows."""
        guarded, kind = self._guarded, self._kind(inputs, code, items)

        def unsplit(tensors: dict[str, Any]) -> Any:
            return self._forward(**with_items(tensors, items, guarded.device))

        # NEFTune scales its noise by the padded length.
        adds_noise = code.has_neftune and guarded.model.training
        may_trim = may_trim and not adds_noise
        if (
            not (adds_noise or code.users_modules)
            and code.layers_are_stateless
            and user_model.is_causal_lm(guarded.model)
            and (documents := Documents.found_in(inputs, guarded.device))
        ):
            if self._keeps_documents_apart.get(kind) is None:
                found = proofs.keeps_documents_apart(guarded, documents, unsplit)
                self._keeps_documents_apart[kind] = found
            if self._keeps_documents_apart[kind]:
                return documents
        by_row, misfits = _sorted_inputs(inputs)
        if misfits or not by_row:
            why = f"there is no entry for each row in {listing(misfits or inputs)}"
            return WholeBatch(inputs, guarded.device, why, None)
        return self._padding.rows(inputs, unsplit, kind, may_trim=may_trim, by_row=by_row)

    def call(self, rows: UserBatch, code: ModelCode, items: float | None) -> ModelCall:
        if isinstance(rows, WholeBatch):
            return ModelCall(self._forward, rows, items=items)
        if methods := code.unknown_peft_methods:
            return self.whole(rows, items, f"snugfit does not know peft's {listing(methods)}")
        if getattr(getattr(self._guarded.model, "config", None), "expert_capacity", None):
            # Two rows in a trial would not fill it.
            return self.whole(rows, items, "the rows compete for each expert's capacity")
        if _has_answers_outside(rows):
            return self.whole(rows, items, "an answer lies outside its row")
        trials, model = self._trials_for(rows, code, items), self._guarded.model
        router = RouterLoss.asked_for(model, rows.values)
        trials.run(ModelCall(self._forward, rows, items=items, router=router), rows)
        name = type(user_model.without_peft(model)).__name__
        if not trials.denominators:
            why = f"{name} gives some rows together another result than it gives them apart"
            return self.whole(rows, items, why, rows_run_apart=trials.rows_run_apart)
        if trials.is_tried or (trials.is_stock and not router):
            return ModelCall(
                self._forward, rows, trials.denominators[0].counts(rows), items, router
            )
        if rows.count == 1 and not router:
            return ModelCall(self._forward, rows, items=items)
        return self.whole(rows, items, f"{name} could not be tried on two rows with targets")

    def whole(
        self, rows: UserBatch, items: float | None, why: str, *, rows_run_apart: bool = True
    ) -> ModelCall:
        if isinstance(rows, Documents):
            rows = WholeBatch(rows.packed, rows.device, why, None)
        elif not isinstance(rows, WholeBatch):
            rows = WholeBatch(rows.values, rows.device, why, rows if rows_run_apart else None)
        return ModelCall(self._forward, rows, items=items)

    def is_mean_over_labels(self, rows: UserBatch, code: ModelCode, items: float | None) -> bool:
        return self._trials_for(rows, code, items).denominators[:1] == [Denominator("labels")]

    def totals(
        self, rows: UserBatch, code: ModelCode, items: float | None
    ) -> tuple[dict[Denominator, float], bool]:
        """The batch's count by each denominator that its loss may have, and if they were tried."""
        trials = self._trials_for(rows, code, items)
        return {d: float(d.counts(rows).sum()) for d in trials.denominators}, trials.is_tried

    def _trials_for(self, rows: UserBatch, code: ModelCode, items: float | None) -> RowTrials:
        kind = self._kind(rows.values, code, items), frozenset(rows.by_row)
        if kind not in self._trials:
            others = (v for key, v in rows.values.items() if key not in BY_ROW | _SHARED)
            is_stock = not code.users_modules and all(isinstance(v, _SETTINGS) for v in others)
            self._trials[kind] = RowTrials(
                self._guarded, rows, is_stock=is_stock, needs_outputs=self._needs_outputs
            )
        return self._trials[kind]

    def _kind(self, inputs: Mapping[str, Any], code: ModelCode, items: float | None) -> Hashable:
        """Calls of one kind share their trials. A switch such as `output_attentions` makes two."""
        given = frozenset(
            k for k, value in inputs.items() if value is not None and value is not False
        )
        # Only the user's code is tried in training mode.
        mode = bool(code.users_modules) and self._guarded.model.training
        return given, code, mode, items is None


def _sorted_inputs(inputs: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The keys that seem to have an entry for each row, and the tensors that cannot be split."""
    tensors = {key: v for key, v in inputs.items() if has_rows(v) and key not in _SHARED}
    if not tensors:
        return [], []
    first = min(tensors, key=lambda key: (key not in BY_ROW, key == "position_ids"))
    count = len(tensors[first])
    by_row = [k for k, v in inputs.items() if k not in _SHARED and has_entries(v, count)]
    # One row of positions stands for all rows.
    if "position_ids" in tensors and len(tensors["position_ids"]) == 1:
        del tensors["position_ids"]
    return by_row, [key for key in tensors if key not in by_row or key in BOUNDARIES]


def _has_answers_outside(rows: UserBatch) -> bool:
    """transformers then leaves out that start or end, and each has a mean of its own."""
    ids = rows.values.get("input_ids")
    positions = (rows.values.get(key) for key in ("start_positions", "end_positions"))
    return isinstance(ids, torch.Tensor) and any(
        isinstance(at, torch.Tensor) and bool(at.max() >= ids.shape[1]) for at in positions
    )
