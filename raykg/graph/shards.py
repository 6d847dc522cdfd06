"""A partitioned set of triples as samplers and actors reach it: one shard at a time, in memory or in a store.

A triple has two *ends*, HEAD and TAIL. Most methods take a `shard` and an `end`, and are about the triples whose entity
at that end lives on that shard. Those always come in the order of the whole set.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, ClassVar, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import MAX_ID, frozen
from raykg.ids.hashing import digest
from raykg.ids.sharding import Sharding

T = TypeVar("T")

HEAD, RELATION, TAIL = 0, 1, 2
TRIPLE_BYTES = 12
_ROWS_IN_CACHE = 1 << 16

# For each partition mode, the ends whose shards choose a triple's partition. They hold local ids.
LOCAL_COLUMNS = {"ht_shardpair": (HEAD, TAIL), "h_shard": (HEAD,), "t_shard": (TAIL,)}

# An array on its way to an actor. From a store, it is a function with which the actor reads the array itself.
Deferred = Union[NDArray[Any], Callable[[], NDArray[Any]]]


def loaded(array: Deferred) -> NDArray[Any]:
    """Returns the array, reading it now if it is still in its store."""
    return array() if callable(array) else array


def other_end(end: int) -> int:
    """TAIL for HEAD, and HEAD for TAIL."""
    return HEAD + TAIL - end


def query_keys(entity: NDArray[Any], relation: NDArray[Any]) -> NDArray[np.int64]:
    """One number for each query. Ids have 31 bits, so no key is negative, and bit 31 is free for a caller's mark."""
    keys = entity.astype(np.int64)
    keys <<= 32
    keys |= relation
    return keys


def query_keys_of(triples: NDArray[np.int32], end: int) -> NDArray[np.int64]:
    """The key of each triple's query: its entity at `end`, and its relation."""
    return query_keys(triples[:, end], triples[:, RELATION])


def global_ids(entities: NDArray[np.int32], shards: Any, local: NDArray[Any]) -> NDArray[np.int32]:
    """The global ids of `local` ids on `shards`, which is one shard or an array that broadcasts to them.

    `entities` is the sharding's `shard_and_idx_to_entity`.
    """
    if not np.ndim(shards):
        return np.asarray(entities[shards].take(local))
    return np.asarray(entities.take(local + np.asarray(shards, np.int64) * entities.shape[1]))


def global_ids_of_blocks(entities: NDArray[np.int32], sizes: NDArray[Any], local: NDArray[Any]) -> NDArray[np.int32]:
    """The same for `local` ids of which the first `sizes[0]` are on shard 0, the next `sizes[1]` on 1, and so on."""
    places = np.repeat(np.arange(len(sizes), dtype=np.int64) * entities.shape[1], sizes)
    places += local
    return np.asarray(entities.take(places))


def block_sizes(counts: NDArray[np.int64], shard: int, end: int) -> NDArray[np.int64]:
    """Of an array [head shard, tail shard], the entries [other shard] for the blocks whose `end` is on `shard`."""
    return np.asarray(counts[shard] if end == HEAD else counts[:, shard])


def joined_ranges(starts: NDArray[Any], sizes: NDArray[Any]) -> NDArray[np.int64]:
    """`range(start, start + size)` for each in turn, as one array."""
    joined = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    joined += np.arange(len(joined))
    return joined


class Shards(ABC):
    """The triples of a `PartitionedTripleSet`, by shard. `MemoryShards` holds them, and `StoredShards` reads them.

    Attributes:
        mode: The set's `partition_mode`.
        counts: The set's `triple_counts`.
        first_inverse: The graph's number of relations, which is the lowest id of an inverse one.
        scoring_end: The end on whose shard a triple is scored.
    """

    is_stored: ClassVar[bool] = False

    def __init__(self, sharding: Sharding, mode: str, counts: NDArray[np.int64], first_inverse: int) -> None:
        self.sharding, self.mode, self.counts, self.first_inverse = sharding, mode, counts, first_inverse
        self.n_shard, self.n_entity, self.scoring_end = sharding.n_shard, sharding.n_entity, LOCAL_COLUMNS[mode][0]

    @abstractmethod
    def read_triples(self, shard: int, end: int) -> NDArray[np.int32]:
        """[triple, 3] with the ids of `PartitionedTripleSet.triples`, except that `end` is local in every mode."""

    @abstractmethod
    def in_blocks(self) -> Shards:
        """The same triples as `ht_shardpair`."""

    @abstractmethod
    def with_inverses(self, first_inverse: int) -> list[Shards]:
        """Sets that together have these triples and the inverse of each. The first has all of these."""

    @abstractmethod
    def degrees(self, end: int) -> NDArray[np.int64]:
        """[entity]: how many triples have each entity at `end`."""

    @abstractmethod
    def frequencies(self) -> PerTriple:
        """[triple]: `count(h, r) + count(r, t)`, over the whole set."""

    @abstractmethod
    def _foreign_rows(self, shard: int, end: int) -> NDArray[np.int64]:
        """The triples' rows in the whole set, for an `end` by which the mode does not partition."""

    @abstractmethod
    def _digests(self) -> list[str]:
        """A hash of the triples that each shard scores."""

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """The set's `triple_offsets`."""
        return frozen(self.counts.cumsum().reshape(self.counts.shape) - self.counts)

    @cached_property
    def digest(self) -> str:
        """A hash of the triples, which is the same in memory and in a store."""
        return digest(np.array(self._digests(), "S"), self.counts)

    def fingerprint(self) -> dict[str, Any]:
        """What a saved position, or a pool, knows this set by."""
        sharding = self.sharding.fingerprint
        return {"n_shard": self.n_shard, "sharding": sharding, "partition_mode": self.mode, "triples": self.digest}

    def partition(self, shard: int) -> Partition:
        """What the shard's actor holds."""
        return Partition(self, shard)

    def map(self, function: Callable[[int], T]) -> list[T]:
        """Calls `function` with each shard's number. For a store it may run in a Ray task, so it must pickle small."""
        return [function(shard) for shard in range(self.n_shard)]

    def foreign(self, shard: int, end: int) -> tuple[Deferred, Deferred]:
        """For an `end` by which the mode does not partition: the triples' rows in the whole set, and the triples."""
        rows, triples = partial(self._foreign_rows, shard, end), partial(self.read_triples, shard, end)
        return (rows, triples) if self.is_stored else (rows(), triples())

    def on_shard(self, values: PerTriple, shard: int, end: int) -> Deferred:
        """Of `values`, which has a row for each triple of the set, the rows of those whose `end` is on `shard`."""
        if isinstance(values, Column) and values.shards == self:
            return partial(values.read, shard, end)
        return np.asarray(values[self._rows(shard, end)])

    def summarise(self, function: Callable[[NDArray[Any]], T], values: PerTriple) -> list[T]:
        """Calls `function` with the rows of `values` that each shard scores, without loading a store's column whole."""
        if isinstance(values, Column) and values.shards == self:
            return self.map(partial(_read_and_apply, function, values.read, end=self.scoring_end))
        return [function(values[self._rows(shard, self.scoring_end)]) for shard in range(self.n_shard)]

    def _rows(self, shard: int, end: int) -> slice | NDArray[np.int64]:
        if end == self.scoring_end:
            first = int(np.ravel(self.offsets[shard])[0])
            return slice(first, first + int(self.counts[shard].sum()))
        if end not in LOCAL_COLUMNS[self.mode]:
            return self._foreign_rows(shard, end)
        return joined_ranges(self.offsets[:, shard], self.counts[:, shard].copy())


class MemoryShards(Shards):
    """Holds `triples`, which are ordered by partition and have local ids where the mode has them."""

    def __init__(
        self, sharding: Sharding, mode: str, triples: NDArray[np.int32], counts: NDArray[np.int64], first_inverse: int
    ) -> None:
        super().__init__(sharding, mode, counts, first_inverse)
        self.triples = triples

    @classmethod
    def arrange(
        cls, triples: NDArray[np.int32], sharding: Sharding, mode: str = "ht_shardpair"
    ) -> tuple[MemoryShards, NDArray[np.int64]]:
        """Orders checked triples of global ids by partition. It also gives each one's row in `triples`."""
        ends, n_shard = LOCAL_COLUMNS[mode], sharding.n_shard
        counts, sizes = np.zeros(n_shard ** len(ends), np.int64), []
        step = max(_ROWS_IN_CACHE, 8 * len(counts))
        runs = [slice(start, start + step) for start in range(0, len(triples), step)]
        partition = np.zeros(len(triples), np.min_scalar_type(len(counts)))  # NumPy sorts up to 16 bits by radix.
        shard_of = sharding.entity_to_shard.astype(partition.dtype)
        for run in runs:
            for end in ends:
                partition[run] = partition[run] * n_shard + shard_of.take(triples[run, end])
            sizes.append(np.bincount(partition[run], minlength=len(counts)))
            counts += sizes[-1]
        order, arranged = np.empty(len(triples), np.int64), np.empty(triples.shape, np.int32)
        whole_row, next_places = f"V{TRIPLE_BYTES}", counts.cumsum() - counts
        for run, its_sizes in zip(runs, sizes):
            its_order, places = np.argsort(partition[run], kind="stable"), joined_ranges(next_places, its_sizes)
            rows = triples[run].take(its_order, axis=0)
            for end in ends:
                rows[:, end] = sharding.entity_to_idx.take(rows[:, end])
            arranged.view(whole_row).put(places, rows.view(whole_row))
            order[places] = its_order + run.start
            next_places += its_sizes
        return cls(sharding, mode, frozen(arranged), frozen(counts.reshape((n_shard,) * len(ends))), 0), frozen(order)

    def read_triples(self, shard: int, end: int) -> NDArray[np.int32]:
        rows = self._rows(shard, end)
        triples = self.triples[rows] if isinstance(rows, slice) else self.triples.take(rows, axis=0)
        if end not in LOCAL_COLUMNS[self.mode]:
            triples[:, end] = self.sharding.entity_to_idx[triples[:, end]]
        return triples

    def in_blocks(self) -> Shards:
        triples = np.column_stack([self.global_column(column) for column in (HEAD, RELATION, TAIL)])
        return self.arrange(triples, self.sharding)[0]

    def with_inverses(self, first_inverse: int) -> list[Shards]:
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
        for end in (HEAD, TAIL):
            # An entity lives on one shard, so counting shard by shard counts over the whole set.
            for shard in range(self.n_shard):
                rows = self._rows(shard, end)
                keys = query_keys_of(self.triples[rows], end)
                _, query, sizes = np.unique(keys, return_inverse=True, return_counts=True)
                counts[rows] += sizes[query]
        return counts

    def global_column(self, column: int) -> NDArray[np.int32]:
        """[triple]: the heads, relations or tails, in global ids."""
        local = LOCAL_COLUMNS[self.mode]
        if column not in local:
            return self.triples[:, column]
        filled = self.counts.nonzero()
        shards = filled[local.index(column)].repeat(self.counts[filled])
        return global_ids(self.sharding.shard_and_idx_to_entity, shards, self.triples[:, column])

    def _foreign_rows(self, shard: int, end: int) -> NDArray[np.int64]:
        return np.flatnonzero(self.sharding.entity_to_shard[self.triples[:, end]] == shard)

    def _digests(self) -> list[str]:
        return self.summarise(digest, self.triples)


class Partition:
    """What the actor of shard s holds: int32 [triple, 3] with the ids of `PartitionedTripleSet.triples`.

    The *row* is what device s scores: blocks (s, 0), (s, 1) and so on, or partition s in a mode without blocks. The
    *column* is blocks (0, s), (1, s) and so on, whose tails device s supplies. Each is read on first use. A partition
    pickles with just these two, or from a store with just its location.

    Attributes:
        counts: The set's `triple_counts`.
        has_blocks: Whether the mode is `ht_shardpair`, in which both ends have local ids and there is a column.
    """

    def __init__(self, shards: Shards, shard: int) -> None:
        self.shard, self.mode, self.counts, self._shards = shard, shards.mode, shards.counts, shards
        self.scoring_end, self.has_blocks = shards.scoring_end, shards.mode == "ht_shardpair"

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        shards = vars(self).get("_shards")
        return (Partition, (shards, self.shard)) if shards and shards.is_stored else super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        shards = state.pop("_shards", None)
        # The column travels in one piece, so that an actor maps it from the object store and need not copy it.
        for name, end in zip(("row", "column"), LOCAL_COLUMNS[self.mode]):
            if name not in state:
                state[name] = shards.read_triples(self.shard, end)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: frozen(state[name]) for name in state.keys() & {"row", "column"}})

    @cached_property
    def row(self) -> NDArray[np.int32]:
        """The triples that this shard scores."""
        return frozen(self._shards.read_triples(self.shard, self.scoring_end))

    @cached_property
    def column(self) -> NDArray[np.int32]:
        """The triples whose tail is on this shard. For `ht_shardpair` only."""
        return frozen(self._shards.read_triples(self.shard, TAIL))

    @property
    def nbytes(self) -> int:
        """The size of the row and the column together."""
        in_column = self.counts[:, self.shard].sum() if self.has_blocks else 0
        return int(self.counts[self.shard].sum() + in_column) * TRIPLE_BYTES

    def on_shard(self, end: int) -> NDArray[np.int32]:
        """Every triple whose `end` is on this shard. The mode must partition by that end."""
        return self.row if end == self.scoring_end else self.column

    def block_sizes(self, end: int) -> NDArray[np.int64]:
        """[shard]: how many of the triples `on_shard(end)` have their other end there. For `ht_shardpair` only."""
        return block_sizes(self.counts, self.shard, end)

    def other_ends(self, end: int, entities: NDArray[np.int32]) -> NDArray[np.int32]:
        """The global id at the other end of each triple `on_shard(end)`, given `shard_and_idx_to_entity`."""
        ids = self.on_shard(end)[:, other_end(end)]
        return global_ids_of_blocks(entities, self.block_sizes(end), ids) if self.has_blocks else ids

    def global_triples(self, entities: NDArray[np.int32], rows: NDArray[Any] | None = None) -> NDArray[np.int32]:
        """[..., 3]: the row's triples, or those numbered `rows` in it, in global ids."""
        end = self.scoring_end
        triples = self.row.copy() if rows is None else self.row[rows]
        triples[..., end] = global_ids(entities, self.shard, triples[..., end])
        if rows is None:
            triples[:, other_end(end)] = self.other_ends(end, entities)
        elif self.has_blocks:
            blocks = np.searchsorted(self.counts[self.shard].cumsum(), rows, side="right")
            triples[..., TAIL] = global_ids(entities, blocks, triples[..., TAIL])
        return triples


@dataclass(frozen=True, eq=False)
class Column:
    """An array with a row for each triple of a stored set. Samplers leave it on disk; NumPy and indexing load it all.

    `read(shard, end)` gives the rows of the triples whose `end` is on that shard.
    """

    shards: Shards
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array, without reading it."""
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    def __len__(self) -> int:
        return int(self.shards.counts.sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._whole.astype(dtype or self.dtype, copy=bool(copy))

    def __getitem__(self, key: Any) -> Any:
        return self._whole[key]

    @cached_property
    def _whole(self) -> NDArray[Any]:
        shards = self.shards
        return frozen(np.concatenate([self.read(shard, shards.scoring_end) for shard in range(shards.n_shard)]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole"}

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)}, on disk>"


PerTriple = Union[NDArray[Any], Column]


def map_rows(function: Callable[[NDArray[Any]], NDArray[Any]], values: PerTriple) -> PerTriple:
    """Applies a picklable function that works row by row: to an array now, and to a `Column` whenever it is read."""
    if not isinstance(values, Column):
        return function(values)
    example = function(np.empty((0, *values.row_shape), values.dtype))
    return Column(values.shards, example.shape[1:], example.dtype, partial(_read_and_apply, function, values.read))


def _read_and_apply(function: Callable[[Any], T], read: Callable[[int, int], Any], shard: int, end: int) -> T:
    return function(read(shard, end))
