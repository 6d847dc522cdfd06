import numpy as np
import pytest

import raykg
from helpers import in_process, one_epoch, random_triples, rigid_sampler
from raykg.cli.census import EpochCheck, ShardedReader, pack


def census_and_epoch(mode="ht_shardpair", layout="bess", inverse=False):
    # With 10 duplicates, and with a number of entities that leaves padding rows in the shards' tables.
    rows = random_triples(500, 201)
    dataset = raykg.KGDataset(201, 5, {"train": np.concatenate([rows, rows[:10]])})
    sharding = raykg.Sharding.create(201, 4, seed=0)
    triples = raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding, mode, inverse)
    with in_process(rigid_sampler(triples), layout=layout) as loader:
        return EpochCheck(dataset, "train", inverse, ShardedReader(triples, layout)), one_epoch(loader)


def first_real(batch):
    return tuple(np.argwhere(batch["triple_mask"])[0])


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("layout", ["bess", "global", "ipu"])
@pytest.mark.parametrize("mode", ["ht_shardpair", "h_shard", "t_shard"])
def test_a_true_epoch_has_no_difference(mode, layout, inverse):
    census, epoch = census_and_epoch(mode, layout, inverse)
    assert census.compare(epoch) == (0, 0)


def test_lost_and_repeated_steps_are_counted():
    census, epoch = census_and_epoch()
    n_first, n_second = (batch["triple_mask"].sum() for batch in epoch[:2])
    assert census.compare([]) == (510, 0)
    assert census.compare(epoch[1:]) == (n_first, 0)
    assert census.compare([*epoch, epoch[1]]) == (0, n_second)


@pytest.mark.parametrize("field", ["head", "relation", "tail"])
@pytest.mark.parametrize("change", [1, -51, 10**6])
def test_one_wrong_id_is_found(field, change):
    census, epoch = census_and_epoch("h_shard")
    epoch[0][field][first_real(epoch[0])] += change
    assert census.compare(epoch) == (1, 1)


def test_one_triple_in_place_of_another_is_found():
    census, epoch = census_and_epoch("h_shard")
    epoch[0]["triple_mask"][first_real(epoch[0])] = False
    epoch[-1]["triple_mask"][tuple(np.argwhere(~epoch[-1]["triple_mask"])[-1])] = True
    assert census.compare(epoch) == (1, 1)


def test_tails_on_the_wrong_axes_are_found():
    census, epoch = census_and_epoch()
    assert census.compare({**batch, "tail": batch["tail"].swapaxes(1, 2)} for batch in epoch).missing > 300


@pytest.mark.parametrize("limit", [2**20, 2**31 - 1])
def test_keys_are_equal_only_for_equal_triples(limit):
    triples = np.random.default_rng(0).choice([0, 1, 256, limit - 1], (400, 3)).astype(np.int32)
    keys = pack(list(triples.T), (limit,) * 3)
    np.testing.assert_array_equal(keys[:, None] == keys, (triples[:, None] == triples).all(axis=2))
