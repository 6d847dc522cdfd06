"""Negatives from given lists of candidates, spread over the shards that own them."""

from __future__ import annotations

import numpy as np

from raykg.checks import frozen
from raykg.kernels.kernel import Array, kernel

NO_CANDIDATE = -1


def spread(candidates: Array, shard_of: Array, index_of: Array, n_shard: int, width: int) -> tuple[Array, Array]:
    """Global ids [..., candidate] as local ids [..., shard, width] in their given order, and which are no padding."""
    shape = (*candidates.shape[:-1], n_shard, width)
    ids, usable = np.zeros(shape, np.int32), np.zeros(shape, np.bool_)
    rows = frozen(candidates.reshape(-1, candidates.shape[-1]))
    _spread(rows, shard_of, index_of, ids.reshape(-1, n_shard, width), usable.reshape(-1, n_shard, width))
    return ids, usable


@kernel
def _spread(candidates: Array, shard_of: Array, index_of: Array, ids: Array, usable: Array) -> None:
    filled = np.empty(ids.shape[1], np.int64)
    for row in range(len(candidates)):
        filled[:] = 0
        for entity in candidates[row]:
            if entity != NO_CANDIDATE:
                shard = shard_of[entity]
                ids[row, shard, filled[shard]], usable[row, shard, filled[shard]] = index_of[entity], True
                filled[shard] += 1


def order_by_shard(candidates: Array, shard_of: Array) -> Array:
    """int32, in the shape of `candidates`: the stable order that sorts each row by shard."""
    return np.argsort(shard_of[candidates].astype(np.uint16), kind="stable").astype(np.int32)


@kernel
def longest_run(candidates: Array, shard_of: Array, n_shard: int) -> int:
    """The most candidates that any row has on one shard."""
    longest, found = 0, np.empty(n_shard, np.int64)
    for row in range(len(candidates)):
        found[:] = 0
        for entity in candidates[row]:
            found[shard_of[entity]] += 1
            longest = max(longest, found[shard_of[entity]])
    return longest
