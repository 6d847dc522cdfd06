import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raykg

LENGTHS = np.clip(np.random.default_rng(0).lognormal(3.5, 0.7, 50_000).astype(int), 1, 512)


def padding_share(batches):
    return 1 - sum(map(sum, batches)) / sum(max(batch) * len(batch) for batch in batches)


@given(st.lists(st.integers(0, 300), max_size=70), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.booleans())
def test_batches_are_full_and_disjoint_and_len_counts_them(lengths, size, read_ahead, shuffle, drop_last):
    sampler = raykg.LengthSortedBatchSampler(lengths, size, read_ahead, 0, shuffle, drop_last)
    batches, left_over = list(sampler), len(lengths) % size
    assert list(map(len, batches)) == [size] * (len(lengths) // size) + [left_over] * bool(left_over and not drop_last)
    assert len(sampler) == len(batches)
    served = [i for batch in batches for i in batch]
    assert len(set(served) & set(range(len(lengths)))) == len(served)


def test_unshuffled_windows_are_sorted_stably_in_place():
    sampler = raykg.LengthSortedBatchSampler([5, 1, 5, 2, 9, 0, 3], 2, 2, seed=0, shuffle=False)
    assert list(sampler) == list(sampler) == [[1, 3], [0, 2], [5, 6], [4]]


def test_read_ahead_cuts_padding_without_climbing_lengths():
    few, many = ([LENGTHS[b] for b in raykg.LengthSortedBatchSampler(LENGTHS, 256, k, seed=0)] for k in (1, 32))
    assert padding_share(few) > 0.8
    assert padding_share(many) < 0.23
    widths = np.array([batch.max() for batch in many[:192]])
    assert abs(np.corrcoef(np.arange(192) % 32, widths)[0, 1]) < 0.25


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_dataloader_runs_one_epoch_an_iteration(num_workers):
    sampler, twin = (raykg.LengthSortedBatchSampler(LENGTHS[:50], 4, 3, seed=0) for _ in range(2))
    loader = torch.utils.data.DataLoader(range(50), batch_sampler=sampler, collate_fn=list, num_workers=num_workers)
    first, second = list(loader), list(loader)
    twin.set_epoch(1)
    assert first != second == list(twin)


def test_drop_last_does_not_pick_on_the_longest():
    sampler = raykg.LengthSortedBatchSampler(range(10), 4, 3, seed=0, drop_last=True)
    dropped = [i for _ in range(100) for i in set(range(10)) - set(itertools.chain(*sampler))]
    assert np.bincount(dropped, minlength=10).min() > 5


@given(st.lists(st.text("ab", max_size=9), max_size=60), st.integers(1, 7), st.integers(1, 4), st.integers(0, 80))
def test_a_stream_loses_and_repeats_nothing(texts, size, read_ahead, shuffle_buffer):
    batches = list(raykg.sorted_batches(iter(texts), size, read_ahead, shuffle_buffer=shuffle_buffer))
    assert sorted(text for batch in batches for text in batch) == sorted(texts)
    assert all(len(batch) == size for batch in batches[:-1])


def test_a_stream_is_sorted_by_key_and_read_lazily():
    assert padding_share(list(raykg.sorted_batches(LENGTHS.tolist(), 256, 32, key=int))) < 0.23
    endless = itertools.count()
    next(raykg.sorted_batches(endless, 4, 3, key=float, shuffle_buffer=10))
    assert next(endless) == 22


def test_the_shuffle_buffer_mixes_across_windows_by_seed():
    def order(**options):
        return [i for batch in raykg.sorted_batches(range(500), 5, 2, key=lambda _: 0, **options) for i in batch]

    assert sorted(order()[:10]) == list(range(10))
    assert max(order(shuffle_buffer=200)[:10]) > 100
    assert order(shuffle_buffer=200) == order(shuffle_buffer=200) != order(shuffle_buffer=200, seed=1)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="batch_size"):
        raykg.sorted_batches([], 0, 1)
    with pytest.raises(TypeError, match="key"):
        raykg.sorted_batches([], 1, 1, key="length")
    with pytest.raises(ValueError, match=r"lengths must be at least 0, but sample 1 has -1; pass \[len"):
        raykg.LengthSortedBatchSampler([3, -1], 1, 1, seed=0)
    with pytest.raises(TypeError, match=r"one integer for each sample, not float64 \[2\]"):
        raykg.LengthSortedBatchSampler([3, 1.5], 1, 1, seed=0)


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, lambda values: {"ids": values}])
def test_uneven_samples_in_place_of_lengths_are_explained(make):
    samples = [make([1, 2, 3]), make([4, 5])]
    with pytest.raises(TypeError, match=r"one integer for each sample.*pass \[len"):
        raykg.LengthSortedBatchSampler(samples, 1, 1, seed=0)
    with pytest.raises(TypeError, match="key must give one number"):
        list(raykg.sorted_batches(samples, 2, 1, key=lambda sample: sample))
