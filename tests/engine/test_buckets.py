import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.engine.buckets import MOST_PADDING, Bucket, round_up

LENGTHS = st.lists(st.integers(1, 700), min_size=1, max_size=70).map(np.array)


def test_there_are_eight_sizes_to_each_doubling():
    assert len({round_up(size) for size in range(4097, 8193)}) == 8
    assert [round_up(size) for size in (1, 64, 65, 817, 2048, 2049)] == [
        *(64, 64, 128, 832, 2048, 2304)
    ]


@settings(derandomize=True, deadline=None)
@given(LENGTHS, st.integers(1, 3000))
def test_dummy_rows_cover_exactly_the_padding(lengths, longest_in_job):
    packed, padded = Bucket.of(lengths, longest_in_job), Bucket.of_padded(lengths, longest_in_job)
    for bucket in filter(None, (packed, padded)):
        rows = np.append(lengths, bucket.dummy_lengths(lengths))
        assert (len(rows), rows.sum()) == (bucket.rows, bucket.tokens)
        assert rows.max() <= bucket.longest <= max(longest_in_job, lengths.max())
        assert bucket.longest <= bucket.tokens <= lengths.sum() + max(63, lengths.sum() // 8)
        assert lengths.sum() // 7 <= bucket.outputs(lengths.sum() // 7) <= bucket.tokens
    assert not padded or padded.rows * padded.longest <= MOST_PADDING * padded.tokens


def test_full_blocks_get_no_padding():
    assert Bucket.of_padded(np.full(8, 256), 256) == (2048, 8, 256)
    assert Bucket.of(np.full(8, 256), 256).tokens == 2048
