"""`python -m benchmarks.remote`: actors on other nodes, and what one shard costs there. It needs root, for namespaces.

The nodes share this machine's cores and talk over a virtual link, so a rate shows the path's cost in CPU, and says
nothing of any real network.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import click
import psutil

import raykg
from benchmarks.harness.graphs import N_SHARD, WIKIKG2, partition, skewed_graph
from benchmarks.harness.machine import describe_machine, own_bytes, peak_bytes
from benchmarks.harness.scale import SMALLEST, Scale
from benchmarks.harness.tables import Table, figure, millions
from benchmarks.harness.timing import endless, mean_per_step, triple_rate
from benchmarks.harness.workloads import WORKLOADS, Workload
from tests.cluster.namespaces import BRIDGE, isolated, isolated_cluster, why_not_isolated

_FAR = {"label_selector": {"role": "loader"}}
_NEAR = {"label_selector": {"role": "!loader"}}
_N_NODES = 2
_CALLS_TO_WARM_UP, _CALLS_TO_COUNT = 12, 32


def rates(graph: raykg.KGDataset, scale: Scale) -> Iterator[Table]:
    triples = partition(graph)

    def rate(pool: raykg.PartitionPool, workload: Workload, transport: str) -> float:
        with raykg.Loader(workload.sampler(triples), pool=pool) as loader:
            found = triple_rate(loader, scale)
            assert set(loader.stats()["transports"].values()) == {transport}
            return found

    rows = []
    with raykg.PartitionPool(triples, _N_NODES, _NEAR) as here, raykg.PartitionPool(triples, _N_NODES, _FAR) as there:
        for name, workload in WORKLOADS.items():
            near, far = rate(here, workload, "shared memory"), rate(there, workload, "object store")
            cells = {"Shared memory": millions(near), "From other nodes": millions(far), "Ratio": figure(far / near)}
            rows.append({"Workload": name, **cells})
    yield Table(f"Millions of triples a second, from {len(triples):,} triples on {N_SHARD} shards", rows)


def costs(graph: raykg.KGDataset, scale: Scale) -> Iterator[Table]:
    yield _memory(partition(graph))
    rows = []
    for n_shard in (16, 256):
        triples = partition(graph, n_shard)
        for name, workload in {
            "1,024 shared by a batch": Workload(512, 8, 1024 // n_shard, "t", flat=True),
            "256 for each triple": Workload(512, 8, 256 // n_shard, "t"),
        }.items():
            with raykg.Loader(workload.sampler(triples), actor_options=_FAR, world_size=n_shard) as loader:
                rows.append({"Shards": str(n_shard), "Negatives": name, **_traffic(loader, workload.rows_per_step(1))})
    yield Table("One rank with one shard, whose actor is on another node", rows)


def _memory(triples: raykg.PartitionedTripleSet) -> Table:
    import ray

    def look(actor: Any) -> tuple[int, int, int]:
        return actor.host.partitions[0].nbytes, own_bytes(actor), peak_bytes()

    def after_an_epoch(loader: raykg.Loader) -> Any:
        deque(loader, maxlen=0)
        return ray.get(loader.pool.actors[0].__ray_call__.remote(look))

    workload, n_triple = WORKLOADS["small"]._replace(batches_per_step=64), triples.triple_counts[0].sum()
    settings: dict[str, Any] = {"world_size": N_SHARD, "buffer_size": 2, "buffer_bytes": 16 << 20}
    with raykg.Loader(workload.sampler(triples), actor_options=_FAR, **settings) as plain:
        held, own, peak = after_an_epoch(plain)
        with raykg.Loader(workload._replace(filtered=True).sampler(triples), pool=plain.pool, **settings) as filtered:
            _, filtered_own, filtered_peak = after_an_epoch(filtered)
    sharding = triples.sharding
    tables = sharding.shard_and_idx_to_entity, sharding.entity_to_shard, sharding.entity_to_idx
    amounts = {
        "The process, MB": own / 1e6,
        "Partitions, bytes a triple": held / n_triple,
        "Index for filtering tails, bytes a triple": (filtered_own - own) / n_triple,
        "The same while it is built": (filtered_peak - peak) / n_triple,
        "Sharding tables, bytes an entity": sum(table.nbytes for table in tables) / sharding.n_entity,
    }
    rows = [{"Memory": name, "Amount": figure(amount)} for name, amount in amounts.items()]
    return Table(f"An actor whose shard has {n_triple:,} triples", rows)


def _traffic(loader: raykg.Loader, rows_per_step: int) -> dict[str, str]:
    batches = endless(loader)

    def totals_after(n_calls: int) -> tuple[int, int, int]:
        """Taken just after a call, once the replies have arrived, so that the ring is as full each time."""
        wanted = loader.stats()["calls"] + n_calls
        next(itertools.dropwhile(lambda _: loader.stats()["calls"] < wanted, batches))
        carried, stats = _settled_bytes(), loader.stats()
        return stats["steps"], stats["calls"], carried

    before, after = totals_after(_CALLS_TO_WARM_UP), totals_after(_CALLS_TO_COUNT)
    steps, calls, carried = (end - start for start, end in zip(before, after))
    return {
        "Steps an epoch": str(len(loader)),
        "Bytes a row": figure(mean_per_step(loader, "bytes") / rows_per_step),
        "On the network": figure(carried / steps / rows_per_step),
        "Calls a step": figure(calls / steps),
        "Ring, MB": millions(loader.stats()["ring_bytes"]),
    }


def _settled_bytes() -> int:
    """All that this node has sent and received, once little more than Ray's heartbeats is moving."""
    last = -(1 << 30)
    while True:
        counters = psutil.net_io_counters(pernic=True)[BRIDGE]
        total = int(counters.bytes_sent + counters.bytes_recv)
        if total - last < 100_000:
            return total
        last = total
        time.sleep(1)


@click.command()
@click.argument("name", type=click.Choice(["rates", "costs"]), default="rates")
@click.option("--scale", type=click.FloatRange(min=SMALLEST), default=1.0, help="Multiplies data and time.")
def main(name: str, scale: float) -> None:
    """Prints the rates beside those through shared memory, or the costs in memory, traffic and calls."""
    if os.getpid() != 1:
        if reason := why_not_isolated():
            raise click.ClickException(f"this benchmark {reason}")
        command = isolated(sys.executable, "-m", "benchmarks.remote", name, f"--scale={scale}")
        os.execvp(command[0], command)
    warnings.filterwarnings("ignore", "the trainer waited")  # this one does nothing else
    click.echo(f"{describe_machine()}. Scale {scale:g}.")
    with isolated_cluster() as cluster:
        nodes = [cluster.add_node(role="loader") for _ in range(_N_NODES)]
        graph = skewed_graph(WIKIKG2.at(Scale(scale)))
        for node in nodes:
            node.join()
        for table in {"rates": rates, "costs": costs}[name](graph, Scale(scale)):
            click.echo(f"\n{table}")


if __name__ == "__main__":
    main()
