"""Each entity's incoming edges. Triple (h, r, t) gives one from h to t of type r, and one back of type r + R."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from raykg.kernels.answers import map_buckets
from raykg.kernels.kernel import Array, inline, kernel

SOURCE, TYPE, TRIPLE = 0, 1, 2


class Adjacency(NamedTuple):
    """Entity e has `edges[starts[e] : starts[e + 1]]`, ordered by source and type, so that equal ones lie together."""

    starts: Array
    """int32 [entity + 1]"""
    edges: Array
    """int32 [edge, 3]: SOURCE, TYPE, and the row of the TRIPLE."""
    most_edges: int
    """Of any one entity."""

    @classmethod
    def of(cls, triples: Array, n_entity: int, n_relation: int) -> Adjacency:
        """Gives each triple an edge in both directions, and sorts the edges by destination."""
        (head, relation, tail), n_triple = triples.T, len(triples)
        keys = np.concatenate([tail, head], dtype=np.int64)
        degrees = np.bincount(keys, minlength=n_entity)
        keys <<= 32
        keys[:n_triple] |= head
        keys[n_triple:] |= tail
        starts, edges = np.append(0, degrees.cumsum()).astype(np.int32), np.empty((len(keys), 3), np.int32)

        def fill(some: Array, numbers: Array) -> None:
            if len(some):
                is_back = numbers >= n_triple
                rows = numbers - n_triple * is_back
                types = relation[rows] + n_relation * is_back
                order, first = np.lexsort((types, some)), starts[some.min() >> 32]
                edges[first : first + len(some)] = np.column_stack([some & 0xFFFFFFFF, types, rows])[order]

        map_buckets(fill, keys, np.arange(len(keys), dtype=np.int32))
        return cls(starts, edges, int(degrees.max(initial=0)))


@kernel
def edges_of_triples(starts: Array, edges: Array, head: Array, relation: Array, tail: Array, n_relation: int) -> Array:
    """int64: `first << 32 | end` for each run of edges that these triples, or inverses, give, or 0 for no edges."""
    runs = np.empty(2 * len(head), np.int64)
    for i in range(len(head)):
        kind, source, target = np.int64(relation[i]), np.int64(head[i]), np.int64(tail[i])
        for way in range(2):
            first = _first_from(edges, starts[target], starts[target + 1], source << 32 | kind)
            end = first
            if first < starts[target + 1] and edges[first, SOURCE] == source and edges[first, TYPE] == kind:
                end = _first_from(edges, first, starts[target + 1], (source << 32 | kind) + 1)
            runs[2 * i + way] = first << 32 | end if end > first else 0
            kind, source, target = (kind + n_relation) % (2 * n_relation), target, source
    return runs


@inline
def _first_from(edges: Array, low: Any, high: Any, key: np.int64) -> np.int64:
    """The first place from `low` to `high` whose source and type are not below `key`."""
    place, size = np.int64(low), np.int64(high) - low
    while size:
        half = size >> 1
        if np.int64(edges[place + half, SOURCE]) << 32 | edges[place + half, TYPE] < key:
            place, size = place + half + 1, size - half - 1
        else:
            size = half
    return place
