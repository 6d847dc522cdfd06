"""`raykg run`: serve epochs, check them and time them."""

from __future__ import annotations

import collections
import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import raykg
from raykg.cli import flags, graphs
from raykg.cli.terminal import count, progress, report, reported_ray
from raykg.ids.hashing import hash_triples
from raykg.kernels.kernel import Array
from raykg.kernels.positives import gather

if TYPE_CHECKING:
    from raykg import KGDataset, Loader, PartitionedTripleSet, Store

_IDS = ("head", "relation", "tail")
_LOCAL_FIELDS = {"ht_shardpair": ("head", "tail"), "h_shard": ("head",), "t_shard": ("tail",)}


def serve(given: SimpleNamespace) -> None:
    """Runs the command, with what was `given` for its flags."""
    warnings.filterwarnings("ignore", "the trainer waited for data")  # there is no trainer, so all time is waiting
    if given.plain:
        flags.refuse(flags.NOT_PLAIN, "to --plain, whose batches have no shards")
    else:
        flags.refuse(flags.PLAIN, "without --plain")
    is_first_run = not _has_cached_kernels()
    graph, inverse = graphs.open_data(given.data), given.add_inverse_triples
    graphs.check_sampling(graph, given)
    n_triples = count(graph.splits[given.split] * (1 + inverse), "triple")
    # Bad flags should not wait for Ray. A store's sampler must, so that tasks do any reading that it needs.
    ready = None if isinstance(graph, raykg.Store) else _what_to_serve(graph, given)
    report("Graph", graphs.describe(given.data, graph))
    _report_leakage(graph)
    with contextlib.nullcontext() if given.num_actors == 0 else reported_ray():
        (open_loader, triples_in, manner), started = ready or _what_to_serve(graph, given), time.perf_counter()
        # A view waits for its actors, so that their start is no part of the rate.
        with open_loader(**flags.values_of(flags.LOADING)) as owner, owner.for_rank(0, 1) as loader:
            served = f"{n_triples} of {given.split}{' and its inverses' * inverse}"
            report("Epoch", f"{served}, {manner}, in {count(len(loader), 'step')}")
            if is_first_run:
                report("Kernels", "compiling; later runs load them from a cache")
            _report_first_batch(loader, started)
            # The check has a pass of its own. Actors work ahead while it computes, which would flatter the rate.
            fault = _first_fault(graph, given, loader, triples_in) if given.sampler == "rigid" else None
            _report_rate(loader, given.epochs)
    if fault:
        report("Check", "failed", colour="red")
        raise click.ClickException(fault)
    if given.sampler == "rigid":
        where = "the epoch" if given.epochs == 1 else f"each of {given.epochs:,} epochs"
        report("Check", f"{where} held every triple once: {n_triples}", colour="green")
    else:
        report("Check", "every triple once does not apply to the random sampler")


def _report_leakage(graph: KGDataset | Store) -> None:
    from raykg.ingest.audit import count_linked

    held_out = {name: graph.read_triples(name) for name in ("valid", "test") if graph.splits.get(name)}
    if held_out and "train" in graph.splits:
        linked = count_linked((triples for triples, _ in graph.iter_triples("train")), held_out)
        counts = ", ".join(f"{n_linked:,} of {graph.splits[name]:,} in {name}" for name, n_linked in linked.items())
        report("Leakage", f"linked in train: {counts}")


def _has_cached_kernels() -> bool:
    """Whether Numba's cache has any of raykg's kernels, which it keeps in one folder."""
    folder = getattr(getattr(gather, "stats", None), "cache_path", None)
    return folder is not None and any(Path(folder).glob("*.nbi"))


def _what_to_serve(
    graph: KGDataset | Store, given: SimpleNamespace
) -> tuple[Callable[..., Loader], Callable[[Any], Array], str]:
    """Returns a function that opens the loader, one that finds the triples in a batch, and words for the batches."""
    if given.plain:
        open_loader = partial(raykg.TripleLoader, graph, **graphs.triple_loader_arguments(given))
        return open_loader, lambda batch: np.column_stack([batch[n] for n in _IDS]), f"{given.batch_size:,} at a time"
    sampler = graphs.build_sampler(graphs.partitioner(graph, given), given)
    triples_in = partial(_sharded_triples, sampler.partitioned_triple_set, given.layout)
    return partial(raykg.Loader, sampler, layout=given.layout), triples_in, f"on {count(sampler.n_shard, 'shard')}"


def _sharded_triples(triples: PartitionedTripleSet, layout: str, batch: Mapping[str, Any]) -> Array:
    """Returns a batch's real triples, [triple, 3] in global ids. A local id that its shard lacks becomes -1."""
    table = triples.sharding.shard_and_idx_to_entity
    fields = {name: np.asarray(batch[name]) for name in (*_IDS, "triple_mask")}
    if layout == "ipu":
        fields = {name: array.reshape(-1, len(table), *array.shape[1:]) for name, array in fields.items()}
    local = () if layout == "global" else _LOCAL_FIELDS[triples.partition_mode]
    for name in local:
        shard = np.arange(len(table)).reshape(-1, *[1] * (fields[name].ndim - 2))
        rows = fields[name].clip(0, table.shape[1] - 1)
        fields[name] = np.where(rows == fields[name], table[shard, rows], -1)
    if len(local) == 2:
        fields["tail"] = fields["tail"].swapaxes(1, 2)  # it is served with the tail's shard first
    return np.column_stack([fields[name][fields["triple_mask"]] for name in _IDS])


def _first_fault(
    graph: KGDataset | Store, given: SimpleNamespace, loader: Loader, triples_in: Callable[[Any], Array]
) -> str | None:
    """Says how the first epoch that does not hold every triple once differs, judging only by what a trainer gets.

    A store need not fit in memory, so epochs are compared by their number of triples and the sum of their hashes.
    """
    chunks: Iterable[Array] = (triples for triples, _ in graph.iter_triples(given.split))
    if given.add_inverse_triples:
        to_inverse = np.array([0, graph.n_relation_type, 0], np.int32)
        chunks = (each for triples in chunks for each in (triples, triples[:, ::-1] + to_inverse))
    n_expected, expected = _count_and_hash(chunks)
    loader.set_epoch(0)
    for epoch in range(1, given.epochs + 1):
        with progress(loader, f"Checking epoch {epoch} of {given.epochs}") as batches:
            n_found, found = _count_and_hash(map(triples_in, batches))
        if (n_found, found) != (n_expected, expected):
            how = "some are not the graph's" if n_found == n_expected else f"it had {n_found:,}, not {n_expected:,}"
            return f"epoch {epoch} of {given.epochs} did not hold every triple once: {how}"
    return None


def _count_and_hash(chunks: Iterable[Array]) -> tuple[int, int]:
    sums = [(len(triples), int(hash_triples(triples).sum())) for triples in chunks]
    return sum(n_triple for n_triple, _ in sums), sum(total for _, total in sums) % 2**64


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
