"""`python -m benchmarks.soak`: long runs that check that nothing goes wrong or piles up. It exits with 1 if it does."""

from __future__ import annotations

import itertools
import os
import random
import statistics
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import psutil
import torch

import raykg
from benchmarks.harness.graphs import WN18RR, partition, skewed_graph
from benchmarks.harness.tables import Table, figure, millions
from benchmarks.harness.timing import endless
from benchmarks.harness.workloads import Workload
from raykg.local_ray import local_ray

_WORKLOAD = Workload(256, 2, 16, "ht", filtered=True)
_RING_BYTES = 24 << 20  # two steps a slot
_N_READINGS = 10


class Usage(NamedTuple):
    memory: int
    """Resident, without libraries and the object store."""
    descriptors: int
    threads: int
    rings: int

    @classmethod
    def of(cls, process: psutil.Process) -> Usage:
        memory, rings = process.memory_info(), Path(f"/proc/{process.pid}/maps").read_text().count("memfd:raykg")
        return cls(memory.rss - memory.shared, process.num_fds(), process.num_threads(), rings)

    def __str__(self) -> str:
        return ", ".join([millions(self.memory), *map(str, self[1:])])


# Far less than a leak of one descriptor, thread or slot for each loader would add.
_NOISE = Usage(memory=16 << 20, descriptors=4, threads=4, rings=0)


@click.group()
def main() -> None:
    """Two actors serve each run: one through shared memory, and one through the object store."""
    warnings.filterwarnings("ignore", "the trainer waited")  # this one does nothing else


@main.command()
@click.option("--count", type=click.IntRange(min=1), default=100)
@click.option("--seed", type=int, default=0)
def kills(count: int, seed: int) -> None:
    """Kills actors at random moments under two loaders, and compares every batch with one made in this process."""
    chance, graph = random.Random(seed), skewed_graph(WN18RR)
    triples, stalls, n_wrong, n_misplaced = partition(graph), [], 0, 0
    makers = partial(raykg.Loader, _WORKLOAD.sampler(triples)), _timed_loader(graph)
    with local_ray(), _pool(triples) as pool, ExitStack() as stack:
        loader, timed = (stack.enter_context(make(pool=pool, buffer_bytes=_RING_BYTES)) for make in makers)
        streams = [zip(endless(each), endless(make(num_actors=0))) for each, make in zip((loader, timed), makers)]
        pairs = itertools.chain.from_iterable(zip(*streams))

        def check(n_steps: int) -> None:
            nonlocal n_wrong, n_misplaced
            for found, wanted in itertools.islice(pairs, n_steps):
                n_misplaced += found.position != wanted.position
                n_wrong += list(found) != list(wanted) or not all(torch.equal(found[f], wanted[f]) for f in wanted)

        for _ in range(count):
            check(chance.randrange(1, 50))
            victim, before = chance.choice(_processes(pool)), loader.stats()
            threading.Timer(chance.uniform(0, 0.05), victim.kill).start()
            while loader.stats()["restarts"] == before["restarts"]:
                check(1)
            stalls.append(loader.stats()["wait_seconds"] - before["wait_seconds"])
        check(2 * len(loader))
        steps = loader.stats()["steps"] + timed.stats()["steps"]
    counts = {"Kills": count, "Steps": steps, "Wrong": n_wrong, "Lost or repeated": n_misplaced}
    seconds = {"Median stall, s": figure(statistics.median(stalls)), "Longest, s": figure(max(stalls))}
    click.echo(Table("Killed actors", [{**{name: f"{n:,}" for name, n in counts.items()}, **seconds}]))
    sys.exit(bool(n_wrong or n_misplaced))


@main.command()
@click.option("--count", type=click.IntRange(min=_N_READINGS), default=200)
@click.option("--minutes", type=click.FloatRange(min=0), default=10.0)
def loaders(count: int, minutes: float) -> None:
    """Opens and closes loaders on one pool, and watches the driver and the actors."""
    triples, readings = partition(skewed_graph(WN18RR)), {}
    with local_ray(), _pool(triples) as pool:
        near, far = _processes(pool)
        processes = {"Driver": psutil.Process(), "Actor, shared memory": near, "Actor, object store": far}
        started = time.monotonic()
        for number in range(1, count + 1):
            sampler = _WORKLOAD.sampler(triples) if number % 2 else _padded_sampler(triples, seed=number)
            with raykg.Loader(sampler, pool=pool, buffer_bytes=_RING_BYTES) as loader:
                deque(itertools.islice(endless(loader), 50), maxlen=0)
            time.sleep(max(started + 60 * minutes * number / count - time.monotonic(), 0))
            if number % (count // _N_READINGS) == 0:
                _processes(pool)  # a call to each actor, which it answers once it has dealt with the closed loader
                readings[number] = {name: Usage.of(process) for name, process in processes.items()}
    rows = [{"Loaders": str(n), **{name: str(usage) for name, usage in row.items()}} for n, row in readings.items()]
    click.echo(Table("MB, descriptors, threads and rings", rows))
    first, *_, last = readings.values()
    growth = [
        f"{name}: {what} grew from {before:,} to {after:,}"
        for name in processes
        for what, before, after, noise in zip(Usage._fields, first[name], last[name], _NOISE)
        if after > before + noise
    ]
    click.echo("\n".join(["", *(growth or [f"No growth beyond {_NOISE}."])]))
    sys.exit(bool(growth))


def _timed_loader(graph: raykg.KGDataset) -> Callable[..., raykg.TripleLoader]:
    """Makes loaders of the graph with a time, that have grouped negatives, a filter and neighbourhoods of the past."""
    days = {"train": np.arange(graph.splits["train"]) % 100}
    timed = raykg.KGDataset(graph.n_entity, graph.n_relation_type, {"train": graph.triples["train"]}, time=days)
    options = {"negatives": raykg.negatives.Uniform(8, group=16), "filter": "train", "neighbors": [3, 2]}
    return partial(raykg.TripleLoader, timed, batch_size=256, by_time=True, **options)


def _padded_sampler(triples: raykg.PartitionedTripleSet, seed: int) -> raykg.PaddedBatchSampler:
    return raykg.PaddedBatchSampler(raykg.AnswerLists(triples, "tail"), 64, 2, seed=seed)


def _pool(triples: raykg.PartitionedTripleSet) -> raykg.PartitionPool:
    def options(shards: tuple[int, ...]) -> dict[str, Any]:
        return {} if 0 in shards else {"runtime_env": {"env_vars": {"RAYKG_SHARED_MEMORY": "0"}}}

    return raykg.PartitionPool(triples, 2, options)


def _processes(pool: raykg.PartitionPool) -> list[psutil.Process]:
    import ray

    replies = [actor.__ray_call__.remote(lambda _: os.getpid()) for actor in pool.actors]
    return list(map(psutil.Process, ray.get(replies)))


if __name__ == "__main__":
    main()
