"""Which rows of the training file are for validation, in a single split or in folds."""

import numpy as np

from snugfit.config.recipe import Recipe, fraction_or_count
from snugfit.data.splits import assign_folds, hold_out, hold_out_contiguous
from snugfit.data.store import Store
from snugfit.errors import InputError

_MOST_VALID_ROWS = 5000


def held_out_rows(
    stores: list[Store], recipe: Recipe, valid_column: str | None, *, streamed: bool
) -> np.ndarray:
    """Marks the rows of the training file that are for validation."""
    store = stores[0]
    if valid_column or len(stores) > 1:
        held = store.held_out.astype(bool)
        if valid_column and (held.all() or not held.any()):
            marked = "every" if held.all() else "no"
            raise InputError(f"--valid-column {valid_column} marks {marked} row.")
        return held
    if recipe.folds:
        return folds_of(store, recipe) == (recipe.fold or 1)
    if recipe.valid_size is None:
        size = min(len(store) // 10, _MOST_VALID_ROWS)
    elif (size := fraction_or_count(recipe.valid_size, len(store))) >= len(store):
        raise InputError(f"--valid-size {recipe.valid_size:g} leaves none of {len(store)} rows.")
    if streamed:
        return hold_out_contiguous(len(store), size)
    return hold_out(_strata(store), size, recipe.seed)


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
    return assign_folds(strata, recipe.folds, recipe.seed)
