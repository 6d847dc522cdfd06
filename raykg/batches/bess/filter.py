"""The stage that masks negatives which make a known triple.

Replacing one entity of a triple keeps the other. Only the kept entity's shard has the known answers, so its actor
filters, whichever device scores the triple. It draws the negatives again instead of receiving them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raykg.batches.bess.grid import as_slice
from raykg.batches.bess.layout import ALL, BessLayout, BessStage, BessWork
from raykg.batches.bess.negatives import NegativeMask, lane_sources
from raykg.batches.bess.values import TripleValues
from raykg.graph.known import KnownTriples
from raykg.graph.partition import LOCAL_COLUMNS, Partition, other_end
from raykg.graph.shards import ForeignTriples, ShardedTriples, query_keys_of
from raykg.kernels.answers import Answers
from raykg.kernels.kernel import Array
from raykg.kernels.known import KnownIndex
from raykg.kernels.positives import NO_TRIPLE


@dataclass(frozen=True, eq=False)
class Filter(NegativeMask):
    """`negative_mask`, with a row for each triple: also false wherever the corrupted triple is known."""

    known: KnownTriples

    def fingerprint(self, source: ShardedTriples) -> dict[str, Any]:
        return {"known triples": self.known.digest()}

    def needs_every_shard(self, layout: BessLayout) -> bool:
        return self.on_gather or layout.scoring_end in layout.grid.sides

    def for_shard(self, layout: BessLayout, source: ShardedTriples, shard: int) -> BessStage:
        sides = [
            _Side(
                number,
                kept,
                self.details and self.details.around(source, shard, kept),
                None if kept in LOCAL_COLUMNS[layout.mode] else source.foreign(shard, kept),
            )
            for number, kept in enumerate(map(other_end, layout.grid.sides))
        ]
        sharding, known = source.sharding, self.known.around(shard)
        firsts = (sharding.shard_counts.cumsum() - sharding.shard_counts).astype(np.int32)
        tables = self.known.sharding_tables()
        return _ShardFilter(self.draws, None, self.on_gather, sides, known, firsts, tables, sharding.n_entity)

    def _n_mask_rows(self, layout: BessLayout) -> int:
        return layout.grid.n_rows


class _Side(NamedTuple):
    """What one shard needs to filter the triples in which `grid.sides[number]` is replaced."""

    number: int
    kept: int
    details: TripleValues | None
    foreign: ForeignTriples | None
    """The triples to filter, if the shard's own partition does not have them."""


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

    def open(self, layout: BessLayout, partition: Partition) -> BessStage:
        known, sides, indexes = [part or partition for part in self.known], [], []
        for side in self.sides:
            keys = np.concatenate([query_keys_of(part.around(side.kept), side.kept) for part in known])
            answers = Answers.of(keys, np.concatenate([self._answers_in(part, side.kept) for part in known]))
            triples = np.asarray(side.foreign.triples) if side.foreign else partition.around(side.kept)
            indexes.append(KnownIndex(answers, query_keys_of(triples, side.kept), self.n_entity))
            sides.append(side._replace(foreign=side.foreign and ForeignTriples(np.asarray(side.foreign.rows), ())))
        return replace(self, sides=sides, known=(), indexes=indexes)

    def _answers_in(self, part: Partition, kept: int) -> Array:
        far = part.around(kept)[:, other_end(kept)]
        if part.has_blocks:
            return np.asarray(np.repeat(self.firsts, part.block_sizes(kept)) + far)
        shard_of, index_of = self.tables
        return np.asarray(self.firsts[shard_of[far]] + index_of[far])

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
        elif side.kept == layout.scoring_end:
            partitions = shard * grid.n_blocks + np.arange(grid.n_blocks)
        else:
            partitions = np.arange(grid.n_shard) * grid.n_blocks + shard
        counts = layout.picker.counts[partitions]
        for partition, count, first in zip(partitions.tolist(), counts, counts.cumsum() - counts):
            scorer, block = divmod(partition, grid.n_blocks)
            if not (self.on_gather or scorer in work.shards):
                continue
            picked = layout.picker.pick(work.run, np.array([partition]), layout.copies).rows
            picked = picked[:, 0, as_slice(grid.rows(0, side.number))]
            rows, mine = np.where(picked == NO_TRIPLE, NO_TRIPLE, picked + first), None
            if side.foreign and count:
                found = np.searchsorted(side.foreign.rows, rows)
                mine = np.searchsorted(side.foreign.rows, rows, side="right") > found
                rows = np.where(mine, found, NO_TRIPLE)
            elif side.foreign and scorer != shard:
                continue  # an empty partition's filler has no kept entity, so its own shard answers for it
            yield scorer, grid.rows(block, side.number), rows, mine
