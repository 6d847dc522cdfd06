"""Keyed permutations are bijections, match the reference, and never change."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plain_streams
from raykg.kernels.permutation import permuted

SIZES = [1, 2, 3, 15, 16, 17, 255, 256, 257, 511, 513, 1021, 1024, 1025, 4099, 65535, 65536, 65537, 1000003]
HUGE_SIZES = [2**30, 2**30 + 1, 2**31 - 2**16 + 1, 2**31 - 2, 2**31 - 1]


@pytest.mark.parametrize("n", SIZES)
def test_each_place_has_a_bijection(n):
    for entries in permuted(n, np.arange(3), n, 0, n):
        np.testing.assert_array_equal(np.sort(entries), np.arange(n, dtype=np.int32), strict=True)


@pytest.mark.parametrize("n", HUGE_SIZES)
def test_slices_of_huge_permutations_stay_in_range_and_never_collide(n):
    size = 1 << 17
    entries = np.concatenate([permuted(5, [0], n, first, size)[0] for first in (0, n // 2, n - size)])
    assert 0 <= entries.min() < n // 1000
    assert n - n // 1000 < entries.max() < n
    assert np.diff(np.sort(entries)).all()


@pytest.mark.parametrize("n", SIZES + HUGE_SIZES)
def test_both_ends_match_the_reference(n):
    count = min(n, 40)
    for first in (0, n - count):
        expected = [[plain_streams.permuted(-n, place, n, first + i) for i in range(count)] for place in (9, 0)]
        assert permuted(-n, [9, 0], n, first, count).tolist() == expected


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**24), st.integers(1, 2**31 - 1), st.data())
def test_any_entry_matches_the_reference(key, place, n, data):
    index = data.draw(st.integers(0, n - 1))
    assert permuted(key, [place], n, index, 1).item() == plain_streams.permuted(key, place, n, index)


def test_permutations_are_pinned():
    assert permuted(42, [0, 1], 10, 0, 10).tolist() == [[9, 3, 8, 5, 4, 6, 2, 1, 7, 0], [2, 8, 9, 4, 6, 3, 5, 0, 1, 7]]
    assert permuted(-42, [3], 1000, 500, 6).tolist() == [[120, 747, 660, 28, 107, 444]]
    assert permuted(42, [0], 2**31 - 1, 2**31 - 5, 4).tolist() == [[921628392, 1607739715, 1396664438, 1860043843]]
