"""A partitioned set as samplers and actors reach it: one shard at a time, whether it is in memory or in a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raykg.caching import cached_property
from raykg.checks import MAX_ID, frozen
from raykg.graph.partition import HEAD, LOCAL_COLUMNS, RELATION, TAIL, Partition, PartitionInMemory, global_ids
from raykg.ids.digest import digest
from raykg.ids.sharding import Sharding

T = TypeVar("T")


class ForeignTriples(NamedTuple):
    """The triples that have an entity on one shard but are partitioned by their other entity.

    A store reads each array only when it is given to NumPy.
    """

    rows: ArrayLike
    """int64, ascending: their rows in the whole set."""
    triples: ArrayLike
    """int32 [triple, 3], in which this shard's entity has its local id."""


class ShardedTriples(ABC):
    """The triples *around* a shard are those whose `kept` entity, HEAD or TAIL, is on it, in the order of the set.

    Attributes:
        mode: The set's `partition_mode`.
        counts: The set's `triple_counts`.
        first_inverse: The graph's number of relations, which is the lowest id of an inverse one.
    """

    sharding: Sharding
    mode: str
    counts: NDArray[np.int64]
    first_inverse: int

    @property
    def n_shard(self) -> int:
        """The sharding's number of shards."""
        return self.sharding.n_shard

    @property
    def n_entity(self) -> int:
        """The sharding's number of entities."""
        return self.sharding.n_entity

    @property
    def scoring_end(self) -> int:
        """The entity, HEAD or TAIL, on whose shard a triple is scored."""
        return LOCAL_COLUMNS[self.mode][0]

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """The set's `triple_offsets`."""
        return frozen(self.counts.cumsum().reshape(self.counts.shape) - self.counts)

    @abstractmethod
    def partition(self, shard: int) -> Partition:
        """What the shard's actor holds. It pickles with that shard's triples alone, or with a store's location."""

    @abstractmethod
    def foreign(self, shard: int, kept: int) -> ForeignTriples:
        """The triples around a shard, where the mode does not partition them by their `kept` entity."""

    @abstractmethod
    def in_blocks(self) -> ShardedTriples:
        """The same triples as `ht_shardpair`."""

    @abstractmethod
    def with_inverses(self, first_inverse: int) -> list[ShardedTriples]:
        """Sets that together have these triples and the inverse of each. The first has all of these."""

    @abstractmethod
    def degrees(self, end: int) -> NDArray[np.int64]:
        """[entity]: how often each is the HEAD, or the TAIL."""

    @abstractmethod
    def frequencies(self) -> Any:
        """[triple]: `count(h, r) + count(r, t)`, over the whole set."""

    @abstractmethod
    def _foreign_rows(self, shard: int, kept: int) -> NDArray[np.int64]: ...

    @abstractmethod
    def _row_digests(self) -> list[str]: ...

    def map(self, function: Callable[[int], T]) -> list[T]:
        """`function` of each shard. For a store it may run in a Ray task, so it must pickle small."""
        return [function(shard) for shard in range(self.n_shard)]

    def values_around(self, values: Any, shard: int, kept: int) -> ArrayLike:
        """Of `values`, [triple, ...], the rows around a shard. A store reads its own when they are given to NumPy."""
        return np.asarray(values[self._rows_around(shard, kept)])

    def summarise(self, function: Callable[[NDArray[Any]], T], values: Any) -> list[T]:
        """`function` of the rows of `values` that each shard scores. A store's own are not loaded into this process."""
        return [function(values[self._row_slice(shard)]) for shard in range(self.n_shard)]

    @cached_property
    def digest(self) -> str:
        """A hash of the triples, which is the same in memory and in a store."""
        return digest(np.array(self._row_digests(), "S"), self.counts)

    def fingerprint(self) -> dict[str, Any]:
        """What a saved position, or a pool, knows this set by."""
        sharding = self.sharding.fingerprint
        return {"n_shard": self.n_shard, "sharding": sharding, "partition_mode": self.mode, "triples": self.digest}

    def _row_slice(self, shard: int) -> slice:
        first = int(np.ravel(self.offsets[shard])[0])
        return slice(first, first + int(self.counts[shard].sum()))

    def _column_slices(self, shard: int) -> list[slice]:
        blocks = zip(self.offsets[:, shard], self.counts[:, shard]) if self.counts.ndim > 1 else ()
        return [slice(first, first + count) for first, count in blocks]

    def _rows_around(self, shard: int, kept: int) -> slice | NDArray[np.int64]:
        if kept == self.scoring_end:
            return self._row_slice(shard)
        if kept in LOCAL_COLUMNS[self.mode]:
            return np.concatenate([np.arange(rows.start, rows.stop) for rows in self._column_slices(shard)])
        return self._foreign_rows(shard, kept)


class TriplesInMemory(ShardedTriples):
    """`triples` are ordered by partition, with local ids where the mode has them."""

    def __init__(
        self, sharding: Sharding, mode: str, triples: NDArray[np.int32], counts: NDArray[np.int64], first_inverse: int
    ) -> None:
        self.sharding, self.mode, self.counts, self.first_inverse = sharding, mode, counts, first_inverse
        self.triples = triples

    @classmethod
    def arrange(
        cls, triples: NDArray[np.int32], sharding: Sharding, mode: str = "ht_shardpair"
    ) -> tuple[TriplesInMemory, NDArray[np.int64]]:
        """Orders checked triples of global ids by partition. It also gives each one's row in `triples`."""
        shape = (sharding.n_shard,) * len(LOCAL_COLUMNS[mode])
        partition = np.zeros(len(triples), np.int32)
        for column in LOCAL_COLUMNS[mode]:
            partition = partition * sharding.n_shard + sharding.entity_to_shard[triples[:, column]]
        counts = np.bincount(partition, minlength=np.prod(shape))
        # NumPy sorts 16-bit keys by radix, in linear time.
        order = np.argsort(partition.astype(np.uint16) if counts.size <= 2**16 else partition, kind="stable")
        triples = triples.take(order, axis=0)
        for column in LOCAL_COLUMNS[mode]:
            triples[:, column] = sharding.entity_to_idx[triples[:, column]]
        return cls(sharding, mode, frozen(triples), frozen(counts.reshape(shape)), 0), frozen(order)

    def partition(self, shard: int) -> Partition:
        column = [self.triples[rows] for rows in self._column_slices(shard)]
        return PartitionInMemory(shard, self.mode, self.counts, self.triples[self._row_slice(shard)], column)

    def foreign(self, shard: int, kept: int) -> ForeignTriples:
        rows = self._foreign_rows(shard, kept)
        triples = self.triples[rows]
        triples[:, kept] = self.sharding.entity_to_idx[triples[:, kept]]
        return ForeignTriples(rows, triples)

    def in_blocks(self) -> ShardedTriples:
        triples = np.column_stack([self.global_column(column) for column in (HEAD, RELATION, TAIL)])
        return self.arrange(triples, self.sharding)[0]

    def with_inverses(self, first_inverse: int) -> list[ShardedTriples]:
        triples = np.column_stack([self.global_column(column) for column in (TAIL, RELATION, HEAD)])
        relations = triples[:, RELATION].astype(np.int64)
        inverses = np.where(relations < first_inverse, relations + first_inverse, relations - first_inverse)
        triples[:, RELATION] = inverses
        has_inverse = (relations < 2 * first_inverse) & (inverses <= MAX_ID)
        return [self, self.arrange(triples[has_inverse], self.sharding)[0]]

    def degrees(self, end: int) -> NDArray[np.int64]:
        return np.bincount(self.global_column(end), minlength=self.n_entity)

    def frequencies(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self.triples), np.int64)
        for kept in (HEAD, TAIL):
            # All of an entity's triples are around its shard, so counting there counts by global id.
            for shard in range(self.n_shard):
                rows = self._rows_around(shard, kept)
                keys = query_keys_of(self.triples[rows], kept)
                _, query, sizes = np.unique(keys, return_inverse=True, return_counts=True)
                counts[rows] += sizes[query]
        return counts

    def global_column(self, column: int) -> NDArray[np.int32]:
        """[triple]: the heads, relations or tails, in global ids."""
        local = LOCAL_COLUMNS[self.mode]
        if column not in local:
            return self.triples[:, column]
        shards = np.indices(self.counts.shape, np.int32)[local.index(column)].ravel().repeat(self.counts.ravel())
        return global_ids(self.sharding.shard_and_idx_to_entity, shards, self.triples[:, column])

    def _foreign_rows(self, shard: int, kept: int) -> NDArray[np.int64]:
        return np.flatnonzero(self.sharding.entity_to_shard[self.triples[:, kept]] == shard)

    def _row_digests(self) -> list[str]:
        return self.summarise(digest, self.triples)


def query_keys(entity: NDArray[Any], relation: NDArray[Any]) -> NDArray[np.int64]:
    """One number for each query. Ids have 31 bits, so no key is negative, and bit 31 is free for a caller's mark."""
    keys = entity.astype(np.int64)
    keys <<= 32
    keys |= relation
    return keys


def query_keys_of(triples: NDArray[np.int32], kept: int) -> NDArray[np.int64]:
    """The key of each triple's query: its `kept` entity, HEAD or TAIL, and its relation."""
    return query_keys(triples[:, kept], triples[:, RELATION])
