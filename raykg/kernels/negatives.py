"""Negatives, any part of which can be drawn on its own.

The whole is the `negative` field, [batch, source shard, scoring shard, row, negative]. Whoever needs a part of it,
to serve a rank or to filter it, draws just that *box* and gets the same ids as everyone else.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raykg.kernels.grid import Grid, as_slice
from raykg.kernels.kernel import Array, kernel, prefetch
from raykg.kernels.streams import Span, derive_key, draw, new_scratch


class Box(NamedTuple):
    span: Span
    grid: Grid
    sources: range
    targets: range
    """Along the scoring shard's axis, which under local sampling only counts further negatives for the source."""
    rows: range
    about: Array | None = None
    """[batch, row, ...]: the sampler's own data about the entity that each row replaces, for those that have any."""

    def empty(self, n_negative: int) -> Array:
        shape = self.span.n_batches, len(self.sources), len(self.targets), len(self.rows), n_negative
        return np.empty(shape, np.int32)


@dataclass(frozen=True, eq=False)
class Draws(ABC):
    """A negative sampler as actors run it. Its large arrays come as `tables`."""

    n_negative: int
    flat: bool
    masked: bool
    """Whether any negative can be unusable."""
    by_triple: bool
    """Whether it reads `Box.about`, which only an actor that holds the triples can supply."""

    @abstractmethod
    def fill(self, out: Array, box: Box, tables: Mapping[str, Array]) -> Array | None:
        """Writes the box's local ids. If `masked`, returns which are usable, in a shape that broadcasts to `out`'s."""


@dataclass(frozen=True, eq=False)
class UniformDraws(Draws):
    """Uniform over a range of each source shard's local ids. With several ranges, `Box.about` chooses one."""

    seed: int
    lows: Array
    """int32 [shard, range]"""
    counts: Array
    """int32 [shard, range]"""

    def fill(self, out: Array, box: Box, tables: Mapping[str, Array]) -> Array | None:
        kinds = np.zeros((len(out), 1), np.int32) if box.about is None else box.about.astype(np.int32)
        fill_uniform(
            out, box, derive_key("negatives", self.seed, box.span.epoch), self.flat, self.lows, self.counts, kinds
        )
        if not self.masked:
            return None
        usable: Array = self.counts[as_slice(box.sources), kinds] > 0
        return usable.swapaxes(0, 1)[:, :, None, :, None]


@dataclass(frozen=True, eq=False)
class GivenDraws(Draws):
    """What a user's negative sampler returned in the consumer."""

    def fill(self, out: Array, box: Box, tables: Mapping[str, Array]) -> Array | None:
        region = slice(None), as_slice(box.sources), as_slice(box.targets), as_slice(box.rows)
        out[...] = box.span.given["_negative"][region]
        return box.span.given["_negative_mask"][region] if self.masked else None


def fill_uniform(out: Array, box: Box, key: int, flat: bool, lows: Array, counts: Array, kinds: Array) -> None:
    """Each (batch, source shard) is one stream, read in the order in which the whole field lies in memory.

    `kinds` is int32 [batch, row or 1], and chooses among the ranges in `lows` and `counts`.
    """
    n_rows, n_negative = box.grid.negative_rows(flat), out.shape[-1]
    firsts = (np.array(box.targets) * n_rows + box.rows.start) * n_negative
    if kinds.shape[1] == 1 and len(box.rows) == n_rows and out[0, 0].flags.c_contiguous:
        firsts = firsts[:1]  # the targets follow one another, and one long run is quicker than several short ones
    sources = as_slice(box.sources)
    runs = out.reshape(*out.shape[:2], len(firsts), -1)  # a view, since each run is contiguous
    span = box.span
    _fill_runs(
        runs,
        key,
        span.step,
        span.batches_per_step,
        box.sources.start,
        firsts,
        lows[sources].copy(),
        counts[sources].copy(),
        kinds,
    )


@kernel
def _fill_runs(
    out: Array, key: int, step: int, per_step: int, source: int, firsts: Array, lows: Array, counts: Array, kinds: Array
) -> None:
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
def to_global(local: Array, sources: Array, entities: Array, out: Array, shard: int) -> None:
    """Maps `local` [batch, lane, row, negative] to global ids in `out[:, shard]` [batch, row, lane, negative]."""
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
