"""`raykg run`: serve epochs, check them and time them."""

from __future__ import annotations

import collections
import contextlib
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import raykg
from raykg.cli import flags
from raykg.cli.cluster import reported_ray
from raykg.cli.graphs import Graph, ShardedDataset, describe, display_name, open_graph, open_whole
from raykg.cli.plain import PLAIN, PLAIN_FLAGS, refuse_flags_for_shards, triple_loader_arguments
from raykg.cli.reading import READER_FLAGS
from raykg.cli.sampling import SAMPLER_FLAGS, build_sampler
from raykg.cli.terminal import count, progress, report

if TYPE_CHECKING:
    from raykg import KGDataset, SampleList, Store
    from raykg.cli.census import Check
    from raykg.loading.loader import Loader

_EPOCHS = flags.number("--epochs", default=1, help="Epochs to serve.")
RING_FLAGS = [
    flags.number("--buffer-size", default=16, help="Slots in the ring."),
    flags.number("--buffer-bytes", help="The most memory that the ring may take: 1 GiB, or less in a small container."),
]
_LAYOUT = flags.choice("--layout", of=["bess", "global", "ipu"], help="For sharded tables, global ids, or PopTorch.")
_LOADER_FLAGS = [
    flags.number(
        "--actors",
        "num_actors",
        minimum=0,
        help="Ray actors; 0 works in this process. By default one a shard, or 4 if plain, at most the CPUs.",
    ),
    flags.flag("--shuffle/--no-shuffle", default=True, help="Take the triples in a new order each epoch."),
    *RING_FLAGS,
    flags.flag("--timeout", metavar="SECONDS", default=300.0, help="How long to wait for a step."),
]


_FLAGS = [_EPOCHS, PLAIN, *PLAIN_FLAGS, *SAMPLER_FLAGS, _LAYOUT, *_LOADER_FLAGS, *READER_FLAGS]


class _Job(NamedTuple):
    """What a run serves, whichever kind its batches are."""

    open_loader: Callable[..., Loader]
    """Takes the loader's flags as keywords."""
    make_check: Callable[[], Check] | None
    """None if an epoch is not meant to hold every triple once."""
    manner: str
    """How the triples are dealt out, in words."""


@click.command(params=[click.Argument(["data"], required=False), *_FLAGS])
def run(data: str | None, plain: bool, num_actors: int | None, **given: Any) -> None:
    """Serve epochs from Ray actors, check them and time them.

    DATA is a store, a file of triples, a folder with train, valid and test, or a glob. Without it, a small generated
    graph is served. Batches are sharded, unless --plain is given.
    """
    warnings.filterwarnings("ignore", "the trainer waited for data")  # there is no trainer, so all time is waiting
    split, inverse, epochs = given["split"], given["add_inverse_triples"], given["epochs"]
    graph: Graph | KGDataset
    if plain:
        refuse_flags_for_shards()
        graph = open_whole(data)
        make_job = partial(_plain_job, graph)
    else:
        flags.refuse(PLAIN_FLAGS, "without --plain")
        graph = open_graph(data, given["n_shard"], given["seed"])
        make_job = partial(_sharded_job, graph, split, given["layout"])

    from raykg.cli.compiling import CompilingNotice

    with contextlib.ExitStack() as running:
        with CompilingNotice() as notice:
            # Bad flags should not wait for Ray. A store's sampler must, so that tasks do any reading that it needs.
            ready = make_job() if plain or isinstance(graph, ShardedDataset) else None
            report("Graph", f"{display_name(data)}: {describe(graph)}")
            if num_actors != 0:
                running.enter_context(reported_ray())
            job, started = ready or make_job(), time.perf_counter()
            loader = running.enter_context(job.open_loader(**flags.values_of(_LOADER_FLAGS)))
            notice.watch(loader.pool.actors)
            n_triples = count(graph.splits[split] * (1 + inverse), "triple")
            served = f"{n_triples} of {split}{' and its inverses' * inverse}"
            report("Epoch", f"{served}, {job.manner}, in {count(len(loader), 'step')}")
            batch = next(iter(loader))
        _report_first_batch(loader, batch, started)
        # The check has a pass of its own. Actors work ahead while it computes, which would flatter the rate.
        fault = _first_fault(loader, epochs, job.make_check()) if job.make_check else None
        _report_rate(loader, epochs)
    if job.make_check is None:
        report("Check", "every triple once does not apply to the random sampler")
    elif fault is None:
        where = "the epoch" if epochs == 1 else f"each of {epochs:,} epochs"
        report("Check", f"{where} held every triple once: {n_triples}", colour="green")
    else:
        report("Check", "failed", colour="red")
        raise click.ClickException(fault)


def _plain_job(graph: KGDataset | Store) -> _Job:
    from raykg.cli.census import EpochCheck, HashCensus, read_plain

    arguments = triple_loader_arguments(graph)

    def make_check() -> Check:
        if isinstance(graph, raykg.KGDataset):
            return EpochCheck(graph, arguments["split"], arguments["inverse"], read_plain)
        return HashCensus.of_split(graph, arguments["split"], arguments["inverse"])

    return _Job(partial(raykg.TripleLoader, graph, **arguments), make_check, f"{arguments['batch_size']:,} at a time")


def _sharded_job(graph: Graph, split: str, layout: str) -> _Job:
    from raykg.cli.census import EpochCheck, HashCensus, ShardedReader

    sampler = build_sampler(graph)
    triples, is_rigid = sampler.partitioned_triple_set, isinstance(sampler, raykg.RigidShardedBatchSampler)

    def make_check() -> Check:
        if isinstance(graph, ShardedDataset):
            return EpochCheck(graph.dataset, split, triples.inverse_triples, ShardedReader(triples, layout))
        return HashCensus.of_shards(triples, layout)

    open_loader = partial(raykg.Loader, sampler, layout=layout)
    return _Job(open_loader, make_check if is_rigid else None, f"on {count(sampler.n_shard, 'shard')}")


def _report_first_batch(loader: Loader, batch: SampleList, started: float) -> None:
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
