import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from snugfit.data.grouped_splits import assign_groups_to_folds, hold_out_groups, join_groups

quick = settings(derandomize=True, deadline=None, max_examples=60)


@quick
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(-25, 25)), min_size=1, max_size=40))
def test_groups_are_the_connected_components_of_shared_keys(keys):
    keys = np.array(keys)
    linked = ((keys[:, None] == keys[None]) & (keys != 0)).any(2)
    count, expected = connected_components(linked)
    groups = join_groups(keys)
    assert groups is None if count == len(keys) else groups.tolist() == expected.tolist()


@st.composite
def grouped_rows(draw):
    sizes = draw(st.lists(st.integers(1, 12), min_size=3, max_size=40))
    groups = np.repeat(range(len(sizes)), sizes)
    labels = draw(st.lists(st.integers(0, 4), min_size=len(groups), max_size=len(groups)))
    return groups, np.array(labels)


@quick
@given(grouped_rows(), st.floats(0, 0.9))
def test_whole_groups_are_held_out_and_every_label_still_trains(rows, fraction):
    groups, labels = rows
    held = hold_out_groups(groups, labels, size := int(fraction * len(groups)), seed=0)
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels)
    assert held.sum() <= size or len(set(groups[held])) == 1


@quick
@given(grouped_rows(), st.integers(2, 3))
def test_each_group_is_in_one_fold_and_no_fold_is_empty(rows, folds):
    groups, labels = rows
    assigned = assign_groups_to_folds(groups, labels, folds, seed=0)
    assert len(set(zip(groups, assigned, strict=True))) == len(set(groups))
    assert set(assigned) == set(range(1, folds + 1))


def test_groups_are_split_and_folded_by_label_and_to_size():
    sizes = np.random.default_rng(0).integers(1, 8, 1000)
    groups = np.repeat(range(1000), sizes)
    labels = np.repeat([0] * 900 + [1] * 70 + [2] * 30, sizes)
    counts = np.bincount(labels)
    held, other_seed = (hold_out_groups(groups, labels, 400, seed) for seed in (0, 1))
    assert held.sum() == 400 and (held & other_seed).sum() < 100
    assert np.abs(np.bincount(labels[held]) - counts * 400 / len(labels)).max() <= 7
    folds = assign_groups_to_folds(groups, labels, 5, seed=0)
    for fold in range(1, 6):
        assert np.abs(np.bincount(labels[folds == fold]) - counts / 5).max() <= 2


def test_a_group_with_most_of_the_rows_trains():
    groups, labels = np.repeat([0, 1, 2], [80, 8, 12]), np.zeros(100, dtype=np.int64)
    for seed in range(5):
        assert set(groups[hold_out_groups(groups, labels, 10, seed)]) in ({1}, {2})
