"""A stored split, one shard at a time. Reading happens in whichever process needs the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from raykg.checks import frozen
from raykg.graph.partition import HEAD, TAIL, Partition, other_end
from raykg.graph.shards import ForeignTriples, ShardedTriples
from raykg.ids.digest import digest
from raykg.store import tasks
from raykg.store.blocks import Blocks
from raykg.store.lazy_rows import LazyRows, Unread

T = TypeVar("T")


class TriplesInStore(ShardedTriples):
    """It pickles to the store's location, and equals any other for the same split, inverses and mode."""

    def __init__(self, blocks: Blocks, mode: str) -> None:
        self.blocks, self.mode, self.sharding = blocks, mode, blocks.sharding
        self.first_inverse = blocks.files.manifest.n_relation_type
        self._has_blocks = mode == "ht_shardpair"
        self.counts = blocks.counts if self._has_blocks else frozen(blocks.counts.sum(int(self.scoring_end == HEAD)))

    def __reduce__(self) -> tuple[Any, ...]:
        return TriplesInStore, (self.blocks, self.mode)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TriplesInStore) and (self.blocks, self.mode) == (other.blocks, other.mode)

    def __hash__(self) -> int:
        return hash((self.blocks, self.mode))

    def partition(self, shard: int) -> Partition:
        return _PartitionInStore(self, shard)

    def foreign(self, shard: int, kept: int) -> ForeignTriples:
        rows, triples = partial(self._foreign_rows, shard, kept), partial(self.blocks.around, "triples", shard, kept)
        return ForeignTriples(Unread(rows), Unread(triples))

    def in_blocks(self) -> ShardedTriples:
        return TriplesInStore(self.blocks, "ht_shardpair")

    def with_inverses(self, first_inverse: int) -> list[ShardedTriples]:
        assert first_inverse == self.first_inverse
        return [TriplesInStore(replace(self.blocks, inverse=True), self.mode)]

    def degrees(self, end: int) -> NDArray[np.int64]:
        by_shard = np.stack(self.map(partial(self._count_around, end)))
        return np.asarray(by_shard[self.sharding.entity_to_shard, self.sharding.entity_to_idx], np.int64)

    def frequencies(self) -> LazyRows:
        return self.lazy_column("frequency", (), np.uint32)

    def map(self, function: Callable[[int], T]) -> list[T]:
        return tasks.map_where_possible(function, range(self.n_shard))

    def values_around(self, values: Any, shard: int, kept: int) -> ArrayLike:
        if isinstance(values, LazyRows) and values.triples == self:
            return Unread(partial(values.read, shard, kept))
        return super().values_around(values, shard, kept)

    def summarise(self, function: Callable[[NDArray[Any]], T], values: Any) -> list[T]:
        if isinstance(values, LazyRows) and values.triples == self:
            return values.summarise(function)
        return super().summarise(function, values)

    def lazy_column(self, column: str, row_shape: tuple[int, ...], dtype: DTypeLike) -> LazyRows:
        """One of the stored columns, in the order of this set."""
        return LazyRows(self, row_shape, np.dtype(dtype), partial(self._read, column))

    def lazy_triples(self) -> LazyRows:
        """int32 [triple, 3], as `PartitionedTripleSet.triples`, still on disk."""
        return LazyRows(self, (3,), np.dtype(np.int32), self.read_triples)

    def lazy_types(self) -> LazyRows:
        """int32 [triple, 2], the types of head and tail, worked out when they are read."""
        return LazyRows(self, (2,), np.dtype(np.int32), self._read_types)

    def read_triples(self, shard: int, kept: int) -> NDArray[np.int32]:
        """The triples around a shard, with the ids of `PartitionedTripleSet.triples`."""
        triples = self.blocks.around("triples", shard, kept)
        if not self._has_blocks:
            far = other_end(self.scoring_end)
            triples = np.require(triples, requirements="W")
            triples[:, far] = self.blocks.global_ids(triples, far, shard, kept)
        return self._in_order(triples, shard, kept)

    def _foreign_rows(self, shard: int, kept: int) -> NDArray[np.int64]:
        """A triple's row depends on the rest of its partition, so this goes through every shard's positions."""
        sizes = self.blocks.sizes(shard, kept)
        by_partition = np.split(self.blocks.around("position", shard, kept), sizes.cumsum()[:-1])
        return np.concatenate(
            [
                self.offsets[home] + self._read("position", home, self.scoring_end).searchsorted(positions)
                for home, positions in enumerate(by_partition)
            ]
        )

    def _row_digests(self) -> list[str]:
        if self._has_blocks and not self.blocks.inverse:
            return self.blocks.split.digests
        return self.lazy_triples().summarise(digest)

    def _read(self, column: str, shard: int, kept: int) -> NDArray[Any]:
        return self._in_order(self.blocks.around(column, shard, kept), shard, kept)

    def _read_types(self, shard: int, kept: int) -> NDArray[np.int32]:
        firsts = np.array(list((self.blocks.files.manifest.type_offsets or {}).values()))
        triples = self.blocks.around("triples", shard, kept)
        types = np.empty((len(triples), 2), np.int32)
        for at, end in enumerate((HEAD, TAIL)):
            types[:, at] = firsts.searchsorted(self.blocks.global_ids(triples, end, shard, kept), "right") - 1
        return self._in_order(types, shard, kept)

    def _in_order(self, values: NDArray[Any], shard: int, kept: int) -> NDArray[Any]:
        """From block order to that of this set's rows. They differ only in a partition that has no blocks."""
        if self._has_blocks or kept != self.scoring_end:
            return values
        return values.take(np.argsort(self.blocks.around("position", shard, kept), kind="stable"), axis=0)

    def _count_around(self, kept: int, shard: int) -> NDArray[np.uint32]:
        local = self.blocks.around("triples", shard, kept)[:, kept]
        return np.bincount(local, minlength=self.sharding.max_entity_per_shard).astype(np.uint32)


class _PartitionInStore(Partition):
    """Its row and its column are each read on first use. Only ranks and filters need the column."""

    def __init__(self, triples: TriplesInStore, shard: int) -> None:
        super().__init__(shard, triples.mode, triples.counts)
        self._triples = triples

    def _read(self, kept: int) -> NDArray[np.int32]:
        return self._triples.read_triples(self.shard, kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PartitionInStore, (self._triples, self.shard)
