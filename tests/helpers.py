"""Graphs, samplers and comparisons that many tests share."""

import contextlib
import os
import re
import time
from pathlib import Path

import numpy as np
import psutil

import raykg

OBJECT_STORE = {"runtime_env": {"env_vars": {"RAYKG_SHARED_MEMORY": "0"}}}


def random_triples(n_triple=3000, n_entity=200, n_relation=5, seed=0):
    return np.random.default_rng(seed).integers([n_entity, n_relation, n_entity], size=(n_triple, 3))


def partitioned(triples=None, n_shard=4, mode="ht_shardpair", n_entity=200, n_relation=5, type_offsets=None):
    triples = random_triples(n_entity=n_entity, n_relation=n_relation) if triples is None else triples
    dataset = raykg.KGDataset(n_entity, n_relation, {"train": triples}, type_offsets=type_offsets)
    sharding = raykg.Sharding.create(n_entity, n_shard, seed=5, type_offsets=type_offsets)
    return raykg.PartitionedTripleSet.create_from_dataset(dataset, "train", sharding, mode)


def uniform_negatives(triples, n_negative=4, scheme="t", flat=False, seed=1):
    return raykg.RandomShardedNegativeSampler(n_negative, triples.sharding, seed, scheme, False, flat)


def rigid_sampler(triples, negatives=None, shard_bs=16, batches_per_step=2, seed=2, **options):
    negatives = negatives or uniform_negatives(triples)
    return raykg.RigidShardedBatchSampler(triples, negatives, shard_bs, batches_per_step, seed, **options)


def in_process(sampler, **options):
    return raykg.Loader(sampler, num_actors=0, **options)


def copied(batch):
    return {name: np.array(tensor.numpy()) for name, tensor in batch.items()}


def one_epoch(loader):
    return [copied(batch) for batch in loader]


def rank_slices(steps, rank, world_size):
    return [{name: np.split(array, world_size, axis=1)[rank] for name, array in step.items()} for step in steps]


def assert_same_steps(actual, expected):
    assert len(actual) == len(expected) > 0
    for number, (found, wanted) in enumerate(zip(actual, expected)):
        assert list(found) == list(wanted)
        for name in wanted:
            np.testing.assert_array_equal(np.asarray(found[name]), wanted[name], f"step {number}, {name}", strict=True)


def eventually(condition, seconds=30):
    """Whether `condition()` comes true. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def process_of(actor):
    import ray

    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(actor):
    """As `kill -9` does. Ray then restarts the actor."""
    process = process_of(actor)
    process.kill()
    assert eventually(lambda: is_gone(process))


def shared_files(pid="self"):
    """The inodes of the shared values that a process has mapped. One that has ended has none."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return set(re.findall(r"(\d+) +/memfd:raykg\.shared", Path(f"/proc/{pid}/maps").read_text()))
    return set()


def rings_mapped_by(process):
    return set(re.findall(r"memfd:raykg-\w+", Path(f"/proc/{process.pid}/maps").read_text()))
