"""Neighbourhoods, with and without a time, beside PyG's, and what an edge costs in a larger graph with a hub."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import raykg
from benchmarks.harness.graphs import Size, dataset_of, skewed_graph
from benchmarks.harness.scale import Scale
from benchmarks.harness.subgraphs import BATCH_SIZE, FAN_OUTS, Subgraphs
from benchmarks.harness.tables import Table, at_most, figure, speedup
from raykg.kernels.past import Past
from raykg.kernels.subgraphs import Adjacency

SIZE = Size(n_entity=310_000, n_relation=535, n_triple=2_000_000)
GROWTH = 10
HUB_EDGES = 1_000_000
TARGET_SPEEDUP, TARGET_SLOWDOWN = 3, 2
TARGET_PAIR_SHARE, TARGET_PAST_BYTES = 0.9, 48
N_TIMES = 1_000_000  # so many that the rows of a batch hardly ever share one
ORDERS = ("uniform", "latest")


class Peer(NamedTuple):
    versions: str
    by_order: Mapping[str, Mapping[str, Subgraphs]]
    """By `neighbor_order`, or "" without a time, and then by the number of workers."""


def run(scale: Scale, pyg: Path | None = None) -> Iterator[Table]:
    """`pyg` is a Python that has PyG and pyg-lib. Without one, the comparisons are left out."""
    graph = skewed_graph(SIZE.at(scale))
    return _tables(graph, _measure_pyg(pyg, with_times(graph), scale) if pyg else None, scale)


def with_times(graph: raykg.KGDataset) -> raykg.KGDataset:
    """The same triples, each at a random time."""
    time = np.random.default_rng(0).integers(N_TIMES, size=graph.splits["train"])
    return raykg.KGDataset(graph.n_entity, graph.n_relation_type, graph.triples, time={"train": time})


def _measure_pyg(python: Path, graph: raykg.KGDataset, scale: Scale) -> Peer:
    with tempfile.TemporaryDirectory() as folder:
        path, counts = Path(folder, "graph.npz"), {"n_entity": graph.n_entity, "n_relation": graph.n_relation_type}
        np.savez(path, triples=graph.triples["train"], time=graph.extra["train"]["time"], **counts)
        command = [python.absolute(), "-m", "benchmarks.peers.pyg", path, str(scale.factor)]
        result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    by_order = {order: {n: Subgraphs(*each) for n, each in its.items()} for order, its in result["by_order"].items()}
    return Peer(result["versions"], by_order)


def _measure(graph: raykg.KGDataset, scale: Scale, **options: Any) -> Subgraphs:
    with raykg.TripleLoader(graph, batch_size=BATCH_SIZE, neighbors=FAN_OUTS, **options) as loader:
        return Subgraphs.measure(loader, scale)


def _measure_past(graph: raykg.KGDataset, scale: Scale) -> dict[str, Subgraphs]:
    return {order: _measure(graph, scale, neighbor_order=order) for order in ORDERS}


def _tables(graph: raykg.KGDataset, peer: Peer | None, scale: Scale) -> Iterator[Table]:
    timed, n_triple = with_times(graph), graph.splits["train"]
    ours, by_triple = _measure(graph, scale), _measure(graph, scale, neighbor_exclude="triple")
    share = ours.per_second / by_triple.per_second
    yield Table(
        "The two rules for leaving edges out",
        [
            {"Rule": '`"pair"`', **_batch_cells(ours), **speedup(share, TARGET_PAIR_SHARE)},
            {"Rule": '`"triple"`', **_batch_cells(by_triple), "Ratio": figure(1)},
        ],
    )
    past = _measure_past(timed, scale)
    if peer:
        variants = {"`dtype=torch.int32`": {"dtype": torch.int32}, "`num_actors=0`": {"num_actors": 0}}
        others = {f"raykg, {name}": _measure(graph, scale, **options) for name, options in variants.items()}
        rows = _comparison(ours, others, peer.by_order[""])
        yield Table(f"Subgraphs from {n_triple:,} triples, beside {peer.versions}", rows)
        rows = [
            {"Order": order, **row} for order in ORDERS for row in _comparison(past[order], {}, peer.by_order[order])
        ]
        yield Table(f"Subgraphs of the past from {n_triple:,} triples, beside {peer.versions}", rows)

    rows, past_rows = _growth_rows(graph, {"": ours}), _growth_rows(timed, past)
    for n_entity in (SIZE.n_entity, GROWTH * SIZE.n_entity):
        large = graph_with_hub(Size(n_entity, SIZE.n_relation, GROWTH * SIZE.n_triple).at(scale), scale.of(HUB_EDGES))
        rows += _growth_rows(large, {"": _measure(large, scale)}, {"": ours})
        large = with_times(large)
        past_rows += _growth_rows(large, _measure_past(large, scale), past)
    yield Table(f"The time for a sampled edge, with {GROWTH} times the triples and a hub", rows)
    yield Table(f"The same for the past, whose index may take {TARGET_PAST_BYTES} bytes a triple", past_rows)


def _comparison(ours: Subgraphs, others: Mapping[str, Subgraphs], pyg: Mapping[str, Subgraphs]) -> list[dict[str, str]]:
    """The ratios are of edges a second, to PyG's best."""
    best = min(each.seconds_per_edge for each in pyg.values())
    rest = {**others, **{f"PyG, {count} workers": each for count, each in pyg.items()}}
    return [
        {"Loader": "raykg", **_batch_cells(ours), **speedup(best / ours.seconds_per_edge, TARGET_SPEEDUP)},
        *(
            {"Loader": name, **_batch_cells(each), "Ratio": figure(best / each.seconds_per_edge)}
            for name, each in rest.items()
        ),
    ]


def _growth_rows(
    graph: raykg.KGDataset, by_order: Mapping[str, Subgraphs], smallest: Mapping[str, Subgraphs] | None = None
) -> list[dict[str, str]]:
    rows, cells = [], _graph_cells(graph)
    for order, subgraphs in by_order.items():
        ratio = subgraphs.seconds_per_edge / (smallest or by_order)[order].seconds_per_edge
        verdict = {"Ratio": figure(ratio), "Target": at_most(TARGET_SLOWDOWN, ratio) if smallest else ""}
        rows.append({**({"Order": order} if order else {}), **cells, **_edge_cells(subgraphs), **verdict})
    return rows


def graph_with_hub(size: Size, n_edge: int) -> raykg.KGDataset:
    """A skewed graph whose commonest tail ends at least `n_edge` triples."""
    triples = skewed_graph(size).triples["train"].copy()
    tails = triples[:, 2]
    counts = np.bincount(tails)
    hub, n_missing = counts.argmax(), max(n_edge - counts.max(), 0)
    tails[np.flatnonzero(tails != hub)[:n_missing]] = hub
    return dataset_of(size, triples)


def _graph_cells(graph: raykg.KGDataset) -> dict[str, str]:
    triples, counts = graph.triples["train"], (graph.n_entity, graph.n_relation_type)
    *arrays, most_edges = (
        Past.of(triples, graph.extra["train"]["time"], *counts) if graph.has_time else Adjacency.of(triples, *counts)
    )
    return {
        "Triples": f"{len(triples):,}",
        "Entities": f"{graph.n_entity:,}",
        "Edges of the largest hub": f"{most_edges:,}",
        "Index, bytes a triple": figure(sum(array.nbytes for array in arrays) / len(triples)),
    }


def _batch_cells(subgraphs: Subgraphs) -> dict[str, str]:
    cells = {
        "Nodes a batch": subgraphs.nodes,
        "Edges a batch": subgraphs.edges,
        "Batches a second": subgraphs.per_second,
    }
    return {title: figure(value) for title, value in cells.items()}


def _edge_cells(subgraphs: Subgraphs) -> dict[str, str]:
    return {"Edges a batch": figure(subgraphs.edges), "ns an edge": figure(subgraphs.seconds_per_edge * 1e9)}
