"""What every loader promises, over every kind of source, on real actors and through both transports."""

import gc
import itertools
import json
import pickle
from functools import lru_cache, partial
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
import torch

import raykg
from helpers import (
    OBJECT_STORE,
    assert_same_steps,
    copied,
    eventually,
    kill,
    one_epoch,
    partitioned,
    process_of,
    rank_slices,
    rigid_sampler,
    rings_mapped_by,
    uniform_negatives,
)
from raykg.negatives import Custom, FromTable, InBatch, SameRelation, SameType, Uniform, Weighted
from samples import random_table, triple_text
from whole_graphs import skewed_graph

TRIPLES = partitioned()
TABLE = raykg.TableSamples(random_table(), 4)
GRAPH = skewed_graph(n_entity=200)  # as many as TRIPLES has, so that the same actors serve both
SAMPLERS = {
    "rigid": rigid_sampler(TRIPLES, raykg.FilteredNegativeSampler(uniform_negatives(TRIPLES, scheme="ht"))),
    "random": raykg.RandomShardedBatchSampler(TRIPLES, uniform_negatives(TRIPLES, flat=True), 16, 2, seed=0),
    "answers": raykg.PaddedBatchSampler(raykg.AnswerLists(TRIPLES, "head"), 5, 2, seed=0, read_ahead=3),
    "text": raykg.PaddedBatchSampler(
        triple_text(TRIPLES, mask_probability=0.2, corruption_probability=0.3), 16, 2, seed=0, max_length=14
    ),
    "table": raykg.PaddedBatchSampler(TABLE, 5, 2, seed=0, read_ahead=4, buckets=[4, 8, 16, 64]),
}
PLAIN = {"batch_size": 70, "match": ["time"], "inverse": True, "seed": 4}
NEGATIVES = [3, Weighted(2), SameType(2), SameRelation(2), FromTable(2, np.eye(200, dtype=int))]
EVERYTHING = {
    **PLAIN,
    "negatives": [*NEGATIVES, Uniform(4, shared=True), InBatch()],
    "corrupt": "bernoulli",
    "filter": "all",
    "subsampling_weights": True,
    "neighbors": [3, 2],
}
POOLS = {"shared memory": {"num_actors": 2}, "object store": {"num_actors": 3, "actor_options": OBJECT_STORE}}

STAGES = [
    raykg.Lookup("score", np.linspace(0, 1, 200), by="negative"),
    raykg.Map(
        lambda batch, rng: {"noise": batch["head"] + rng.random(len(batch["head"]))},
        reads=["head"],
        fields={"noise": raykg.Field(("row",), "float32")},
    ),
]


@pytest.fixture(scope="module")
def store(cluster, tmp_path_factory):
    return raykg.prepare(GRAPH, tmp_path_factory.mktemp("guarantees") / "store", 3)


def shared_on_the_node(store, **options):
    with mock.patch("raykg.plain.loaders.FEWEST_TO_SHARE", 0):
        return raykg.TripleLoader(store, **EVERYTHING, **options)


LOADERS = {
    **{kind: partial(raykg.Loader, sampler) for kind, sampler in SAMPLERS.items()},
    "triples": partial(raykg.TripleLoader, GRAPH, **EVERYTHING),
    "queries": partial(raykg.QueryLoader, GRAPH, known="all", **PLAIN),
    "stages": partial(raykg.TripleLoader, GRAPH, batch_size=35, negatives=2, stages=STAGES),
}
# Each takes a store of GRAPH, and must give the batches and the states of the loader that it names.
FROM_A_STORE = {
    "stored triples": (shared_on_the_node, "triples"),
    "stored queries": (partial(raykg.QueryLoader, known="all", **PLAIN), "queries"),
}
KINDS = [*LOADERS, *FROM_A_STORE]

every_source = pytest.mark.parametrize("kind", KINDS)
every_source_in_memory = pytest.mark.parametrize("kind", LOADERS)


def in_process(kind):
    return LOADERS[FROM_A_STORE[kind][1] if kind in FROM_A_STORE else kind](num_actors=0)


@lru_cache(maxsize=None)
def expected(kind, epoch=0):
    loader = in_process(kind)
    loader.set_epoch(epoch)
    return one_epoch(loader)


def share(kind, rank, world_size, epoch=0, first=0):
    """A rank's own shards of each step; or for plain batches its turns, of which the last may start the epoch again."""
    steps = expected(kind, epoch)
    if kind in SAMPLERS:
        return rank_slices(steps[first:], rank, world_size)
    return [steps[(step + rank) % len(steps)] for step in range(first, len(steps), world_size)]


@pytest.fixture(scope="module", params=POOLS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def served(cluster, store, transport):
    """Makes a loader on actors that all the tests share."""

    def make(kind, **options):
        loader = partial(FROM_A_STORE[kind][0], store) if kind in FROM_A_STORE else LOADERS[kind]
        return loader(pool=table if kind == "table" else graph, **options)

    with raykg.PartitionPool(TRIPLES, **POOLS[transport]) as graph, raykg.PartitionPool(
        TABLE, **POOLS[transport]
    ) as table:
        yield make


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
                assert_same_steps(one_epoch(view), share(kind, rank, world_size))


@every_source
def test_resuming_on_other_actors_and_ranks(served, kind):
    first = in_process(kind)
    first.set_epoch(1)
    list(itertools.islice(first, 7))
    with served(kind, rank=1, world_size=2) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert_same_steps(one_epoch(second), share(kind, 1, 2, epoch=1, first=7))


@every_source_in_memory
def test_resuming_at_every_step(kind):
    loader, resumed, steps = in_process(kind), in_process(kind), expected(kind) + expected(kind, 1)
    for number, _ in enumerate(loader, 1):
        resumed.load_state_dict(loader.state_dict())
        assert_same_steps([next(iter(resumed))], [steps[number]])


@every_source_in_memory
def test_only_the_chosen_fields_are_made(served, kind):
    for name in expected(kind)[0]:
        with served(kind, fields=[name]) as loader:
            assert_same_steps(list(itertools.islice(loader, 2)), [{name: step[name]} for step in expected(kind)[:2]])


@every_source_in_memory
def test_held_batches_outlive_a_small_ring_and_the_loader(served, kind):
    with served(kind, buffer_size=4, buffer_bytes=150_000) as loader:
        views = [{name: tensor[1:].numpy() for name, tensor in batch.items()} for batch in loader]
        held = list(loader)
    assert_same_steps(views, [{name: array[1:] for name, array in step.items()} for step in expected(kind)])
    assert_same_steps(held, expected(kind, 1))


@every_source_in_memory
def test_writing_into_a_batch_harms_no_other(served, kind):
    with served(kind, buffer_size=2, buffer_bytes=150_000) as loader:
        for epoch in range(2):
            seen = []
            for batch in loader:
                seen.append(copied(batch))
                for tensor in batch.values():
                    tensor.copy_(torch.ones_like(tensor))
            assert_same_steps(seen, expected(kind, epoch))


@pytest.mark.parametrize("kinds", [[kind for kind in KINDS if kind != "table"], ["table"]], ids=["graph", "table"])
def test_loaders_share_a_pool_and_a_killed_actor_changes_nothing(served, kinds):
    sizes = itertools.cycle([1, 2, 3])
    loaders = [served(kind, buffer_size=size, buffer_bytes=150_000) for kind, size in zip(kinds, sizes)]
    running = list(map(iter, loaders))
    seen = [[next(batches)] for batches in running]
    kill(loaders[0].pool.actors[-1])
    for kind, loader, batches, steps in zip(kinds, loaders, running, seen):
        assert_same_steps([*steps, *batches], expected(kind))
        if kind not in SAMPLERS:  # The actors take turns, so the killed one's may come only in the next epoch.
            assert_same_steps(one_epoch(loader), expected(kind, 1))
        assert loader.stats()["restarts"] > 0, kind


def test_handles_are_small_and_work_in_other_processes(served):
    @ray.remote(num_cpus=0)
    def consume(loaders):
        steps = [one_epoch(loader.for_rank(1, 2)) for loader in loaders]
        for loader in loaders:
            loader.close()
        return steps

    loaders = [served(kind) for kind in KINDS]
    for kind, loader, steps in zip(KINDS, loaders, ray.get(consume.remote(loaders))):
        assert_same_steps(steps, share(kind, 1, 2))
        assert_same_steps(one_epoch(loader), expected(kind))
        assert len(ray.cloudpickle.dumps(loader)) < 12_000 < TRIPLES.triples.nbytes


@every_source_in_memory
def test_a_loader_without_actors_pickles_with_its_data_and_position(kind):
    loader = in_process(kind)
    one_epoch(loader)
    assert_same_steps(one_epoch(pickle.loads(pickle.dumps(loader))), expected(kind, 1))


@every_source_in_memory
def test_a_state_of_any_other_loader_is_refused(kind):
    for other in LOADERS.keys() - {kind}:
        with pytest.raises(ValueError, match="other data or settings"):
            in_process(kind).load_state_dict(in_process(other).state_dict())


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ({"negatives": Custom(1, lambda *_: [[999]] * 60)}, ValueError, "holds 999"),
        (
            {"stages": [raykg.Map(lambda *_: 1 / 0, reads=["head"], fields={"x": raykg.Field(("row",), "int8")})]},
            ZeroDivisionError,
            "<lambda>",
        ),
    ],
    ids=["negatives", "stage"],
)
def test_an_error_in_a_users_code_reaches_the_trainer_each_time(served, code, error, message):
    with raykg.TripleLoader(GRAPH, batch_size=60, pool=served("rigid").pool, **code) as loader:
        for _ in range(2):
            with pytest.raises(error, match=message):
                next(iter(loader))


def test_a_closed_loader_leaves_no_ring_anywhere_and_serves_no_more(served):
    gc.collect()
    loaders = [served(kind) for kind in KINDS]
    actors = {actor for loader in loaders for actor in loader.pool.actors}
    processes = [psutil.Process(), *map(process_of, actors)]
    before = set().union(*map(rings_mapped_by, processes))
    for loader in loaders:
        running = iter(loader)
        next(running)
        assert rings_mapped_by(processes[0]) - before
        loader.close()
        for batches in running, iter(loader):
            with pytest.raises(ValueError, match="closed"):
                next(batches)
    assert eventually(lambda: gc.collect() >= 0 and all(rings_mapped_by(each) <= before for each in processes))


@pytest.mark.parametrize(("kind", "num_actors"), [("rigid", 5), ("answers", 1)])
def test_one_actor_or_replicas_give_the_same_bytes(cluster, kind, num_actors):
    with LOADERS[kind](num_actors=num_actors) as loader:
        assert_same_steps(one_epoch(loader), expected(kind))
        assert len(loader.pool.actors) == len(loader.stats()["transports"]) == num_actors


def test_actors_hold_only_their_own_shards_and_never_import_torch(served):
    def look(actor):
        import sys

        return sorted(actor.host.partitions), "torch" in sys.modules

    for kind in KINDS:
        with served(kind) as loader:
            next(iter(loader))
            shards, has_torch = zip(*ray.get([actor.__ray_call__.remote(look) for actor in loader.pool.actors]))
        assert list(itertools.chain(*shards)) == [0, 1, 2, 3]
        assert not any(has_torch)
