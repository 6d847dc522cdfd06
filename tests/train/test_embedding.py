"""The sharded embedding in one process, with no process group."""

import copy
import io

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


def test_a_state_comes_back_from_a_file_and_in_half_precision():
    saved, file = ShardedEmbedding(SHARDING, 3, seed=1), io.BytesIO()
    torch.save(torch.nn.Sequential(saved).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for each in (state, {key: value.bfloat16() for key, value in state.items()}, {"0.weight": state["0.weight"]}):
        model = torch.nn.Sequential(ShardedEmbedding(SHARDING, 3))
        model.load_state_dict(each)
        assert torch.equal(model[0].weight, each["0.weight"].float())


@pytest.mark.parametrize("strict", [True, False])
def test_a_state_of_another_sharding_is_refused(strict):
    other = torch.nn.Sequential(ShardedEmbedding(raykg.Sharding.create(N_ENTITY, 4, seed=6), 3, seed=1))
    model = torch.nn.Sequential(ShardedEmbedding(SHARDING, 3))
    with pytest.raises(ValueError, match=r"another sharding, of 203 entities.*gather_table"):
        model.load_state_dict(dict(other.state_dict()), strict)
    assert torch.equal(model[0].weight, ShardedEmbedding(SHARDING, 3).weight)


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda table: table.weight,
        lambda table: table.state_dict()["weight"].numpy().copy(),
        lambda table: table.weight.bfloat16(),
        lambda table: copy.deepcopy(table).double().requires_grad_(False).weight.mul_(2),
    ],
)
def test_rows_in_the_order_of_the_shards_are_no_whole_table(tmp_path, rows_of):
    graph, table = (
        raykg.KGDataset(100, 1, {"train": [[0, 0, 1]]}),
        ShardedEmbedding(raykg.Sharding.create(100, 4, 0), 3),
    )
    for use in (
        lambda rows: raykg.save_embeddings(tmp_path, graph, rows, torch.zeros(1, 3)),
        table.sharding.shard_table,
        table.load_table,
    ):
        with pytest.raises(ValueError, match=r"order of its shards.*gather_table"):
            use(rows_of(table))
        use(table.gather_table())


def test_the_weight_of_one_shard_is_a_whole_table():
    table = ShardedEmbedding(raykg.Sharding.create(N_ENTITY, 1, 0), 3)
    assert torch.equal(table.sharding.shard_table(table.weight)[0], table.gather_table())


@pytest.mark.parametrize(
    "ids_of",
    [
        lambda batch: batch.head,
        lambda batch: batch.tail[1, 2, 3, :1],
        lambda batch: batch.negative[1].long(),
        lambda batch: batch.head.flip(0),
        lambda batch: batch.head.numpy(),
        lambda batch: torch.cat([batch.head.flatten(), batch.tail.flatten()]),
    ],
)
def test_local_ids_are_refused_as_global_ones(ids_of):
    sampler = sampler_with("per triple")
    table = ShardedEmbedding(sampler.partitioned_triple_set.sharding, 3)
    batch, whole = (next(iter(in_process(sampler, layout=layout))) for layout in ("bess", "global"))
    with pytest.raises(ValueError, match=r"local ids.*layout='global'"):
        table.lookup(ids_of(batch))
    assert torch.equal(table.lookup(whole.negative), table.gather_table()[whole.negative.long()])


def test_only_the_partitioned_end_of_a_triple_is_local():
    triples = partitioned(mode="h_shard")
    table, batch = ShardedEmbedding(triples.sharding, 3), next(iter(in_process(rigid_sampler(triples))))
    assert torch.equal(table.lookup(batch.tail), table.gather_table()[batch.tail.long()])
    with pytest.raises(ValueError, match="local ids"):
        table.lookup(batch.head)


def test_a_torch_dataloaders_batch_of_another_sharding_is_refused():
    sampler = rigid_sampler(partitioned())
    batch = sampler[next(iter(sampler.get_dataloader_sampler(shuffle=False)))]
    with pytest.raises(ValueError, match="another sharding"):
        ShardedEmbedding(raykg.Sharding.create(200, 4, seed=6), 2)(batch)
