"""What the loader promises, over every kind of source, on real actors and through both transports."""

import itertools
import json
import pickle
from functools import lru_cache

import pytest
import ray
import torch

import raykg
from helpers import (
    OBJECT_STORE,
    assert_same_steps,
    copied,
    in_process,
    kill,
    one_epoch,
    partitioned,
    rank_slices,
    rigid_sampler,
    uniform_negatives,
)
from samples import random_table, triple_text

TRIPLES = partitioned()
TABLE = raykg.TableSamples(random_table(), 4)
SAMPLERS = {
    "rigid": rigid_sampler(TRIPLES, raykg.FilteredNegativeSampler(uniform_negatives(TRIPLES, scheme="ht"))),
    "random": raykg.RandomShardedBatchSampler(TRIPLES, uniform_negatives(TRIPLES, flat=True), 16, 2, seed=0),
    "answers": raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES, "head"), 5, 2, seed=0, read_ahead=3),
    "text": raykg.PaddedBatchSampler(
        triple_text(TRIPLES, mask_probability=0.2, corruption_probability=0.3), 16, 2, seed=0, max_length=14
    ),
    "table": raykg.PaddedBatchSampler(TABLE, 5, 2, seed=0, read_ahead=4, buckets=[4, 8, 16, 64]),
}
POOLS = {"shared memory": {"num_actors": 2}, "object store": {"num_actors": 3, "actor_options": OBJECT_STORE}}

every_source = pytest.mark.parametrize("kind", SAMPLERS)


@lru_cache(maxsize=None)
def expected(kind, epoch=0):
    loader = in_process(SAMPLERS[kind])
    loader.set_epoch(epoch)
    return one_epoch(loader)


@pytest.fixture(scope="module", params=POOLS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def served(cluster, transport):
    """Makes a loader on actors that all the tests share."""
    with raykg.PartitionPool(TRIPLES, **POOLS[transport]) as graph, raykg.PartitionPool(
        TABLE, **POOLS[transport]
    ) as table:
        yield lambda kind, **options: raykg.Loader(SAMPLERS[kind], pool=table if kind == "table" else graph, **options)


@every_source
@pytest.mark.parametrize("buffer", [{}, {"buffer_size": 1}, {"buffer_size": 3, "buffer_bytes": 150_000}])
def test_bytes_are_the_same_for_any_transport_and_buffer(served, transport, kind, buffer):
    with served(kind, **buffer) as loader:
        for epoch in range(2):
            assert_same_steps(one_epoch(loader), expected(kind, epoch))
        stats = loader.stats()
    assert set(stats["transports"].values()) == {transport}
    assert (stats["steps"], stats["restarts"]) == (2 * len(loader), 0)
    assert stats["ring_bytes"] <= buffer.get("buffer_bytes", 1 << 30)


@every_source
def test_ranks_get_their_slices_each_at_its_own_pace(served, kind):
    with served(kind) as loader:
        for rank, world_size in [(3, 4), (0, 2), (1, 2)]:
            with loader.for_rank(rank, world_size) as view:
                assert_same_steps(one_epoch(view), rank_slices(expected(kind), rank, world_size))


@every_source
def test_resuming_on_other_actors_and_ranks(served, kind):
    first = in_process(SAMPLERS[kind])
    first.set_epoch(1)
    list(itertools.islice(first, 7))
    with served(kind, rank=1, world_size=2) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert_same_steps(one_epoch(second), rank_slices(expected(kind, 1)[7:], 1, 2))


@every_source
def test_resuming_at_every_step(kind):
    loader, resumed, steps = in_process(SAMPLERS[kind]), in_process(SAMPLERS[kind]), expected(kind) + expected(kind, 1)
    for number, _ in enumerate(loader, 1):
        resumed.load_state_dict(loader.state_dict())
        assert_same_steps([next(iter(resumed))], [steps[number]])


@every_source
def test_only_the_chosen_fields_are_made(served, kind):
    for name in expected(kind)[0]:
        with served(kind, fields=[name]) as loader:
            assert_same_steps(list(itertools.islice(loader, 2)), [{name: step[name]} for step in expected(kind)[:2]])


@every_source
def test_held_batches_outlive_a_small_ring_and_the_loader(served, kind):
    with served(kind, buffer_size=4, buffer_bytes=150_000) as loader:
        views = [{name: tensor[1:].numpy() for name, tensor in batch.items()} for batch in loader]
        held = list(loader)
    assert_same_steps(views, [{name: array[1:] for name, array in step.items()} for step in expected(kind)])
    assert_same_steps(held, expected(kind, 1))


@every_source
def test_writing_into_a_batch_harms_no_other(served, kind):
    with served(kind, buffer_size=2, buffer_bytes=150_000) as loader:
        for epoch in range(2):
            seen = []
            for batch in loader:
                seen.append(copied(batch))
                for tensor in batch.values():
                    tensor.copy_(torch.ones_like(tensor))
            assert_same_steps(seen, expected(kind, epoch))


@pytest.mark.parametrize("kinds", [["rigid", "random", "answers", "text"], ["table"]], ids=["graph", "table"])
def test_loaders_share_a_pool_and_a_killed_actor_changes_nothing(served, kinds):
    loaders = [served(kind, buffer_size=size, buffer_bytes=150_000) for kind, size in zip(kinds, [1, 2, 3, 1])]
    running = list(map(iter, loaders))
    seen = [[next(batches)] for batches in running]
    kill(loaders[0].pool.actors[-1])
    for kind, loader, batches, steps in zip(kinds, loaders, running, seen):
        assert_same_steps([*steps, *batches], expected(kind))
        assert loader.stats()["restarts"] > 0


def test_handles_are_small_and_work_in_other_processes(served):
    @ray.remote(num_cpus=0)
    def consume(loaders):
        steps = [one_epoch(loader.for_rank(1, 2)) for loader in loaders]
        for loader in loaders:
            loader.close()
        return steps

    loaders = [served(kind) for kind in SAMPLERS]
    for kind, loader, steps in zip(SAMPLERS, loaders, ray.get(consume.remote(loaders))):
        assert_same_steps(steps, rank_slices(expected(kind), 1, 2))
        assert_same_steps(one_epoch(loader), expected(kind))
        assert len(ray.cloudpickle.dumps(loader)) < 12_000 < TRIPLES.triples.nbytes


@every_source
def test_a_loader_without_actors_pickles_with_its_data_and_position(kind):
    loader = in_process(SAMPLERS[kind])
    one_epoch(loader)
    assert_same_steps(one_epoch(pickle.loads(pickle.dumps(loader))), expected(kind, 1))


@pytest.mark.parametrize(("kind", "num_actors"), [("rigid", 5), ("answers", 1)])
def test_one_actor_or_replicas_give_the_same_bytes(cluster, kind, num_actors):
    with raykg.Loader(SAMPLERS[kind], num_actors=num_actors) as loader:
        assert_same_steps(one_epoch(loader), expected(kind))
        assert len(loader.pool.actors) == len(loader.stats()["transports"]) == num_actors


def test_actors_hold_only_their_own_shards_and_never_import_torch(served):
    def look(actor):
        import sys

        return sorted(actor.host.partitions), "torch" in sys.modules

    for kind in SAMPLERS:
        with served(kind) as loader:
            next(iter(loader))
            shards, has_torch = zip(*ray.get([actor.__ray_call__.remote(look) for actor in loader.pool.actors]))
        assert list(itertools.chain(*shards)) == [0, 1, 2, 3]
        assert not any(has_torch)
