"""Which triples a batch takes, and fetching them. For T triples, plain row T + i is the inverse of triple i."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from raykg.kernels.kernel import CACHE_LINE, Array, inline, kernel, prefetch
from raykg.kernels.streams import draw, new_scratch

NO_TRIPLE = -1
LOOK_AHEAD = 128  # triples; enough loads in flight to hide the latency of main memory
_BYTES_AHEAD = 4096  # the same, for rows of any size


class Picks(NamedTuple):
    """Both are [batch, partition, triple]. In memory, `rows` has the partitions first."""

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
    """Position p of a partition holds its triple `p % count`, which is real if `p < count`.

    `positions` is int32 [partition, batch * triple]. It is overwritten, since the rows use its memory.
    """
    rows = positions.reshape(len(counts), -1, per_partition)
    real = np.empty((rows.shape[1], len(counts), per_partition), np.bool_)
    _place(rows, counts, real)
    if copies > 1:
        rows, real = np.tile(rows, copies), np.tile(real, copies)
    return Picks(rows.swapaxes(0, 1), real)


@kernel
def _place(rows: Array, counts: Array, real: Array) -> None:
    first = np.int32(0)
    for p in range(len(counts)):
        count = np.int32(counts[p])
        for batch in range(rows.shape[1]):
            highest = np.int32(0)
            # Nearly all padding is in the first repeat, which needs neither a division nor a branch.
            for i in range(rows.shape[2]):
                position = rows[p, batch, i]
                real[batch, p, i] = position < count
                position = position if position < count else np.int32(position - count)
                rows[p, batch, i], highest = first + position, max(highest, position)
            for i in range(rows.shape[2] if highest >= count else 0):
                rows[p, batch, i] = first + np.int32(rows[p, batch, i] - first) % count if count else NO_TRIPLE
        first = np.int32(first + count)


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

    `rows` is [block, batch, triple]: with one block at a time, the processor can remember where more of its pages are.
    A block's heads and relations go to the cells from `starts[0, block]`, and its tails to those from
    `starts[1, block]`. A negative start leaves the tails out.
    """
    upcoming, address = rows.reshape(-1), np.int64(triples.ctypes.data)
    ahead, last = LOOK_AHEAD, rows.size - 1
    for block in range(rows.shape[0]):
        head_start, tail_start = starts[0, block], starts[1, block]
        for batch in range(rows.shape[1]):
            for i in range(rows.shape[2]):
                prefetch_triple(address, upcoming[np.uint64(min(ahead, last))])
                ahead += 1
                h = r = t = np.int32(0)
                if rows[block, batch, i] != NO_TRIPLE:
                    row = np.uint64(rows[block, batch, i])
                    h, r, t = triples[row, 0], triples[row, 1], triples[row, 2]
                head[batch, np.uint64(head_start + i)] = h
                relation[batch, np.uint64(head_start + i)] = r
                if tail_start >= 0:
                    tail[batch, np.uint64(tail_start + i)] = t


@kernel
def gather_ids(ids: Array, rows: Array, out: Array) -> None:
    """Copies int32 `ids[rows]`, [block, batch, triple], to `out`, with batches first. NO_TRIPLE gives the last id."""
    upcoming, address = rows.reshape(-1), np.int64(ids.ctypes.data)
    ahead, last = LOOK_AHEAD, rows.size - 1
    for block in range(rows.shape[0]):
        for batch in range(rows.shape[1]):
            for i in range(rows.shape[2]):
                prefetch(address + 4 * np.int64(upcoming[np.uint64(min(ahead, last))]))
                ahead += 1
                out[batch, block, i] = ids[rows[block, batch, i]]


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
def copy_rows(table: Array, rows: Array, out: Array) -> None:
    """Copies `rows` of the contiguous `table` to the flat `out`, one after another."""
    address, width, last = np.int64(table.ctypes.data), table.shape[1], len(rows) - 1
    n_bytes = width * table.itemsize
    n_prefetched = min(n_bytes, _BYTES_AHEAD)
    ahead = _BYTES_AHEAD // max(n_prefetched, CACHE_LINE)
    for i in range(len(rows)):
        upcoming = address + n_bytes * rows[np.uint64(min(i + ahead, last))]
        for line in range(upcoming & -CACHE_LINE, upcoming + n_prefetched, CACHE_LINE):
            prefetch(line)
        row, at = np.uint64(rows[i]), i * width
        for column in range(width):
            out[np.uint64(at + column)] = table[row, np.uint64(column)]
