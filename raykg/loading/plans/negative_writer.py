"""Writing one shard's share of the negatives and their mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from raykg.graph.partition import Partition
from raykg.kernels.candidates import CandidateDraws
from raykg.kernels.grid import as_slice
from raykg.kernels.kernel import Array
from raykg.kernels.negatives import Box, Draws, to_global
from raykg.kernels.streams import Span
from raykg.loading.plans.filtering import SideFilter
from raykg.loading.plans.shard_data import ShardData, about_rows
from raykg_actors.slots import Output

if TYPE_CHECKING:
    from raykg.loading.plans.triples import TriplePlan

_ALL = slice(None)


class NegativeWriter:
    """A scoring shard's negatives come in *lanes*: one from each shard, or under local sampling, all from itself."""

    def __init__(
        self, plan: TriplePlan, draws: Draws, partition: Partition, tables: Mapping[str, Array], data: ShardData
    ) -> None:
        self._plan, self._draws, self._tables, self._shard = plan, draws, tables, partition.shard
        self._about = data.about.get(plan.row_side)
        self._everyone = range(plan.n_shard)
        self._rows = range(plan.grid.negative_rows(draws.flat))
        sides = range(len(plan.grid.sides)) if plan.filtered and "negative_mask" in plan.names else ()
        self._filters = [SideFilter(plan, side, partition, tables, data) for side in sides]

    def write(self, out: Output, span: Span, rows: Array, shards: range) -> None:
        """`rows` is [batch, slot]: the triples that this shard scores."""
        plan, shard, own = self._plan, self._shard, self._shard - shards.start
        about = None if self._about is None else about_rows(self._about, rows, plan.grid.side_of_slot)
        alone = range(shard, shard + 1)
        box = Box(span, plan.grid, alone, self._everyone, self._rows, about)

        if "negative" in out and plan.negatives_by_scorer:
            target = out.claim("negative", (_ALL, _ALL, as_slice(alone)))
            self._draws.fill(target, box._replace(sources=shards, targets=alone), self._tables)
        elif "negative" in out and shard in shards and not plan.is_global:
            self._draws.fill(out.claim("negative", (_ALL, slice(own, own + 1))), box, self._tables)
        elif "negative" in out and shard in shards:
            ids, _ = self._scored(span, shard, self._rows, about)
            out.claim("negative", (_ALL, own))
            field = out.arrays["negative"].reshape(len(ids), len(shards), len(self._rows), plan.n_shard, -1)
            to_global(ids, self._sources(shard), self._tables["entities"], field, own)

        if "negative_sort_idx" in out and shard in shards and isinstance(self._draws, CandidateDraws):
            out.put("negative_sort_idx", (_ALL, own), self._draws.sort_order(box, self._tables))

        scorers = self._everyone if plan.mask_on_gather else shards
        for side_filter in self._filters:
            self._write_filtered(out, span, side_filter, scorers, shards)
        if "negative_mask" in out and shard in scorers and not self._filters:
            ids, usable = self._scored(span, shard, self._rows, about)
            assert usable is not None
            self._put_mask(out, shards, shard, _ALL, _ALL, np.broadcast_to(usable, ids.shape).swapaxes(1, 2))

    def _write_filtered(self, out: Output, span: Span, side_filter: SideFilter, scorers: range, shards: range) -> None:
        for scorer, slots, rows, about, mine in side_filter.duties(span, scorers):
            side = side_filter.side
            ids, usable = self._scored(span, scorer, range(side, side + 1) if self._draws.flat else slots, about)
            mask = side_filter.index.unknown(rows, ids, self._sources(scorer))
            if usable is not None:
                mask &= usable.swapaxes(1, 2)
            if mine is None:
                self._put_mask(out, shards, scorer, _ALL, as_slice(slots), mask)
            else:
                batches, triples = np.nonzero(mine)
                self._put_mask(out, shards, scorer, batches, slots.start + triples, mask[mine])

    def _sources(self, scorer: int) -> Array:
        """The shard that each lane comes from."""
        return np.full(self._plan.n_shard, scorer) if self._plan.local_sampling else np.arange(self._plan.n_shard)

    def _scored(self, span: Span, scorer: int, rows: range, about: Array | None) -> tuple[Array, Array | None]:
        """Local ids [batch, lane, row, negative] that `scorer` gets, and which are usable, broadcasting to them."""
        alone, local = range(scorer, scorer + 1), self._plan.local_sampling
        sources, targets = (alone, self._everyone) if local else (self._everyone, alone)
        box = Box(span, self._plan.grid, sources, targets, rows, about)
        ids = box.empty(self._draws.n_negative)
        usable = self._draws.fill(ids, box, self._tables)
        axis = 1 if local else 2
        return ids.squeeze(axis), None if usable is None else usable.squeeze(axis)

    def _put_mask(self, out: Output, shards: range, scorer: int, batches: Any, rows: Any, mask: Array) -> None:
        """`mask` is [batch, row, lane, negative] for two slices, or [pair, lane, negative] for two index arrays."""
        if self._plan.mask_on_gather:
            mask = mask[..., as_slice(shards), :]
            out.put("negative_mask", (batches, _ALL, scorer, rows), mask.swapaxes(1, 2) if mask.ndim == 4 else mask)
        else:
            shape = (*mask.shape[:-2], *out.arrays["negative_mask"].shape[3:])
            out.put("negative_mask", (batches, scorer - shards.start, rows), mask.reshape(shape))
