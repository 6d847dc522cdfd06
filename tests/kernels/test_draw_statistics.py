"""A loader's draws have the stated distribution and are independent. Each statistic also rejects a weak generator."""

import warnings
from functools import lru_cache

import numpy as np
import pytest
import torch

import raykg
from chi_square import PLAUSIBLE, REJECTED, fit, independence
from helpers import in_process, partitioned, random_triples
from raykg.kernels.streams import draw

AXES = ["seed", "epoch", "step", "batch", "shard", "other shard", "draw"]
SHAPE = (4, 4, 4, 2, 2, 2, 384)
N = 7
N_NEGATIVE = SHAPE[-1] // 16
EVEN = np.ones(N)
CHANCES = {"positives": EVEN, "uniform": EVEN, "typed": EVEN, "weighted": np.array([1, 2, 3, 5, 8, 1, 4])}


def field(sampler, name, n_epochs, **options):
    """[epoch, step, ...]"""
    with in_process(sampler, fields=[name], **options) as loader:
        return np.array([[batch[name].numpy().copy() for batch in loader] for _ in range(n_epochs)])


def equal_blocks(per_block, n_types):
    """Two shards, each with N entities of each type. Every tail is of the last type."""
    n_entity, firsts = 2 * N * n_types, {f"type {i}": 2 * N * i for i in range(n_types)}
    triples = np.array([(h, 0, n_entity - 1 - t) for h in range(2) for t in range(2)] * per_block)
    dataset = raykg.KGDataset(n_entity, 1, {"train": triples}, type_offsets=firsts)
    sharding = raykg.Sharding.from_partition_book(torch.arange(n_entity) % 2, firsts)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)


def negatives(kind, seed):
    triples = equal_blocks(SHAPE[2] * SHAPE[3] * 8, 2 if kind == "typed" else 1)
    sharding, weights = triples.sharding, np.repeat(CHANCES[kind], 2)
    if kind == "typed":
        chosen = raykg.TypeBasedShardedNegativeSampler(triples.types, N_NEGATIVE, sharding, "t", False, seed)
    elif kind == "weighted":
        chosen = raykg.WeightedShardedNegativeSampler(weights, N_NEGATIVE, sharding, seed, "t", False)
    else:
        chosen = raykg.RandomShardedNegativeSampler(N_NEGATIVE, sharding, seed, "t", False)
    sampler = raykg.RigidShardedBatchSampler(triples, chosen, 16, SHAPE[3], seed)
    return field(sampler, "negative", SHAPE[1]) - (N if kind == "typed" else 0)


def positives(seed):
    """Each triple's place in its block, in N classes of equal size."""
    per_step = SHAPE[3] * SHAPE[-1]
    triples = equal_blocks(SHAPE[2] * per_step // N * N, 1)
    nothing = raykg.PlaceholderNegativeSampler("t")
    sampler = raykg.RandomShardedBatchSampler(triples, nothing, 2 * SHAPE[-1], SHAPE[3], seed, return_triple_idx=True)
    return (field(sampler, "triple_idx", SHAPE[1]) - triples.triple_offsets[..., None]) % N


@lru_cache(maxsize=None)
def draws(kind):
    """Of SHAPE, with the same distribution in every cell."""
    runs = [positives(seed) if kind == "positives" else negatives(kind, seed) for seed in range(SHAPE[0])]
    return np.reshape(runs, SHAPE)


def along(values, axis, chances):
    """Disjoint pairs of neighbours along one axis."""
    values = np.moveaxis(values, AXES.index(axis), 0)
    return independence(values[::2], values[1::2], chances)


def across(values, chances):
    """Pairs that share a stream if keys are sums: one more along one axis, and one fewer along another."""
    chances_of_pairs = []
    for first in range(len(AXES)):
        for second in range(first):
            moved = np.moveaxis(values, (first, second), (0, 1))
            chances_of_pairs.append(independence(moved[::2, 1::2], moved[1::2, ::2], chances))
    return min(chances_of_pairs)


def repeated_runs(values):
    """How many runs of 22 draws come twice, at any offset in any stream."""
    runs = np.lib.stride_tricks.sliding_window_view(values.ravel().astype(np.int64), 22) @ N ** np.arange(22)
    return np.count_nonzero(np.diff(np.sort(runs)) == 0)


@pytest.mark.parametrize("kind", CHANCES)
class TestALoadersDraws:
    def test_follow_the_distribution(self, kind):
        assert fit(draws(kind), CHANCES[kind]) > PLAUSIBLE

    @pytest.mark.parametrize("axis", AXES)
    def test_are_independent_of_their_neighbours(self, kind, axis):
        assert along(draws(kind), axis, CHANCES[kind]) > PLAUSIBLE

    def test_are_independent_when_two_counters_trade_places(self, kind):
        assert across(draws(kind), CHANCES[kind]) > PLAUSIBLE

    def test_never_repeat_a_run(self, kind):
        assert repeated_runs(draws(kind)) == 0


def test_positives_and_negatives_with_one_seed_are_independent():
    triples = equal_blocks(N, 1)
    uniform = raykg.RandomShardedNegativeSampler(1, triples.sharding, 0, "t", False)
    sampler = raykg.RandomShardedBatchSampler(triples, uniform, 20000, 1, 0, return_triple_idx=True)
    rows, negative = (field(sampler, name, 1).reshape(4, -1) for name in ("triple_idx", "negative"))
    assert independence(rows[0], negative[0, :10000], EVEN) > PLAUSIBLE


def uneven():
    """Shards, types and blocks all differ in size."""
    firsts = {"a": 0, "b": 13, "c": 45}
    owners = torch.from_numpy(np.random.default_rng(0).choice(3, 61, p=[0.25, 0.35, 0.4]))
    dataset = raykg.KGDataset(61, 5, {"train": random_triples(500, 61)}, type_offsets=firsts)
    sharding = raykg.Sharding.from_partition_book(owners, firsts)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding)


def test_each_block_gives_an_equal_share_of_positives_spread_evenly():
    triples, nothing = uneven(), raykg.PlaceholderNegativeSampler("t")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        sampler = raykg.RandomShardedBatchSampler(triples, nothing, 30000, 2, 0, return_triple_idx=True)
    counts = triples.triple_counts.ravel()
    assert fit(field(sampler, "triple_idx", 2), np.repeat(1 / counts, counts)) > PLAUSIBLE


@pytest.mark.filterwarnings("ignore:shards differ")
@pytest.mark.parametrize("kind", ["uniform", "typed", "weighted"])
def test_each_shard_gives_an_equal_share_of_negatives_by_the_documented_chances(kind):
    triples = uneven()
    sharding, type_of = triples.sharding, np.repeat([0, 1, 2], [13, 32, 16])
    weights = np.arange(61) % 6 if kind == "weighted" else np.ones(61)
    chosen = {
        "uniform": raykg.RandomShardedNegativeSampler(50, sharding, 0, "ht", False),
        "typed": raykg.TypeBasedShardedNegativeSampler(triples.types, 50, sharding, "ht", False, 0),
        "weighted": raykg.WeightedShardedNegativeSampler(weights, 50, sharding, 0, "ht", False),
    }
    sampler = raykg.RigidShardedBatchSampler(triples, chosen[kind], 60, 2, 0)
    head, tail, corrupt_head, negative = (
        field(sampler, name, 2, layout="global") for name in ("head", "tail", "corrupt_head", "negative")
    )
    for replaced in range(3):
        allowed = weights * (type_of == replaced) if kind == "typed" else weights
        chances = allowed / np.bincount(sharding.entity_to_shard, allowed)[sharding.entity_to_shard]
        assert fit(negative[type_of[np.where(corrupt_head, head, tail)] == replaced], chances) > PLAUSIBLE


def test_a_subclass_that_calls_a_built_in_sampler_gets_fresh_even_draws():
    class Wrapped(raykg.RandomShardedNegativeSampler):
        def __call__(self, sample_idx):
            return super().__call__(sample_idx)

    triples = partitioned(random_triples(60, 2 * N), 2, n_entity=2 * N)
    sampler = raykg.RigidShardedBatchSampler(triples, Wrapped(50, triples.sharding, 0, "t", False), 8, 2, 0)
    values = field(sampler, "negative", 4)
    assert fit(values, EVEN) > PLAUSIBLE
    assert repeated_runs(values) == 0


def test_a_count_near_the_word_size_has_no_bias():
    count, out = 3 * 2**29, np.empty(10000, np.int32)
    draw(out, (1, 0, 0, 0), 0, len(out), np.zeros(1, np.int32), np.array([count], np.int32), np.empty(2048, np.uint32))
    assert fit(out % 3, np.ones(3)) > PLAUSIBLE
    never_rejecting = np.random.default_rng(0).integers(2**32, size=len(out)) * count >> 32
    assert fit(never_rejecting % 3, np.ones(3)) < REJECTED


def sound(shape=SHAPE):
    return np.random.default_rng(0).integers(N, size=shape)


def test_the_statistics_accept_numpys_generator():
    assert min(fit(sound(), EVEN), across(sound(), EVEN), *(along(sound(), axis, EVEN) for axis in AXES)) > PLAUSIBLE
    assert repeated_runs(sound()) == 0


def test_the_fit_rejects_seven_bits_taken_modulo_n_and_dealing_in_turn():
    assert fit(np.random.default_rng(0).integers(128, size=SHAPE) % N, EVEN) < REJECTED
    assert fit(np.arange(np.prod(SHAPE)) % N, EVEN) < REJECTED


@pytest.mark.parametrize("axis", AXES)
def test_neighbours_that_share_one_draw_in_twenty_are_rejected(axis):
    values = sound()
    moved = np.moveaxis(values, AXES.index(axis), 0)
    moved[1::2] = np.where(np.random.default_rng(1).random(moved[::2].shape) < 0.05, moved[::2], moved[1::2])
    assert fit(values, EVEN) > PLAUSIBLE
    assert along(values, axis, EVEN) < REJECTED


def test_a_key_that_adds_the_seed_to_the_epoch_is_rejected():
    values = sound((SHAPE[0] + SHAPE[1], *SHAPE[2:]))[np.add.outer(range(SHAPE[0]), range(SHAPE[1]))]
    assert across(values, EVEN) < REJECTED


def test_streams_that_overlap_are_rejected():
    width = SHAPE[-1]
    overlapping = np.lib.stride_tricks.sliding_window_view(sound(np.prod(SHAPE)), width)[:: width - 30]
    assert repeated_runs(overlapping) > 0
