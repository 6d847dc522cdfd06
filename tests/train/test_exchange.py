"""The sharded embedding on two ranks, which are Ray actors in one process group."""

import datetime

import pytest
import ray
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import raykg
from helpers import in_process
from raykg.train import ShardedEmbedding
from train.plain_table import NEGATIVES, assert_equal_to_plain, sampler_with, sharded_results

TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=TWO_GPUS)])
def on_ranks(request, cluster, tmp_path_factory):
    """Runs `function(rank, device)` on both ranks at once, and gives their results."""
    backend, meeting = request.param, (tmp_path_factory.mktemp("ranks") / "store").as_uri()
    device = "cuda" if backend == "nccl" else "cpu"

    @ray.remote(num_cpus=0, num_gpus=int(backend == "nccl"))
    class Rank:
        def __init__(self, rank):
            dist.init_process_group(backend, meeting, datetime.timedelta(seconds=120), world_size=2, rank=rank)

        def run(self, function):
            return function(dist.get_rank(), device)

    ranks = [Rank.remote(rank) for rank in range(2)]
    yield lambda function: ray.get([rank.run.remote(function) for rank in ranks])
    for rank in ranks:
        ray.kill(rank)


@pytest.fixture(scope="module", params=[2, 4], ids=["one shard a rank", "two shards a rank"])
def n_shard_and_pool(request, cluster):
    with raykg.PartitionPool(sampler_with("none", request.param).partitioned_triple_set, num_actors=1) as pool:
        yield request.param, pool


@pytest.mark.parametrize("negatives", NEGATIVES)
@pytest.mark.parametrize(("index", "sparse"), [(None, True), (1, False)])
def test_rows_and_gradients_equal_a_plain_table(on_ranks, n_shard_and_pool, negatives, index, sparse):
    n_shard, pool = n_shard_and_pool
    sampler = sampler_with(negatives, n_shard)
    sharding = sampler.partitioned_triple_set.sharding
    options = {"sparse": sparse, "local_sampling": sampler.negative_sampler.local_sampling}
    with raykg.Loader(sampler, pool=pool) as loader:
        results = on_ranks(
            lambda rank, device: sharded_results(
                loader.for_rank(rank, 2, device), sharding, index, device=device, **options
            )
        )
    assert_equal_to_plain(results, sampler, index)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("step", "rank 1 has epoch 0, step 1, index 0"),
        ("epoch", "rank 1 has epoch 3, step 0, index 0"),
        ("index", "rank 1 has epoch 0, step 0, index 1"),
        ("size", "rank 1 has epoch 0, step 0, index 0 (88 rows to send)"),
        ("copy", "rank 1 has a batch that has lost its position"),
    ],
)
def test_every_rank_raises_when_one_is_out_of_step(on_ranks, slip, message):
    def exchange(rank, device):
        own = slip if rank == 1 else None
        sampler = sampler_with("flat", shard_bs=32 if own == "size" else 16)
        embedding = ShardedEmbedding(sampler.partitioned_triple_set.sharding, 3, device=device)
        loader = in_process(sampler, rank=rank, world_size=2)
        loader.set_epoch(3 if own == "epoch" else 0)
        batch = list(loader)[1 if own == "step" else 0]
        try:
            embedding(raykg.SampleList(dict(batch)) if own == "copy" else batch, 1 if own == "index" else 0)
        except RuntimeError as error:
            return str(error)
        return "no error"

    for error in on_ranks(exchange):
        assert "rank 0 has epoch 0, step 0, index 0 (56 rows to send)" in error
        assert message in error


def test_every_rank_raises_when_their_samplers_have_different_seeds(on_ranks):
    def exchange(rank, device):
        sampler = sampler_with("flat", seed=rank)
        embedding = ShardedEmbedding(sampler.partitioned_triple_set.sharding, 3, device=device)
        with pytest.raises(RuntimeError) as caught:
            embedding(next(iter(in_process(sampler, rank=rank, world_size=2))))
        return str(caught.value)

    assert all("differ in their seed" in error for error in on_ranks(exchange))


def test_first_rows_do_not_depend_on_the_number_of_ranks(on_ranks):
    sharding = raykg.Sharding.create(50, 4, seed=0)
    for table in on_ranks(lambda rank, device: ShardedEmbedding(sharding, 3, device=device).gather_table().cpu()):
        assert torch.equal(table, ShardedEmbedding(sharding, 3).gather_table())


def test_a_table_may_belong_to_a_smaller_group(on_ranks):
    sampler = sampler_with("flat")

    def exchange(rank, device):
        group = [dist.new_group([member]) for member in range(2)][rank]
        sharding = sampler.partitioned_triple_set.sharding
        return sharded_results(in_process(sampler, world_size=1), sharding, None, group=group, device=device)

    for results in on_ranks(exchange):
        assert_equal_to_plain([results], sampler, None)


def test_ranks_must_divide_the_shards(on_ranks):
    with pytest.raises(ValueError, match="must divide the 3 shards"):
        on_ranks(lambda rank, device: ShardedEmbedding(raykg.Sharding.create(50, 3, seed=0), 3))


def test_replicating_the_shards_is_refused(on_ranks):
    sampler = sampler_with("flat")

    def replicate(rank, device):
        embedding = ShardedEmbedding(sampler.partitioned_triple_set.sharding, 3, sparse=False, device=device)
        DistributedDataParallel(embedding)(next(iter(in_process(sampler, rank=rank, world_size=2))))

    with pytest.raises(RuntimeError, match="wrap only the rest of the model"):
        on_ranks(replicate)
