"""The stage that gathers `head`, `relation` and `tail`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.batches.bess.grid import as_slice
from raykg.batches.bess.layout import ALL, BessLayout, BessStage, BessWork
from raykg.batches.bess.values import with_filler
from raykg.batches.stage import Field
from raykg.caching import cached_property
from raykg.graph.partition import HEAD, TAIL, Partition, global_ids
from raykg.kernels.kernel import Array
from raykg.kernels.positives import gather, gather_ids

_IDS = ("head", "relation", "tail")


@dataclass(frozen=True, eq=False)
class Triples(BessStage):
    """Gathers the ids of the step's triples: local ones in the BESS layout, and global ones in the global layout."""

    dummy: str
    """The entity that a set of queries lacks, or "none"."""
    entities: Array | None
    """For the global layout, the sharding's `shard_and_idx_to_entity`."""
    partition: Partition | None = None

    def fields(self, layout: BessLayout) -> dict[str, Field]:
        return {name: layout.per_triple("int32") for name in _IDS if name != self.dummy}

    def open(self, layout: BessLayout, partition: Partition) -> Triples:
        return Triples(self.dummy, self.entities, partition)

    def fill(self, work: BessWork) -> None:
        layout, grid, shards, out = work.layout, work.layout.grid, work.shards, work.out
        shape = work.n_batches, len(shards) * grid.n_rows
        cells = [out.arrays[name].reshape(shape) if name in out else np.empty(shape, np.int32) for name in _IDS]
        blocks = np.arange(grid.n_blocks)
        heads = tails = work.own * grid.n_rows + blocks * grid.block_size
        if layout.has_blocks:
            # A tail goes to its own shard's device, and is written here if that device is this consumer's too.
            inside = (blocks >= shards.start) & (blocks < shards.stop)
            tails = np.where(inside, (blocks - shards.start) * grid.n_rows + work.shard * grid.block_size, -1)
        gather(
            work.partition.row, work.picks.rows.swapaxes(0, 1), cells[0], cells[1], cells[2], np.stack([heads, tails])
        )
        for name in filter(out.__contains__, _IDS):
            out.claim(name, (ALL, ALL, work.shard) if name == "tail" and layout.has_blocks else (ALL, work.own))
        if self.entities is not None:
            for end in (HEAD, TAIL):
                ids = cells[end].reshape(work.n_batches, -1, grid.n_blocks, grid.block_size)[:, work.own]
                if end == layout.scoring_end:
                    ids[...] = global_ids(self.entities, work.shard, ids)
                elif layout.mode == "ht_shardpair":
                    ids[...] = global_ids(self.entities, blocks[:, None], ids)
        elif layout.has_blocks and "tail" in out:
            for others in filter(None, (range(shards.start), range(shards.stop, grid.n_shard))):
                self._supply_tails(work, others)

    def _supply_tails(self, work: BessWork, heads: range) -> None:
        """Writes the tails that this shard supplies to the shards `heads`, whose actors this consumer does not call."""
        layout = work.layout
        rows = layout.picker.pick(work.run, np.array(heads) * layout.grid.n_blocks + work.shard, layout.copies).rows
        tails = self._column_tails[work.partition.counts[: heads.start, work.shard].sum() :]
        gather_ids(tails, rows.swapaxes(0, 1), work.out.claim("tail", (ALL, work.own, as_slice(heads))))

    @cached_property
    def _column_tails(self) -> Array:
        """A third of the column's bytes, so far more of it stays in the cache."""
        assert self.partition is not None
        return with_filler(self.partition.column[:, TAIL], 0)
