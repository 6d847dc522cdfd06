"""Sampled neighbourhoods beside PyG's, and what an edge costs in a larger graph with a hub."""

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
from raykg.kernels.subgraphs import Adjacency

SIZE = Size(n_entity=310_000, n_relation=535, n_triple=2_000_000)
GROWTH = 10
HUB_EDGES = 1_000_000
TARGET_SPEEDUP, TARGET_SLOWDOWN = 3, 2


class Peer(NamedTuple):
    versions: str
    by_workers: Mapping[str, Subgraphs]


def run(scale: Scale, pyg: Path | None = None) -> Iterator[Table]:
    """`pyg` is a Python that has PyG and pyg-lib. Without one, the comparison is left out."""
    graph = skewed_graph(SIZE.at(scale))
    return _tables(graph, _measure_pyg(pyg, graph, scale) if pyg else None, scale)


def _measure_pyg(python: Path, graph: raykg.KGDataset, scale: Scale) -> Peer:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.npz")
        np.savez(path, triples=graph.triples["train"], n_entity=graph.n_entity, n_relation=graph.n_relation_type)
        command = [python.absolute(), "-m", "benchmarks.peers.pyg", path, str(scale.factor)]
        result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    return Peer(result["versions"], {count: Subgraphs(*each) for count, each in result["by_workers"].items()})


def _measure(graph: raykg.KGDataset, scale: Scale, **options: Any) -> Subgraphs:
    with raykg.TripleLoader(graph, batch_size=BATCH_SIZE, neighbors=FAN_OUTS, **options) as loader:
        return Subgraphs.measure(loader, scale)


def _tables(graph: raykg.KGDataset, peer: Peer | None, scale: Scale) -> Iterator[Table]:
    ours = _measure(graph, scale)
    if peer:
        yield _comparison(graph, ours, peer, scale)

    rows = [{**_graph_cells(graph), **_edge_cells(ours), "Ratio": figure(1), "Target": ""}]
    for n_entity in (SIZE.n_entity, GROWTH * SIZE.n_entity):
        size = Size(n_entity, SIZE.n_relation, GROWTH * SIZE.n_triple).at(scale)
        large = graph_with_hub(size, scale.of(HUB_EDGES))
        subgraphs = _measure(large, scale)
        ratio = subgraphs.seconds_per_edge / ours.seconds_per_edge
        verdict = {"Ratio": figure(ratio), "Target": at_most(TARGET_SLOWDOWN, ratio)}
        rows.append({**_graph_cells(large), **_edge_cells(subgraphs), **verdict})
    yield Table(f"The time for a sampled edge, with {GROWTH} times the triples and a hub", rows)


def _comparison(graph: raykg.KGDataset, ours: Subgraphs, peer: Peer, scale: Scale) -> Table:
    best = max(each.per_second for each in peer.by_workers.values())

    def row(name: str, subgraphs: Subgraphs) -> dict[str, str]:
        return {
            "Loader": name,
            "Nodes a batch": figure(subgraphs.nodes),
            "Edges a batch": figure(subgraphs.edges),
            "Batches a second": figure(subgraphs.per_second),
            "Ratio": figure(subgraphs.per_second / best),
        }

    rows = [
        {**row("raykg", ours), **speedup(ours.per_second / best, TARGET_SPEEDUP)},
        row("raykg, `dtype=torch.int32`", _measure(graph, scale, dtype=torch.int32)),
        row("raykg, `num_actors=0`", _measure(graph, scale, num_actors=0)),
        *(row(f"PyG, {count} workers", each) for count, each in peer.by_workers.items()),
    ]
    return Table(f"Subgraphs from {len(graph.triples['train']):,} triples, beside {peer.versions}", rows)


def graph_with_hub(size: Size, n_edge: int) -> raykg.KGDataset:
    """A skewed graph whose commonest tail ends at least `n_edge` triples."""
    triples = skewed_graph(size).triples["train"].copy()
    tails = triples[:, 2]
    counts = np.bincount(tails)
    hub, n_missing = counts.argmax(), max(n_edge - counts.max(), 0)
    tails[np.flatnonzero(tails != hub)[:n_missing]] = hub
    return dataset_of(size, triples)


def _graph_cells(graph: raykg.KGDataset) -> dict[str, str]:
    triples = graph.triples["train"]
    adjacency = Adjacency.of(triples, graph.n_entity, graph.n_relation_type)
    return {
        "Triples": f"{len(triples):,}",
        "Entities": f"{graph.n_entity:,}",
        "Edges of the largest hub": f"{adjacency.most_edges:,}",
        "Adjacency, bytes a triple": figure((adjacency.starts.nbytes + adjacency.edges.nbytes) / len(triples)),
    }


def _edge_cells(subgraphs: Subgraphs) -> dict[str, str]:
    return {"Edges a batch": figure(subgraphs.edges), "ns an edge": figure(subgraphs.seconds_per_edge * 1e9)}
