"""The negative samplers as actors run them.

All the negatives of a run form the array [batch, source shard, scoring shard, row, negative]. Whoever needs a part of
it, to serve a rank or to filter it, draws just that *region*, and gets the same ids as everyone else.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raykg.bess.layout import Grid, as_slice
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import COIN_SIDES, fill_runs, order_by_shard, spread, swap_for_aliases
from raykg.kernels.streams import derive_key
from raykg_actors.hosts import Run

# In `Run.user_results`: what a user's negative sampler returned, with the axes of the whole array.
USER_NEGATIVES, USER_NEGATIVE_MASK = "_negative", "_negative_mask"


class Region(NamedTuple):
    """A box within the array of all negatives: some source shards, scoring shards and rows, for a run of steps."""

    run: Run
    batches_per_step: int
    grid: Grid
    sources: range
    targets: range
    """Along the scoring shard's axis, which under local sampling only counts further negatives for the source."""
    rows: range
    details: Array | None = None
    """[batch, row, ...]: the type, or the candidates, of the entity that each row replaces, if the draws need any."""

    def empty(self, n_negative: int) -> Array:
        """A new int32 array, [batch, source shard, scoring shard, row, negative], for the region."""
        shape = len(self.sources), len(self.targets), len(self.rows), n_negative
        return np.empty((self.run.n_steps * self.batches_per_step, *shape), np.int32)


@dataclass(frozen=True, eq=False)
class Draws(ABC):
    """A way to choose `n_negative` local ids from each source shard, for each row."""

    n_negative: int
    flat: bool
    """Whether the triples on a device share their negatives."""
    masked: bool
    """Whether any negative can be unusable."""

    @abstractmethod
    def fill(self, out: Array, region: Region) -> Array | None:
        """Writes the region's local ids. If `masked`, it returns which are usable, broadcasting to `out`."""


@dataclass(frozen=True, eq=False)
class UniformDraws(Draws):
    """Uniform over a range of each source shard's local ids. With several ranges, `Region.details` chooses one."""

    seed: int
    lows: Array
    """int32 [shard, range]"""
    counts: Array
    """int32 [shard, range]"""

    def fill(self, out: Array, region: Region) -> Array | None:
        kinds = np.zeros((len(out), 1), np.int32) if region.details is None else region.details.astype(np.int32)
        self._draw(out, region, "negatives", self.counts, kinds)
        if not self.masked:
            return None
        usable: Array = self.counts[as_slice(region.sources), kinds] > 0
        return usable.swapaxes(0, 1)[:, :, None, :, None]

    def _draw(self, out: Array, region: Region, purpose: str, counts: Array, kinds: Array) -> None:
        """Each (batch, source shard) is one stream, read in the order in which the whole array lies in memory."""
        run, sources, n_rows = region.run, as_slice(region.sources), region.grid.negative_rows(self.flat)
        firsts = (np.array(region.targets) * n_rows + region.rows.start) * self.n_negative
        if kinds.shape[1] == 1 and len(region.rows) == n_rows and out[0, 0].flags.c_contiguous:
            firsts = firsts[:1]  # the targets follow one another, and one long run is quicker than several short ones
        runs = out.reshape(*out.shape[:2], len(firsts), -1)  # a view, since each run is contiguous
        key, lows, counts = derive_key(purpose, self.seed, run.epoch), self.lows[sources].copy(), counts[sources].copy()
        fill_runs(runs, key, run.step, region.batches_per_step, sources.start, firsts, lows, counts, kinds)


@dataclass(frozen=True, eq=False)
class WeightedDraws(UniformDraws):
    """Draws an entity uniformly, then a coin that may swap it for its alias."""

    aliases: Array
    """An alias table for each shard."""

    def fill(self, out: Array, region: Region) -> Array | None:
        usable, coins = super().fill(out, region), region.empty(self.n_negative)
        self._draw(coins, region, "coins", np.full_like(self.counts, COIN_SIDES), np.zeros((len(out), 1), np.int32))
        swap_for_aliases(out, coins, self.aliases, region.sources.start)
        return usable


@dataclass(frozen=True, eq=False)
class CandidateDraws(Draws):
    """Given candidates, each from the shard that owns it. Unless all triples share them, they are `Region.details`."""

    n_candidates: int
    shard_of: Array
    index_of: Array
    shared: Array | None
    """[side, candidate], in global ids."""
    shared_by_shard: tuple[Array, Array] | None
    """The same, spread over the shards."""

    def fill(self, out: Array, region: Region) -> Array:
        if region.details is None:
            assert self.shared_by_shard
            ids, usable = (array[None, as_slice(region.rows)] for array in self.shared_by_shard)
        else:
            ids, usable = spread(region.details, self.shard_of, self.index_of, region.grid.n_shard, self.n_negative)
        ids, usable = (array[:, :, as_slice(region.sources)].swapaxes(1, 2)[:, :, None] for array in (ids, usable))
        out[...] = ids
        return usable

    def sort_order(self, grid: Grid, details: Array | None) -> Array:
        """[batch or 1, row, candidate]: the stable order that sorts each row's candidates by shard."""
        if details is not None:
            return order_by_shard(details, self.shard_of)
        assert self.shared is not None
        return order_by_shard(self.shared, self.shard_of)[None, grid.side_of_row]


@dataclass(frozen=True, eq=False)
class UserDraws(Draws):
    """What a user's negative sampler returned in the consumer."""

    def fill(self, out: Array, region: Region) -> Array | None:
        part = slice(None), as_slice(region.sources), as_slice(region.targets), as_slice(region.rows)
        out[...] = region.run.user_results[USER_NEGATIVES][part]
        return region.run.user_results[USER_NEGATIVE_MASK][part] if self.masked else None
