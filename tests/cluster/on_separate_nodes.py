"""Actors on nodes that share no memory with the consumer. test_separate_nodes.py runs this file as the head node."""

import shutil
import threading
import time

import pytest

import raykg
from cluster.namespaces import SHM_BYTES, isolated_cluster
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
from helpers import rigid_sampler, uniform_negatives

# A silent node counts as dead after 5 s, where Ray's defaults take a minute.
HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 100,
    "health_check_timeout_ms": 1500,
    "health_check_failure_threshold": 3,
}


@pytest.fixture(scope="module")
def network():
    with isolated_cluster(HEALTH_CHECKS) as network:
        yield network


@pytest.fixture
def nodes(network):
    """Two live loader nodes, by id. One that an earlier test lost is replaced."""
    alive = [node for node in network.nodes if node.is_alive()]
    alive += [network.add_node(role="loader") for _ in range(2 - len(alive))]
    return {node.join(): node for node in alive}


@pytest.fixture(scope="module")
def pool(network):
    for node in [network.add_node(role="loader") for _ in range(2)]:
        node.join()
    with raykg.PartitionPool(TRIPLES, 2, {"label_selector": {"role": "loader"}}) as pool:
        yield pool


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


def test_the_actors_of_a_lost_node_move_to_another(pool, nodes):
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        seen, lost = take(batches, 10), places(pool)[0]
        nodes[lost].cut()  # from outside, the same as a loss of power
        seen += take(batches, 30)
        nodes[lost].heal()  # the worst case: its old actor comes back, with calls to answer
        seen += take(batches, 30)
        assert loader.stats()["restarts"] > 0
    assert_undisturbed(seen)
    assert lost not in places(pool)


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
