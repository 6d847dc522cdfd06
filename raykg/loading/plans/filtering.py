"""Which triples a shard's actor filters negatives for.

Replacing one entity of a triple keeps the other. Only the kept entity's shard has the known answers, so its actor
filters, whichever device scores the triple. It regenerates the negatives instead of receiving them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raykg.graph.partition import HEAD, TAIL, Guests, Partition
from raykg.kernels.grid import as_slice
from raykg.kernels.kernel import Array
from raykg.kernels.known import KnownIndex
from raykg.kernels.positives import NO_TRIPLE
from raykg.kernels.streams import Span
from raykg.loading.plans.shard_data import ShardData, about_rows

if TYPE_CHECKING:
    from raykg.loading.plans.triples import TriplePlan


class Duty(NamedTuple):
    """Some slots of one scoring shard."""

    scorer: int
    slots: range
    rows: Array
    """[batch, slot]: the triples, as the index numbers them."""
    about: Array | None
    mine: Array | None
    """bool [batch, slot], if other shards answer for some of the triples."""


class SideFilter:
    """This shard's index and duties for the entity that `grid.sides[side]` replaces."""

    def __init__(
        self, plan: TriplePlan, side: int, partition: Partition, tables: Mapping[str, Array], data: ShardData
    ) -> None:
        self._plan, self.side, self._shard = plan, side, partition.shard
        self._kept = kept = HEAD + TAIL - plan.grid.sides[side]
        self._about = data.about.get(kept)
        self._guests = data.guests if kept != plan.row_side else None
        triples = self._guests.triples if self._guests else partition.around(kept)
        known = [part or partition for part in data.known]
        self.index = KnownIndex(triples, kept, known, plan.shard_counts, tables)

    def duties(self, span: Span, scorers: range) -> Iterator[Duty]:
        plan, shard, n_blocks = self._plan, self._shard, self._plan.grid.n_blocks
        if self._guests:
            partitions = np.arange(plan.n_shard)
        elif self._kept == plan.row_side:
            partitions = shard * n_blocks + np.arange(n_blocks if shard in scorers else 0)
        else:
            partitions = np.arange(plan.n_shard) * n_blocks + shard
        counts = plan.picker.counts[partitions]
        for partition, first in zip(partitions.tolist(), counts.cumsum() - counts):
            scorer, block = divmod(partition, n_blocks)
            if scorer not in scorers:
                continue
            picked = plan.picker.pick(span, np.array([partition]), plan.copies).rows
            picked = picked[:, 0, as_slice(plan.grid.slots(0, self.side))]
            rows, mine = np.where(picked == NO_TRIPLE, NO_TRIPLE, picked + first), None
            if self._guests and plan.picker.counts[partition]:
                rows, mine = _among(self._guests, rows)
            elif self._guests and scorer != shard:
                continue  # an empty partition's filler has no kept entity, so its own shard answers for it
            about = None if self._about is None else about_rows(self._about, rows, self.side)
            yield Duty(scorer, plan.grid.slots(block, self.side), rows, about, mine)


def _among(guests: Guests, rows: Array) -> tuple[Array, Array]:
    places = np.searchsorted(guests.rows, rows)
    mine = np.searchsorted(guests.rows, rows, side="right") > places
    return np.where(mine, places, NO_TRIPLE), mine
