"""The BESS and global layouts: a batch's shape, which triples each step takes, and what stages are given."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from raykg.batches.stage import TALLY, Field, FilledRun, ShardedLayout, Work
from raykg.caching import cached_property
from raykg.graph.shards import HEAD, LOCAL_COLUMNS, TAIL, Partition
from raykg.ids.hashing import digest
from raykg.kernels.kernel import Array
from raykg.kernels.permutation import permuted
from raykg.kernels.positives import NO_TRIPLE, Picks, draw_positions, place
from raykg.kernels.streams import derive_key
from raykg_actors.hosts import Rank, Run

# For each corruption scheme, the entities that it replaces, in the order of their triples within a block.
SIDES = {"h": (HEAD,), "t": (TAIL,), "ht": (HEAD, TAIL)}


@dataclass(frozen=True)
class Grid:
    """Each device scores `n_rows` triples a batch: `block_size` from each of the `n_blocks` partitions in its row."""

    n_shard: int
    n_blocks: int
    block_size: int
    scheme: str

    @property
    def n_rows(self) -> int:
        """The triples that one device scores in a batch."""
        return self.n_blocks * self.block_size

    @property
    def sides(self) -> tuple[int, ...]:
        """The entities, HEAD or TAIL, that the corruption scheme replaces."""
        return SIDES[self.scheme]

    @cached_property
    def side_of_row(self) -> Array:
        """int32 [row]: which of `sides` is replaced in that row's triple."""
        block = np.repeat(np.arange(len(self.sides), dtype=np.int32), self.block_size // len(self.sides))
        return np.tile(block, self.n_blocks)

    def rows(self, block: int, side: int) -> range:
        """The rows of a block in which `sides[side]` is replaced."""
        size = self.block_size // len(self.sides)
        first = block * self.block_size + side * size
        return range(first, first + size)

    def negative_rows(self, flat: bool) -> int:
        """Rows of negatives on a device: one a side if its triples share them, else one a triple."""
        return len(self.sides) if flat else self.n_rows


def as_slice(indices: range) -> slice:
    """The same consecutive indices as a slice, with which NumPy gives a view and not a copy."""
    return slice(indices.start, indices.stop)


# In `Run.user_results`: int32 [batch, partition, triple], the positions that a user's `sample_triples` chose.
USER_POSITIONS = "_positions"


@dataclass(frozen=True, eq=False)
class TripleOrder:
    """Chooses triples from the partitions' sizes alone, so any actor, or a consumer, can repeat the choice."""

    counts: Array
    """int64 [partition], flat."""
    per_partition: int
    batches_per_step: int
    seed: int
    length: int | None
    """The padded length of a partition, of which an epoch visits every position. None draws with replacement."""

    def pick(self, run: Run, partitions: Array, copies: int = 1) -> Picks:
        """With two `copies`, the triple axis is joined to a copy of itself."""
        return place(self._positions(run, partitions), self.counts[partitions], self.per_partition, copies)

    def _positions(self, run: Run, partitions: Array) -> Array:
        """int32 [partition, batch * triple]"""
        if USER_POSITIONS in run.user_results:
            chosen = run.user_results[USER_POSITIONS][:, partitions]
            return chosen.swapaxes(0, 1).reshape(len(partitions), -1).copy()
        per_step = self.batches_per_step * self.per_partition
        first, count = run.step * per_step, run.n_steps * per_step
        if self.length is None:
            out = np.empty((len(partitions), run.n_steps, per_step), np.int32)
            key = derive_key("positives", self.seed, run.epoch)
            draw_positions(out, key, run.step, partitions, self.counts[partitions].astype(np.int32))
            return out.reshape(len(partitions), count)
        if run.shuffle:
            return permuted(derive_key("shuffle", self.seed, run.epoch), partitions, self.length, first, count)
        return np.tile(np.arange(first, first + count, dtype=np.int32), (len(partitions), 1))


ALL = slice(None)
IDS = ("head", "relation", "tail")


@dataclass(frozen=True, eq=False)
class BessLayout(ShardedLayout):
    """The BESS layout has local ids, in blocks. The global one has the same triples in global ids, in one flat row."""

    is_global: bool
    mode: str
    grid: Grid
    triple_order: TripleOrder
    copies: int
    """Two if every triple is taken twice."""
    n_shard: int
    n_steps: int
    batches_per_step: int
    sharding_digest: str
    local_sampling: bool

    kind: ClassVar[str] = "triples"
    counters: ClassVar[tuple[str, ...]] = ("triples", "bytes")

    @property
    def scoring_end(self) -> int:
        """The entity, HEAD or TAIL, that is local to the device that scores the triple."""
        return LOCAL_COLUMNS[self.mode][0]

    @property
    def has_blocks(self) -> bool:
        """Whether a field has an axis for the tail's shard."""
        return self.mode == "ht_shardpair" and not self.is_global

    def per_triple(self, dtype: str) -> Field:
        """A field with one value for each triple, in the shape of `relation`."""
        return Field((self.grid.n_blocks, self.grid.block_size) if self.has_blocks else (self.grid.n_rows,), dtype)

    def divide(self, work: Work[Any]) -> Iterable[BessWork]:
        return [BessWork(**vars(work))]

    def split(self, fields: Mapping[str, Field], arrays: dict[str, Array], run: Run, rank: Rank) -> FilledRun:
        steps = {name: arrays[name].reshape(run.n_steps, -1, *arrays[name].shape[1:]) for name in fields}
        tally = arrays[TALLY].sum(axis=1)
        tally[:, 1] = sum(views[0].nbytes for views in steps.values())
        return FilledRun(dict(steps), tally)

    def notes(self, rank: Rank) -> tuple[str, int, bool, tuple[str, ...], int] | None:
        if self.is_global:
            return None
        local = (*(IDS[end] for end in LOCAL_COLUMNS[self.mode]), "negative") if self.n_shard > 1 else ()
        order = zlib.crc32(f"{self.triple_order.seed} {digest(self.triple_order.counts)}".encode())
        return self.sharding_digest, self.shards(rank).start, self.local_sampling, local, order


class BessWork(Work[BessLayout]):
    """One shard's part of a run. Arrays here start with a *batch* axis, which has all the steps' batches in turn."""

    partition: Partition

    @property
    def n_batches(self) -> int:
        """The length of the batch axis: the batches of all the run's steps."""
        return self.run.n_steps * self.layout.batches_per_step

    @cached_property
    def shards(self) -> range:
        """The shards of the rank that is being served."""
        return self.layout.shards(self.rank)

    @property
    def own(self) -> int:
        """This shard's place along the shard axis of the rank's fields."""
        return self.shard - self.shards.start

    @cached_property
    def picks(self) -> Picks:
        """The triples that this shard scores, as [batch, block, triple]."""
        n_blocks = self.layout.grid.n_blocks
        return self.layout.triple_order.pick(self.run, self.shard * n_blocks + np.arange(n_blocks), self.layout.copies)

    @cached_property
    def rows(self) -> Array:
        """int32 [batch, triple]: those triples, as rows of `partition.row`. An empty partition gives NO_TRIPLE."""
        return self.picks.rows.reshape(self.n_batches, -1)

    def global_triples(self, entities: Array) -> Array:
        """int32 [batch, triple, 3]: those triples in global ids, given the sharding's `shard_and_idx_to_entity`.

        An empty partition gives zeros, for which `triple_mask` is false.
        """
        triples, exists = np.zeros((*self.rows.shape, 3), np.int32), self.rows != NO_TRIPLE
        triples[exists] = self.partition.global_triples(entities, self.rows[exists])
        return triples

    def claim(self, field: str) -> Array:
        """This shard's part of a field, [batch, ...], all of which the caller must write."""
        return self.out.claim(field, (ALL, self.own))

    def put(self, field: str, values: Array) -> None:
        """Writes this shard's part of a field, if it is wanted. `values` is [batch, triple, ...]."""
        if field in self:
            target = self.claim(field)
            target[...] = values.reshape(target.shape)
