"""A sharding that repeats the shuffle of a graph's ids is pointed out, and no other."""

import warnings

import numpy as np
import pytest

import raykg

N_TRIPLE = 60_000


def hubs_first(n_entity):
    return (np.random.default_rng(5).random((2, N_TRIPLE)) ** 3 * n_entity).astype(int)


def neighbours_together(n_entity):
    heads = np.random.default_rng(5).integers(n_entity, size=N_TRIPLE)
    return heads, (heads + np.arange(N_TRIPLE) % 20) % n_entity


def shuffled(ends, n_entity, seed):
    heads, tails = np.random.default_rng(seed).permutation(n_entity)[np.array(ends)]
    return raykg.KGDataset(n_entity, 1, {"train": np.stack([heads, 0 * heads, tails], 1)})


def partition(dataset, n_shard, seed, mode="ht_shardpair"):
    sharding = raykg.Sharding.create(dataset.n_entity, n_shard, seed)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding, mode)


@pytest.mark.parametrize(
    ("ends", "n_shard", "mode"),
    [
        (hubs_first, 2, "ht_shardpair"),
        (hubs_first, 16, "ht_shardpair"),
        (hubs_first, 4, "t_shard"),
        (neighbours_together, 4, "ht_shardpair"),
    ],
)
def test_the_seed_that_shuffled_the_ids_is_named(ends, n_shard, mode):
    dataset = shuffled(ends(8000), 8000, seed=7)
    with pytest.warns(UserWarning, match=r"seed 7 gives very uneven partitions: \d+% .* another seed") as caught:
        partition(dataset, n_shard, 7, mode)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        partition(dataset, n_shard, 8, mode)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_triple", [20, N_TRIPLE])
def test_a_hub_or_a_tiny_graph_is_not_blamed_on_the_seed(n_triple):
    heads, tails = np.random.default_rng(1).integers(8000, size=(2, n_triple))
    tails[::2] = 3
    for seed in range(10):
        counts = partition(shuffled((heads, tails), 8000, seed), 4, seed).triple_counts
        assert counts.max() > 1.5 * counts.mean()


@pytest.mark.usefixtures("cluster")
def test_prepare_names_the_seed_too(tmp_path):
    dataset = shuffled(hubs_first(8000), 8000, seed=7)
    with pytest.warns(UserWarning, match="seed 7 gives very uneven") as caught:
        raykg.prepare(dataset, tmp_path / "store", 4, seed=7)
    assert [warning.filename for warning in caught if "seed 7" in str(warning.message)] == [__file__]
