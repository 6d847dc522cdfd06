"""Whether a trainer is kept fed: from the first batch, across epochs, on several ranks and on many shards."""

from __future__ import annotations

import itertools
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import raykg
from benchmarks.harness.graphs import N_SHARD, WIKIKG2, WN18RR, partition, skewed_graph, write_labelled
from benchmarks.harness.machine import cpu_seconds
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_least, at_most, figure, millions
from benchmarks.harness.timing import endless, mean_per_step, seconds_for, touched, triple_rate, typical
from benchmarks.harness.workloads import WORKLOADS

SHARED = WORKLOADS["shared"]
TRAINER_RATE = 4e6  # triples a second, the pace of four IPUs
N_EPOCHS = 3
CPU_STEPS = 4000
SHARD_COUNTS = (N_SHARD, 16, 64)
# Steps that 64 shards can divide.
SPREAD = {"shared": SHARED._replace(batches_per_step=96), "wide": WORKLOADS["wide"]._replace(batches_per_step=16)}


def run(scale: Scale) -> Iterator[Table]:
    graph = skewed_graph(WIKIKG2.at(scale))
    first_batch = _seconds_to_first_batch(scale)
    with raykg.Loader(SHARED.sampler(partition(graph))) as loader:
        waiting = 100 * _share_spent_waiting(loader)
        whole, ranks = _cpu_per_step(loader, scale)
    figures = [
        (f"Waiting at {TRAINER_RATE / 1e6:g} million triples a second, % of {N_EPOCHS} epochs", waiting, 1),
        (f"From a file of {WN18RR.at(scale).n_triple:,} triples to the first batch, s", first_batch, 3),
        ("CPU for a step with one consumer, ms", 1e3 * whole, None),
        (f"CPU with {N_SHARD} ranks, as a multiple of that", ranks / whole, 1.5),
    ]
    yield Table(
        "Feeding a trainer",
        [
            {"Measure": name, "Result": figure(value), "Target": at_most(target, value) if target else ""}
            for name, value, target in figures
        ],
    )
    yield _shard_table(graph, scale)


def _seconds_to_first_batch(scale: Scale) -> float:
    """With new actors each time. The warm-up leaves the kernels in their cache."""

    def reading() -> float:
        started = time.perf_counter()
        with raykg.Loader(WORKLOADS["wide"].sampler(partition(raykg.KGDataset.read(path)))) as loader:
            next(iter(loader))
            return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        path = write_labelled(skewed_graph(WN18RR.at(scale)), folder)
        return typical(reading, scale)


def _share_spent_waiting(loader: raykg.Loader) -> float:
    """After the first batch, for a trainer that holds each batch and leaves the CPU idle while its devices work."""
    steps, busy, waiting = endless(loader), 0.0, 0.0
    held = [next(steps)]
    for _ in range(N_EPOCHS * len(loader) - 1):
        busy += seconds_for(lambda: time.sleep(SHARED.rows_per_step(N_SHARD) / TRAINER_RATE))
        waiting += seconds_for(lambda: held.append(next(steps)))
        del held[0]
    return waiting / (waiting + busy)


class _Consumer:
    """A trainer's process that only takes its batches."""

    def open(self, loader: raykg.Loader) -> None:
        self._steps = touched(endless(loader), "negative")

    def take(self, n_steps: int) -> None:
        for _ in itertools.islice(self._steps, n_steps):
            pass


def _cpu_per_step(loader: raykg.Loader, scale: Scale) -> tuple[float, float]:
    """Seconds in all processes, Ray's own included, for one consumer and for one on each shard."""
    import ray

    consumers: list[Any] = [ray.remote(num_cpus=0)(_Consumer).remote() for _ in range(N_SHARD)]
    n_steps = scale.of(CPU_STEPS)

    def take_steps(active: Sequence[Any]) -> float:
        before = cpu_seconds()
        ray.get([consumer.take.remote(n_steps) for consumer in active])
        time.sleep(scale.window / 4)  # the rings refill, so as many steps are made as are taken
        return sum(spent - before.get(process, 0) for process, spent in cpu_seconds().items()) / n_steps

    def cost(world_size: int) -> float:
        active = consumers[:world_size]
        ray.get([consumer.open.remote(loader.for_rank(rank, world_size)) for rank, consumer in enumerate(active)])
        return typical(lambda: take_steps(active), scale)

    ranks = cost(N_SHARD)
    return cost(1), ranks


def _shard_table(graph: raykg.KGDataset, scale: Scale) -> Table:
    rates = {n_shard: _rates_on_shards(graph, n_shard, scale) for n_shard in SHARD_COUNTS}
    rows = []
    for name, n_shard in itertools.product(SPREAD, SHARD_COUNTS):
        (row_rate, real_share), (first_rate, _) = rates[n_shard][name], rates[N_SHARD][name]
        rows.append(
            {
                "Workload": name,
                "Shards": str(n_shard),
                "Real triples": millions(row_rate * real_share),
                "Rows, padding included": millions(row_rate),
                "Ratio of rows": figure(row_rate / first_rate),
                "Target": at_least(0.5, row_rate / first_rate) if n_shard != N_SHARD else "",
            }
        )
    return Table("Millions a second on more shards, with steps of the same rows and bytes", rows)


def _rates_on_shards(graph: raykg.KGDataset, n_shard: int, scale: Scale) -> dict[str, tuple[float, float]]:
    """For each workload, rows a second and the share of them that are real triples."""
    triples, more, rates = partition(graph, n_shard), n_shard // N_SHARD, {}
    with raykg.PartitionPool(triples) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "partitions differ")  # as they must, with hubs and many shards
        for name, base in SPREAD.items():
            workload = base._replace(batches_per_step=base.batches_per_step // more, n_negative=base.n_negative // more)
            with raykg.Loader(workload.sampler(triples), pool=pool) as loader:
                rate = triple_rate(loader, scale)
                real_share = mean_per_step(loader, "triples") / workload.rows_per_step(n_shard)
            rates[name] = rate / real_share, real_share
    return rates
