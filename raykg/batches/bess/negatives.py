"""The stages that give negatives, their mask, and the order of candidates.

A scoring shard's negatives come in *lanes*: one from each shard or, under local sampling, all from itself.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raykg.batches.bess.draws import CandidateDraws, Draws, Region, UserDraws
from raykg.batches.bess.grid import as_slice
from raykg.batches.bess.layout import ALL, BessLayout, BessStage, BessWork
from raykg.batches.bess.values import TripleValues
from raykg.batches.stage import Field
from raykg.graph.shards import ShardedTriples
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import gather_lanes


@dataclass(frozen=True, eq=False)
class NegativeStage(BessStage):
    """A stage that needs to know which negatives are drawn."""

    draws: Draws
    details: TripleValues | None
    """What the draws need to know of each triple, with a column for each side that is replaced."""

    def for_shard(self, layout: BessLayout, source: ShardedTriples, shard: int) -> BessStage:
        return replace(self, details=self.details and self.details.around(source, shard, layout.scoring_end))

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

    def needs_every_shard(self, layout: BessLayout) -> bool:
        # What a shard supplies then depends on the scoring shard's triples, so that shard's actor draws it.
        return self.details is not None and not layout.local_sampling

    def is_portable(self, layout: BessLayout) -> bool:
        return self.details is None and not isinstance(self.draws, UserDraws)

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

    def is_portable(self, layout: BessLayout) -> bool:
        return self.details is None and not isinstance(self.draws, UserDraws)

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
