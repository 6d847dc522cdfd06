"""The stages that give each batch a sampled subgraph, in PyG's conventions, or the edges that it must not see."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.stage import AtMost, Field, Length, Stage
from raykg.graph.shards import joined_ranges
from raykg.graph.whole import WholeGraph, check_has_time, history_splits, listed_splits
from raykg.kernels.kernel import Array
from raykg.kernels.past import Past, sample_past
from raykg.kernels.subgraphs import (
    DESTINATION,
    SOURCE,
    TRIPLE,
    TYPE,
    Adjacency,
    Scratch,
    Subgraph,
    left_out_by,
    sample_subgraph,
)
from raykg.plain.layout import PlainLayout, PlainWork
from raykg.plain.rows import SharedGraph, compute, derive
from raykg.plain.triples import IDS
from raykg_actors.shared_values import SharedValue

EXCLUSIONS = ("pair", "triple")


def edge_splits(graph: WholeGraph, split: str, neighbor_split: str | Sequence[str] | None) -> list[str]:
    """The splits whose triples, joined in this order, are the edges for the rows of `split`."""
    if neighbor_split is None and graph.has_time:
        return history_splits(graph, split)
    return listed_splits(graph, "train" if neighbor_split is None else neighbor_split, "neighbor_split")


def check_options(graph: WholeGraph, neighbors: Any, exclude: Any, order: Any, window: Any, pad_to: Any) -> None:
    """Refuses an option of neighbourhoods that would have no effect."""
    checks.choice("neighbor_exclude", exclude, EXCLUSIONS)
    is_latest = checks.choice("neighbor_order", order, ("uniform", "latest")) == "latest"
    for option, is_given in {"neighbor_order='latest'": is_latest, "window": window is not None}.items():
        if is_given:
            check_has_time(graph, option)
        if is_given and neighbors is None:
            raise ValueError(f"{option} chooses the edges of subgraphs, so it needs neighbors too")
    if pad_to is not None and neighbors is None:
        raise ValueError("pad_to gives subgraphs fixed shapes, so it needs neighbors too")


@dataclass(frozen=True, eq=False)
class Edges:
    """Some splits' triples, each as an edge in both directions, and which of them a batch's rows leave out."""

    index: SharedValue[Any]
    """A `Past` if the graph has a time, and otherwise an `Adjacency`."""
    n_entity: int
    n_relation: int
    n_edge: int
    time_dtype: str | None
    exclude: str | None
    """The rule that applies to the served split: "pair", "triple", or with a time, None."""

    @classmethod
    def of(cls, shared: SharedGraph, names: Sequence[str], served: str, exclude: str) -> Edges:
        """The edges of the splits called `names`, for the rows of the split `served`."""
        graph, splits = shared.graph, [shared.split(name) for name in names]
        n_edge = 2 * sum(split.n_triple for split in splits)
        checks.integer("the number of edges, two for each triple,", n_edge, 0, checks.MAX_ID)
        checks.integer("the number of edge types, two for each relation,", 2 * graph.n_relation_type, 0, checks.MAX_ID)
        counts, arrays = (graph.n_entity, graph.n_relation_type), [split.triples for split in splits]
        if graph.has_time:
            past = derive(_past, *counts, *arrays, *(split.columns["time"] for split in splits))
            return cls(past, *counts, n_edge, graph.extra_dtypes["time"].name, None)
        return cls(
            derive(_adjacency, *counts, *arrays), *counts, n_edge, None, exclude if served in names else "triple"
        )

    def read_only(self) -> Any:
        """The index, with arrays as an actor gets them, so that each kernel is compiled only once."""
        *arrays, most_edges = index = self.index.get()
        return type(index)(*map(checks.frozen, arrays), most_edges)

    def left_out(self, work: PlainWork) -> Iterator[Array]:
        """For each batch, the runs of the `Adjacency` that it must not see."""
        starts, edges, _ = self.read_only()
        for rows in zip(*map(work.read, IDS)):
            yield left_out_by(starts, edges, rows, self.n_relation, self.exclude == "pair")


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _adjacency(n_entity: int, n_relation: int, *triples: Array) -> Adjacency:
    return Adjacency.of(_joined(triples), n_entity, n_relation)


def _past(n_entity: int, n_relation: int, *triples_and_times: Array) -> Past:
    half = len(triples_and_times) // 2
    return Past.of(_joined(triples_and_times[:half]), _joined(triples_and_times[half:]), n_entity, n_relation)


@dataclass(frozen=True, eq=False)
class HiddenEdges(Stage):
    """Writes the places, in `graph.edges`, of the edges that a batch's rows leave out."""

    edges: Edges
    most: int

    reads = IDS

    @classmethod
    def of(cls, edges: Edges, layout: PlainLayout) -> HiddenEdges:
        if edges.time_dtype:
            raise ValueError(
                "return_hidden_edges is for passing messages over the whole graph, which with a time holds each row's "
                "future; use neighbors, or by_time with graph.history"
            )
        return cls(edges, compute(Adjacency.most_left_out, edges.index, layout.most_rows))

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return {"hidden edge": AtMost(self.most)}

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {"hidden_edges": Field(("hidden edge",), layout.id_dtype)}

    def fill(self, work: PlainWork) -> None:
        work.put("hidden_edges", list(map(self._places, self.edges.left_out(work))))

    def _places(self, runs: Array) -> Array:
        starts, ends = runs >> 32, runs & 0xFFFFFFFF
        hidden = self.edges.index.get().edges[joined_ranges(starts, ends - starts)]
        return np.sort(hidden[:, TRIPLE] + self.edges.n_edge // 2 * (hidden[:, TYPE] >= self.edges.n_relation))


@dataclass(frozen=True, eq=False)
class Neighborhoods(Stage):
    """Samples a subgraph around each batch's entities: without the rows' own edges or, with a time, from their past."""

    edges: Edges
    fan_outs: tuple[int, ...]
    takes_latest: bool
    window: float | None
    pad_to: tuple[int, int] | None
    by_time: bool
    """Whether each batch has the rows of one time."""
    widest: int
    """No node draws more edges than this."""
    seeds: tuple[str, ...] = ()
    """The fields whose entities the subgraph starts from."""
    largest: tuple[int, int] = (0, 0)
    """The most nodes, and edges, that a batch's subgraph can have."""
    _spare: list[Scratch] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls, edges: Edges, neighbors: Any, order: str, window: Any, pad_to: Any, by_time: bool = False
    ) -> Neighborhoods:
        """Checks the values of options that have passed `check_options`."""
        if not isinstance(neighbors, (list, tuple, np.ndarray)) or not len(neighbors):
            raise TypeError(f"neighbors must be a list with a number for each hop, such as [15, 10], not {neighbors!r}")
        fan_outs = tuple(checks.integer("each of neighbors", each, -1, checks.MAX_ID) for each in neighbors)
        if pad_to is not None:
            if not isinstance(pad_to, (list, tuple)) or len(pad_to) != 2:
                raise TypeError(f"pad_to must be a pair of (nodes, edges), not {pad_to!r}")
            pad_to = checks.integer("pad_to's nodes", pad_to[0], 2), checks.integer("pad_to's edges", pad_to[1])
        if window is not None:
            from raykg.ids.times import checked_window  # It brings pyarrow, which actors can do without.

            window = checked_window(window, edges.time_dtype)
        widest = edges.n_edge
        if edges.time_dtype and -1 in fan_outs:
            widest = compute(Past.most_edges_within, edges.index, window)
        return cls(edges, fan_outs, order == "latest", window, pad_to, bool(by_time), widest)

    def around(self, layout: PlainLayout) -> Neighborhoods:
        """The stage that starts from all the fields of entities that `layout` has."""
        for name, seeds in layout.entity_fields.items():
            if self.edges.time_dtype and not self.by_time and seeds.shape[0] != "row":
                raise ValueError(
                    f"the rows that share {name} have different times, so it has no one past to sample neighbors from; "
                    "pass by_time=True, or give each row negatives of its own"
                )
        n_times = layout.most_rows if self.edges.time_dtype and not self.by_time else 1
        return replace(self, seeds=tuple(layout.entity_fields), largest=self.at_most(layout.most_entities, n_times))

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return *(("time",) if self.edges.time_dtype else IDS), *self.seeds

    @property
    def advice(self) -> str:
        """What to do if a batch would take too much memory."""
        advice = "That is for the largest possible subgraph. Lower neighbors, batch_size or the number of negatives"
        with_time = ". Each time has nodes of its own, so by_time=True with shared negatives needs far less"
        return advice + with_time * bool(self.edges.time_dtype)

    def settings(self) -> dict[str, Any]:
        """What a saved position knows it by."""
        past = {"neighbor_order": "latest" if self.takes_latest else "uniform", "window": self.window}
        return {"neighbors": list(self.fan_outs), **(past if self.edges.time_dtype else {})}

    def at_most(self, n_seeds: int, n_times: int) -> tuple[int, int]:
        """The most nodes, and edges, of any subgraph whose seeds have so many different times."""
        all_nodes, all_edges = n_times * self.edges.n_entity, n_times * self.edges.n_edge
        n_nodes = reached = min(n_seeds, all_nodes)
        n_edges, widths = 0, [self.widest if each < 0 else each for each in self.fan_outs]
        for width in widths:
            added = min(reached * width, all_edges)
            reached = min(added, all_nodes)
            n_nodes, n_edges = n_nodes + reached, n_edges + added
        return min(n_nodes, all_nodes), min(n_edges, all_edges, all_nodes * max(widths))

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return dict(zip(("node", "edge"), self.pad_to or map(AtMost, self.largest)))

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        indices = {f"{name}_index": layout.fields[name] for name in self.seeds}
        return {**self.subgraph_fields(layout.id_dtype), **indices}

    def subgraph_fields(self, id_dtype: str) -> dict[str, Field]:
        """All the fields but the seeds' places."""
        time_dtype, n_hops = self.edges.time_dtype, len(self.fan_outs)
        return {
            "n_id": Field(("node",), id_dtype),
            "edge_index": Field((2, "edge"), id_dtype),
            **{name: Field(("edge",), id_dtype) for name in ("edge_type", "e_id")},
            **(
                {"n_time": Field(("node",), time_dtype), "edge_time": Field(("edge",), time_dtype)}
                if time_dtype
                else {}
            ),
            "num_sampled_nodes": Field((n_hops + 1,), "int64"),
            "num_sampled_edges": Field((n_hops,), "int64"),
            **{f"{axis}_mask": Field((axis,), "bool") for axis in ("node", "edge") if self.pad_to},
        }

    def open(self, layout: PlainLayout, partition: Any) -> Neighborhoods:
        return replace(self)  # with scratch memory of its own, which is never pickled

    def fill(self, work: PlainWork) -> None:
        try:
            scratch = self._spare.pop()
        except IndexError:  # it is the first call, or another thread has the scratch memory
            scratch = self.new_scratch()
        seeds, key = work.entities(), work.key("neighbors")
        limits = self._seed_times(work) if self.edges.time_dtype else self.edges.left_out(work)
        for batch, (number, limit) in enumerate(zip(work.numbers, limits)):
            subgraph = self.sample(seeds[batch], limit, key, number, scratch)
            for name, (values, shape, padding) in self.arrays(subgraph, f"batch {number}").items():
                if name in work:
                    write_padded(work.claim_one(name, batch, shape), values, padding)
        self._spare.append(scratch)
        work.put_entity_indices(seeds)

    def new_scratch(self) -> Scratch:
        """Memory for `sample`. A subgraph of the past takes its own as it grows."""
        largest = (0, 0) if self.edges.time_dtype else self.largest
        return Scratch.of(*largest, self.edges.n_entity, self.edges.index.get().most_edges)

    def sample(self, seeds: Array, limit: Array, key: int, number: int, scratch: Scratch) -> Subgraph:
        """Replaces int32 `seeds` with their places. `limit` is their times, or else the runs to leave out."""
        index = self.edges.read_only()
        if self.edges.time_dtype:
            options = self.fan_outs, self.takes_latest, self.window
            return sample_past(index, seeds, limit, *options, key, number, scratch.taken)
        fan_outs = np.array(self.fan_outs, np.int64)
        counts = np.empty(len(fan_outs) + 1, np.int64), np.empty(len(fan_outs), np.int64)
        sample_subgraph(seeds, fan_outs, key, number, index.starts, index.edges, limit, scratch, *counts)
        return Subgraph(scratch.nodes[: counts[0].sum()], scratch.edges[:, : counts[1].sum()], *counts)

    def arrays(self, subgraph: Subgraph, subject: str) -> dict[str, tuple[Array, tuple[int, ...], int]]:
        """For each of `subgraph_fields`, its values, its shape with any padding, and what to pad with."""
        nodes, edges = subgraph.nodes, subgraph.edges
        n_nodes, n_edges = self.pad_to or (len(nodes), edges.shape[1])
        if self.pad_to and (len(nodes) >= n_nodes or edges.shape[1] > n_edges):
            raise ValueError(
                f"{subject} has {len(nodes):,} nodes and {edges.shape[1]:,} edges, which do not fit "
                f"pad_to={self.pad_to}, whose last node is always padding. Every batch fits "
                f"pad_to={(self.largest[0] + 1, self.largest[1])}"
            )
        by_node = {"n_id": nodes, "n_time": subgraph.node_times}
        by_edge = {"edge_type": edges[TYPE], "e_id": edges[TRIPLE], "edge_time": subgraph.edge_times}
        if self.pad_to:
            by_node["node_mask"], by_edge["edge_mask"] = np.ones(len(nodes), bool), np.ones(edges.shape[1], bool)
        return {
            **{name: (values, (n_nodes,), 0) for name, values in by_node.items() if values is not None},
            "edge_index": (edges[SOURCE :: DESTINATION - SOURCE], (2, n_edges), n_nodes - 1),
            **{name: (values, (n_edges,), 0) for name, values in by_edge.items() if values is not None},
            "num_sampled_nodes": (subgraph.node_counts, subgraph.node_counts.shape, 0),
            "num_sampled_edges": (subgraph.edge_counts, subgraph.edge_counts.shape, 0),
        }

    def _seed_times(self, work: PlainWork) -> Array:
        """[batch, seed]: each one's row's time. Seeds that rows share are in batches of a single time."""
        times, parts = work.read("time"), []
        for name in self.seeds:
            own = times if work.fields[name].shape[0] == "row" else times[:, :1]
            parts.append(own.repeat(work.read(name).size // own.size, axis=1))
        return np.concatenate(parts, axis=1)


def write_padded(target: Array, values: Array, padding: int) -> Array:
    """Fills the front of `target`'s last axis with `values`, and the rest with `padding`. It returns `target`."""
    target[..., : values.shape[-1]] = values
    target[..., values.shape[-1] :] = padding
    return target
