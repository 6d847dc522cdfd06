"""The index of the past, and the runs of edges that rows leave out, against the obvious slow versions."""

import numpy as np
import pytest

from raykg.kernels.past import Past
from raykg.kernels.subgraphs import Adjacency, left_out_by

N_ENTITY, N_RELATION = 6, 3


def triples_and_edges(rng):
    """Each edge is (destination, source, type, row)."""
    triples = rng.integers([5, N_RELATION, 5], size=(rng.integers(200), 3)).astype(np.int32)
    both_ways = [[(t, h, r, row), (h, t, r + N_RELATION, row)] for row, (h, r, t) in enumerate(triples.tolist())]
    return triples, [edge for pair in both_ways for edge in pair]


@pytest.mark.parametrize("seed", range(6))
def test_the_past_is_in_order_of_time_and_row(seed):
    rng = np.random.default_rng(seed)
    triples, edges = triples_and_edges(rng)
    times = rng.integers(-9, 9, len(triples)) * [1, 0.5][seed % 2]
    past = Past.of(triples, times, N_ENTITY, N_RELATION)
    found = np.column_stack([np.arange(N_ENTITY).repeat(np.diff(past.starts)), past.edges])
    assert list(map(tuple, found.tolist())) == sorted(edges, key=lambda edge: (edge[0], times[edge[3]], edge[3]))
    np.testing.assert_array_equal(past.times, times[found[:, 3]])
    within = [sum(edge[0] == t and 0 <= times[row] - times[edge[3]] <= 3 for edge in edges) for t, _, _, row in edges]
    assert past.most_edges_within(3) == max(within, default=0)


def test_the_past_takes_at_most_48_bytes_a_triple():
    apart = np.arange(3000, dtype=np.int32).reshape(-1, 3) * np.int32([2, 0, 2]) // 3  # no entity or time twice
    past = Past.of(apart, np.arange(1000), 2000, 1)
    assert past.starts[1:].nbytes + past.edges.nbytes + past.times.nbytes <= 48 * 1000


@pytest.mark.parametrize("whole_pairs", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_rows_leave_out_their_own_edges_or_their_pairs(seed, whole_pairs):
    rng = np.random.default_rng(seed)
    adjacency = Adjacency.of(triples_and_edges(rng)[0], N_ENTITY, N_RELATION)
    rows = rng.integers([N_ENTITY, 2 * N_RELATION, N_ENTITY], size=(5, 3))
    own = {(h, r, t) for h, r, t in rows.tolist()} | {(t, (r + 3) % 6, h) for h, r, t in rows.tolist()}
    own = {(h, r, t) for h, _, t in own for r in range(6)} if whole_pairs else own
    edges = zip(*adjacency.edges[:, :2].T, np.arange(N_ENTITY).repeat(np.diff(adjacency.starts)))
    runs = left_out_by(adjacency.starts, adjacency.edges, rows.T.copy(), N_RELATION, whole_pairs)
    found = [place for run in runs for place in range(run >> 32, run & 0xFFFFFFFF)]
    assert found == [place for place, edge in enumerate(edges) if edge in own]
    assert len(found) <= adjacency.most_left_out(5)
