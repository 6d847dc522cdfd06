"""Which triples a batch takes from each partition, and fetching them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from raykg.kernels.kernel import Array, inline, kernel, prefetch
from raykg.kernels.streams import draw, new_scratch

NO_TRIPLE = -1
LOOK_AHEAD = 128  # triples; enough loads in flight to hide the latency of main memory


class Picks(NamedTuple):
    """Both are [batch, partition, triple]."""

    rows: Array
    """int32: rows of an array that holds the partitions one after another; NO_TRIPLE for an empty partition."""
    real: Array
    """bool: false for a repeat that only pads the partition."""


@kernel
def draw_positions(out: Array, key: int, first_step: int, partitions: Array, counts: Array) -> None:
    """Fills `out`, [partition, step, triple], with uniform positions below each partition's count."""
    scratch, zero = new_scratch(), np.zeros(1, np.int32)
    for p in range(len(partitions)):
        for step in range(out.shape[1]):
            stream = (key, partitions[p], np.int64(0), first_step + step)
            draw(out[p, step], stream, np.int64(0), out.shape[2], zero, counts[p : p + 1], scratch)  # type: ignore[arg-type]


def place(positions: Array, counts: Array, per_partition: int, copies: int = 1) -> Picks:
    """Position p of a partition holds its triple `p % count`, which is real if `p < count`."""
    positions = positions.reshape(len(counts), -1, per_partition)
    shape = positions.shape[1], len(counts), copies * per_partition
    picks = Picks(np.empty(shape, np.int32), np.empty(shape, np.bool_))
    _place(positions, counts, picks.rows, picks.real)
    return picks


@kernel
def _place(positions: Array, counts: Array, rows: Array, real: Array) -> None:
    n_partitions, n_batches, width = positions.shape
    for batch in range(n_batches):
        first = 0
        for p in range(n_partitions):
            count = counts[p]
            for start in range(0, rows.shape[2], width):
                padded = False
                for i in range(width):
                    rows[batch, p, np.uint64(start + i)] = first + positions[p, batch, i]
                    real[batch, p, np.uint64(start + i)] = positions[p, batch, i] < count
                    padded |= positions[p, batch, i] >= count
                for i in range(width if padded else 0):
                    if positions[p, batch, i] >= count:
                        rows[batch, p, start + i] = first + positions[p, batch, i] % count if count else NO_TRIPLE
            first += count


@inline
def prefetch_triple(address: np.int64, row: int) -> None:
    """Starts loading a row of the contiguous int32 [triple, 3] at `address`."""
    wanted = address + 12 * np.int64(row)
    prefetch(wanted)
    # One triple in eight ends in the next cache line. The others name a cached one, which needs no branch.
    prefetch(wanted + 8 if wanted & 63 > 52 else address)


@kernel
def gather(triples: Array, rows: Array, head: Array, relation: Array, tail: Array, starts: Array) -> None:
    """Copies `triples[rows]`, or zeros for NO_TRIPLE, to three outputs of shape [batch, cell].

    `rows` is [batch, block, triple]. A block's heads and relations go to the cells from `starts[0, block]`, and its
    tails to those from `starts[1, block]`. A negative start leaves the tails out.
    """
    address, (n_batches, n_blocks, size) = np.int64(triples.ctypes.data), rows.shape
    # One block at a time, so that the processor can remember where more of its pages are.
    upcoming = np.empty((n_blocks, n_batches, size), np.int32)
    for block in range(n_blocks):
        for batch in range(n_batches):
            for i in range(size):
                upcoming[block, batch, i] = rows[batch, block, i]
    in_turn, ahead, last = upcoming.reshape(-1), LOOK_AHEAD, rows.size - 1
    for block in range(n_blocks):
        for batch in range(n_batches):
            head_start, tail_start = starts[0, block], starts[1, block]
            for i in range(size):
                prefetch_triple(address, in_turn[np.uint64(min(ahead, last))])
                ahead += 1
                h = r = t = np.int32(0)
                if upcoming[block, batch, i] != NO_TRIPLE:
                    row = np.uint64(upcoming[block, batch, i])
                    h, r, t = triples[row, 0], triples[row, 1], triples[row, 2]
                head[batch, np.uint64(head_start + i)] = h
                relation[batch, np.uint64(head_start + i)] = r
                if tail_start >= 0:
                    tail[batch, np.uint64(tail_start + i)] = t


@kernel
def gather_ids(ids: Array, rows: Array, out: Array) -> None:
    """Copies int32 `ids[rows]` to `out`, both [batch, block, triple]. NO_TRIPLE gives the last id."""
    upcoming, address = rows.reshape(-1), np.int64(ids.ctypes.data)
    ahead, last = LOOK_AHEAD, rows.size - 1
    for batch in range(rows.shape[0]):
        for block in range(rows.shape[1]):
            for i in range(rows.shape[2]):
                prefetch(address + 4 * np.int64(upcoming[np.uint64(min(ahead, last))]))
                ahead += 1
                out[batch, block, i] = ids[rows[batch, block, i]]
