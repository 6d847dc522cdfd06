"""Actors on nodes that share no memory with the consumer. test_separate_nodes.py runs this file as the head node."""

import contextlib
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import raykg
from benchmarks.harness.namespaces import SHM_BYTES, isolated_cluster, network_bytes
from cluster.streams import (
    SAMPLER,
    SAMPLERS,
    SMALL_RING,
    TRIPLES,
    assert_undisturbed,
    endless,
    take,
    take_patiently,
    take_until_error,
)
from helpers import (
    OBJECT_STORE,
    assert_same_steps,
    eventually,
    is_gone,
    one_epoch,
    partitioned,
    random_triples,
    rigid_sampler,
    rings_mapped_by,
    shared_files,
    uniform_negatives,
)

# A silent node counts as dead after 5 s, where Ray's defaults take a minute.
HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 100,
    "health_check_timeout_ms": 1500,
    "health_check_failure_threshold": 3,
}
ON_LOADER_NODES = {"label_selector": {"role": "loader"}}
GRAPH = raykg.KGDataset(200, 5, {"train": random_triples()})


@pytest.fixture(scope="module")
def network():
    with isolated_cluster(HEALTH_CHECKS) as network:
        yield network


@pytest.fixture
def nodes(network):
    """Two live loader nodes, by id. One that an earlier test lost is replaced."""
    return network.loader_nodes(2)


@pytest.fixture(scope="module")
def pool(network):
    network.loader_nodes(2)
    with raykg.PartitionPool(TRIPLES, 2, ON_LOADER_NODES) as pool:
        yield pool


@pytest.fixture(scope="module")
def graph_pool(network):
    network.loader_nodes(2)
    with raykg.PartitionPool(GRAPH, 2, ON_LOADER_NODES) as pool:
        yield pool


def plain_loader(**options):
    return raykg.TripleLoader(GRAPH, batch_size=64, negatives=1024, **options)


def ring_writers():
    """The other processes of this node that have one of this process's rings open."""
    own, writers = rings_mapped_by(psutil.Process()), []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):  # it has just ended
            writers += [process] if own & rings_mapped_by(process) else []
    return writers


def places(pool):
    import ray

    replies = [actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for actor in pool.actors]
    return ray.get(replies)


def test_actors_spread_over_the_selected_nodes(pool, nodes):
    assert sorted(places(pool)) == sorted(nodes)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_batches_equal_those_made_in_process(pool, kind):
    with raykg.Loader(SAMPLERS[kind], pool=pool) as loader:
        assert_undisturbed(take(endless(loader), 2 * len(loader)), SAMPLERS[kind])
        assert loader.stats()["transports"] == {0: "object store", 1: "object store"}


def test_uniform_negatives_do_not_cross_the_network(pool, graph_pool):
    sampler = rigid_sampler(TRIPLES, uniform_negatives(TRIPLES, n_negative=1024))
    for make, far in [(partial(raykg.Loader, sampler), pool), (plain_loader, graph_pool)]:
        with make(pool=far, buffer_size=4, buffer_bytes=32 << 20) as loader:
            batches = endless(loader)
            seen, before = take(batches, 1), network_bytes()
            seen += take(batches, 60)
            carried, helpers = network_bytes() - before, ring_writers()
        assert_same_steps(seen, take(endless(make(num_actors=0)), len(seen)))
        assert carried < 0.1 * sum(step["negative"].size for step in seen)  # one that was sent would take a byte
        assert len(helpers) == 2
        assert eventually(lambda: all(map(is_gone, helpers)))  # noqa: B023


@pytest.mark.parametrize("options", [{}, {"layout": "global"}, {"rank": 1, "world_size": 2}])
def test_typed_negatives_and_their_masks_do_not_cross_the_network(nodes, options):
    triples = partitioned(type_offsets={"rare": 0, "common": 2})  # some shards lack the first
    negatives = raykg.TypeBasedShardedNegativeSampler(triples.types, 1024, triples.sharding, "ht", False, 1)
    make = partial(raykg.Loader, rigid_sampler(triples, negatives), **options)
    with make(num_actors=2, actor_options=ON_LOADER_NODES, buffer_size=4, buffer_bytes=32 << 20) as loader:
        batches = endless(loader)
        seen, before = take(batches, 1), network_bytes()
        seen += take(batches, 60)
        carried = network_bytes() - before
    assert_same_steps(seen, take(endless(make(num_actors=0)), len(seen)))
    assert "negative_mask" in seen[0]
    assert carried < 0.1 * sum(step["negative"].size for step in seen)  # their mask alone would take more


def test_far_actors_make_many_steps_in_a_call_and_a_seek_gets_the_right_ones(pool):
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        seen, state = take(batches, 7), loader.state_dict()
        seen += take(batches, 53)
        assert loader.stats()["calls"] < 2 * 60  # calling both far actors and a helper for each step would take 3 * 60
        loader.load_state_dict(state)
        assert_same_steps(take(endless(loader), 53), seen[7:])
    assert_undisturbed(seen)


def test_a_helper_that_is_killed(pool):
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        seen = take(batches, 10)
        ring_writers()[0].kill()
        seen += take(batches, 30)
        assert loader.stats()["restarts"] > 0
        assert len(ring_writers()) == 2
    assert_undisturbed(seen)


@pytest.mark.parametrize("obstacle", ["cannot reach the ring", "cannot start"])
def test_far_actors_do_everything_if_a_helper(obstacle, nodes, tmp_path):
    """Helpers get their far actors' `runtime_env`. The launcher refuses on this node, which alone has the bridge."""
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\nip link show type bridge | grep -q . && exit 1\nexec {sys.executable} "$@"\n')
    launcher.chmod(0o755)
    options = {"runtime_env": {"py_executable": str(launcher)}} if obstacle == "cannot start" else OBJECT_STORE
    with raykg.Loader(SAMPLER, num_actors=1, actor_options={**ON_LOADER_NODES, **options}) as loader:
        assert_undisturbed(take(loader, len(loader)))
        assert ring_writers() == []


def test_a_plain_loader_is_served_from_the_machine_of_each_rank(network, nodes):
    import ray

    @ray.remote(num_cpus=0, **ON_LOADER_NODES)
    def far_rank(loader):
        return one_epoch(loader), set(loader.stats()["transports"].values())

    with plain_loader(num_actors=2) as loader:
        assert places(loader.pool) == [network.head_id] * 2
        steps, transports = ray.get(far_rank.remote(loader.for_rank(1, 2)))
    assert transports == {"shared memory"}
    assert_same_steps(steps, one_epoch(plain_loader(num_actors=0, rank=1, world_size=2)))


def test_each_node_that_serves_a_store_builds_one_copy_and_the_drivers_has_none(nodes, monkeypatch):
    import ray

    @ray.remote(num_cpus=0, **ON_LOADER_NODES)
    def far_rank(loader):
        steps, copies = one_epoch(loader), held_on_this_node()
        loader.set_negatives(2)
        one_epoch(loader)
        return steps, copies, held_on_this_node()

    def held_on_this_node():
        """The head node sees the processes of the others too."""
        held = set()
        for pid in psutil.pids():
            with contextlib.suppress(OSError):  # it has just ended
                held |= shared_files(pid) if Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net") else set()
        return held

    store = raykg.open_store(Path(__file__).parents[1] / "store/version-1")
    settings = {"batch_size": 4, "negatives": 3, "filter": "all", "timeout": 60}
    expected = one_epoch(raykg.TripleLoader(store, num_actors=0, **settings))
    monkeypatch.setattr("raykg.plain.loaders.FEWEST_TO_SHARE", 0)
    monkeypatch.setattr("raykg.plain.loaders.uses_a_cluster", lambda: True)  # this process started the head
    with raykg.TripleLoader(store, num_actors=2, actor_options=ON_LOADER_NODES, **settings) as loader:
        assert_same_steps(one_epoch(loader), expected)
        assert not held_on_this_node()
    with raykg.TripleLoader(store, num_actors=2, **settings) as loader:
        steps, copies, after_new_negatives = ray.get(far_rank.remote(loader))
        assert not held_on_this_node()
    assert_same_steps(steps, expected)
    assert copies == after_new_negatives
    assert len(copies) == 2  # the triples and the index


def test_a_link_that_is_cut_and_soon_healed(pool, nodes):
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        seen, node = take(batches, 10), nodes[places(pool)[0]]
        node.cut()
        healing = threading.Timer(1, node.heal)
        healing.start()
        seen += take(batches, 30)
        healing.join()
    assert_undisturbed(seen)


def test_a_node_that_is_lost_in_the_middle_of_an_epoch(pool, graph_pool, nodes):
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as bess, plain_loader(pool=graph_pool, **SMALL_RING) as plain:
        assert min(len(bess), len(plain)) > 10 + SMALL_RING["buffer_size"]
        streams = {endless(bess): [], endless(plain): []}
        lost = places(pool)[0]
        assert lost in places(graph_pool)
        # From outside, a cut is the same as a loss of power. Then comes the worst case: the old actors come back, with
        # calls to answer.
        for event, n_steps in [(lambda: None, 10), (nodes[lost].cut, 30), (nodes[lost].heal, 30)]:
            event()
            for batches, seen in streams.items():
                seen += take(batches, n_steps)
        assert bess.stats()["restarts"] > 0
    seen_of_bess, seen_of_plain = streams.values()
    assert_undisturbed(seen_of_bess)
    assert_same_steps(seen_of_plain, take(endless(plain_loader(num_actors=0)), 70))
    assert lost not in places(pool) + places(graph_pool)


@pytest.fixture(scope="class")
def far_node(network):
    return next((node for node in network.nodes if node.is_alive()), None) or network.add_node()


@pytest.fixture(scope="class")
def split_pool(network, far_node):
    """Shards 0 and 1 are tied to this node, and 2 and 3 to the far one."""
    homes = [network.head_id, far_node.join()]

    def beside_trainer(shards):
        return {"label_selector": {"ray.io/node-id": homes[shards[0] // 2]}}

    with raykg.PartitionPool(TRIPLES, 2, beside_trainer) as pool:
        assert places(pool) == homes
        yield pool


class TestOneActorBesideTheTrainer:
    @pytest.mark.parametrize("kind", SAMPLERS)
    def test_both_transports_fill_one_slot(self, split_pool, kind):
        with raykg.Loader(SAMPLERS[kind], pool=split_pool) as loader:
            assert_undisturbed(take(loader, len(loader)), SAMPLERS[kind])
            assert loader.stats()["transports"] == {0: "shared memory", 1: "object store"}

    def test_a_rank_calls_only_the_actor_beside_it(self, split_pool):
        with raykg.Loader(SAMPLER, pool=split_pool, rank=0, world_size=2) as loader:
            next(iter(loader))
            assert loader.stats()["transports"] == {0: "shared memory"}

    def test_the_ring_may_be_larger_than_dev_shm(self, split_pool):
        sampler = rigid_sampler(TRIPLES, uniform_negatives(TRIPLES, n_negative=1024), shard_bs=256)
        with raykg.Loader(sampler, pool=split_pool, buffer_size=6) as loader:
            batches = endless(loader)
            held = [next(batches) for _ in range(5)]
        written_in_place = sum(batch.negative[:, :2].numpy().nbytes for batch in held)
        assert written_in_place > SHM_BYTES == shutil.disk_usage("/dev/shm").total
        assert_undisturbed(held, sampler)

    def test_an_actor_with_nowhere_to_go_gives_an_error_that_names_its_shards(self, split_pool, far_node):
        timeout, leeway = 2, 30
        with raykg.Loader(SAMPLER, pool=split_pool, timeout=timeout, **SMALL_RING) as loader:
            seen = take_patiently(loader, 5)
            far_node.lose_power()
            started = time.monotonic()
            with pytest.raises((TimeoutError, RuntimeError), match="shards 2, 3"):
                take_until_error(loader, seen)
            assert time.monotonic() - started < timeout + leeway
        assert_undisturbed(seen)
        # Once Ray knows that the node is gone, there is nothing to wait for.
        patient = raykg.Loader(SAMPLER, pool=split_pool, timeout=1e6)
        with patient, pytest.raises(RuntimeError, match="shards 2, 3 is tied to a place that is gone"):
            next(iter(patient))


def test_a_selector_that_no_node_meets_gives_an_error_with_the_labels_on_offer(network):
    loader = raykg.Loader(SAMPLER, num_actors=1, actor_options={"label_selector": {"role": "lodaer"}}, timeout=0.5)
    with loader, pytest.raises(TimeoutError, match=r"shards 0, 1, 2, 3.*lodaer.*on nodes with .*role="):
        next(iter(loader))
