"""Each entity's incoming edges, and sampling a subgraph from them, hop by hop.

Nearly all the time goes on loads that miss the cache. So a hop first chooses all its edges, then loads them, and then
looks up their sources: in each of those loops, many loads can be in flight at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raykg.kernels.answers import map_buckets
from raykg.kernels.bulk_draws import draw_one, new_stream
from raykg.kernels.kernel import Array, inline, kernel, prefetch
from raykg.kernels.positives import prefetch_triple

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

    def most_left_out(self, n_rows: int) -> int:
        """No `n_rows` rows leave out more edges than this, by either rule."""
        is_first = np.ones(len(self.edges) + 1, np.bool_)
        is_first[1:-1] = self.edges[1:, SOURCE] != self.edges[:-1, SOURCE]
        is_first[self.starts] = True
        return int(np.sort(np.diff(np.flatnonzero(is_first)))[-2 * n_rows :].sum())


def left_out_by(starts: Array, edges: Array, rows: Sequence[Array], n_relation: int, whole_pairs: bool) -> Array:
    """int64, ascending: `first << 32 | end` for each run of edges that some triples, or inverses, leave out.

    `rows` are their heads, relations and tails. With `whole_pairs`, a run has every edge from one end to the other.
    """
    runs = np.unique(_runs(starts, edges, rows[0], rows[1], rows[2], n_relation, whole_pairs))
    return np.asarray(runs[runs > 0])


@kernel
def _runs(
    starts: Array, edges: Array, head: Array, relation: Array, tail: Array, n_relation: int, whole_pairs: bool
) -> Array:
    """Two runs for each row, or 0 in place of one that has no edges."""
    runs = np.empty(2 * len(head), np.int64)
    for i in range(len(head)):
        kind, source, target = np.int64(relation[i]), np.int64(head[i]), np.int64(tail[i])
        for way in range(2):
            least, n_types = (source << 32, 1 << 32) if whole_pairs else (source << 32 | kind, 1)
            first, high = _first_from(edges, starts[target], starts[target + 1], least), starts[target + 1]
            # Most runs are short, and so lie in the cache line that the search has just loaded.
            end, step = first, 1
            while end + step <= high and _key(edges, end + step - 1) < least + n_types:
                end, step = end + step, 2 * step
            end = _first_from(edges, end, min(end + step - 1, high), least + n_types)
            runs[2 * i + way] = first << 32 | end if end > first else 0
            kind, source, target = (kind + n_relation) % (2 * n_relation), target, source
    return runs


@inline
def _key(edges: Array, place: Any) -> np.int64:
    return np.int64(np.int64(edges[place, SOURCE]) << 32 | edges[place, TYPE])


@inline
def _first_from(edges: Array, low: Any, high: Any, key: np.int64) -> np.int64:
    """The first place from `low` to `high` whose source and type are not below `key`."""
    place, size = np.int64(low), np.int64(high) - low
    while size:
        half = size >> 1
        if _key(edges, place + half) < key:
            place, size = place + half + 1, size - half - 1
        else:
            size = half
    return place


DESTINATION = 3
_LOOK_AHEAD = 32


class Subgraph(NamedTuple):
    """The seeds and then each hop's new nodes, and each hop's edges."""

    nodes: Array
    """int32 [node]: global ids."""
    edges: Array
    """int32 [4, edge]: SOURCE, TYPE, TRIPLE and DESTINATION, with the two ends as places in `nodes`."""
    node_counts: Array
    """int64 [hop + 1]"""
    edge_counts: Array
    """int64 [hop]"""
    node_times: Array | None = None
    edge_times: Array | None = None


class Scratch(NamedTuple):
    """Room for the largest subgraph. Memory that no subgraph reaches is never touched."""

    nodes: Array
    edges: Array
    """As in a `Subgraph`."""
    places: Array
    """A hash table of each node's place, plus one. Between calls it is all zeros."""
    taken: Array
    """bool: which of one node's edges have been drawn. Between calls it is all false."""

    @classmethod
    def of(cls, most_nodes: int, most_edges: int, n_entity: int, largest_degree: int) -> Scratch:
        """Room for a subgraph of at most these sizes."""
        n_slots = 1 << (min(2 * most_nodes, n_entity) - 1).bit_length()
        nodes, edges = np.empty(most_nodes + 1, np.int32), np.empty((4, most_edges), np.int32)
        return cls(nodes, edges, np.zeros(n_slots, np.int32), np.zeros(largest_degree, np.bool_))


@kernel
def sample_subgraph(
    seeds: Array,
    fan_outs: Array,
    key: int,
    number: int,
    starts: Array,
    incoming: Array,
    left_out: Array,
    scratch: Scratch,
    node_counts: Array,
    edge_counts: Array,
) -> None:
    """Fills `scratch` and the counts for each hop, and replaces int32 `seeds` with their places among the nodes.

    `left_out` is what `left_out_by` gave. Only seeds may have any such edges.
    """
    nodes, edges, places, taken = scratch
    state, n_entity = new_stream(key, number), len(starts) - 1
    # The edges that are left out of the runs before each, and where each run starts among the edges that remain.
    n_before = np.zeros(len(left_out) + 1, np.int64)
    for run in range(len(left_out)):
        n_before[run + 1] = n_before[run] + (left_out[run] & 0xFFFFFFFF) - (left_out[run] >> 32)
    gaps = (left_out >> 32) - n_before[:-1]

    first_node, n_edges = 0, 0
    n_nodes = node_counts[0] = place_nodes(seeds, nodes, places, n_entity, np.int64(0))  # type: ignore[arg-type]
    for hop in range(len(fan_outs)):
        first_edge = n_edges
        for node in range(first_node, n_nodes):
            prefetch(np.int64(starts.ctypes.data) + 4 * np.int64(nodes[min(node + _LOOK_AHEAD, n_nodes - 1)]))
            low, high = np.int64(starts[nodes[node]]), np.int64(starts[nodes[node] + 1])
            first_run = end_run = 0
            if hop == 0:
                first_run, end_run = _count_below(left_out, low << 32), _count_below(left_out, high << 32)
                low, high = low - n_before[first_run], high - n_before[end_run]
            n_chosen = high - low if fan_outs[hop] < 0 else min(high - low, fan_outs[hop])
            choose(edges[TRIPLE], n_edges, n_chosen, high - low, state, taken)
            for edge in range(n_edges, n_edges + n_chosen):
                edges[DESTINATION, np.uint64(edge)] = node
                edges[TRIPLE, np.uint64(edge)] += low
            for edge in range(n_edges, n_edges + n_chosen if hop == 0 else 0):
                n_runs = first_run + _count_below(gaps[first_run:end_run], edges[TRIPLE, edge] + 1)
                edges[TRIPLE, edge] += n_before[n_runs]
            n_edges += int(n_chosen)
        load_edges(edges, first_edge, n_edges, incoming)
        first_node, n_nodes = n_nodes, place_nodes(edges[SOURCE][first_edge:n_edges], nodes, places, n_entity, n_nodes)
        node_counts[hop + 1], edge_counts[hop] = n_nodes - first_node, n_edges - first_edge
    for node in range(n_nodes - 1, -1, -1):  # backwards, so that each search finds the table as its node found it
        places[slot_of(nodes[node], nodes, places, n_entity)] = 0


@inline
def choose(out: Array, first: int, n: Any, among: Any, state: Array, taken: Array) -> None:
    """Writes `n` distinct numbers below `among` from `out[first]` on, by Floyd's method, which takes `n` draws."""
    if n == among:
        for i in range(n):
            out[np.uint64(first + i)] = i
        return
    for i in range(n):
        top = among - n + i
        drawn = draw_one(state, top + 1)
        drawn = top if taken[np.uint64(drawn)] else drawn
        out[np.uint64(first + i)], taken[np.uint64(drawn)] = drawn, True
    for i in range(n):
        taken[np.uint64(out[np.uint64(first + i)])] = False


@kernel
def load_edges(edges: Array, first: int, end: int, incoming: Array) -> None:
    """Replaces the edges' positions, in their TRIPLE row, with what `incoming` has there."""
    address = np.int64(incoming.ctypes.data)
    for edge in range(first, end):
        prefetch_triple(address, edges[TRIPLE, np.uint64(min(edge + 2 * _LOOK_AHEAD, end - 1))])
        position = np.uint64(edges[TRIPLE, np.uint64(edge)])
        for column in (SOURCE, TYPE, TRIPLE):
            edges[np.uint64(column), np.uint64(edge)] = incoming[position, np.uint64(column)]


@kernel
def place_nodes(entities: Array, nodes: Array, places: Array, n_entity: int, n_nodes: int) -> int:
    """Replaces `entities` with their places in `nodes`, adding those that are new. It returns the number of nodes."""
    address, last = np.int64(places.ctypes.data), len(entities) - 1
    for i in range(len(entities)):
        prefetch(address + 4 * np.int64(_first_slot(entities[np.uint64(min(i + _LOOK_AHEAD, last))], places, n_entity)))
        slot = slot_of(entities[i], nodes, places, n_entity)
        # Whether an entity is new cannot be predicted, so this has no branch.
        is_new = places[slot] == 0
        nodes[np.uint64(n_nodes)] = entities[i]
        n_nodes += is_new
        places[slot] += is_new * n_nodes
        entities[i] = places[slot] - 1
    return n_nodes


@inline
def _first_slot(entity: int, places: Array, n_entity: int) -> np.uint64:
    if len(places) >= n_entity:
        return np.uint64(entity)
    return np.uint64(np.uint32(np.uint32(entity) * np.uint32(0x9E3779B1))) * np.uint64(len(places)) >> np.uint64(32)


@inline
def slot_of(entity: int, nodes: Array, places: Array, n_entity: int) -> np.uint64:
    """Where the entity is in the hash table, or where it would go."""
    slot = _first_slot(entity, places, n_entity)
    while len(places) < n_entity and places[slot] and nodes[np.uint64(places[slot] - 1)] != entity:
        slot = (slot + np.uint64(1)) & np.uint64(len(places) - 1)
    return slot


@kernel
def _count_below(ascending: Array, value: Any) -> int:
    place, size = 0, len(ascending)
    while size:
        half = size >> 1
        place, size = (place + half + 1, size - half - 1) if ascending[place + half] < value else (place, half)
    return place
