"""Splits and folds in which rows that belong together stay on one side."""

import numpy as np


def join_groups(keys: np.ndarray) -> np.ndarray | None:
    """Each row's group, numbered from 0 in the order of the rows. None if every row is alone.

    `keys` is [rows, kinds of key]. Rows that share a key of any kind, other than 0, are in one
    group, and so are rows that a chain of such rows links.
    """
    links = [link for column in keys.T if (link := _rows_with_equal_keys(column)).size]
    if not links:
        return None
    left, right = np.concatenate(links, axis=1)
    root = np.arange(len(keys))
    while (differ := root[left] != root[right]).any():
        left, right = left[differ], right[differ]
        lower, higher = np.sort([root[left], root[right]], axis=0)
        np.minimum.at(root, higher, lower)
        while not np.array_equal(above := root[root], root):
            root = above
    return (np.cumsum(root == np.arange(len(root))) - 1)[root]


def _rows_with_equal_keys(keys: np.ndarray) -> np.ndarray:
    """[2, pairs]: each row beside the next one that has its key."""
    order = keys.argsort(kind="stable")
    in_order = keys[order]
    pairs = np.flatnonzero((in_order[1:] == in_order[:-1]) & (in_order[1:] != 0))
    return np.stack([order[pairs], order[pairs + 1]])


def _strata(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each group goes by its rarest label, which is the likeliest to be missing from a side."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    rarity = counts.argsort(kind="stable").argsort()
    strata = np.full(groups.max() + 1, len(counts))
    np.minimum.at(strata, groups, rarity[labels])
    return strata


def hold_out_groups(groups: np.ndarray, labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """A stratified validation mask of whole groups, with up to `size` rows.

    Every label keeps a training row. If every group that could be spared is larger than `size`,
    the smallest is held out, unless it has most of the rows.
    """
    sizes, strata = np.bincount(groups), _strata(groups, labels)
    shuffled = np.random.default_rng([seed, 0]).permutation(len(sizes))
    order = shuffled[strata[shuffled].argsort(kind="stable")]
    # A group's turn is how far through its stratum's rows it lies. Groups that are taken in turn
    # therefore bring about the same share of every stratum.
    totals = np.bincount(strata, weights=sizes)
    turns = np.empty(len(sizes))
    turns[order] = sizes[order].cumsum() - sizes[order] / 2
    turns = (turns - (totals.cumsum() - totals)[strata]) / totals[strata]
    queue = shuffled[turns[shuffled].argsort(kind="stable")]

    # Of the groups that have a label, the last in the queue always trains.
    last = np.zeros(labels.max() + 1, dtype=np.int64)
    np.maximum.at(last, labels, queue.argsort()[groups])
    spare = np.delete(queue, last[np.bincount(labels) > 0])

    held, room = np.zeros(len(sizes), dtype=bool), size
    while (queue := spare[~held[spare] & (sizes[spare] <= room)]).size:
        taken = queue[sizes[queue].cumsum() <= room]
        held[taken], room = True, room - sizes[taken].sum()
    if size and spare.size and not held.any():
        smallest = spare[sizes[spare].argmin()]
        held[smallest] = 2 * sizes[smallest] <= len(groups)
    return held[groups]


def assign_groups_to_folds(
    groups: np.ndarray, labels: np.ndarray, folds: int, seed: int
) -> np.ndarray:
    """Each row's fold, from 1.

    The largest groups come first. Each goes to the fold that has the fewest rows of its stratum,
    and among those to the one with the fewest rows in all.
    """
    sizes, strata = np.bincount(groups), _strata(groups, labels)
    shuffled = np.random.default_rng([seed, 0]).permutation(len(sizes))
    order = shuffled[np.lexsort((strata[shuffled], -sizes[shuffled]))]
    assigned = np.empty(len(sizes), dtype=np.int32)
    in_all, by_stratum = [0] * folds, [[0] * folds for _ in range(strata.max() + 1)]
    for group in order:
        in_stratum = by_stratum[strata[group]]
        *_, fold = min(zip(in_stratum, in_all, range(folds), strict=True))
        in_stratum[fold] += sizes[group]
        in_all[fold] += sizes[group]
        assigned[group] = fold + 1
    return assigned[groups]
