import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.data.splits import Order, hold_out


def test_each_epoch_has_every_row_once_in_a_new_order():
    order = Order(10, batch_size=4, seed=0)
    epochs = [np.concatenate([order.indices(3 * e + n) for n in range(3)]) for e in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert list(epochs[0]) != list(epochs[1])
    assert list(Order(10, 4, seed=0).indices(4)) == list(epochs[1][4:8])


def test_a_file_sorted_by_label_gives_mixed_batches():
    labels = np.repeat([0, 1], 50_000)
    assert 0.4 < labels[Order(len(labels), 256, seed=0).indices(0)].mean() < 0.6


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=2, max_size=8), st.floats(0, 0.9))
def test_the_split_is_stratified_and_leaves_every_label_a_training_row(counts, fraction):
    labels, size = np.repeat(range(len(counts)), counts), int(fraction * sum(counts))
    held = hold_out(labels, size, seed=0)
    assert held.sum() == min(size, sum(counts) - len(counts))
    assert set(labels[~held]) == set(labels)
    if min(counts) >= 10:
        exact = np.array(counts) * size / len(labels)
        assert np.abs(np.bincount(labels[held], minlength=len(counts)) - exact).max() <= 1
