"""A loader's shuffles are bijections and mix well. Each statistic also rejects a weak shuffle."""

from functools import lru_cache
from itertools import permutations

import numpy as np
import pytest

import raykg
from chi_square import PLAUSIBLE, REJECTED, even_positions, fit
from helpers import in_process

AXES = ["seed", "epoch", "head shard", "tail shard"]
SHAPE = (4, 8, 8, 8)
SIZES = [5, 17, 256, 257, 1025]


def rigid(counts, per_partition, batches_per_step=1, seed=0):
    """With `counts` [shard, shard] triples in the blocks."""
    n_shard = len(counts)
    heads, tails = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), n_shard)
    dataset = raykg.KGDataset(n_shard, 1, {"train": np.column_stack([heads, 0 * heads, tails])})
    sharding = raykg.Sharding.from_partition_book(raykg.build_partition_book(n_shard, 0, n_shard))
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)
    nothing, shard_bs = raykg.PlaceholderNegativeSampler("t"), n_shard * per_partition
    return raykg.RigidShardedBatchSampler(triples, nothing, shard_bs, batches_per_step, seed, return_triple_idx=True)


def epoch_of(loader, name):
    """[shard, shard, position]"""
    values = np.moveaxis(np.concatenate([batch[name].numpy() for batch in loader]), 0, 2)
    return values.reshape(*values.shape[:2], -1)


@lru_cache(maxsize=None)
def shuffles(n):
    """[*SHAPE, position]: the order in which a loader serves each block's n triples."""
    orders = []
    for seed in range(SHAPE[0]):
        with in_process(rigid(np.full(SHAPE[2:], n), n, seed=seed), fields=["triple_idx"]) as loader:
            orders.append([(epoch_of(loader, "triple_idx") % n).astype(np.int16) for _ in range(SHAPE[1])])
    return np.array(orders)


def positions(orders):
    return even_positions(orders.reshape(-1, orders.shape[-1]))


def neighbours(orders):
    """The gap between the triples at two positions a little, or a digit, apart is even."""
    n = orders.shape[-1]
    lags = [lag for lag in (1, 2, 16, 32, 64) if lag < n / 2]
    return min(fit((orders[..., lag:] - orders[..., :-lag]) % n, np.arange(n) > 0) for lag in lags)


def meetings(orders, axis):
    """Which triple of one shuffle is served with each triple of the next along `axis`, itself a fair shuffle."""
    moved = np.moveaxis(orders, AXES.index(axis), 0)
    partners = np.empty_like(moved[::2])
    np.put_along_axis(partners, moved[::2].astype(np.intp), moved[1::2], -1)
    return positions(partners)


def whole_orders(orders):
    numbers = {order: number for number, order in enumerate(permutations(range(orders.shape[-1])))}
    return fit([numbers[tuple(order)] for order in orders.reshape(-1, orders.shape[-1])], np.ones(len(numbers)))


@pytest.mark.parametrize(("per_partition", "batches_per_step"), [(1, 1031), (7, 11), (257, 1), (512, 2)])
def test_an_epoch_has_every_triple_once_at_awkward_sizes(per_partition, batches_per_step):
    counts = np.array([[0, 1, 2, 3], [15, 16, 17, 255], [256, 257, 511, 513], [1021, 1023, 1024, 1025]])
    sampler = rigid(counts, per_partition, batches_per_step)
    with in_process(sampler) as loader:
        rows = epoch_of(loader, "triple_idx")
        loader.set_epoch(0)
        real = epoch_of(loader, "triple_mask")
    assert rows.shape[-1] == len(sampler)
    np.testing.assert_array_equal(np.sort(rows[real]), np.arange(counts.sum()))
    repeats = np.bincount(rows[counts > 0].ravel())
    expected = [np.bincount(np.arange(len(sampler)) % count) for count in counts[counts > 0]]
    np.testing.assert_array_equal(repeats, np.concatenate(expected))


@pytest.mark.parametrize("n", SIZES)
class TestALoadersShuffles:
    def test_put_any_triple_anywhere(self, n):
        assert positions(shuffles(n)) > PLAUSIBLE

    def test_leave_neighbours_unrelated(self, n):
        assert neighbours(shuffles(n)) > PLAUSIBLE

    @pytest.mark.parametrize("axis", AXES)
    def test_let_any_two_triples_meet(self, n, axis):
        assert meetings(shuffles(n), axis) > PLAUSIBLE


def test_all_orders_of_five_triples_are_equally_likely():
    assert whole_orders(shuffles(5)) > PLAUSIBLE


def test_the_positions_given_to_a_users_sampler_are_shuffled_fairly():
    order = rigid(np.full((1, 1), 33), 11).get_dataloader_sampler(shuffle=True)
    orders = np.array([np.concatenate(list(order)) for _ in range(600)])
    assert (np.sort(orders) == np.arange(33)).all()
    assert min(positions(orders), neighbours(orders)) > PLAUSIBLE


def fair(n, shape=SHAPE):
    return np.random.default_rng(0).permuted(np.tile(np.arange(n), (*shape, 1)), axis=-1)


@pytest.mark.parametrize("n", [5, 257])
def test_the_statistics_accept_numpys_shuffle(n):
    orders = fair(n)
    assert min(positions(orders), neighbours(orders), *(meetings(orders, axis) for axis in AXES)) > PLAUSIBLE
    assert whole_orders(fair(5)) > PLAUSIBLE


def test_a_shuffle_that_never_leaves_a_triple_in_place_is_rejected():
    cycles, orders = fair(17), np.empty((*SHAPE, 17), int)
    np.put_along_axis(orders, cycles, np.roll(cycles, 1, -1), -1)
    assert positions(orders) < REJECTED


@pytest.mark.parametrize("n", [5, 257])
def test_a_random_stride_and_start_are_rejected_though_their_positions_are_even(n):
    rng = np.random.default_rng(0)
    orders = (rng.integers(1, n, (*SHAPE, 1)) * np.arange(n) + rng.integers(n, size=(*SHAPE, 1))) % n
    assert positions(orders) > PLAUSIBLE
    assert (whole_orders if n == 5 else neighbours)(orders) < REJECTED


def test_three_feistel_rounds_are_rejected():
    high, low = np.divmod(np.tile(np.arange(256), (*SHAPE, 1)), 16)
    for table in np.random.default_rng(0).integers(16, size=(3, *SHAPE, 16)):
        high, low = low, (high + np.take_along_axis(table, low, -1)) % 16
    assert neighbours(low * 16 + high) < REJECTED


@pytest.mark.parametrize("axis", AXES)
def test_one_shuffle_shared_along_an_axis_is_rejected(axis):
    orders = np.broadcast_to(fair(257, [1 if name == axis else size for name, size in zip(AXES, SHAPE)]), (*SHAPE, 257))
    assert meetings(orders, axis) < REJECTED
