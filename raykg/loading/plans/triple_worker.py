"""Writing one shard's share of a run of triple batches."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from raykg.graph.partition import HEAD, TAIL, Partition
from raykg.kernels.grid import as_slice
from raykg.kernels.kernel import Array
from raykg.kernels.positives import Picks, gather, gather_ids
from raykg.kernels.streams import Span
from raykg.loading.plans.job import TALLY
from raykg.loading.plans.negative_writer import NegativeWriter
from raykg.loading.plans.shard_data import ShardData, with_stand_in
from raykg_actors.plans import Run
from raykg_actors.slots import Output

if TYPE_CHECKING:
    from raykg.loading.plans.triples import TriplePlan

_IDS = ("head", "relation", "tail")
_ALL = slice(None)


class TripleWorker:
    def __init__(self, plan: TriplePlan, partition: Partition, tables: Mapping[str, Array], data: ShardData) -> None:
        self._plan, self._partition, self._tables, self._weights = plan, partition, tables, data.weights
        self._shard = shard = partition.shard
        n_blocks, counts = plan.grid.n_blocks, plan.picker.counts
        self._row = np.arange(shard * n_blocks, (shard + 1) * n_blocks)
        self._first_row = int(counts[: self._row[0]].sum())
        self._negatives = NegativeWriter(plan, plan.draws, partition, tables, data) if plan.draws else None

    def fill(self, out: Output, run: Run, shards: range) -> None:
        plan = self._plan
        span = Span(*run, plan.batches_per_step)
        picks = plan.picker.pick(span, self._row, plan.copies)
        if self._shard in shards:
            if any(name in out for name in _IDS):
                self._write_ids(out, span, picks.rows, shards)
            self._write_facts(out, span, picks, (_ALL, self._shard - shards.start))
        if self._negatives:
            self._negatives.write(out, span, picks.rows.reshape(span.n_batches, -1), shards)

    def _write_ids(self, out: Output, span: Span, rows: Array, shards: range) -> None:
        plan, grid, own = self._plan, self._plan.grid, self._shard - shards.start
        shape = span.n_batches, len(shards) * grid.n_slots
        cells = [out.arrays[name].reshape(shape) if name in out else np.empty(shape, np.int32) for name in _IDS]
        blocks = np.arange(grid.n_blocks)
        aligned = own * grid.n_slots + blocks * grid.block_size
        transposes_tails = plan.mode == "ht_shardpair" and not plan.is_global
        tails = aligned
        if transposes_tails:
            # A tail goes to its own shard's device, and is written here if that device is this consumer's too.
            inside = (blocks >= shards.start) & (blocks < shards.stop)
            tails = np.where(inside, (blocks - shards.start) * grid.n_slots + self._shard * grid.block_size, -1)
        gather(self._partition.row, rows, cells[0], cells[1], cells[2], np.stack([aligned, tails]))
        for name in filter(out.__contains__, _IDS):
            out.claim(name, (_ALL, _ALL, self._shard) if name == "tail" and transposes_tails else (_ALL, own))
        if plan.is_global:
            self._make_global(cells[0].reshape(len(rows), -1, *rows.shape[1:])[:, own], HEAD)
            self._make_global(cells[2].reshape(len(rows), -1, *rows.shape[1:])[:, own], TAIL)
        elif transposes_tails and "tail" in out:
            for others in filter(None, (range(shards.start), range(shards.stop, grid.n_shard))):
                self._write_column_tails(out, span, others, own)

    def _write_column_tails(self, out: Output, span: Span, heads: range, own: int) -> None:
        """The tails that this shard supplies to the shards `heads`, whose actors this consumer does not call."""
        plan, grid = self._plan, self._plan.grid
        blocks = np.array(heads)
        rows = plan.picker.pick(span, blocks * grid.n_blocks + self._shard, plan.copies).rows
        tails = self._column_tails[self._partition.counts[: heads.start, self._shard].sum() :]
        gather_ids(tails, rows, out.claim("tail", (_ALL, own, as_slice(heads))))

    @cached_property
    def _column_tails(self) -> Array:
        """A third of the column's bytes, so far more of it stays in the cache."""
        return with_stand_in(self._partition.column[:, TAIL], 0)

    def _make_global(self, ids: Array, column: int) -> None:
        """`ids` is [batch, block, triple]."""
        entities = self._tables["entities"]
        if column == self._plan.row_side:
            ids[...] = entities[self._shard].take(ids)
        elif self._plan.mode == "ht_shardpair":
            ids[...] = entities.take(ids + np.arange(0, entities.size, entities.shape[1])[:, None])

    def _write_facts(self, out: Output, span: Span, picks: Picks, own: tuple[slice, int]) -> None:
        """Writes the other fields that have one value a triple."""
        plan, grid = self._plan, self._plan.grid
        masks = {"triple_mask": picks.real}
        masks.update({name: given[:, self._shard] for name, given in span.given.items() if not name.startswith("_")})
        facts: dict[str, Array] = {name: mask for name, mask in masks.items() if name in out}
        if "triple_idx" in out:
            facts["triple_idx"] = np.where(picks.rows < 0, 0, picks.rows + np.int64(self._first_row))
        if "triple_weight" in out and self._weights is not None:
            weights = self._weights[picks.rows].astype(np.float64)
            total = weights.sum(axis=(1, 2), keepdims=True)
            facts["triple_weight"] = weights * (plan.shard_bs / np.where(total > 0, total, 1))
        if "corrupt_head" in out:
            out.put("corrupt_head", own, np.array(grid.sides)[grid.side_of_slot] == HEAD)
        for name, values in facts.items():
            target = out.claim(name, own)
            target[...] = values.reshape(target.shape)
        real = masks["triple_mask"].reshape(span.n_steps, -1)
        tally = out.claim(TALLY, own)
        tally[:, 0] = real.view(np.uint8).sum(axis=1, dtype=np.uint32)
        tally[:, 1] = sum(out.arrays[name][: plan.batches_per_step, 0].nbytes for name in plan.names)
