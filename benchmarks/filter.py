"""What the exact filter costs: its index as the graph grows, and its steps when the graph has hubs."""

from __future__ import annotations

import math
import tracemalloc
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import raykg
from benchmarks.harness.graphs import N_SHARD, WIKIKG2, Size, dataset_of, partition, skewed_graph
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure, millions
from benchmarks.harness.timing import endless, seconds_for, step_rate, touched, typical
from benchmarks.harness.workloads import WORKLOADS
from raykg.graph.shards import TAIL
from raykg.kernels.kernel import Array

GROWTH = 10
HUB_DEGREE = 1_000_000
HUB_GRAPH = WIKIKG2._replace(n_triple=2 * N_SHARD * HUB_DEGREE)


class IndexCost(NamedTuple):
    """Of filtering both heads and tails. The seconds are for all shards, one after another."""

    n_triple: int
    seconds: float
    shard_bytes: list[int]
    peak_bytes: int

    def cells(self) -> dict[str, str]:
        return {
            "Triples": f"{self.n_triple:,}",
            "Build, core-seconds": figure(self.seconds),
            "Bytes a triple": figure(sum(self.shard_bytes) / self.n_triple),
            "Largest shard, MB": millions(max(self.shard_bytes)),
            "Its peak while building, MB": millions(self.peak_bytes),
        }


def run(scale: Scale) -> Iterator[Table]:
    small, large = (_index_cost(WIKIKG2.at(Scale(scale.factor / shrink)), scale) for shrink in (GROWTH, 1))
    yield Table(f"The index for heads and tails, on {N_SHARD} shards", [small.cells(), large.cells()])

    n_log_n = GROWTH * math.log(large.n_triple) / math.log(small.n_triple)
    growths = {"Build time": large.seconds / small.seconds, "Bytes": sum(large.shard_bytes) / sum(small.shard_bytes)}
    yield Table(
        f"Its growth with {GROWTH} times the triples",
        [{"Of": name, "Growth": figure(by), "Target, n log n": at_most(n_log_n, by)} for name, by in growths.items()],
    )

    size, degree = HUB_GRAPH.at(scale), scale.of(HUB_DEGREE)
    plain = dataset_of(size, _uniform_triples(size))
    graphs = {"no hubs": plain, f"hubs of {degree:,} tails": with_hubs(plain, size, degree)}
    results = {name: _filtered_steps(graph, scale) for name, graph in graphs.items()}
    yield Table(
        f"Filtered steps of the wide workload, from {size.n_triple:,} triples",
        [
            {
                "Graph": name,
                "Negatives masked": f"{masked:.1%}",
                "Steps a second": figure(rate),
                "Ratio": figure(rate / results["no hubs"][0]),
            }
            for name, (rate, masked) in results.items()
        ],
    )


def _index_cost(size: Size, scale: Scale) -> IndexCost:
    """Builds the indexes as an actor does, but here, where nothing else is on the clock."""
    triples = partition(skewed_graph(size))
    negatives = raykg.RandomShardedNegativeSampler(1, triples.sharding, 0, "ht", local_sampling=False)
    sampler = raykg.RigidShardedBatchSampler(triples, raykg.FilteredNegativeSampler(negatives), 2 * N_SHARD, 1, seed=0)
    plan = sampler.batch_plan("bess", None)
    filters = [plan.stages[-1].for_shard(plan.layout, triples.by_shard, shard) for shard in range(N_SHARD)]
    parts = [triples.by_shard.partition(shard) for shard in range(N_SHARD)]
    shard_bytes = [0] * N_SHARD

    def build(shard: int) -> None:
        shard_bytes[shard] = sum(index.nbytes for index in filters[shard].open(plan.layout, parts[shard]).indexes)

    seconds = typical(lambda: seconds_for(lambda: list(map(build, range(N_SHARD)))), scale)
    tracemalloc.start()
    build(int(np.argmax(shard_bytes)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return IndexCost(size.n_triple, seconds, shard_bytes, peak)


def _uniform_triples(size: Size) -> Array:
    return np.random.default_rng(0).integers([size.n_entity, size.n_relation, size.n_entity], size=(size.n_triple, 3))


def with_hubs(plain: raykg.KGDataset, size: Size, degree: int) -> raykg.KGDataset:
    """Gives half of the triples to one (head, relation) on each shard, which keeps the blocks even."""
    rng, triples = np.random.default_rng(1), plain.triples["train"].copy()
    hubs = partition(plain).sharding.shard_and_idx_to_entity[:, 0]
    for hub, rows in zip(hubs, triples[: N_SHARD * degree].reshape(N_SHARD, degree, 3)):
        rows[:] = hub, 0, 0
        rows[:, TAIL] = rng.choice(size.n_entity, degree, replace=False)
    return dataset_of(size, triples)


def _filtered_steps(graph: raykg.KGDataset, scale: Scale) -> tuple[float, float]:
    """Steps a second, and the share of the negatives that are masked."""
    with raykg.Loader(WORKLOADS["wide"]._replace(filtered=True).sampler(partition(graph))) as loader:
        steps = touched(endless(loader), "negative")
        return step_rate(steps, scale), 1 - next(steps)["negative_mask"].numpy().mean()
