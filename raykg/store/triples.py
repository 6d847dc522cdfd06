"""A `PartitionedTripleSet` that stays in its store."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raykg.checks import frozen
from raykg.graph.deferred import Deferred, LazyRows
from raykg.graph.digest import digest
from raykg.graph.partition import HEAD, TAIL, Guests, Partition
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.sharding import Sharding
from raykg.store import tasks
from raykg.store.blocks import Blocks

T = TypeVar("T")

_TRIPLE_BYTES = 12


class StoredTripleSet(PartitionedTripleSet):
    """Equal to the set that `create_from_dataset` makes of the same data, and pickles to the store's location.

    Samplers and loaders leave the reading to the actors. `triples` and `triple_sort_idx` load the whole set when they
    are first used. `types`, `neg_heads` and `neg_tails` do so only when they are indexed or given to NumPy.
    """

    _blocks: Blocks

    def __init__(self, blocks: Blocks, partition_mode: str) -> None:
        vars(self).update(_blocks=blocks, partition_mode=partition_mode, inverse_triples=blocks.inverse, dummy="none")

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTripleSet, self._key

    @property
    def _key(self) -> tuple[Blocks, str]:
        return self._blocks, self.partition_mode

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredTripleSet) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def sharding(self) -> Sharding:
        return self._blocks.sharding

    @cached_property
    def triple_counts(self) -> NDArray[np.int64]:
        counts = self._blocks.counts
        return counts if self._has_blocks else frozen(counts.sum(axis=1 if self._row_side == HEAD else 0))

    @cached_property
    def triple_offsets(self) -> NDArray[np.int64]:
        return frozen(self.triple_counts.cumsum().reshape(self.triple_counts.shape) - self.triple_counts)

    @cached_property
    def triples(self) -> NDArray[np.int32]:
        return np.asarray(self._lazy_triples)

    @cached_property
    def triple_sort_idx(self) -> NDArray[np.int64]:
        return frozen(np.asarray(self._lazy("position", (), np.int64)))

    @cached_property
    def types(self) -> Any:
        if self._blocks.files.manifest.type_offsets is None:
            return None
        return LazyRows(self, (2,), np.dtype(np.int32), self._read_types)

    @cached_property
    def neg_heads(self) -> Any:
        return self._candidates("neg_heads")

    @cached_property
    def neg_tails(self) -> Any:
        return self._candidates("neg_tails")

    def _candidates(self, column: str) -> LazyRows | NDArray[np.int32] | None:
        shared, width = self._blocks.shared_candidates(column), self._blocks.n_candidates(column)
        if width is None or (shared is not None and not self.inverse_triples):
            return shared
        return self._lazy(column, (width,), np.int32)

    # What samplers and pools ask for.

    @property
    def _first_inverse(self) -> int:
        return self._blocks.files.manifest.n_relation_type

    @property
    def _frequencies(self) -> LazyRows:
        return self._lazy("frequency", (), np.uint32)

    def _partition(self, shard: int) -> Deferred[Partition]:
        n_triple = self.triple_counts[shard].sum() + (self.triple_counts[:, shard].sum() if self._has_blocks else 0)
        return Deferred(self._open_partition, shard, nbytes=int(n_triple) * _TRIPLE_BYTES)

    def _map_shards(self, function: Callable[[int], T]) -> list[T]:
        return tasks.map_where_possible(function, range(self._n_shard))

    def _guests(self, shard: int, kept: int) -> Deferred[Guests]:
        rows = Deferred(self._guest_rows, shard, kept)
        return Deferred(Guests, rows, Deferred(self._blocks.around, "triples", shard, kept))

    def _guest_rows(self, shard: int, kept: int) -> NDArray[np.int64]:
        """A guest's row depends on the rest of its partition, so this goes through every shard's positions."""
        sizes = self._blocks.sizes(shard, kept)
        guests = np.split(self._blocks.around("position", shard, kept), sizes.cumsum()[:-1])
        return np.concatenate(
            [
                self.triple_offsets[host] + self._read("position", host, self._row_side).searchsorted(positions)
                for host, positions in enumerate(guests)
            ]
        )

    def _in_blocks(self) -> StoredTripleSet:
        return StoredTripleSet(self._blocks, "ht_shardpair")

    def _degrees(self, column: int) -> NDArray[np.int64]:
        by_shard = np.stack(self._map_shards(partial(self._count_around, column)))
        return np.asarray(by_shard[self.sharding.entity_to_shard, self.sharding.entity_to_idx], np.int64)

    def _row_digests(self) -> list[str]:
        if self._has_blocks and not self.inverse_triples:
            return self._blocks.split.digests
        return self._lazy_triples.summarise(digest)

    # Reading, which happens in whichever process needs the result.

    @property
    def _has_blocks(self) -> bool:
        return self.partition_mode == "ht_shardpair"

    @property
    def _lazy_triples(self) -> LazyRows:
        return LazyRows(self, (3,), np.dtype(np.int32), self._read_triples)

    def _lazy(self, column: str, row_shape: tuple[int, ...], dtype: type) -> LazyRows:
        return LazyRows(self, row_shape, np.dtype(dtype), partial(self._read, column))

    def _open_partition(self, shard: int) -> Partition:
        column = []
        if self._has_blocks:  # only ranks and filters need it, so it is opened on first use
            size = int(self.triple_counts[:, shard].sum()) * _TRIPLE_BYTES
            column.append(Deferred(self._read_triples, shard, TAIL, nbytes=size))
        row = self._read_triples(shard, self._row_side)
        return Partition(shard, self.partition_mode, self.triple_counts, row, column)

    def _read(self, column: str, shard: int, kept: int) -> NDArray[Any]:
        return self._in_order(self._blocks.around(column, shard, kept), shard, kept)

    def _read_triples(self, shard: int, kept: int) -> NDArray[np.int32]:
        triples = self._blocks.around("triples", shard, kept)
        if not self._has_blocks:
            far = HEAD + TAIL - self._row_side
            triples = np.require(triples, requirements="W")
            triples[:, far] = self._blocks.global_ids(triples, far, shard, kept)
        return self._in_order(triples, shard, kept)

    def _read_types(self, shard: int, kept: int) -> NDArray[np.int32]:
        firsts = np.array(list((self._blocks.files.manifest.type_offsets or {}).values()))
        triples = self._blocks.around("triples", shard, kept)
        types = np.empty((len(triples), 2), np.int32)
        for at, side in enumerate((HEAD, TAIL)):
            types[:, at] = firsts.searchsorted(self._blocks.global_ids(triples, side, shard, kept), "right") - 1
        return self._in_order(types, shard, kept)

    def _in_order(self, values: NDArray[Any], shard: int, kept: int) -> NDArray[Any]:
        """From block order to that of this set's rows. They differ only in a partition that has no blocks."""
        if self._has_blocks or kept != self._row_side:
            return values
        return values.take(np.argsort(self._blocks.around("position", shard, kept), kind="stable"), axis=0)

    def _count_around(self, kept: int, shard: int) -> NDArray[np.uint32]:
        local = self._blocks.around("triples", shard, kept)[:, kept]
        return np.bincount(local, minlength=self.sharding.max_entity_per_shard).astype(np.uint32)
