"""Weights that play down triples whose (head, relation) or (relation, tail) is common."""

from __future__ import annotations

from functools import partial

import numpy as np

from raykg.graph.deferred import PerTriple, map_rows
from raykg.graph.partition import HEAD, TAIL
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.queries import query_keys
from raykg.kernels.kernel import Array


def frequency_weights(triples: PartitionedTripleSet, smoothing: float) -> PerTriple:
    """float32 [triple]: `1 / sqrt(count(h, r) + count(r, t) + smoothing)`, counted over the whole set."""
    counts = triples._frequencies
    return map_rows(partial(_weights, smoothing), _count(triples) if counts is None else counts)


def _weights(smoothing: float, counts: Array) -> Array:
    weights: Array = 1 / np.sqrt(counts.astype(np.float64) + smoothing)
    return weights.astype(np.float32)


def _count(triples: PartitionedTripleSet) -> Array:
    counts = np.zeros(len(triples), np.int64)
    for kept in (HEAD, TAIL):
        # All of an entity's triples are around its shard, so counting there counts by global id.
        for shard in range(triples.sharding.n_shard):
            rows = triples._rows_around(shard, kept)
            _, query, sizes = np.unique(
                query_keys(triples.triples[rows], kept), return_inverse=True, return_counts=True
            )
            counts[rows] += sizes[query]
    return counts
