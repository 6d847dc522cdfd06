"""`python -m benchmarks.faults`: kills, pauses and lost nodes, under three loaders at once. It needs root.

Every batch is compared with one made in this process, and it exits with 1 if any is wrong, lost or repeated.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import click
import psutil
import torch

import raykg
from benchmarks.harness.graphs import WN18RR, partition, skewed_graph
from benchmarks.harness.namespaces import Cluster, isolated, isolated_cluster, why_not_isolated
from benchmarks.harness.tables import Table, figure
from benchmarks.harness.timing import endless
from benchmarks.harness.workloads import Workload

_N_NODES, _N_SLOTS = 2, 4
_SMALL_RING = {"buffer_size": _N_SLOTS, "buffer_bytes": _N_SLOTS << 20}  # so that little is made ahead of a fault
_HEALTH_CHECKS = {  # A silent node counts as dead after about 9 s.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 100,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 3,
}


class Comparison:
    """A loader on the actors, beside the same one in this process."""

    def __init__(self, make: Callable[..., raykg.Loader], pool: raykg.PartitionPool) -> None:
        self.loader = make(pool=pool, **_SMALL_RING)
        self._pairs = zip(endless(self.loader), endless(make(num_actors=0)))
        self.counts = Counter({"Batches": 0, "Wrong": 0, "Lost or repeated": 0})

    def check_one(self) -> None:
        found, wanted = next(self._pairs)
        is_same = list(found) == list(wanted) and all(torch.equal(found[name], wanted[name]) for name in wanted)
        self.counts.update({"Batches": 1, "Wrong": not is_same, "Lost or repeated": found.position != wanted.position})


def _comparisons(graph: raykg.KGDataset, pool: raykg.PartitionPool) -> dict[str, Comparison]:
    """The first has its negatives made on this node. All that the others serve crosses the network."""
    makers = {
        "BESS": partial(raykg.Loader, Workload(256, 2, 16, "ht").sampler(partition(graph))),
        "Plain": partial(raykg.TripleLoader, graph, batch_size=2048, negatives=32, filter="train"),
        "Neighbourhoods": partial(raykg.TripleLoader, graph, batch_size=256, negatives=2, neighbors=[5, 3]),
    }
    return {name: Comparison(make, pool) for name, make in makers.items()}


def _any_actor(chance: random.Random) -> psutil.Process:
    """On any node, this one included."""
    processes = psutil.process_iter(["cmdline"], ad_value=[])
    return chance.choice([each for each in processes if "ray::PartitionActor" in "".join(each.info["cmdline"] or ())])


def _kill(chance: random.Random, cluster: Cluster, pool: raykg.PartitionPool) -> Callable[[], None]:
    return _any_actor(chance).kill


def _pause(chance: random.Random, cluster: Cluster, pool: raykg.PartitionPool) -> Callable[[], None]:
    victim, seconds = _any_actor(chance), chance.uniform(0.05, 0.5)

    def pause() -> None:
        victim.suspend()
        time.sleep(seconds)
        victim.resume()

    return pause


def _lose_node(chance: random.Random, cluster: Cluster, pool: raykg.PartitionPool) -> Callable[[], None]:
    import ray

    nodes = cluster.loader_nodes(_N_NODES)
    home = chance.choice(pool.actors).__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
    return nodes[ray.get(home)].lose_power


_FAULTS = {"Lost nodes": _lose_node, "Kills": _kill, "Pauses": _pause}
_MIX = ["Lost nodes"] + ["Kills"] * 7 + ["Pauses"] * 17


def _kinds(chance: random.Random) -> Iterator[str]:
    while True:
        yield from chance.sample(_MIX, len(_MIX))


def _soak(count: int, chance: random.Random, cluster: Cluster) -> dict[str, Comparison]:
    cluster.loader_nodes(_N_NODES)
    graph = skewed_graph(WN18RR)
    seconds: dict[str, list[float]] = {kind: [] for kind in _FAULTS}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(raykg.PartitionPool(graph, _N_NODES, {"label_selector": {"role": "loader"}}))
        comparisons = _comparisons(graph, pool)
        for each in comparisons.values():
            stack.enter_context(each.loader)

        def check(n_rounds: int) -> None:
            for _, each in itertools.product(range(n_rounds), comparisons.values()):
                each.check_one()

        check(_N_SLOTS)
        for number, kind in enumerate(itertools.islice(_kinds(chance), count), 1):
            fault, started = _FAULTS[kind](chance, cluster, pool), time.monotonic()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(time.sleep, chance.uniform(0, 0.03))
                done = thread.submit(fault)
                while not done.done():
                    check(1)
                done.result()
            check(4 * _N_SLOTS)  # more than was made before the fault
            seconds[kind].append(time.monotonic() - started)
            click.echo(f"{number} of {count}: {kind}, {seconds[kind][-1]:.1f} s", err=True)
    rows = [
        {"Faults": kind, "Count": str(len(each)), "Median, s": figure(median(each)), "Longest, s": figure(max(each))}
        for kind, each in seconds.items()
        if each
    ]
    click.echo(Table("From a fault until every loader has served four rings", rows))
    return comparisons


@click.command()
@click.option("--count", type=click.IntRange(min=1), default=300)
@click.option("--seed", type=int, default=0)
def main(count: int, seed: int) -> None:
    """Two actors on other nodes serve all three loaders, so each of their faults strikes all three."""
    if os.getpid() != 1:
        if reason := why_not_isolated():
            raise click.ClickException(f"this run {reason}")
        command = isolated(sys.executable, "-m", "benchmarks.faults", *sys.argv[1:])
        os.execvp(command[0], command)
    warnings.filterwarnings("ignore", "the trainer waited")  # this one does nothing else
    with isolated_cluster(_HEALTH_CHECKS) as cluster:
        comparisons = _soak(count, random.Random(seed), cluster)
    rows = [
        {"Loader": name, **{what: f"{n:,}" for what, n in {**each.counts, "Recoveries": recoveries}.items()}}
        for name, each in comparisons.items()
        for recoveries in [each.loader.stats()["restarts"]]
    ]
    click.echo(f"\n{Table('Batches compared', rows)}")
    sys.exit(any(each.counts["Wrong"] or each.counts["Lost or repeated"] for each in comparisons.values()))


if __name__ == "__main__":
    main()
