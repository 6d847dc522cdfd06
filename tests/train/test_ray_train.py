"""Real Ray Train runs on the two-CPU cluster: undisturbed, with a killed worker, and resumed on fewer workers."""

import pytest
import torch

pytest.importorskip("ray.train.v2", reason="needs the train extra, on a Ray with Train V2", exc_type=ImportError)

import ray.train.torch

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rank_slices, rigid_sampler
from raykg.train import ShardedEmbedding, prepare_loader
from train import train_loop
from train.quick import quick_ray_train

TRIPLES = partitioned()
SAMPLER = rigid_sampler(TRIPLES, shard_bs=64)
PADDED = raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES), 32, 2, seed=0, read_ahead=2)
N_CHECKPOINTED, N_BEFORE_KILL = train_loop.CHECKPOINT_AFTER[1] + 1, train_loop.KILL_AFTER[1] + 1


@pytest.fixture(scope="module")
def records(cluster, tmp_path_factory):
    """The folder in which every run's workers have left their records."""
    records = tmp_path_factory.mktemp("records")

    def fit(function, num_workers, max_failures, **config):
        return ray.train.torch.TorchTrainer(
            function,
            train_loop_config={"loader": loader, "sharding": TRIPLES.sharding, "records": records, **config},
            scaling_config=ray.train.ScalingConfig(num_workers=num_workers),
            run_config=ray.train.RunConfig(
                storage_path=str(tmp_path_factory.mktemp("storage")),
                failure_config=ray.train.FailureConfig(max_failures=max_failures),
            ),
        ).fit()

    with raykg.Loader(SAMPLER) as loader, quick_ray_train():
        padded = raykg.Loader(PADDED, pool=loader.pool)
        result = fit(train_loop.train_undisturbed_and_then_killed, num_workers=2, max_failures=1, padded=padded)
        fit(train_loop.train_from_checkpoint, num_workers=1, max_failures=0, checkpoint=result.checkpoint)
    return records


@pytest.fixture(scope="module")
def all_steps():
    loader = in_process(SAMPLER)
    return [step for _ in range(train_loop.N_EPOCHS) for step in one_epoch(loader)]


def consumed(record):
    return [torch.load(file) for file in sorted(record.glob("step-*"))]


def weights(record):
    return torch.load(record / "weights")


@pytest.mark.slow
def test_two_workers_and_the_actors_fit_on_two_cpus(records, all_steps):
    assert ray.cluster_resources()["CPU"] == 2
    for rank in range(2):
        assert_same_steps(consumed(records / f"undisturbed-{rank}"), rank_slices(all_steps, rank, 2))
    assert (weights(records / "undisturbed-0") != ShardedEmbedding(TRIPLES.sharding, 4, std=0.1).gather_table()).all()


@pytest.mark.slow
def test_workers_get_their_shards_of_padded_batches(records):
    for rank in range(2):
        steps = torch.load(records / f"padded-{rank}" / "all")
        assert_same_steps(steps, rank_slices(one_epoch(in_process(PADDED)), rank, 2))


@pytest.mark.slow
def test_a_killed_worker_changes_neither_batches_nor_weights(records, all_steps):
    assert N_CHECKPOINTED < len(consumed(records / "killed-1")) == N_BEFORE_KILL < len(in_process(SAMPLER))
    for rank in range(2):
        kept = consumed(records / f"killed-{rank}")[:N_CHECKPOINTED] + consumed(records / f"restarted-{rank}")
        assert_same_steps(kept, rank_slices(all_steps, rank, 2))
    assert torch.equal(weights(records / "restarted-0"), weights(records / "undisturbed-0"))


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_workers(records, all_steps):
    assert_same_steps(consumed(records / "resized-0"), all_steps[N_CHECKPOINTED:])
    # Not to the bit, since gradients are summed in another order.
    torch.testing.assert_close(weights(records / "resized-0"), weights(records / "undisturbed-0"))


def test_prepare_loader_outside_a_worker_names_the_alternative():
    with pytest.raises(RuntimeError, match="for_rank"):
        prepare_loader(in_process(SAMPLER))
