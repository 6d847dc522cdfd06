"""A set of triples, ordered by the shards of their entities."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.checks import frozen
from raykg.graph.balance import check_seed
from raykg.graph.candidates import check_invertible, checked_candidates, with_inverses
from raykg.graph.deferred import Deferred, LazyRows, MaybeDeferred, PerTriple
from raykg.graph.digest import digest
from raykg.graph.partition import HEAD, LOCAL_COLUMNS, RELATION, TAIL, Guests, Partition
from raykg.graph.sharding import Sharding

if TYPE_CHECKING:
    from raykg.graph.dataset import KGDataset

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class PartitionedTripleSet:
    """Triples ordered by partition, in input order within each. Make one with a `create_from_` method.

    | `partition_mode` | Partitions                           | Local ids  | Global ids |
    |------------------|--------------------------------------|------------|------------|
    | `ht_shardpair`   | (head shard, tail shard), row by row | head, tail |            |
    | `h_shard`        | head shard                           | head       | tail       |
    | `t_shard`        | tail shard                           | tail       | head       |
    """

    sharding: Sharding
    inverse_triples: bool
    partition_mode: str
    dummy: str
    """ "head" or "tail" if that column only fills the place of an unknown answer, else "none"."""
    triples: NDArray[np.int32]
    """[triple, 3]"""
    triple_counts: NDArray[np.int64]
    """[shard, shard] or [shard]"""
    triple_offsets: NDArray[np.int64]
    """As `triple_counts`: each partition's first row."""
    triple_sort_idx: NDArray[np.int64]
    """[triple]: each triple's row in the input, where inverses follow all the originals."""
    neg_heads: NDArray[np.int32] | None = None
    """[1 or triple, candidate]: global ids."""
    neg_tails: NDArray[np.int32] | None = None
    """[1 or triple, candidate]: global ids."""
    _type_firsts: NDArray[np.int64] | None = None
    _first_inverse: int = 0
    """With inverse triples, the lowest id of an inverse relation."""

    @classmethod
    def create_from_dataset(
        cls,
        dataset: KGDataset,
        part: str,
        sharding: Sharding,
        partition_mode: str = "ht_shardpair",
        add_inverse_triples: bool = False,
    ) -> PartitionedTripleSet:
        """Partitions the split named `part`. The inverse of (h, r, t) is (t, r + n_relation_type, h)."""
        firsts = _shared_type_firsts(dataset, sharding)
        triples = dataset.triples[checks.choice("part", part, dataset.triples)]
        checks.choice("partition_mode", partition_mode, LOCAL_COLUMNS)
        heads, tails = ((candidates or {}).get(part) for candidates in (dataset.neg_heads, dataset.neg_tails))
        inverse = checks.flag("add_inverse_triples", add_inverse_triples)
        if inverse:
            check_invertible(dataset.n_relation_type, *(None if c is None else c.shape[1] for c in (heads, tails)))
            heads, tails = with_inverses(heads, tails, len(triples))
            triples = np.concatenate([triples, triples[:, ::-1] + np.array([0, dataset.n_relation_type, 0], np.int32)])
        made = partition_triples(triples, sharding, partition_mode, inverse, "none", heads, tails, firsts)
        check_seed(sharding, triples, made.triple_counts)
        return replace(made, _first_inverse=dataset.n_relation_type)

    @classmethod
    def create_from_queries(
        cls,
        dataset: KGDataset,
        sharding: Sharding,
        queries: Any,
        query_mode: str,
        ground_truth: Any = None,
        negative: Any = None,
        negative_type: str | None = None,
    ) -> PartitionedTripleSet:
        """Partitions (h, r) pairs by head, with `"hr"`, or (r, t) pairs by tail, with `"rt"`.

        `ground_truth` is each query's answer. The candidates are `negative`, [1 or query, candidate]; else every
        entity of `negative_type`; else every entity. Relation ids may be those of inverse triples.
        """
        firsts = _shared_type_firsts(dataset, sharding)
        asks_tail = checks.choice("query_mode", query_mode, ("hr", "rt")) == "hr"
        limits = [dataset.n_entity, min(2 * dataset.n_relation_type, 2**31)]
        queries = checks.ids("queries", queries, ("query", 2), limits if asks_tail else limits[::-1])
        if ground_truth is None:
            answers, dummy, firsts = np.zeros(len(queries), np.int32), "tail" if asks_tail else "head", None
        else:
            answers = checks.ids("ground_truth", np.reshape(ground_truth, -1), (len(queries),), dataset.n_entity)
            dummy = "none"
        candidates = _query_candidates(dataset, len(queries), negative, negative_type)
        if asks_tail:
            triples = np.column_stack([queries, answers])
            return partition_triples(triples, sharding, "h_shard", False, dummy, None, candidates, firsts)
        triples = np.column_stack([answers, queries])
        return partition_triples(triples, sharding, "t_shard", False, dummy, candidates, None, firsts)

    @cached_property
    def types(self) -> NDArray[np.int32] | None:
        """[triple, 2]: the types of head and tail. None without entity types, or with a dummy side."""
        if self._type_firsts is None:
            return None
        types = np.empty((len(self.triples), 2), np.int32)
        for side, column in enumerate((HEAD, TAIL)):
            types[:, side] = np.searchsorted(self._type_firsts, self._global_ids(column), side="right") - 1
        return frozen(types)

    def __len__(self) -> int:
        return int(self.triple_counts.sum())

    def __repr__(self) -> str:
        return f"PartitionedTripleSet({len(self)} triples, {self.sharding.n_shard} shards, {self.partition_mode!r})"

    # The rest is for samplers and pools, which take the data one shard at a time.

    @property
    def _n_shard(self) -> int:
        return self.sharding.n_shard

    @property
    def _row_side(self) -> int:
        """The entity, HEAD or TAIL, on whose shard a triple is scored."""
        return LOCAL_COLUMNS[self.partition_mode][0]

    @property
    def _frequencies(self) -> LazyRows | None:
        """[triple]: `count(h, r) + count(r, t)`, if that was counted in advance."""
        return None

    def _partition(self, shard: int) -> MaybeDeferred[Partition]:
        column = [self.triples[rows] for rows in self._column_slices(shard)]
        return Partition(shard, self.partition_mode, self.triple_counts, self.triples[self._row_slice(shard)], column)

    def _map_shards(self, function: Callable[[int], T]) -> list[T]:
        """`function` of each shard. It may run elsewhere, so it must pickle small and open any stand-ins itself."""
        return [function(shard) for shard in range(self._n_shard)]

    def _row_slice(self, shard: int) -> slice:
        first = int(np.ravel(self.triple_offsets[shard])[0])
        return slice(first, first + int(self.triple_counts[shard].sum()))

    def _column_slices(self, shard: int) -> list[slice]:
        if self.partition_mode != "ht_shardpair":
            return []
        return [
            slice(first, first + n) for first, n in zip(self.triple_offsets[:, shard], self.triple_counts[:, shard])
        ]

    def _rows_around(self, shard: int, kept: int) -> slice | NDArray[np.int64]:
        """The rows, ascending, of the triples whose `kept` entity is on `shard`."""
        if kept == self._row_side:
            return self._row_slice(shard)
        if kept in LOCAL_COLUMNS[self.partition_mode]:
            return np.concatenate([np.arange(rows.start, rows.stop) for rows in self._column_slices(shard)])
        return self._guest_rows(shard, kept)

    def _guest_rows(self, shard: int, kept: int) -> NDArray[np.int64]:
        """`_rows_around`, for an entity that has no say in a triple's partition."""
        return np.flatnonzero(self.sharding.entity_to_shard[self.triples[:, kept]] == shard)

    def _guests(self, shard: int, kept: int) -> MaybeDeferred[Guests]:
        rows = self._guest_rows(shard, kept)
        triples = self.triples[rows]
        triples[:, kept] = self.sharding.entity_to_idx[triples[:, kept]]
        return Guests(rows, triples)

    def _values_around(self, values: PerTriple, shard: int, kept: int) -> MaybeDeferred[NDArray[Any]]:
        """`values[self._rows_around(shard, kept)]`, or a stand-in for it if they are on disk in this set's order."""
        if isinstance(values, LazyRows) and values.triples == self:
            return Deferred(values.read, shard, kept)
        return values[self._rows_around(shard, kept)]

    def _summarise(self, function: Callable[[NDArray[Any]], T], values: PerTriple) -> list[T]:
        """`function` of each shard's row of `values`. Those on disk are not loaded into this process."""
        if isinstance(values, LazyRows) and values.triples == self:
            return values.summarise(function)
        return [function(values[self._row_slice(shard)]) for shard in range(self._n_shard)]

    def _in_blocks(self) -> PartitionedTripleSet:
        """The same triples as `ht_shardpair`."""
        return partition_triples(self._global_triples(), self.sharding, "ht_shardpair")

    def _degrees(self, column: int) -> NDArray[np.int64]:
        """[entity]: how often each is in `column`, HEAD or TAIL."""
        return np.bincount(self._global_ids(column), minlength=self.sharding.n_entity)

    def _global_ids(self, column: int) -> NDArray[np.int32]:
        local = LOCAL_COLUMNS[self.partition_mode]
        if column not in local:
            return self.triples[:, column]
        shards = np.indices(self.triple_counts.shape, np.int32)[local.index(column)]
        shard = np.repeat(shards.ravel(), self.triple_counts.ravel())
        return np.asarray(self.sharding.shard_and_idx_to_entity[shard, self.triples[:, column]])

    def _global_triples(self) -> NDArray[np.int32]:
        return np.column_stack([self._global_ids(column) for column in (HEAD, RELATION, TAIL)])

    @cached_property
    def _fingerprint(self) -> str:
        return digest(np.array(self._row_digests(), "S"), self.triple_counts)

    def _row_digests(self) -> list[str]:
        return self._summarise(digest, self.triples)

    @property
    def _identity(self) -> dict[str, Any]:
        return {
            "n_shard": self._n_shard,
            "sharding": self.sharding.fingerprint,
            "partition_mode": self.partition_mode,
            "triples": self._fingerprint,
        }


def partition_triples(
    triples: NDArray[np.int32],
    sharding: Sharding,
    mode: str,
    inverse: bool = False,
    dummy: str = "none",
    heads: NDArray[np.int32] | None = None,
    tails: NDArray[np.int32] | None = None,
    type_firsts: NDArray[np.int64] | None = None,
) -> PartitionedTripleSet:
    """Orders checked triples of global ids, and their candidates, by partition."""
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
    heads, tails = (rows if rows is None or len(rows) == 1 else frozen(rows[order]) for rows in (heads, tails))
    counts, offsets = frozen(counts.reshape(shape)), frozen((counts.cumsum() - counts).reshape(shape))
    return PartitionedTripleSet(
        sharding, inverse, mode, dummy, frozen(triples), counts, offsets, frozen(order), heads, tails, type_firsts
    )


def _shared_type_firsts(dataset: KGDataset, sharding: Sharding) -> NDArray[np.int64] | None:
    """Each type's first id, once the dataset and the sharding are seen to describe the same entities."""
    from raykg.graph.dataset import KGDataset  # not at the top: it brings pyarrow, which actors can do without

    checks.instance("dataset", dataset, KGDataset)
    if checks.instance("sharding", sharding, Sharding).n_entity != dataset.n_entity:
        raise ValueError(
            f"the sharding covers {sharding.n_entity} entities and the dataset has {dataset.n_entity}; "
            "create the sharding with dataset.n_entity"
        )
    if not dataset.type_offsets:
        return None
    firsts = np.array(list(dataset.type_offsets.values()))
    if sharding.entity_type_offsets is not None and not np.array_equal(sharding.entity_type_offsets.sum(0), firsts):
        raise ValueError(
            f"the sharding's types start at {sharding.entity_type_offsets.sum(0).tolist()} and the dataset's at "
            f"{firsts.tolist()}; create the sharding with dataset.type_offsets"
        )
    return firsts


def _query_candidates(dataset: KGDataset, n_query: int, negative: Any, negative_type: str | None) -> NDArray[np.int32]:
    if negative is not None:
        return checked_candidates("negative", negative, n_query, "queries", dataset.n_entity)
    first, end = 0, dataset.n_entity
    if negative_type is not None:
        if not dataset.type_offsets:
            raise ValueError(f"negative_type is {negative_type!r}, but the dataset has no type_offsets")
        bounds = [*dataset.type_offsets.values(), dataset.n_entity]
        kind = list(dataset.type_offsets).index(checks.choice("negative_type", negative_type, dataset.type_offsets))
        first, end = bounds[kind], bounds[kind + 1]
    return frozen(np.arange(first, end, dtype=np.int32)[None])
