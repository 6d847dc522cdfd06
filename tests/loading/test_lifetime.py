"""Errors instead of hangs, and who stops what."""

import copy
import gc
import multiprocessing
import os
import platform
import resource
import threading

import numpy as np
import psutil
import pytest
import ray

import raykg
from forking import in_forked_child
from helpers import (
    assert_same_steps,
    eventually,
    in_process,
    is_gone,
    one_epoch,
    partitioned,
    process_of,
    rigid_sampler,
    rings_mapped_by,
)
from raykg_actors.actor import Consumer
from raykg_actors.hosts import Assignment, Rank
from raykg_actors.ring import SlotLayout

pytestmark = pytest.mark.usefixtures("cluster")

TRIPLES = partitioned()
SAMPLER = rigid_sampler(TRIPLES)


@pytest.fixture
def pool(shared_pool):
    return shared_pool


def test_an_actors_exception_arrives_with_its_traceback_and_the_loader_lives_on(pool):
    def break_once(actor):
        def faulty_kernel(*arguments):
            del vars(worker)["fill"]
            raise ZeroDivisionError("in the actor")

        (worker,) = (session.workers[0] for session in actor._sessions.values())
        vars(worker)["fill"] = faulty_kernel

    with raykg.Loader(SAMPLER, pool=pool, buffer_size=1) as loader:
        batches = iter(loader)
        next(batches)
        ray.get(pool.actors[0].__ray_call__.remote(break_once))
        with pytest.raises(ZeroDivisionError, match=r"(?s)faulty_kernel.*in the actor"):
            next(batches)
        loader.load_state_dict(loader.state_dict())
        assert_same_steps(one_epoch(loader), one_epoch(in_process(SAMPLER))[1:])


def test_actors_that_cannot_start_give_an_error_naming_what_is_missing():
    loader = raykg.Loader(SAMPLER, num_actors=2, actor_options={"resources": {"unicorn": 1}}, timeout=0.5)
    with loader, pytest.raises(TimeoutError, match=r"shards 0, 1.*unicorn"):
        next(iter(loader))


def test_an_actor_that_cannot_come_back_gives_an_error_naming_its_shards():
    with raykg.Loader(SAMPLER, num_actors=1, timeout=2) as loader:
        ray.kill(loader.pool.actors[0])
        with pytest.raises((RuntimeError, TimeoutError), match="shards 0, 1, 2, 3"):
            one_epoch(loader)


def test_closing_a_loader_frees_its_ring_everywhere_and_spares_the_pool(pool):
    gc.collect()
    me, actor = psutil.Process(), process_of(pool.actors[0])
    before = rings_mapped_by(me), threading.active_count(), len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        with raykg.Loader(SAMPLER, pool=pool) as loader:
            next(iter(loader))
            assert rings_mapped_by(me) - before[0] <= rings_mapped_by(actor) != set()
    loader.close()
    assert rings_mapped_by(me) <= before[0]
    assert threading.active_count() <= before[1]
    assert len(os.listdir("/proc/self/fd")) <= before[2] + 3
    assert eventually(lambda: not rings_mapped_by(actor))
    with pytest.raises(ValueError, match="closed"):
        next(iter(loader))


def test_an_iterator_that_was_left_halfway_does_not_keep_the_ring(pool):
    gc.collect()
    before = rings_mapped_by(psutil.Process())
    with raykg.Loader(SAMPLER, pool=pool) as loader:
        batches = iter(loader)
        next(batches)
    assert rings_mapped_by(psutil.Process()) <= before


def test_only_the_owner_stops_the_actors_and_a_view_keeps_it_alive():
    loader = raykg.Loader(SAMPLER, num_actors=1)
    actor, view = process_of(loader.pool.actors[0]), loader.for_rank(0, 2)
    copy.copy(loader).close()
    loader.for_rank(1, 2).close()
    del loader
    gc.collect()
    assert len(one_epoch(view)) == len(view)
    assert view.stats()["restarts"] == 0
    del view
    assert eventually(lambda: is_gone(actor))
    assert ray.is_initialized()


def test_a_closed_pool_is_an_error_for_its_loaders():
    with raykg.PartitionPool(TRIPLES, 1) as pool:
        actor, loader = process_of(pool.actors[0]), raykg.Loader(SAMPLER, pool=pool)
    assert eventually(lambda: is_gone(actor))
    with pytest.raises(ValueError, match="pool is closed"):
        next(iter(loader))


@pytest.mark.parametrize("has_actors", [False, True])
def test_closing_in_the_middle_of_a_step_gives_an_error_and_no_batch(pool, has_actors):
    loader = raykg.Loader(SAMPLER, buffer_size=1, **({"pool": pool} if has_actors else {"num_actors": 0}))
    batches = iter(loader)
    next(batches)
    channel = loader._stream._connection.channel
    collect = channel.collect

    def interrupted(*arguments):  # as a signal handler would
        collect(*arguments)
        loader.close()

    channel.collect = interrupted
    with pytest.raises(ValueError, match="closed while it waited"):
        next(batches)
    assert loader.state_dict()["step"] == 1


def test_a_forked_child_finishes_the_epoch_and_harms_nothing(pool):
    with raykg.Loader(SAMPLER, pool=pool) as loader:
        batches = iter(loader)
        first = next(batches)
        assert_same_steps(in_forked_child(lambda: one_epoch(batches)), one_epoch(in_process(SAMPLER))[1:])
        assert_same_steps([first, *batches], one_epoch(in_process(SAMPLER)))


@pytest.mark.parametrize("buffer_size", [2, 16])
def test_a_forked_childs_batch_outlives_the_parents(pool, buffer_size):
    context, expected = multiprocessing.get_context("fork"), one_epoch(in_process(SAMPLER))
    is_over = context.Event()

    def look_later():
        is_over.wait(60)
        assert_same_steps([batch], expected[:1])

    with raykg.Loader(SAMPLER, pool=pool, buffer_size=buffer_size) as loader:
        batches = iter(loader)
        batch, child = next(batches), context.Process(target=look_later)
        child.start()
        batch = None
        assert_same_steps(one_epoch(batches), expected[1:])
        one_epoch(loader)
    del loader, batches
    gc.collect()
    is_over.set()
    child.join(60)
    assert child.exitcode == 0


needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries lack the setting")


@needs_glibc
def test_an_actor_reuses_the_pages_of_its_temporary_arrays(pool):
    def faults_in_a_second_round(actor):
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            temporaries = [np.ones(1 << 20, np.uint8) for _ in range(96)]
            del temporaries
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    n_pages = (96 << 20) // resource.getpagesize()
    assert ray.get(pool.actors[0].__ray_call__.remote(faults_in_a_second_round)) < n_pages / 10


@needs_glibc
def test_an_actor_returns_the_memory_that_it_used_to_make_a_worker(cluster):
    class Wasteful:
        def open(self, partition):
            self.n_arrays = len([np.ones(2 << 20, np.uint8) for _ in range(48)])
            return self

    def growth(actor):
        before, assignment = psutil.Process().memory_info().rss, Assignment("key", {0: ray.put(Wasteful())}, {})
        actor.connect(Consumer("session", Rank(), SlotLayout({}, 1), None), assignment, (0,))
        return psutil.Process().memory_info().rss - before

    with raykg.Loader(SAMPLER, num_actors=1) as loader:
        assert ray.get(loader.pool.actors[0].__ray_call__.remote(growth)) < 24 << 20
