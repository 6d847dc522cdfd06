"""Plain batches: triples a second beside NumPy and the limits of memory, start-up, and memory on a node."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import NamedTuple

import raykg
from benchmarks.harness.graphs import WIKIKG2, WN18RR, Size, skewed_graph
from benchmarks.harness.machine import own_bytes
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure, millions, speedup
from benchmarks.harness.timing import mean_per_step, numpy_step_rate, triple_rate, typical
from benchmarks.peers.limits import fill_bandwidth, gather_rate
from benchmarks.peers.numpy_plain import NumpyBatches, PlainWorkload

WIDE = PlainWorkload(8192, 256, "int32", False)
SMALL = PlainWorkload(1024, 1, "int64", False)
FILTERED = WIDE._replace(is_filtered=True)


class Contest(NamedTuple):
    workload: PlainWorkload
    target: float | None
    searches_each: bool = False


CONTESTS = {
    "plain-wide": Contest(WIDE, 3),
    "plain-small": Contest(SMALL, 1.5),
    "plain-filtered": Contest(FILTERED, None),
    "plain-filtered, NumPy searching for each negative": Contest(FILTERED, 15, searches_each=True),
}


def run(scale: Scale) -> Iterator[Table]:
    graph = skewed_graph(WIKIKG2.at(scale))
    numpy = {
        name: workload.batch_size * numpy_step_rate(NumpyBatches(graph, workload, searches).step, "negative", scale)
        for name, (workload, _, searches) in CONTESTS.items()
    }
    return _tables(graph, numpy, fill_bandwidth(scale), gather_rate(graph.triples["train"], scale), scale)


def _tables(
    graph: raykg.KGDataset, numpy: Mapping[str, float], bandwidth: float, gather_limit: float, scale: Scale
) -> Iterator[Table]:
    served = {workload: _serve(graph, workload, scale) for workload in (WIDE, SMALL, FILTERED)}
    rows = []
    for name, (workload, target, _) in CONTESTS.items():
        ours, row_bytes = served[workload]
        ratio = speedup(ours / numpy[name], target) if target else {"Ratio": figure(ours / numpy[name])}
        share = {"Share of the hardware's limit": f"{ours / min(bandwidth / row_bytes, gather_limit):.0%}"}
        rows.append({"Workload": name, "NumPy": millions(numpy[name]), "raykg": millions(ours), **ratio, **share})
    yield Table(f"Millions of triples a second in plain batches, from {graph.splits['train']:,}", rows)
    yield _start_up(graph, scale)
    yield _memory(graph)


def _serve(graph: raykg.KGDataset, workload: PlainWorkload, scale: Scale) -> tuple[float, float]:
    """Triples a second, and the bytes of each."""
    with workload.loader(graph) as loader:
        return triple_rate(loader, scale), mean_per_step(loader, "bytes") / mean_per_step(loader, "triples")


def _start_up(graph: raykg.KGDataset, scale: Scale) -> Table:
    def seconds(graph: raykg.KGDataset, num_actors: int | None) -> float:
        def reading() -> float:
            started = perf_counter()
            with FILTERED._replace(batch_size=1024).loader(graph, num_actors=num_actors) as loader:
                next(iter(loader))
                return perf_counter() - started

        return typical(reading, scale)

    n = graph.splits["train"]
    graphs = skewed_graph(WN18RR), skewed_graph(Size(graph.n_entity // 10, graph.n_relation_type, n // 10)), graph
    times = [[seconds(each, num_actors) for num_actors in (0, None)] for each in graphs]
    rows = [
        {
            "Split's triples": f"{each.splits['train']:,}",
            "No actors": figure(alone),
            "New actors": figure(served),
            "Growth, n log n": "",
        }
        for each, (alone, served) in zip(graphs, times)
    ]
    growth = max(full / tenth for tenth, full in zip(times[1], times[2]))
    rows[2]["Growth, n log n"] = f"{figure(growth)} ({at_most(10 * math.log(n) / math.log(n // 10), growth)})"
    return Table("Seconds to the first filtered batch", rows)


def _memory(graph: raykg.KGDataset) -> Table:
    import ray

    rows = []
    for workload, num_actors in (WIDE, 1), (WIDE, 4), (FILTERED, 1), (FILTERED, 4):
        with workload.loader(graph, num_actors=num_actors) as loader:
            for _ in zip(range(200), loader):
                pass
            own = ray.get([actor.__ray_call__.remote(own_bytes) for actor in loader.pool.actors])
            rows.append(
                {
                    "Filter": "tails" if workload.is_filtered else "none",
                    "Actors": str(num_actors),
                    "Object store, bytes a triple": figure(_stored_bytes() / graph.splits["train"]),
                    "Largest actor's own, MB": millions(max(own)),
                }
            )
        del loader
    return Table("Memory on the node", rows)


def _stored_bytes() -> int:
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return int(get_memory_info_reply(state).store_stats.object_store_bytes_used)
