"""Threads, signals, forks, garbage collection and the system's limits give errors, and never hangs."""

import contextlib
import gc
import os
import pickle
import resource
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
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
)

TRIPLES = partitioned()
SAMPLER = rigid_sampler(TRIPLES)
PATIENCE = 60  # only keeps a failing test from hanging


class Calling(raykg.ShardedNegativeSampler):
    """Calls `hook` at each step."""

    corruption_scheme, flat_negative_format = "t", True

    def hook(self):
        pass

    def __call__(self, sample_idx):
        self.hook()
        return {"negative_entities": self.rng.integers(9, size=(2, 4, 4, 1, 3))}


def on_a_thread(work):
    """A future of its result. The thread cannot keep the tests from ending."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def consume(loader):
    while True:
        for _ in loader:
            pass


def open_rings():
    gc.collect()  # an error's traceback may hold a view of a ring
    return sum("memfd:raykg" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())


@contextlib.contextmanager
def paused(actor):
    process = process_of(actor)
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(Exception):
            process.resume()


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("is_connected", [False, True], ids=["connecting", "serving"])
@pytest.mark.parametrize("device", [None, "meta"])
def test_close_wakes_a_consumer_that_waits_for_a_paused_actor(shared_pool, is_connected, device):
    rings, loader = open_rings(), raykg.Loader(SAMPLER, pool=shared_pool, device=device, buffer_size=2)
    if is_connected:
        next(iter(loader))
    with paused(shared_pool.actors[0]):
        consumer = on_a_thread(lambda: consume(loader))
        time.sleep(0.2)
        loader.close()
        with pytest.raises(ValueError, match="closed"):
            consumer.result(PATIENCE)
    del consumer
    assert open_rings() <= rings


def test_closing_the_owner_wakes_the_consumers_of_its_views_and_its_pool(cluster):
    owner = raykg.Loader(SAMPLER, num_actors=1, actor_options={"resources": {"unicorn": 1}})
    others = [owner.for_rank(0, 2), raykg.Loader(SAMPLER, pool=owner.pool)]
    consumers = [on_a_thread(lambda loader=loader: consume(loader)) for loader in others]
    time.sleep(0.2)
    owner.close()
    for consumer in consumers:
        with pytest.raises(ValueError, match="pool is closed"):
            consumer.result(PATIENCE)


def test_a_close_at_any_moment_is_not_lost(either_way):
    rings = open_rings()
    for delay in np.random.default_rng(0).uniform(0, 0.02, 20):
        loader = raykg.Loader(SAMPLER, buffer_size=2, **either_way)
        consumer = on_a_thread(lambda loader=loader: consume(loader))
        time.sleep(delay)
        with ThreadPoolExecutor(2) as closers:
            list(closers.map(raykg.Loader.close, [loader] * 2))
        with pytest.raises(ValueError, match="closed"):
            consumer.result(PATIENCE)
        assert loader.stats()["ring_slots"] == 0
    del consumer
    assert open_rings() <= rings


class PreemptedError(Exception):
    pass


def throw(error):
    raise error


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("closes", [False, True])
def test_an_exit_in_a_handler_stays_an_exit_while_an_actor_is_awaited(shared_pool, error, closes):
    def handler():
        if closes:
            loader.close()
        raise error(3)

    with raykg.Loader(SAMPLER, pool=shared_pool, buffer_size=2) as loader, handling(handler) as send:
        next(iter(loader))
        with paused(shared_pool.actors[0]):
            threading.Timer(0.2, send).start()
            with pytest.raises(error, match="3"):
                consume(loader)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, PreemptedError])
@pytest.mark.parametrize("call", [0, 2, 5])
def test_what_a_handler_raises_inside_a_users_sampler_arrives_and_loses_no_step(either_way, error, call):
    negatives, calls, seen = Calling(), iter(range(999)), []
    sampler = rigid_sampler(TRIPLES, negatives)
    with raykg.Loader(sampler, **either_way) as loader, handling(lambda: throw(error(3))) as send:
        negatives.hook = lambda: next(calls) == call and (send(), time.sleep(PATIENCE))
        with pytest.raises(error, match="3"):
            seen.extend(loader)
        loader.load_state_dict(loader.state_dict())
        assert_same_steps([*seen, *loader], one_epoch(in_process(sampler)))


def test_closing_and_exiting_inside_a_step_is_an_exit():
    negatives = Calling()
    loader = in_process(rigid_sampler(TRIPLES, negatives))
    negatives.hook = lambda: (loader.close(), sys.exit(3))
    with pytest.raises(SystemExit, match="3"):
        list(loader)


def test_garbage_that_is_collected_on_rays_own_thread_stops_its_actors(shared_pool):
    loader = raykg.Loader(SAMPLER, num_actors=1)
    batches, collected = iter(loader), Future()
    next(batches)
    actor, garbage = process_of(loader.pool.actors[0]), [batches, loader]
    del loader, batches

    def collect(_):
        garbage.clear()
        gc.collect()
        collected.set_result(threading.current_thread())

    shared_pool.actors[0].__ray_call__.remote(lambda _: time.sleep(0.3)).future().add_done_callback(collect)
    assert collected.result(PATIENCE) is not threading.current_thread()
    assert eventually(lambda: is_gone(actor))
    assert ray.get(shared_pool.actors[0].__ray_call__.remote(lambda _: 7), timeout=PATIENCE) == 7


IN_A_CHILD = {
    "iterate": lambda loader: loader,
    "split": lambda loader: loader.for_rank(0, 1),
    "share the pool": lambda loader: raykg.Loader(SAMPLER, pool=loader.pool),
    "start actors": lambda loader: raykg.Loader(SAMPLER, num_actors=1),
    "get_dataloader": lambda loader: SAMPLER.get_dataloader(num_workers=1),
}


@pytest.mark.parametrize("use", IN_A_CHILD)
def test_a_forked_child_makes_its_own_batches_and_its_parent_is_unharmed(shared_pool, use):
    def child():
        with pytest.raises(RuntimeError, match=r"no data.*fork.*new loader"):
            list(pickle.loads(handle))
        own = IN_A_CHILD[use](loader)
        own.load_state_dict(loader.state_dict())
        steps = one_epoch(own)
        assert (own.stats()["transports"], own.pool.actors) == ({}, [])
        loader.close()
        loader.pool.close()
        gc.collect()
        return steps

    expected = one_epoch(in_process(SAMPLER))
    with raykg.Loader(SAMPLER, pool=shared_pool) as loader:
        batches, handle = iter(loader), pickle.dumps(loader)
        first = next(batches)
        assert_same_steps(in_forked_child(child), expected[1:])
        assert_same_steps([first, *batches], expected)
        assert loader.stats()["restarts"] == 0


def test_a_child_can_use_the_loader_that_another_thread_was_inside_at_the_fork():
    negatives, inside, may_leave = Calling(), threading.Event(), threading.Event()
    sampler = rigid_sampler(TRIPLES, negatives)
    loader, expected, parent = in_process(sampler), one_epoch(in_process(sampler)), os.getpid()
    negatives.hook = lambda: os.getpid() == parent and (inside.set(), may_leave.wait(PATIENCE))
    consumer = on_a_thread(lambda: one_epoch(loader))
    assert inside.wait(PATIENCE)
    assert_same_steps(in_forked_child(lambda: loader.set_epoch(0) or one_epoch(loader)), expected)
    may_leave.set()
    assert_same_steps(consumer.result(PATIENCE), expected)


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_ring_past_the_limit_on_file_size_names_the_cause_and_leaks_nothing(shared_pool):
    wide = raykg.RandomShardedNegativeSampler(4096, TRIPLES.sharding, 0, "t", False)
    with raykg.Loader(rigid_sampler(TRIPLES, wide), pool=shared_pool) as loader:
        rings = open_rings()
        with limited(resource.RLIMIT_FSIZE, 64 << 20), pytest.raises(OSError, match=r"ring of .*buffer_bytes.*ulimit"):
            next(iter(loader))
        assert open_rings() <= rings
        loader.load_state_dict(loader.state_dict())
        assert next(iter(loader)).position == (0, 0)


def test_a_ring_past_the_limit_on_address_space_names_the_cause():
    def child():
        with limited(resource.RLIMIT_AS, int(Path("/proc/self/statm").read_text().split()[0]) * 4096 + (64 << 20)):
            next(iter(loader))

    wide = raykg.RandomShardedNegativeSampler(8192, TRIPLES.sharding, 0, "t", False)
    loader = in_process(rigid_sampler(TRIPLES, wide))
    with pytest.raises(OSError, match=r"ring of .*buffer_bytes.*ulimit"):
        raise in_forked_child(child)
