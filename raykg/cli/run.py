"""`raykg run`: serve epochs, check them and time them."""

from __future__ import annotations

import collections
import contextlib
import time
import warnings
from typing import TYPE_CHECKING, Any

import click

import raykg
from raykg.cli import flags
from raykg.cli.cluster import reported_ray
from raykg.cli.graphs import Graph, ShardedDataset, describe, display_name, open_graph
from raykg.cli.reading import READER_FLAGS
from raykg.cli.sampling import SAMPLER_FLAGS, build_sampler
from raykg.cli.terminal import count, progress, report

if TYPE_CHECKING:
    from raykg.cli.census import Check
    from raykg.graph.partitioned import PartitionedTripleSet
    from raykg.loading.loader import Loader

_EPOCHS = flags.number("--epochs", default=1, help="Epochs to serve.")
RING_FLAGS = [
    flags.number("--buffer-size", default=16, help="Slots in the ring."),
    flags.number("--buffer-bytes", default=1 << 30, help="The most memory that the ring may take."),
]
_LOADER_FLAGS = [
    flags.number(
        "--actors",
        "num_actors",
        minimum=0,
        help="Ray actors; 0 works in this process. By default one a shard, at most the cluster's CPUs.",
    ),
    flags.choice("--layout", of=["bess", "global", "ipu"], help="For sharded tables, one whole table, or PopTorch."),
    flags.flag("--shuffle/--no-shuffle", default=True, help="Take the triples in a new order each epoch."),
    *RING_FLAGS,
    flags.flag("--timeout", metavar="SECONDS", default=300.0, help="How long to wait for a step."),
]


@click.command(
    params=[click.Argument(["data"], required=False), _EPOCHS, *SAMPLER_FLAGS, *_LOADER_FLAGS, *READER_FLAGS]
)
def run(
    data: str | None, epochs: int, split: str, sampler: str, num_actors: int | None, layout: str, **given: Any
) -> None:
    """Serve epochs from Ray actors, check them and time them.

    DATA is a store, a file of triples, a folder with train, valid and test, or a glob. Without it, a small generated
    graph is served.
    """
    warnings.filterwarnings("ignore", "the trainer waited for data")  # there is no trainer, so all time is waiting
    graph = open_graph(data, given["n_shard"], given["seed"])
    # Bad flags should not wait for Ray. A store's sampler must, so that tasks do any reading that it needs.
    ready = build_sampler(graph) if isinstance(graph, ShardedDataset) else None
    report("Graph", f"{display_name(data)}: {describe(graph)}")
    with contextlib.nullcontext() if num_actors == 0 else reported_ray():
        batch_sampler = ready or build_sampler(graph)
        triples = batch_sampler.partitioned_triple_set
        started = time.perf_counter()
        with raykg.Loader(batch_sampler, **flags.values_of(_LOADER_FLAGS)) as loader:
            served = f"{count(len(triples), 'triple')} of {split}{' and its inverses' * triples.inverse_triples}"
            report("Epoch", f"{served}, on {count(batch_sampler.n_shard, 'shard')}, in {count(len(loader), 'step')}")
            _report_first_batch(loader, started)
            # The check has a pass of its own. Actors work ahead while it computes, which would flatter the rate.
            census = _census(graph, split, triples, layout) if sampler == "rigid" else None
            fault = _first_fault(loader, epochs, census) if census else None
            _report_rate(loader, epochs)
    if census is None:
        report("Check", "every triple once does not apply to the random sampler")
    elif fault is None:
        where = "the epoch" if epochs == 1 else f"each of {epochs:,} epochs"
        report("Check", f"{where} held every triple once: {count(len(triples), 'triple')}", colour="green")
    else:
        report("Check", "failed", colour="red")
        raise click.ClickException(fault)


def _census(graph: Graph, split: str, triples: PartitionedTripleSet, layout: str) -> Check:
    from raykg.cli.census import Census, HashCensus

    return (
        Census(graph.dataset, split, triples, layout)
        if isinstance(graph, ShardedDataset)
        else HashCensus(triples, layout)
    )


def _report_first_batch(loader: Loader, started: float) -> None:
    batch = next(iter(loader))
    report("First batch", f"after {time.perf_counter() - started:.1f} s")
    width = max(map(len, batch))
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    report("Fields", *(f"{name:{width}}  {array.dtype.name:7}  {list(array.shape)}" for name, array in arrays.items()))
    transports = collections.Counter(loader.stats()["transports"].values())
    if loader.pool.actors:
        report("Transport", ", ".join(f"{name} ({count(n, 'actor')})" for name, n in transports.items()))
    else:
        report("Transport", "none: batches are made in this process")


def _first_fault(loader: Loader, epochs: int, census: Check) -> str | None:
    loader.set_epoch(0)
    for epoch in range(1, epochs + 1):
        with progress(loader, f"Checking epoch {epoch} of {epochs}") as batches:
            fault = census.fault(batches)
        if fault:
            return f"epoch {epoch} of {epochs} did not hold every triple once: {fault}"
    return None


def _report_rate(loader: Loader, epochs: int) -> None:
    loader.set_epoch(0)
    n_before = loader.stats()["triples"]
    with progress((batch for _ in range(epochs) for batch in loader), "Timing", epochs * len(loader)) as batches:
        started = time.perf_counter()
        collections.deque(batches, maxlen=0)
        seconds = time.perf_counter() - started
    n_triple = loader.stats()["triples"] - n_before
    rate = float(f"{n_triple / seconds:.3g}")
    report("Rate", f"{rate:,.0f} triples a second ({n_triple:,} in {seconds:.3f} s)")
