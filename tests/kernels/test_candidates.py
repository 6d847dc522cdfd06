"""The kernels that spread candidates over shards, against list comprehensions."""

from collections import Counter

import numpy as np
import pytest

import raykg
from raykg.checks import frozen
from raykg.kernels.negatives import NO_CANDIDATE, longest_run, order_by_shard, spread


@pytest.fixture(params=[1, 3, 300], ids="{} shards".format)
def sharding(request):
    return raykg.Sharding.create(700, request.param, seed=0)


@pytest.fixture
def candidates():
    return np.random.default_rng(0).integers(700, size=(6, 50), dtype=np.int32)


def test_longest_run(sharding, candidates):
    expected = max(max(Counter(sharding.entity_to_shard[row]).values()) for row in candidates)
    assert longest_run(frozen(candidates), sharding.entity_to_shard, sharding.n_shard) == expected


def test_order_by_shard_is_stable(sharding, candidates):
    expected = [sorted(range(50), key=sharding.entity_to_shard[row].__getitem__) for row in candidates]
    assert order_by_shard(candidates, sharding.entity_to_shard).tolist() == expected


def test_spread_keeps_each_shards_run_in_order_and_masks_the_rest(sharding, candidates):
    candidates[1, 20:] = candidates[2] = NO_CANDIDATE
    ids, usable = spread(candidates, sharding.entity_to_shard, sharding.entity_to_idx, sharding.n_shard, 50)
    for row, shard in np.ndindex(6, sharding.n_shard):
        run = [e for e in candidates[row] if e != NO_CANDIDATE and sharding.entity_to_shard[e] == shard]
        assert usable[row, shard].tolist() == [place < len(run) for place in range(50)]
        assert sharding.shard_and_idx_to_entity[shard, ids[row, shard, : len(run)]].tolist() == run
    assert (ids < sharding.shard_counts.clip(1)[:, None]).all()


def test_padding_takes_no_room_and_is_sorted_last():
    candidates, shard_of = np.array([[-1, 1, -1, 0, -1]], np.int32), np.array([0, 1], np.int32)
    assert longest_run(candidates, shard_of, 2) == 1
    assert order_by_shard(candidates, shard_of).tolist() == [[3, 1, 0, 2, 4]]
