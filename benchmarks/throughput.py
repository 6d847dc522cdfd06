"""Triples a second on five workloads, beside NumPy, the limits of memory and Ray Data; and what serving them takes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import NamedTuple

import raykg
from benchmarks.harness.graphs import N_SHARD, WIKIKG2, partition, skewed_graph
from benchmarks.harness.machine import own_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, figure, millions, speedup
from benchmarks.harness.timing import (
    Batch,
    endless,
    mean_per_step,
    numpy_step_rate,
    pace_of,
    seconds_for,
    step_rate,
    touched,
    triple_rate,
    typical,
)
from benchmarks.harness.workloads import WORKLOADS, Workload
from benchmarks.peers.limits import fill_bandwidth, gather_rate
from benchmarks.peers.numpy_sampler import NumpySampler
from benchmarks.peers.ray_data import ray_data_epochs

TARGETS = {"shared": 1.3, "rigid": 2, "wide": 4.5, "typed": 5.5, "small": 3}
_WITHOUT_SHARED_MEMORY = {"runtime_env": {"env_vars": {"RAYKG_SHARED_MEMORY": "0"}}}


class Peers(NamedTuple):
    numpy: Mapping[str, float]
    fill_bandwidth: float
    gather_rate: float


class Served(NamedTuple):
    """One workload, on actors of its own."""

    rate: float
    real_share: float
    bytes_per_row: float
    costs: dict[str, str]


def run(scale: Scale) -> Iterator[Table]:
    triples = partition(skewed_graph(WIKIKG2.at(scale)))
    numpy = {
        name: workload.rows_per_step(N_SHARD) * numpy_step_rate(NumpySampler(triples, workload).step, "negative", scale)
        for name, workload in WORKLOADS.items()
    }
    return _tables(triples, Peers(numpy, fill_bandwidth(scale), gather_rate(triples.triples, scale)), scale)


def _tables(triples: raykg.PartitionedTripleSet, peers: Peers, scale: Scale) -> Iterator[Table]:
    served = {name: _serve(triples, workload, scale) for name, workload in WORKLOADS.items()}
    with raykg.PartitionPool(triples, actor_options=_WITHOUT_SHARED_MEMORY) as pool:
        rows = [
            {
                "Workload": name,
                "NumPy": millions(peers.numpy[name]),
                "raykg": millions(ours.rate),
                **speedup(ours.rate / peers.numpy[name], TARGETS[name]),
                "Padding, not counted": f"{1 - ours.real_share:.1%}",
                "Through the object store": millions(_rate_on(pool, WORKLOADS[name].sampler(triples), scale)),
            }
            for name, ours in served.items()
        ]
    yield Table(f"Millions of triples a second, from {len(triples):,} triples on {N_SHARD} shards", rows)
    yield Table(
        f"Millions of rows a second, padding included, where memory fills at {figure(peers.fill_bandwidth / 1e9)} GB/s",
        [{"Workload": name, **_against_limits(ours, peers)} for name, ours in served.items()],
    )
    yield Table("Start-up, memory and actor calls", [{"Workload": name, **ours.costs} for name, ours in served.items()])
    yield _positives_alone(triples, scale)


def _serve(triples: raykg.PartitionedTripleSet, workload: Workload, scale: Scale) -> Served:
    import ray

    started = perf_counter()
    with raykg.Loader(workload.sampler(triples)) as loader, ExitStack() as views:
        next(iter(loader))
        first_batch = perf_counter() - started
        rate, rows = triple_rate(loader, scale), workload.rows_per_step(N_SHARD)
        actor_bytes = ray.get([actor.__ray_call__.remote(own_bytes) for actor in loader.pool.actors])
        ranks = [views.enter_context(loader.for_rank(rank, N_SHARD)) for rank in range(N_SHARD)]
        costs = {
            "First batch, s": figure(first_batch),
            "Actors": str(len(actor_bytes)),
            "Largest actor, MB": millions(max(actor_bytes)),
            "Ring, MB": millions(loader.stats()["ring_bytes"]),
            "Calls a step": figure(_calls_per_step([loader], scale)),
            f"Calls a step, {N_SHARD} ranks": figure(_calls_per_step(ranks, scale)),
        }
        return Served(rate, mean_per_step(loader, "triples") / rows, mean_per_step(loader, "bytes") / rows, costs)


def _rate_on(pool: raykg.PartitionPool, sampler: raykg.ShardedBatchSampler, scale: Scale) -> float:
    with raykg.Loader(sampler, pool=pool) as loader:
        return triple_rate(loader, scale)


def _calls_per_step(consumers: Sequence[raykg.Loader], scale: Scale) -> float:
    """For all the consumers together, once their calls have grown to full size."""
    steps = zip(*map(endless, consumers))

    def totals_after_a_window() -> tuple[int, int]:
        pace_of(steps, scale.window)
        return sum(consumer.stats()["calls"] for consumer in consumers), consumers[0].stats()["steps"]

    (early_calls, early_steps), (calls, n_steps) = totals_after_a_window(), totals_after_a_window()
    return (calls - early_calls) / (n_steps - early_steps)


def _against_limits(ours: Served, peers: Peers) -> dict[str, str]:
    row_rate, fill_rate = ours.rate / ours.real_share, peers.fill_bandwidth / ours.bytes_per_row
    return {
        "Bytes a row": figure(ours.bytes_per_row),
        "raykg": millions(row_rate),
        "Fill limit": millions(fill_rate),
        "Gather limit": millions(peers.gather_rate),
        "Share of the lower limit": f"{row_rate / min(fill_rate, peers.gather_rate):.0%}",
    }


def _positives_alone(triples: raykg.PartitionedTripleSet, scale: Scale) -> Table:
    def rate(epoch: Callable[[], Iterable[Batch]]) -> float:
        # Whole epochs, because Ray Data shuffles before its first batch.
        return len(triples) / typical(lambda: seconds_for(lambda: deque(touched(epoch(), "head"), maxlen=0)), scale)

    workload = WORKLOADS["shared"]._replace(rigid=True)
    with raykg.Loader(workload.sampler(triples), fields=["head", "relation", "tail", "triple_mask"]) as loader:
        ours = len(triples) / len(loader) * step_rate(touched(endless(loader), "head"), scale)
    epochs = ray_data_epochs(triples.triples, workload.rows_per_step(N_SHARD))
    rates = {shuffle: rate(epoch) for shuffle, epoch in epochs.items()}
    return Table(
        "Millions of shuffled positives a second, without negatives",
        [
            {
                "Ray Data's shuffle": shuffle,
                "Ray Data": millions(theirs),
                "raykg": millions(ours),
                "Ratio": figure(ours / theirs),
            }
            for shuffle, theirs in rates.items()
        ],
    )
