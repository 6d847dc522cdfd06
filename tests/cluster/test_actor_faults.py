"""Actors that are killed or paused on the consumer's own machine, where they write straight into its ring."""

import itertools
import os
import random
import signal
import threading

import psutil
import pytest
import ray

import raykg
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
from helpers import eventually, is_gone, process_of


@pytest.fixture(scope="module")
def pool(cluster):
    with raykg.PartitionPool(TRIPLES, 2) as pool:
        yield pool


def strike_while_writing(actor, signal_number, after_slots=0):
    """Makes the actor signal itself with a slot half written. If it lives on, it then writes its whole share."""

    def arm(state):
        *_, session = state._sessions.values()
        worker, slots = session.workers[-1], itertools.count()

        def fill(out, run, rank):
            if next(slots) == after_slots:
                del vars(worker)["fill"]
                out.arrays["head"][:, worker.shard] = -1
                os.kill(os.getpid(), signal_number)
            type(worker).fill(worker, out, run, rank)

        vars(worker)["fill"] = fill

    ray.get(actor.__ray_call__.remote(arm))


def continue_later(process, seconds):
    assert eventually(lambda: process.status() == psutil.STATUS_STOPPED, 120)
    threading.Timer(seconds, process.resume).start()


@pytest.mark.parametrize(("kind", "seed"), [("triples", 0), ("padded", 2)])
def test_a_kill_at_a_random_moment(pool, kind, seed):
    chance = random.Random(seed)
    with raykg.Loader(SAMPLERS[kind], pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        seen = take(batches, chance.randrange(1, 40))
        victim = process_of(chance.choice(pool.actors))
        threading.Timer(chance.uniform(0, 0.02), victim.kill).start()
        while not loader.stats()["restarts"]:
            seen += take(batches, 1)
        seen += take(batches, len(loader))
    assert is_gone(victim)
    assert_undisturbed(seen, SAMPLERS[kind])


@pytest.mark.parametrize("seed", range(2))
def test_a_kill_in_the_middle_of_a_slot(pool, seed):
    chance = random.Random(seed)
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        held = [next(batches)]  # still in the ring, where the dying actor must not touch it
        strike_while_writing(chance.choice(pool.actors), signal.SIGKILL, chance.randrange(30))
        seen = take(batches, 60)
        assert loader.stats()["restarts"] > 0
    assert_undisturbed(held + seen)


def test_a_pause_shorter_than_the_timeout_only_delays(pool):
    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        batches = endless(loader)
        seen, process = take(batches, 5), process_of(pool.actors[0])
        strike_while_writing(pool.actors[0], signal.SIGSTOP)
        waking = threading.Thread(target=continue_later, args=(process, 0.5))
        waking.start()
        seen += take(batches, 30)
        waking.join()
        assert loader.stats()["restarts"] == 0
    assert_undisturbed(seen)


def test_a_pause_longer_than_the_timeout_is_an_error_and_the_late_write_harms_nothing(pool):
    with raykg.Loader(SAMPLER, pool=pool, timeout=2, **SMALL_RING) as loader:
        seen, process = take_patiently(loader, 5), process_of(pool.actors[0])
        strike_while_writing(pool.actors[0], signal.SIGSTOP)
        with pytest.raises(TimeoutError, match="shards 0, 1"):
            take_until_error(loader, seen)
        continue_later(process, 0)
        seen += take_patiently(loader, 30)
    assert_undisturbed(seen)


def test_ctrl_c_ends_a_wait_for_a_paused_actor_and_loses_nothing(pool):
    def wait_until_interrupted():
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        take_until_error(loader, seen)

    with raykg.Loader(SAMPLER, pool=pool, **SMALL_RING) as loader:
        seen, process = take(loader, 5), process_of(pool.actors[0])
        process.suspend()
        with pytest.raises(KeyboardInterrupt):
            wait_until_interrupted()
        process.resume()
        seen += take_patiently(loader, 30)
    assert_undisturbed(seen)
