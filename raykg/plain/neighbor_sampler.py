"""Subgraphs around any entities, sampled in the caller's process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raykg import checks
from raykg.collation.sample_list import Batch
from raykg.graph.whole import check_has_time
from raykg.ids.hashing import digest
from raykg.ids.times import as_ticks
from raykg.kernels.kernel import Array
from raykg.kernels.streams import derive_key
from raykg.plain.loaders import checked_id_dtype
from raykg.plain.neighbors import Edges, Neighborhoods, check_options, edge_splits, write_padded
from raykg.plain.rows import SharedGraph
from raykg.store.store import open_graph


class NeighborSampler:
    """Samples a subgraph around given entities, so that a score function can encode its queries and candidates.

    There are no rows, so no edge is left out. The draws depend only on `seed` and the arguments of a call.

    Args:
        graph: A `KGDataset`, a `Store`, or the path of a store or of files of triples.
        split: The split that is being asked about. With a time, its history gives the edges by default.
        neighbors: As for `TripleLoader`, like all the arguments that follow.
        neighbor_split: The splits that give the edges.
        neighbor_exclude: It has no effect, and is here so that one dict of options suits a loader and a sampler.
        neighbor_order: "uniform" or, with a time, "latest".
        window: With a time, how many ticks to look back.
        pad_to: (nodes, edges), for fixed shapes.
        seed: For the draws.
        dtype: Of ids: `torch.int64` or `torch.int32`.

    Raises:
        ValueError: A setting does not suit the graph.
    """

    def __init__(
        self,
        graph: Any,
        split: str = "train",
        *,
        neighbors: Sequence[int],
        neighbor_split: str | Sequence[str] | None = None,
        neighbor_exclude: str = "pair",
        neighbor_order: str = "uniform",
        window: float | None = None,
        pad_to: tuple[int, int] | None = None,
        seed: int = 0,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        self._graph = graph = open_graph(graph)
        check_options(graph, neighbors, neighbor_exclude, neighbor_order, window, pad_to)
        self._id_dtype, self._seed = checked_id_dtype(dtype), checks.integer("seed", seed)
        names = edge_splits(graph, checks.choice("split", split, graph.splits), neighbor_split)
        edges = Edges.of(SharedGraph(graph), names, split, neighbor_exclude)
        self._stage = Neighborhoods.of(edges, neighbors, neighbor_order, window, pad_to)

    def __call__(self, entities: Any, time: Any = None) -> Batch:
        """Samples the subgraph that has `entities` as its seeds. The first call builds the index.

        Args:
            entities: Ids, in any shape.
            time: For a graph with a time, ticks or dates: one for all the entities, or one for each. An axis of length
                1 is repeated, so that times [B, 1] suit entities [B, K].

        Returns:
            The fields of a loader's subgraph, and `seed_index`, which has the entities' shape and their places in
            `n_id`. If `entities` is a tensor, they are on its device.

        Raises:
            ValueError: An id is out of range, or `time` does not suit the graph or the entities.
        """
        device = entities.device if isinstance(entities, torch.Tensor) else None
        ids = checks.rectangular("entities", entities if device is None else entities.cpu())
        checks.in_range("entities", ids, self._graph.n_entity)
        seeds, times = ids.astype(np.int32).ravel(), self._times(time, ids.shape)
        key = derive_key(f"neighbor sampler {digest(seeds, times)}", self._seed)
        stage = replace(self._stage, largest=self._stage.at_most(len(seeds), max(len(np.unique(times)), 1)))
        subgraph = stage.sample(seeds, times, key, 0, stage.new_scratch())
        fields = stage.subgraph_fields(self._id_dtype)
        arrays = {
            name: write_padded(np.empty(shape, fields[name].dtype), values, padding)
            for name, (values, shape, padding) in stage.arrays(subgraph, "the subgraph").items()
        }
        arrays["seed_index"] = seeds.astype(self._id_dtype).reshape(ids.shape)
        return Batch({name: torch.as_tensor(values, device=device or "cpu") for name, values in arrays.items()})

    def _times(self, time: Any, shape: tuple[int, ...]) -> Array:
        """[seed]. Without a time it is empty, as are the runs of edges to leave out."""
        if time is None and self._graph.has_time:
            raise ValueError("the graph has a time, so pass time=, such as queries.time: only earlier edges are drawn")
        if time is None:
            return np.empty(0, np.int64)
        check_has_time(self._graph, "time")
        ticks = as_ticks("time", time, self._graph.time_unit, self._stage.edges.time_dtype)
        if ticks.size == 1:
            ticks = ticks.reshape(())
        elif ticks.ndim != len(shape) or any(length not in (1, full) for length, full in zip(ticks.shape, shape)):
            raise ValueError(
                f"time must be one time, or have the entities' shape {list(shape)}, not {list(ticks.shape)}"
            )
        return np.broadcast_to(ticks, shape).flatten()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._stage.settings().items())
        return f"<NeighborSampler: {self._stage.edges.n_edge:,} edges, {settings}>"
