"""The stages that give negatives, mask those that make a known triple, and order candidates.

A scoring shard's negatives come in *lanes*: one from each shard or, under local sampling, all from itself.

Replacing one entity of a triple keeps the other. Only the kept entity's shard has the known answers, so its actor
filters, whichever device scores the triple. It draws the negatives again instead of receiving them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raykg.batches.stage import Field, Stage
from raykg.bess.draws import CandidateDraws, Draws, Region, UserDraws
from raykg.bess.layout import ALL, BessLayout, BessWork, as_slice
from raykg.bess.triples import TripleValues
from raykg.graph.partitioned import KnownTriples
from raykg.graph.shards import LOCAL_COLUMNS, Deferred, Partition, Shards, loaded, other_end, query_keys_of
from raykg.kernels.answers import Answers, KnownIndex
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import gather_lanes
from raykg.kernels.positives import NO_TRIPLE

_MOST_PORTABLE_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class NegativeStage(Stage):
    """A stage that needs to know which negatives are drawn."""

    draws: Draws
    details: TripleValues | None
    """What the draws need to know of each triple, with a column for each side that is replaced."""

    def for_shard(self, layout: BessLayout, source: Shards, shard: int) -> Stage:
        return replace(self, details=self.details and self.details.on_shard(source, shard, layout.scoring_end))

    def is_portable(self, layout: BessLayout) -> bool:
        """The triples' types are sent once, where the negatives would be sent in every epoch. Candidates are not."""
        columns = self.details.columns if self.details else ()
        is_small = sum(len(column) * column.dtype.itemsize for column in columns) <= _MOST_PORTABLE_BYTES
        return is_small and all(column.ndim == 1 for column in columns) and not isinstance(self.draws, UserDraws)

    def _all_rows(self, layout: BessLayout) -> range:
        return range(layout.grid.negative_rows(self.draws.flat))

    def _own_details(self, work: BessWork) -> Array | None:
        return self.details.take(work.rows, work.layout.grid.side_of_row) if self.details else None

    def _lanes(self, work: BessWork, scorer: int, rows: range, details: Array | None) -> tuple[Array, Array | None]:
        """The local ids, [batch, lane, row, negative], that `scorer` gets, and which are usable."""
        layout, alone, everyone = work.layout, range(scorer, scorer + 1), range(work.layout.n_shard)
        sources, targets = (alone, everyone) if layout.local_sampling else (everyone, alone)
        region = Region(work.run, layout.batches_per_step, layout.grid, sources, targets, rows, details)
        ids = region.empty(self.draws.n_negative)
        usable = self.draws.fill(ids, region)
        axis = 1 if layout.local_sampling else 2
        return ids.squeeze(axis), None if usable is None else usable.squeeze(axis)


def lane_sources(layout: BessLayout, scorer: int) -> Array:
    """The shard that each of a scoring shard's lanes comes from."""
    return np.full(layout.n_shard, scorer) if layout.local_sampling else np.arange(layout.n_shard)


class Negatives(NegativeStage):
    """`negative` in the BESS layout: the local ids that a shard supplies to each scoring shard."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"negative": Field((layout.n_shard, len(self._all_rows(layout)), self.draws.n_negative), "int32")}

    def cost(self, layout: BessLayout) -> tuple[int, list[Array]]:
        tables = [part for part in vars(self.draws).values() if isinstance(part, np.ndarray)]
        return self.details.triple_bytes if self.details else 0, tables

    def needs_every_shard(self, layout: BessLayout) -> bool:
        # What a shard supplies then depends on the scoring shard's triples, so that shard's actor draws it.
        return self.details is not None and not layout.local_sampling

    def fill(self, work: BessWork) -> None:
        layout, alone = work.layout, range(work.shard, work.shard + 1)
        if self.needs_every_shard(layout):
            sources, targets, place = work.shards, alone, (ALL, ALL, as_slice(alone))
        else:
            sources, targets, place = alone, range(layout.n_shard), (ALL, slice(work.own, work.own + 1), ALL)
        rows, details = self._all_rows(layout), self._own_details(work)
        region = Region(work.run, layout.batches_per_step, layout.grid, sources, targets, rows, details)
        self.draws.fill(work.out.claim("negative", place), region)


@dataclass(frozen=True, eq=False)
class GlobalNegatives(NegativeStage):
    """`negative` in the global layout: the global ids that a shard scores."""

    entities: Array
    """The sharding's `shard_and_idx_to_entity`."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"negative": Field((len(self._all_rows(layout)), layout.n_shard * self.draws.n_negative), "int32")}

    def fill(self, work: BessWork) -> None:
        layout, rows = work.layout, self._all_rows(work.layout)
        ids, _ = self._lanes(work, work.shard, rows, self._own_details(work))
        work.claim("negative")
        field = work.out.arrays["negative"].reshape(len(ids), len(work.shards), len(rows), layout.n_shard, -1)
        gather_lanes(ids, lane_sources(layout, work.shard), self.entities, field, work.own)


@dataclass(frozen=True, eq=False)
class NegativeMask(NegativeStage):
    """`negative_mask`: false where a shard had nothing to supply."""

    on_gather: bool
    """Whether the mask has the axes of `negative`, and not those of the scores."""

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        rows, lanes, width = self._n_mask_rows(layout), layout.n_shard, self.draws.n_negative
        by_lane = (lanes, rows, width) if self.on_gather else (rows, lanes, width)
        return {"negative_mask": Field((rows, lanes * width) if layout.is_global else by_lane, "bool")}

    def needs_every_shard(self, layout: BessLayout) -> bool:
        return self.on_gather

    def fill(self, work: BessWork) -> None:
        ids, usable = self._lanes(work, work.shard, self._all_rows(work.layout), self._own_details(work))
        assert usable is not None
        self._put(work, work.shard, ALL, ALL, np.broadcast_to(usable, ids.shape).swapaxes(1, 2))

    def _n_mask_rows(self, layout: BessLayout) -> int:
        return len(self._all_rows(layout))

    def _put(self, work: BessWork, scorer: int, batches: Any, rows: Any, mask: Array) -> None:
        """`mask` is [batch, row, lane, negative] for two slices, or [pair, lane, negative] for two index arrays."""
        if self.on_gather:
            mask = mask[..., as_slice(work.shards), :]
            work.out.put("negative_mask", (batches, ALL, scorer, rows), mask.swapaxes(1, 2) if mask.ndim == 4 else mask)
        else:
            shape = (*mask.shape[:-2], *work.fields["negative_mask"].shape[1:])
            work.out.put("negative_mask", (batches, scorer - work.shards.start, rows), mask.reshape(shape))


class CandidateOrder(NegativeStage):
    """`negative_sort_idx`: the stable order that sorts each triple's candidates by shard."""

    draws: CandidateDraws

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {"negative_sort_idx": Field((layout.grid.n_rows, self.draws.n_candidates), "int32")}

    def fill(self, work: BessWork) -> None:
        work.claim("negative_sort_idx")[...] = self.draws.sort_order(work.layout.grid, self._own_details(work))


@dataclass(frozen=True, eq=False)
class Filter(NegativeMask):
    """`negative_mask`, with a row for each triple: also false wherever the corrupted triple is known."""

    known: KnownTriples

    def fingerprint(self, source: Shards) -> dict[str, Any]:
        return {"known triples": self.known.digest()}

    def cost(self, layout: BessLayout) -> tuple[int, list[Array]]:
        return 16 * len(layout.grid.sides), list(self.known.sharding_tables())  # about 16 bytes in each side's index

    def needs_every_shard(self, layout: BessLayout) -> bool:
        return self.on_gather or layout.scoring_end in layout.grid.sides

    def is_portable(self, layout: BessLayout) -> bool:
        return False

    def for_shard(self, layout: BessLayout, source: Shards, shard: int) -> Stage:
        sides = [
            _Side(
                number,
                end,
                self.details and self.details.on_shard(source, shard, end),
                None if end in LOCAL_COLUMNS[layout.mode] else source.foreign(shard, end),
            )
            for number, end in enumerate(map(other_end, layout.grid.sides))
        ]
        sharding, known = source.sharding, self.known.on_shard(shard)
        firsts = (sharding.shard_counts.cumsum() - sharding.shard_counts).astype(np.int32)
        tables = self.known.sharding_tables()
        return _ShardFilter(self.draws, None, self.on_gather, sides, known, firsts, tables, sharding.n_entity)

    def _n_mask_rows(self, layout: BessLayout) -> int:
        return layout.grid.n_rows


class _Side(NamedTuple):
    """What one shard needs to filter the triples in which `grid.sides[number]` is replaced."""

    number: int
    end: int
    """The end, HEAD or TAIL, that those triples keep."""
    details: TripleValues | None
    foreign: tuple[Deferred, Deferred] | None
    """The triples to filter, as `Shards.foreign` gives them, if the shard's own partition does not have them."""


@dataclass(frozen=True, eq=False)
class _ShardFilter(NegativeMask):
    """Its indexes number the entities shard after shard, so a negative's number is its local id plus a constant."""

    sides: Sequence[_Side]
    known: Sequence[Partition | None]
    firsts: Array
    """int32 [shard]: that constant."""
    tables: tuple[Array, ...]
    """Each entity's shard and local id, if any known set has global ids."""
    n_entity: int
    indexes: Sequence[KnownIndex] = ()

    def open(self, layout: BessLayout, partition: Partition) -> Stage:
        known, sides, indexes = [part or partition for part in self.known], [], []
        for side in self.sides:
            keys = np.concatenate([query_keys_of(part.on_shard(side.end), side.end) for part in known])
            answers = Answers.of(keys, np.concatenate([self._answers_in(part, side.end) for part in known]))
            triples = loaded(side.foreign[1]) if side.foreign else partition.on_shard(side.end)
            indexes.append(KnownIndex(answers, query_keys_of(triples, side.end), self.n_entity))
            # The index now stands for the triples, so only their rows stay in memory.
            sides.append(side._replace(foreign=side.foreign and (loaded(side.foreign[0]), np.empty(0))))
        return replace(self, sides=sides, known=(), indexes=indexes)

    def _answers_in(self, part: Partition, end: int) -> Array:
        others = part.on_shard(end)[:, other_end(end)]
        if part.has_blocks:
            return np.asarray(np.repeat(self.firsts, part.block_sizes(end)) + others)
        shard_of, index_of = self.tables
        return np.asarray(self.firsts[shard_of[others]] + index_of[others])

    def fill(self, work: BessWork) -> None:
        layout = work.layout
        for side, index in zip(self.sides, self.indexes):
            for scorer, places, rows, mine in self._blocks(work, side):
                details = side.details.take(rows, side.number) if side.details else None
                drawn = range(side.number, side.number + 1) if self.draws.flat else places
                ids, usable = self._lanes(work, scorer, drawn, details)
                mask = np.empty((*rows.shape, layout.n_shard, self.draws.n_negative), np.bool_)
                index.mask(mask.reshape(*rows.shape, -1), rows, ids, self.firsts[lane_sources(layout, scorer)])
                if usable is not None:
                    mask &= usable.swapaxes(1, 2)
                if mine is None:
                    self._put(work, scorer, ALL, as_slice(places), mask)
                else:
                    batches, triples = np.nonzero(mine)
                    self._put(work, scorer, batches, places.start + triples, mask[mine])

    def _blocks(self, work: BessWork, side: _Side) -> Iterator[tuple[int, range, Array, Array | None]]:
        """The blocks that this shard filters for the rank.

        For each it gives the scoring shard, the block's places on that shard, its triples [batch, place] as the index
        numbers them and, if other shards answer for some of the triples, which are this shard's.
        """
        layout, shard, grid = work.layout, work.shard, work.layout.grid
        if side.foreign:
            partitions = np.arange(grid.n_shard)
        elif side.end == layout.scoring_end:
            partitions = shard * grid.n_blocks + np.arange(grid.n_blocks)
        else:
            partitions = np.arange(grid.n_shard) * grid.n_blocks + shard
        counts = layout.triple_order.counts[partitions]
        for partition, count, first in zip(partitions.tolist(), counts, counts.cumsum() - counts):
            scorer, block = divmod(partition, grid.n_blocks)
            if not (self.on_gather or scorer in work.shards):
                continue
            picked = layout.triple_order.pick(work.run, np.array([partition]), layout.copies).rows
            picked = picked[:, 0, as_slice(grid.rows(0, side.number))]
            rows, mine = np.where(picked == NO_TRIPLE, NO_TRIPLE, picked + first), None
            if side.foreign and count:
                own_rows = loaded(side.foreign[0])
                found = own_rows.searchsorted(rows)
                mine = own_rows.searchsorted(rows, side="right") > found
                rows = np.where(mine, found, NO_TRIPLE)
            elif side.foreign and scorer != shard:
                continue  # an empty partition's filler has no kept entity, so its own shard answers for it
            yield scorer, grid.rows(block, side.number), rows, mine
