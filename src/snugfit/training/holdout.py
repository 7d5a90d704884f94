"""Which rows of the training file are for validation, in a single split or in folds."""

import hashlib
from collections.abc import Callable

import numpy as np

from snugfit.config.recipe import Recipe, fraction_or_count
from snugfit.data.grouped_splits import assign_groups_to_folds, hold_out_groups, join_groups
from snugfit.data.splits import Split, assign_folds, hold_out, hold_out_contiguous
from snugfit.data.store import Store
from snugfit.errors import InputError

_MOST_VALID_ROWS = 5000
_INPUT, _GROUP_VALUE = 0, 1
"""The columns of `Store.groups`."""


def held_out_rows(
    stores: list[Store],
    recipe: Recipe,
    valid_column: str | None,
    warn: Callable[[str], None],
    *,
    streamed: bool,
) -> np.ndarray:
    """Marks the rows of the training file that are for validation."""
    store = stores[0]
    if recipe.group and (streamed or recipe.split_by_row):
        other = "a model that reads its text as one stream" if streamed else "--split-by-row"
        raise InputError(f"--group does not go with {other}. Leave it out.")
    if valid_column or len(stores) > 1:
        held = store.held_out.astype(bool)
        if valid_column and (held.all() or not held.any()):
            marked = "every" if held.all() else "no"
            raise InputError(f"--valid-column {valid_column} marks {marked} row.")
        if recipe.group and (shared := _shared_keys(stores, held, _GROUP_VALUE)):
            raise InputError(
                f"{shared:,} validation rows have a value of --group {recipe.group} that training "
                "rows have too. Move them, or let snugfit split the rows with --valid-size."
            )
        return held
    if recipe.folds:
        return folds_of(store, recipe) == (recipe.fold or 1)
    if recipe.valid_size is None:
        size = min(len(store) // 10, _MOST_VALID_ROWS)
    elif (size := fraction_or_count(recipe.valid_size, len(store))) >= len(store):
        raise InputError(f"--valid-size {recipe.valid_size:g} leaves none of {len(store)} rows.")
    if streamed:
        return hold_out_contiguous(len(store), size)
    if not size or (groups := _groups(store, recipe)) is None:
        return hold_out(_strata(store), size, recipe.seed)
    held = hold_out_groups(groups, _strata(store), size, recipe.seed)
    if not held.any():
        cause = f"{_describe(groups, recipe)}, and training cannot spare any"
        if recipe.valid_size or recipe.group:
            raise InputError(f"No row can be held out: {cause}. Give --valid FILE.")
        warn(f"There is no validation: {cause}.")
    return held


def overlap(stores: list[Store], held_out: np.ndarray) -> int:
    """How many validation rows have the input of a training row."""
    return _shared_keys(stores, held_out, _INPUT) if len(stores) > 1 or held_out.any() else 0


def content_digest(split: Split) -> str:
    """Equal for the same rows in any order, even if two tokenizers cut them into other windows."""
    keys = np.column_stack([split.store.content_keys(), split.store.row_indices()])[split.rows]
    return hashlib.sha256(np.unique(keys, axis=0)[:, 0].astype("<i8").tobytes()).hexdigest()


def _shared_keys(stores: list[Store], held_out: np.ndarray, column: int) -> int:
    keys = stores[0].groups()[:, column]
    valid = stores[1].groups()[:, column] if len(stores) > 1 else keys[held_out]
    return int(np.isin(valid[valid != 0], keys[~held_out]).sum())


def _groups(store: Store, recipe: Recipe) -> np.ndarray | None:
    return None if recipe.split_by_row else join_groups(store.groups())


def _describe(groups: np.ndarray, recipe: Recipe) -> str:
    shared = f"an input or a value of --group {recipe.group}" if recipe.group else "an input"
    count = "one group" if groups.max() == 0 else f"{groups.max() + 1:,} groups"
    return f"rows that share {shared} stay together, which makes {count} of {len(groups):,} rows"


def _strata(store: Store) -> np.ndarray:
    return np.zeros_like(store.labels) if store.several_labels else store.labels.clip(min=0)


def folds_of(store: Store, recipe: Recipe) -> np.ndarray:
    assert recipe.folds
    if recipe.folds > len(store):
        raise InputError(f"--folds {recipe.folds} is more than the {len(store)} rows.")
    strata = _strata(store)
    if store.several_labels:
        # Each row goes by its rarest label, which is the likeliest to be missing from a fold.
        labels = [store.extras(row)[2].astype(np.int64) for row in range(len(store))]
        counts = np.bincount(np.concatenate(labels))
        strata = np.array([ids[counts[ids].argmin()] if len(ids) else -1 for ids in labels])
    if (groups := _groups(store, recipe)) is None:
        return assign_folds(strata, recipe.folds, recipe.seed)
    if recipe.folds > groups.max() + 1:
        raise InputError(f"--folds {recipe.folds} is too many: {_describe(groups, recipe)}.")
    return assign_groups_to_folds(groups, strata, recipe.folds, recipe.seed)
