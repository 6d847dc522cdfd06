"""Each entity's incoming edges in order of time, and sampling a subgraph of the past from them.

A node is an entity at a time, and its edges come from nodes at that same time. So each hop keeps its nodes grouped by
time, and each group looks up its sources in a hash table of its own, which is small enough to stay in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raykg.checks import MAX_ID, integer
from raykg.kernels.bulk_draws import new_stream
from raykg.kernels.kernel import Array, kernel, prefetch
from raykg.kernels.subgraphs import (
    DESTINATION,
    SOURCE,
    TRIPLE,
    TYPE,
    Subgraph,
    choose,
    load_edges,
    place_nodes,
    slot_of,
)

_TIME_BYTES = 8
_LOOK_AHEAD = 64  # edges
_SEARCHES_AT_ONCE = 128


class Past(NamedTuple):
    """Entity e has `edges[starts[e] : starts[e + 1]]`, ordered by time and then by row."""

    starts: Array
    """int32 [entity + 1]"""
    edges: Array
    """int32 [edge, 3]: SOURCE, TYPE, and the row of the TRIPLE."""
    times: Array
    """int64 or float64 [edge]"""
    most_edges: int
    """Of any one entity."""

    @classmethod
    def of(cls, triples: Array, times: Array, n_entity: int, n_relation: int) -> Past:
        """Gives each triple an edge in both directions, and sorts the edges by destination and time."""
        order, n_edge = np.argsort(times, kind="stable"), 2 * len(triples)
        degrees = np.bincount(triples[:, 0], minlength=n_entity) + np.bincount(triples[:, 2], minlength=n_entity)
        starts = _starts(degrees).astype(np.int32)
        edges, edge_times = np.empty((n_edge, 3), np.int32), np.empty(n_edge, times.dtype)
        _deal(triples.take(order, axis=0), order, times[order], n_relation, starts.copy(), edges, edge_times)
        return cls(starts, edges, edge_times, int(degrees.max(initial=0)))

    def most_edges_within(self, window: float | None) -> int:
        """No node, at any time, has more edges than this to draw from."""
        if window is None:
            return self.most_edges
        return _longest_run(self.starts, self.times, _earlier(self.times, window))


def sample_past(
    past: Past,
    seeds: Array,
    seed_times: Array,
    fan_outs: Sequence[int],
    takes_latest: bool,
    window: float | None,
    key: int,
    number: int,
    taken: Array,
) -> Subgraph:
    """Samples from edges with `T - window <= time < T`, and replaces int32 `seeds` with their places among the nodes.

    `seed_times` have the dtype of `past.times`. `taken` is bool [`past.most_edges`], and all false between calls.
    """
    times, group = np.unique(seed_times, return_inverse=True)
    # The nodes that hop h adds at `times[g]` are those from `groups[h, g]` to below `groups[h, g + 1]`.
    groups = np.zeros((len(fan_outs) + 1, len(times) + 1), np.int64)
    order, n_entity, state = np.argsort(group, kind="stable"), len(past.starts) - 1, new_stream(key, number)
    places = seeds[order]
    nodes = _add_nodes(np.empty(0, np.int32), groups[:1], places, _starts(np.bincount(group)), n_entity)
    seeds[order] = places
    edges, edge_times, edge_counts = np.empty((4, 0), np.int32), past.times[:0].copy(), []
    for hop, fan_out in enumerate(fan_outs):
        first_node, first_edge, now = groups[hop, 0], len(edge_times), times.repeat(np.diff(groups[hop]))
        low, high = past.starts.take(nodes[first_node:]), past.starts[1:].take(nodes[first_node:])
        high = _search(past.times, low, high, now)
        if window is not None:
            low = _search(past.times, low, high, _earlier(now, window))
        counts = high - low if fan_out < 0 else np.minimum(high - low, fan_out)
        low, firsts = high - counts if takes_latest else low, first_edge + _starts(counts)
        edges, edge_times = _lengthened(edges, firsts[-1]), _lengthened(edge_times, firsts[-1])
        _draw(edges, edge_times, past.times, low, high, firsts, first_node, state, taken)
        load_edges(edges, first_edge, firsts[-1], past.edges)
        nodes = _add_nodes(nodes, groups[: hop + 2], edges[SOURCE], firsts[groups[hop] - first_node], n_entity)
        edge_counts.append(firsts[-1] - first_edge)
    node_times = np.tile(times, len(groups)).repeat(np.diff(groups).ravel())
    return Subgraph(nodes, edges, groups[:, -1] - groups[:, 0], np.array(edge_counts), node_times, edge_times)


def _starts(counts: Array) -> Array:
    return np.concatenate([[0], counts]).cumsum(dtype=np.int64)


def _earlier(times: Array, window: float) -> Array:
    """`times - window`, but for integers no less than int64 can hold."""
    return (np.maximum(times, np.iinfo(np.int64).min + window) if times.dtype.kind == "i" else times) - window


def _lengthened(array: Array, length: int) -> Array:
    longer = np.empty((*array.shape[:-1], integer("a subgraph's number of edges", length, 0, MAX_ID // 2)), array.dtype)
    longer[..., : array.shape[-1]] = array
    return longer


@kernel
def _deal(
    triples: Array, rows: Array, times: Array, n_relation: int, ends: Array, edges: Array, edge_times: Array
) -> None:
    """A counting sort by destination, of triples that are in order of time. `ends` begins as each entity's start."""
    for i in range(len(triples)):
        for way in range(2):
            source, target = triples[i, 2 * way], triples[i, 2 - 2 * way]
            place, ends[target] = ends[target], ends[target] + 1
            edges[place, SOURCE], edges[place, TYPE] = source, triples[i, 1] + way * n_relation
            edges[place, TRIPLE], edge_times[place] = rows[i], times[i]


@kernel
def _longest_run(starts: Array, times: Array, earliest: Array) -> int:
    longest = 0
    for entity in range(len(starts) - 1):
        first = starts[entity]
        for last in range(starts[entity], starts[entity + 1]):
            while times[first] < earliest[last]:
                first += 1
            longest = max(longest, last + 1 - first)
    return longest


@kernel
def _search(times: Array, low: Array, high: Array, limits: Array) -> Array:
    """For each node, the first place from its `low` to its `high` whose time is not before its limit.

    Many binary searches take their steps in turn, so that none waits for its own cache miss.
    """
    low, high, address = low.copy(), high.copy(), np.int64(times.ctypes.data)
    unfinished = np.empty(_SEARCHES_AT_ONCE, np.uint64)
    for first in range(0, len(low), _SEARCHES_AT_ONCE):
        n_left = 0
        for node in range(first, min(first + _SEARCHES_AT_ONCE, len(low))):
            prefetch(address + _TIME_BYTES * ((np.int64(low[node]) + high[node]) >> 1))
            unfinished[n_left] = node
            n_left += low[node] < high[node]
        while n_left:
            n_stepping, n_left = n_left, 0
            for each in unfinished[:n_stepping]:
                start, end = np.int64(low[each]), np.int64(high[each])
                middle = (start + end) >> 1
                is_earlier = times[np.uint64(middle)] < limits[each]
                start, end = start + is_earlier * (middle + 1 - start), middle + is_earlier * (end - middle)
                prefetch(address + _TIME_BYTES * ((start + end) >> 1))
                low[each], high[each], unfinished[np.uint64(n_left)] = start, end, each
                n_left += start < end
    return low


@kernel
def _draw(
    edges: Array,
    edge_times: Array,
    times: Array,
    low: Array,
    high: Array,
    firsts: Array,
    first_node: int,
    state: Array,
    taken: Array,
) -> None:
    """Node i draws the edges from `firsts[i]` to below `firsts[i + 1]` among the positions `low[i]` to `high[i]`.

    It writes their destinations and times, and leaves their positions in the TRIPLE row.
    """
    positions, address, last = edges[TRIPLE], np.int64(times.ctypes.data), firsts[-1] - 1
    for node in range(len(low)):
        choose(positions, firsts[node], firsts[node + 1] - firsts[node], high[node] - low[node], state, taken)
        for edge in range(firsts[node], firsts[node + 1]):
            edges[DESTINATION, np.uint64(edge)] = first_node + node
            positions[np.uint64(edge)] += low[node]
    for edge in range(firsts[0], last + 1):
        prefetch(address + _TIME_BYTES * np.int64(positions[np.uint64(min(edge + _LOOK_AHEAD, last))]))
        edge_times[np.uint64(edge)] = times[np.uint64(positions[np.uint64(edge)])]


@kernel
def _add_nodes(old: Array, groups: Array, entities: Array, firsts: Array, n_entity: int) -> Array:
    """Returns `old` and the new nodes, whose groups it writes as the last row. `entities` become their places.

    Group g has the entities from `firsts[g]` to below `firsts[g + 1]`.
    """
    nodes = np.empty(len(old) + firsts[-1] - firsts[0] + 1, np.int32)
    n_nodes, table = len(old), np.empty(0, np.int32)
    for node in range(len(old)):
        nodes[node] = old[node]
    for group in range(len(firsts) - 1):
        groups[-1, group], most_nodes, n_slots = n_nodes, firsts[group + 1] - firsts[group], 1
        for hop in range(len(groups) - 1):
            most_nodes += groups[hop, group + 1] - groups[hop, group]
        while n_slots < min(8 * most_nodes, n_entity):  # so sparse that collisions, which are mispredicted, are rare
            n_slots *= 2
        if n_slots > len(table):
            table = np.empty(n_slots, np.int32)
        places = table[:n_slots]
        places[:] = 0
        for hop in range(len(groups) - 1):
            for node in range(groups[hop, group], groups[hop, group + 1]):
                places[slot_of(nodes[node], nodes, places, n_entity)] = node + 1
        n_nodes = place_nodes(entities[firsts[group] : firsts[group + 1]], nodes, places, n_entity, n_nodes)
    groups[-1, -1] = n_nodes
    return nodes[:n_nodes]
