"""`python -m benchmarks.remote`: actors on other nodes, and what one shard costs there. It needs root, for namespaces.

The nodes share this machine's cores and talk over a virtual link, so a rate shows the path's cost in CPU, and says
nothing of any real network.
"""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import psutil
import torch
from numpy.typing import NDArray

import raykg
from benchmarks.harness.graphs import N_SHARD, WIKIKG2, partition, skewed_graph
from benchmarks.harness.machine import describe_machine, own_bytes, peak_bytes
from benchmarks.harness.namespaces import isolated, isolated_cluster, network_bytes, why_not_isolated
from benchmarks.harness.scale import SMALLEST, Scale
from benchmarks.harness.tables import Table, figure, millions
from benchmarks.harness.timing import endless, mean_per_step, pace_of, touched
from benchmarks.harness.workloads import WORKLOADS, Workload

_FAR = {"label_selector": {"role": "loader"}}
_NEAR = {"label_selector": {"role": "!loader"}}
_N_NODES = 2
_PLAIN, _COMPARED = "plain-wide", ("shared", "rigid", "wide")
_NAMES = (*WORKLOADS, _PLAIN)
_WINDOWS_TO_WARM_UP = {"shared memory": 2, "object store": 8}  # until the ring and the object stores have their pages
_CALLS_TO_WARM_UP, _CALLS_TO_COUNT = 18, 36  # with helpers, one call in nine goes to the far actor


class Reading(NamedTuple):
    """What one loader did, for each real triple."""

    seconds: float
    cpu_seconds: float
    """Of all the processes on all the nodes."""
    network_bytes: float


def _read(loader: raykg.Loader, transport: str, scale: Scale) -> Reading:
    def totals() -> NDArray[np.float64]:
        cpu_seconds = sum(sum(each.info["cpu_times"][:4]) for each in psutil.process_iter(["cpu_times"], (0,)))
        return np.array([loader.stats()["triples"], time.perf_counter(), cpu_seconds, network_bytes()])

    with loader:
        batches = touched(endless(loader), "negative")
        next(batches)
        pace_of(batches, _WINDOWS_TO_WARM_UP[transport] * scale.window)
        before = totals()
        pace_of(batches, 2 * scale.repeats * scale.window)  # long, since one call brings millions of triples
        n_triple, *used = totals() - before
        assert set(loader.stats()["transports"].values()) == {transport}
    return Reading(*(amount / n_triple for amount in used))


def _readings(graph: raykg.KGDataset, scale: Scale, is_far: bool, names: Sequence[str]) -> dict[str, Reading]:
    triples, found = partition(graph), {}
    options, transport = (_FAR, "object store") if is_far else (_NEAR, "shared memory")
    with raykg.PartitionPool(triples, _N_NODES, options) as pool:
        for name in filter(WORKLOADS.__contains__, names):
            found[name] = _read(raykg.Loader(WORKLOADS[name].sampler(triples), pool=pool), transport, scale)
    if _PLAIN in names:
        wide: dict[str, Any] = {"batch_size": 8192, "negatives": 256, "corrupt": "tail", "dtype": torch.int32}
        loader = raykg.TripleLoader(graph, **wide, num_actors=_N_NODES, actor_options=options)
        found[_PLAIN] = _read(loader, transport, scale)
    return found


def rates(
    graph: raykg.KGDataset, scale: Scale, names: Sequence[str], earlier: Mapping[str, Reading]
) -> Iterator[Table]:
    here, there = (_readings(graph, scale, is_far, names) for is_far in (False, True))
    title = f"{len(graph.triples['train']):,} triples on {N_SHARD} shards, with rates in millions of triples a second"
    yield _comparison(title, "Shared memory", here, there)
    if earlier:
        yield _comparison("Beside the earlier version, also from other nodes", "Earlier", earlier, there)


def _comparison(title: str, base: str, bases: Mapping[str, Reading], there: Mapping[str, Reading]) -> Table:
    rows = [
        {
            "Workload": name,
            base: millions(1 / old.seconds),
            "From other nodes": millions(1 / new.seconds),
            "Ratio": figure(old.seconds / new.seconds),
            "CPU a triple, ns": f"{figure(old.cpu_seconds * 1e9)}; {figure(new.cpu_seconds * 1e9)}",
            "Network, bytes a triple": f"{old.network_bytes:,.1f}; {new.network_bytes:,.1f}",
        }
        for name, old in bases.items()
        if (new := there.get(name))
    ]
    return Table(title, rows)


def _earlier_readings(checkout: Path, scale: float) -> dict[str, Reading]:
    """Runs this same benchmark on the raykg of another checkout."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "benchmarks").symlink_to(Path(__file__).resolve().parent)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [checkout, checkout / "actors"]))}
        command = isolated(sys.executable, "-m", "benchmarks.remote", f"--scale={scale}", "--save=readings.json")
        subprocess.run(command, cwd=folder, env=environment, check=True)
        source, readings = json.loads(Path(folder, "readings.json").read_text())
    if checkout not in Path(source).parents:
        raise click.ClickException(f"{checkout} is no checkout of raykg")
    return {name: Reading(*reading) for name, reading in readings.items()}


def costs(graph: raykg.KGDataset) -> Iterator[Table]:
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
    """The network's bytes so far, once little more than Ray's heartbeats is moving."""
    last = -(1 << 30)
    while True:
        total = network_bytes()
        if total - last < 100_000:
            return total
        last = total
        time.sleep(1)


@click.command()
@click.argument("name", type=click.Choice(["rates", "costs"]), default="rates")
@click.option("--scale", type=click.FloatRange(min=SMALLEST), default=1.0, help="Multiplies data and time.")
@click.option(
    "--earlier",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A checkout of an earlier version, to compare the rates with.",
)
@click.option("--only", type=click.Choice(_NAMES), multiple=True, default=_NAMES, help="Rates of this workload alone.")
@click.option("--save", type=Path, hidden=True)
def main(name: str, scale: float, earlier: Path | None, only: Sequence[str], save: Path | None) -> None:
    """Prints the rates beside those through shared memory, or the costs in memory, traffic and calls."""
    if os.getpid() != 1:
        if reason := why_not_isolated():
            raise click.ClickException(f"this benchmark {reason}")
        command = isolated(sys.executable, "-m", "benchmarks.remote", *sys.argv[1:])
        os.execvp(command[0], command)
    warnings.filterwarnings("ignore", "the trainer waited")  # this one does nothing else
    earlier_readings = _earlier_readings(earlier, scale) if earlier and name == "rates" else {}
    with isolated_cluster() as cluster:
        cluster.loader_nodes(_N_NODES)
        graph = skewed_graph(WIKIKG2.at(Scale(scale)))
        if save:
            save.write_text(json.dumps([raykg.__file__, _readings(graph, Scale(scale), True, _COMPARED)]))
            return
        click.echo(f"{describe_machine()}. Scale {scale:g}.")
        for table in rates(graph, Scale(scale), only, earlier_readings) if name == "rates" else costs(graph):
            click.echo(f"\n{table}")


if __name__ == "__main__":
    main()
