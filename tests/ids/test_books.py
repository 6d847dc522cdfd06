"""Partition books."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raykg import RangePartitionBook, build_partition_book, get_ids_on_rank, get_total_ids


@pytest.mark.parametrize(("n", "ends"), [(10, [5, 10]), (7, [2, 4, 7]), (2, [0, 1, 1, 2]), (0, [0, 0]), (5, [5])])
def test_ranges_list_each_ranks_exclusive_end(n, ends):
    book = build_partition_book(num_entities=n, rank=len(ends) - 1, world_size=len(ends))
    assert (list(book.partition_ranges), book.partition_idx) == (ends, len(ends) - 1)


@given(st.integers(0, 200), st.integers(1, 12))
def test_ranks_are_disjoint_complete_and_even_by_either_kind_of_book(n, world_size):
    book = build_partition_book(n, 0, world_size)
    owners = book[torch.arange(n)]
    runs = [get_ids_on_rank(book, rank) for rank in range(world_size)]
    assert torch.cat(runs).tolist() == list(range(n))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    assert get_total_ids(book) == get_total_ids(owners) == n
    for rank, run in enumerate(runs):
        assert run.dtype == get_ids_on_rank(owners, rank).dtype == torch.int64
        assert run.tolist() == get_ids_on_rank(owners, rank).tolist() == [i for i in range(n) if owners[i] == rank]


def test_explicit_ranges_give_owners_in_the_form_of_the_ids():
    book = RangePartitionBook([3, 5, 7], 1)
    assert book[np.arange(7)].tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert book[[6, 0]].tolist() == [2, 0]
    assert book[3] == book[torch.tensor(3)] == 1
    assert torch.equal(book[torch.tensor([[6], [2]], dtype=torch.int32)], torch.tensor([[2], [0]]))


def test_ranges_go_beyond_32_bits():
    book = build_partition_book(2**62 + 1, 0, 3)
    assert book[np.array([2**62 // 3 - 1, 2**62 // 3, 2**62])].tolist() == [0, 1, 2]


@given(st.lists(st.integers(0, 5) | st.integers(0, 2**62), min_size=1, max_size=9))
def test_uneven_ranges_give_the_right_owner_on_both_sides_of_each_end(ends):
    ends = sorted(ends)
    ids = [each for end in ends for each in (end // 2, end - 1, end) if 0 <= each < ends[-1]]
    assert RangePartitionBook(ends, 0)[ids].tolist() == [sum(end <= each for end in ends) for each in ids]


def test_a_tensor_of_owners_need_not_be_in_order():
    assert get_ids_on_rank(torch.tensor([1, 0, 2, 1, 1], dtype=torch.uint8), 1).tolist() == [0, 3, 4]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: build_partition_book(10, 0, 2)[[3, 10]], ValueError, "holds 10, but ids run from 0 to 9"),
        (lambda: build_partition_book(10, 0, 2)[torch.tensor([-1])], ValueError, "holds -1"),
        (lambda: build_partition_book(10, 0, 2)[[1.5]], TypeError, "integer ids"),
        (lambda: build_partition_book(10, 2, 2), ValueError, "rank must be at most 1, not 2"),
        (lambda: build_partition_book(10, -1, 2), ValueError, "rank must be at least 0"),
        (lambda: build_partition_book(10, 0, 0), ValueError, "world_size must be at least 1"),
        (lambda: build_partition_book(-1, 0, 1), ValueError, "num_entities must be at least 0"),
        (lambda: build_partition_book(2.0, 0, 1), TypeError, "num_entities must be an integer"),
        (lambda: RangePartitionBook([5, 3], 0), ValueError, r"ascending order, not \[5, 3\]"),
        (lambda: RangePartitionBook([], 0), ValueError, "exclusive end"),
        (lambda: RangePartitionBook(5, 0), ValueError, "exclusive end"),
        (lambda: RangePartitionBook([(0, 5), (5, 9)], 0), ValueError, "exclusive end"),
        (lambda: RangePartitionBook([3, 5], 2), ValueError, "partition_idx must be at most 1"),
        (lambda: get_ids_on_rank(RangePartitionBook([3, 5], 0), 2), ValueError, "rank must be at most 1"),
        (lambda: get_ids_on_rank(torch.zeros(2, 2, dtype=torch.long), 0), ValueError, r"shape \[id\], not \[2, 2\]"),
        (lambda: get_total_ids(torch.tensor([0, -1])), ValueError, "holds -1"),
        (lambda: get_total_ids(torch.tensor([0, -1], dtype=torch.int8)), ValueError, "holds -1"),
        (lambda: get_total_ids(torch.tensor([0.5])), TypeError, "integer ids"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
