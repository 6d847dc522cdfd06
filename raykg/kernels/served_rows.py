"""Fetching the rows of plain batches. For T triples, row T + i is the inverse of triple i."""

from __future__ import annotations

import numpy as np

from raykg.kernels.kernel import Array, kernel
from raykg.kernels.positives import LOOK_AHEAD, prefetch_triple


@kernel
def gather_rows(triples: Array, rows: Array, n_relation: int, head: Array, relation: Array, tail: Array) -> None:
    """Copies `rows` of `triples`, which is int32 [triple, 3], to three flat outputs."""
    address, n_triple, last = np.int64(triples.ctypes.data), len(triples), len(rows) - 1
    for i in range(-min(LOOK_AHEAD, len(rows)), len(rows)):
        upcoming = rows[np.uint64(min(i + min(LOOK_AHEAD, len(rows)), last))]
        prefetch_triple(address, upcoming - n_triple * (upcoming >= n_triple))
        if i >= 0:
            at = np.uint64(i)
            is_inverse = np.int64(rows[at] >= n_triple)
            row = np.uint64(rows[at] - n_triple * is_inverse)
            head[at], tail[at] = triples[row, np.uint64(2 * is_inverse)], triples[row, np.uint64(2 - 2 * is_inverse)]
            relation[at] = triples[row, 1] + n_relation * is_inverse


@kernel
def pair_up_answers(out: Array, queries: Array, starts: Array, values: Array) -> None:
    """Fills `out`, [2, pair], with each place in `queries` and each answer of its query. A negative query has none."""
    pair = 0
    for place in range(len(queries)):
        if queries[place] >= 0:
            for answer in values[starts[queries[place]] : starts[queries[place] + 1]]:
                out[0, pair], out[1, pair] = place, answer
                pair += 1
