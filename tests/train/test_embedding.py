"""The sharded embedding in one process, with no process group."""

import numpy as np
import pytest
import torch

import raykg
from helpers import in_process, partitioned, rigid_sampler
from raykg.train import ShardedEmbedding
from train.plain_table import N_ENTITY, NEGATIVES, TABLE, assert_equal_to_plain, sampler_with, sharded_results

SHARDING = raykg.Sharding.create(N_ENTITY, 4, seed=5)


@pytest.mark.parametrize("negatives", NEGATIVES)
@pytest.mark.parametrize(("n_shard", "index", "sparse"), [(4, None, True), (4, 1, False), (1, 0, True)])
def test_rows_and_gradients_equal_a_plain_table(negatives, n_shard, index, sparse):
    sampler = sampler_with(negatives, n_shard)
    options = {"sparse": sparse, "local_sampling": sampler.negative_sampler.local_sampling}
    results = sharded_results(in_process(sampler), sampler.partitioned_triple_set.sharding, index, **options)
    assert_equal_to_plain([results], sampler, index)


def test_first_rows_follow_the_seed_and_std():
    first, again, other = (ShardedEmbedding(SHARDING, 64, std=0.1, seed=seed).gather_table() for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique(dim=0)) == N_ENTITY
    assert first.std().item() == pytest.approx(0.1, rel=0.05)


def test_a_table_comes_back_from_uneven_shards_and_a_memory_map(tmp_path):
    np.save(tmp_path / "table.npy", TABLE.numpy())
    sharding = raykg.Sharding.from_partition_book(raykg.RangePartitionBook([3, 3, N_ENTITY], 0))
    embedding = ShardedEmbedding(sharding, 3)
    embedding.load_table(np.load(tmp_path / "table.npy", mmap_mode="r"))
    embedding.gather_table().zero_()
    assert torch.equal(embedding.gather_table(), TABLE.float())


def test_other_rows_move_like_the_weights():
    embedding = ShardedEmbedding(SHARDING, 3)
    before, counts = embedding.gather_table(), torch.zeros(len(embedding.weight), dtype=torch.int64)
    embedding.load_table(torch.arange(N_ENTITY), counts)
    assert embedding.gather_table(counts).tolist() == list(range(N_ENTITY))
    assert torch.equal(embedding.gather_table(), before)


def test_tables_of_the_wrong_shape_are_refused():
    embedding = ShardedEmbedding(SHARDING, 3)
    with pytest.raises(ValueError, match=r"shape \[203, 3\].*not \[203, 1\]"):
        embedding.load_table(TABLE[:, :1])
    with pytest.raises(ValueError, match=r"shape \[204, \.\.\.\].*not \[203, 3\]"):
        embedding.gather_table(TABLE)
    with pytest.raises(ValueError, match="to_dense"):
        embedding.gather_table(embedding.weight.detach().to_sparse())


@pytest.mark.parametrize(
    ("triples", "options", "message"),
    [
        ({}, {"layout": "global"}, "layout='bess'"),
        ({}, {"layout": "ipu"}, "layout='bess'"),
        ({"mode": "h_shard"}, {}, "ht_shardpair"),
        ({}, {"fields": ["head", "relation"]}, "has only head, relation"),
        ({"n_shard": 2}, {}, "for 2 shards, and the table has 4"),
        ({}, {"rank": 1, "world_size": 2}, "holds 2 of the 4 shards, and this rank's table holds 4"),
    ],
)
def test_batches_that_do_not_fit_are_refused(triples, options, message):
    batch = next(iter(in_process(rigid_sampler(partitioned(**triples)), **options)))
    with pytest.raises(ValueError, match=message):
        ShardedEmbedding(SHARDING, 3)(batch)


def test_an_index_beyond_the_step_is_refused():
    with pytest.raises(ValueError, match="index must be at most 1, not 2"):
        ShardedEmbedding(SHARDING, 3)(next(iter(in_process(sampler_with("flat")))), 2)


def test_a_batch_that_only_looks_right_is_refused():
    triples = partitioned()
    table = ShardedEmbedding(triples.sharding, 2, local_sampling=True)
    loader = in_process(rigid_sampler(triples))
    with pytest.raises(ValueError, match="has local_sampling=False"):
        table(next(iter(loader)).copy())
    with pytest.raises(ValueError, match="another sharding"):
        ShardedEmbedding(raykg.Sharding.create(200, 4, seed=6), 2)(next(iter(loader)))
    table.shards = range(2)  # as on the first of two ranks
    with pytest.raises(ValueError, match="starts at shard 2"):
        table(next(iter(loader.for_rank(1, 2))))
