"""The stage that samples a subgraph around each batch, in PyG's conventions, without the batch's own triples."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raykg import checks
from raykg.batches.stage import AtMost, Field, Length, Stage
from raykg.kernels.kernel import Array
from raykg.kernels.subgraphs import (
    DESTINATION,
    SOURCE,
    TRIPLE,
    TYPE,
    Adjacency,
    Scratch,
    edges_of_triples,
    sample_subgraph,
)
from raykg.plain.layout import PlainLayout, PlainWork
from raykg.plain.rows import Rows, Split, derive
from raykg.plain.triples import IDS
from raykg_actors.derived import SharedValue


@dataclass(frozen=True, eq=False)
class Neighborhoods(Stage):
    """Samples a subgraph around each batch's entities, without the batch's own triples."""

    adjacency: SharedValue[Adjacency]
    n_entity: int
    n_relation: int
    n_edge: int
    fan_outs: tuple[int, ...]
    pad_to: tuple[int, int] | None
    seeds: tuple[str, ...] = ()
    """The fields whose entities the subgraph starts from."""
    most_seeds: int = 0
    _spare: list[Scratch] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, served: Rows, split: Split, neighbors: Any, pad_to: Any) -> Neighborhoods:
        if not isinstance(neighbors, (list, tuple, np.ndarray)) or not len(neighbors):
            raise TypeError(f"neighbors must be a list with a number for each hop, such as [15, 10], not {neighbors!r}")
        fan_outs = tuple(checks.integer("each of neighbors", each, -1, checks.MAX_ID) for each in neighbors)
        if pad_to is not None:
            if not isinstance(pad_to, (list, tuple)) or len(pad_to) != 2:
                raise TypeError(f"pad_to must be a pair of (nodes, edges), not {pad_to!r}")
            pad_to = checks.integer("pad_to's nodes", pad_to[0], 2), checks.integer("pad_to's edges", pad_to[1])
        n_edge = checks.integer("the number of edges, two for each triple,", 2 * split.n_triple, 0, checks.MAX_ID)
        checks.integer("the number of edge types, two for each relation,", 2 * served.n_relation, 0, checks.MAX_ID)
        adjacency = derive(Adjacency.of, split.triples, served.n_entity, served.n_relation)
        return cls(adjacency, served.n_entity, served.n_relation, n_edge, fan_outs, pad_to)

    def around(self, layout: PlainLayout) -> Neighborhoods:
        """The stage that starts from all the fields of entities that `layout` has."""
        return replace(self, seeds=tuple(layout.entity_fields), most_seeds=layout.most_entities)

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return *IDS, *self.seeds

    @property
    def _largest(self) -> tuple[int, int]:
        """The most nodes, and edges, that any subgraph can have."""
        n_nodes = reached = min(self.most_seeds, self.n_entity)
        n_edges, widths = 0, [self.n_edge if each < 0 else each for each in self.fan_outs]
        for width in widths:
            added = min(reached * width, self.n_edge)
            reached = min(added, self.n_entity)
            n_nodes, n_edges = n_nodes + reached, n_edges + added
        return min(n_nodes, self.n_entity), min(n_edges, self.n_edge, self.n_entity * max(widths))

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return dict(zip(("node", "edge"), self.pad_to or map(AtMost, self._largest)))

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        dtype, n_hops = layout.id_dtype, len(self.fan_outs)
        masks = {"node_mask": Field(("node",), "bool"), "edge_mask": Field(("edge",), "bool")}
        return {
            "n_id": Field(("node",), dtype),
            "edge_index": Field((2, "edge"), dtype),
            **{name: Field(("edge",), dtype) for name in ("edge_type", "e_id")},
            "num_sampled_nodes": Field((n_hops + 1,), "int64"),
            "num_sampled_edges": Field((n_hops,), "int64"),
            **{f"{name}_index": layout.fields[name] for name in self.seeds},
            **(masks if self.pad_to else {}),
        }

    def open(self, layout: PlainLayout, partition: Any) -> Neighborhoods:
        return replace(self)  # with scratch memory of its own, which is never pickled

    def fill(self, work: PlainWork) -> None:
        starts, incoming, largest_degree = self.adjacency.get()
        starts, incoming, n_batches = checks.frozen(starts), checks.frozen(incoming), len(work.numbers)
        try:
            scratch = self._spare.pop()
        except IndexError:  # it is the first call, or another thread has the scratch memory
            scratch = Scratch.of(*self._largest, self.n_entity, largest_degree)
        seeds = work.entities()
        node_counts = np.empty((n_batches, len(self.fan_outs) + 1), np.int64)
        edge_counts = np.empty((n_batches, len(self.fan_outs)), np.int64)
        fan_outs, key, triples = np.array(self.fan_outs, np.int64), work.key("neighbors"), list(map(work.read, IDS))
        for batch, (number, head, relation, tail) in enumerate(zip(work.numbers, *triples)):
            runs = np.unique(edges_of_triples(starts, incoming, head, relation, tail, self.n_relation))
            counts = node_counts[batch], edge_counts[batch]
            sample_subgraph(seeds[batch], fan_outs, key, number, starts, incoming, runs[runs > 0], scratch, *counts)
            self._write(work, batch, scratch.nodes[: counts[0].sum()], scratch.edges[:, : counts[1].sum()])
        self._spare.append(scratch)

        work.put("num_sampled_nodes", node_counts)
        work.put("num_sampled_edges", edge_counts)
        work.put_entity_indices(seeds)

    def _write(self, work: PlainWork, batch: int, nodes: Array, edges: Array) -> None:
        if self.pad_to and (len(nodes) >= self.pad_to[0] or edges.shape[1] > self.pad_to[1]):
            raise ValueError(
                f"batch {work.numbers[batch]} has {len(nodes):,} nodes and {edges.shape[1]:,} edges, which do not fit "
                f"pad_to={self.pad_to}, whose last node is always padding. Every batch fits "
                f"pad_to={(self._largest[0] + 1, self._largest[1])}"
            )
        values_and_padding = {
            "n_id": (nodes, 0),
            "edge_index": (edges[SOURCE :: DESTINATION - SOURCE], self.pad_to and self.pad_to[0] - 1),
            "edge_type": (edges[TYPE], 0),
            "e_id": (edges[TRIPLE], 0),
            "node_mask": (np.broadcast_to(True, nodes.shape), False),
            "edge_mask": (np.broadcast_to(True, edges.shape[1:]), False),
        }
        for name, (values, padding) in values_and_padding.items():
            if name in work:
                length = values.shape[-1]
                shape = work.layout.shape(work.fields[name]) if self.pad_to else values.shape
                target = work.claim_one(name, batch, shape)
                target[..., :length] = values
                target[..., length:] = padding or 0
