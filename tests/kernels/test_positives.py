"""The kernels that place and fetch triples, against plain indexing."""

import numpy as np
import pytest

from raykg.checks import frozen
from raykg.kernels.positives import NO_TRIPLE, gather, gather_ids, place


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("width", [1, 5, 67])
def test_a_position_holds_its_remainder_and_is_real_below_the_count(width, copies):
    counts = np.array([7, 0, 1, 40, 39, 0])
    positions = np.random.default_rng(0).integers(40, size=(len(counts), 3, width), dtype=np.int32)
    picks = place(positions.reshape(len(counts), -1).copy(), counts, width, copies)
    for partition, count in enumerate(counts):
        own = np.tile(positions[partition], copies)
        rows = counts[:partition].sum() + own % count if count else np.full(own.shape, NO_TRIPLE)
        np.testing.assert_array_equal(picks.rows[:, partition], rows)
        np.testing.assert_array_equal(picks.real[:, partition], own < count)


@pytest.mark.parametrize("width", [1, 3, 100])
def test_gather_writes_the_cells_that_it_is_given_and_no_others(width):
    rng = np.random.default_rng(1)
    triples = frozen(rng.integers(1, 2**31, size=(9, 3), dtype=np.int32))
    rows = rng.integers(NO_TRIPLE, 9, size=(2, 3, width), dtype=np.int32)
    starts = np.array([[0, 3 * width, 2 * width], [-1, 3 * width, width]])
    found = np.full((3, 2, 4 * width), -7, np.int32)
    expected = found.copy()
    for batch, block, i, column in np.ndindex(*rows.shape, 3):
        start, row = starts[column // 2, block], rows[batch, block, i]
        if start >= 0:
            expected[column, batch, start + i] = 0 if row == NO_TRIPLE else triples[row, column]
    gather(triples, rows.swapaxes(0, 1).copy(), *found, starts)
    np.testing.assert_array_equal(found, expected)


def test_gather_ids_is_indexing():
    rng = np.random.default_rng(2)
    ids, rows = rng.integers(99, size=9, dtype=np.int32), rng.integers(NO_TRIPLE, 9, size=(2, 3, 70), dtype=np.int32)
    out = np.zeros((2, 5, 70), np.int32)
    gather_ids(ids, rows.swapaxes(0, 1).copy(), out[:, 1:4])
    np.testing.assert_array_equal(out, np.pad(ids[rows], ((0, 0), (1, 1), (0, 0))))
