"""Drawing the negatives of the BESS layouts, and laying them out in global ids."""

from __future__ import annotations

import numpy as np

from raykg.kernels.kernel import Array, kernel, prefetch
from raykg.kernels.streams import draw, new_scratch


@kernel
def fill_runs(
    out: Array, key: int, step: int, per_step: int, source: int, firsts: Array, lows: Array, counts: Array, kinds: Array
) -> None:
    """Fills `out`, [batch, source shard, run, draw], from one stream for each batch and source shard.

    Run t starts at draw number `firsts[t]`. `kinds`, [batch, row], chooses each row's range of ids among `lows` and
    `counts`, which are [source shard, range].
    """
    n_rows = kinds.shape[1]
    scratch, row_lows, row_counts = new_scratch(), np.empty(n_rows, np.int32), np.empty(n_rows, np.int32)
    for batch in range(out.shape[0]):
        for s in range(out.shape[1]):
            for row in range(n_rows):
                row_lows[row], row_counts[row] = lows[s, kinds[batch, row]], counts[s, kinds[batch, row]]
            stream = (key, source + s, batch % per_step, step + batch // per_step)
            for t in range(out.shape[2]):
                run = np.ascontiguousarray(out[batch, s, t])  # no copy: it tells Numba what is already so
                draw(run, stream, firsts[t], len(run) // n_rows, row_lows, row_counts, scratch)


@kernel
def gather_lanes(local: Array, sources: Array, entities: Array, out: Array, shard: int) -> None:
    """Looks up `local`, [batch, lane, row, negative], in `entities`, into `out[:, shard]`, with rows before lanes."""
    n_batches, n_lanes, n_rows, n_negative = local.shape
    for lane in range(n_lanes):
        table = entities[sources[lane]]  # one table at a time stays in the cache
        for batch in range(n_batches):
            for row in range(n_rows):
                # The writes jump from row to row, which the processor does not foresee.
                upcoming = np.int64(out[batch, shard, min(row + 4, n_rows - 1), lane].ctypes.data)
                for line in range(0, 4 * n_negative, 64):
                    prefetch(upcoming + line)
                for k in range(n_negative):
                    out[batch, shard, row, lane, k] = table[np.uint32(local[batch, lane, row, k])]
