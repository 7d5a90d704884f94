"""A model's `generate`, on as many rows at a time as fit."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.errors import listing
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.splitting import BY_ROW
from snugfit.integrations.user_batch import UserBatch, WholeBatch, has_entries, has_rows
from snugfit.integrations.work_planner import Work

_BY_ROW = BY_ROW | {"inputs", "input_features", "input_values"}


@torch.no_grad()
def generate(guarded: GuardedModel, inputs: dict[str, Any]) -> Any:
    model: Any = guarded.model
    inputs = {key: value for key, value in inputs.items() if key != "labels"}
    config = inputs.get("generation_config") or model.generation_config
    settings = vars(config) | inputs
    rows = _rows(guarded, inputs, config)

    def run(tensors: Any, checkpointing: bool = False) -> Any:
        return model.generate(**{"use_cache": True} | tensors)

    runner = guarded.planner.runner(rows, Work("generate", rows.probing(run), False))
    for attempt in runner.attempts(rows.lengths):
        with attempt:
            parts = [run(rows.trimmed(micro_batch)) for micro_batch in attempt]
    if len(parts) == 1:
        return parts[0]
    fillers = (
        source.get(name)
        for name in ("pad_token_id", "eos_token_id")
        for source in (settings, vars(model.generation_config))
    )
    filler = np.ravel(next((token for token in fillers if token is not None), 0))[0]
    width = max(ids.shape[1] for ids in parts)
    # Rows without a mask keep their order.
    return torch.cat([F.pad(ids, (0, width - ids.shape[1]), value=filler) for ids in parts])


def _rows(guarded: GuardedModel, inputs: dict[str, Any], config: Any) -> UserBatch:
    """Only the model's inputs are split. A generation setting holds for every row.

    Anything else, such as `prefix_allowed_tokens_fn`, may tell the rows apart by their numbers.
    """
    given = {key: value for key, value in inputs.items() if value is not None}
    count = next((len(v) for key, v in given.items() if key in _BY_ROW and has_rows(v)), 0)
    by_row = [key for key in given.keys() & _BY_ROW if has_entries(given[key], count)]
    others = sorted(given.keys() - {*by_row, *vars(config), "generation_config", "synced_gpus"})
    if (vars(config) | given).get("return_dict_in_generate"):
        others.append("return_dict_in_generate")
    if others or not by_row:
        return WholeBatch(inputs, guarded.device, f"generate is given {listing(others)}", None)
    return UserBatch(inputs, guarded.device, may_trim=False, by_row=by_row)
