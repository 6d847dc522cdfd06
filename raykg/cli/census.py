"""Whether an epoch's batches hold every triple once, judged only by the ids and the mask that a trainer gets."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, List, Mapping, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from raykg.graph.partition import global_ids
from raykg.ids.hashing import hash_triples

if TYPE_CHECKING:
    from raykg.graph.dataset import KGDataset
    from raykg.graph.partitioned import PartitionedTripleSet
    from raykg.graph.shards import ShardedTriples
    from raykg.store.store import Store

# From a batch to its real heads, relations and tails, each [triple] in global ids.
Reader = Callable[[Mapping[str, Any]], List[NDArray[Any]]]

_LOCAL_FIELDS = {"ht_shardpair": ("head", "tail"), "h_shard": ("head",), "t_shard": ("tail",)}


class Difference(NamedTuple):
    """How many triples an epoch lacked, and how many it should not have had."""

    missing: int
    extra: int
    """Triples that the input lacks, or has fewer times."""


class Check(Protocol):
    """A way to tell whether an epoch held every triple once."""

    def fault(self, batches: Iterable[Mapping[str, Any]]) -> str | None:
        """What is wrong with an epoch, if anything."""


def read_plain(batch: Mapping[str, Any]) -> list[NDArray[Any]]:
    """The `Reader` of plain batches."""
    return [np.asarray(batch[name]) for name in ("head", "relation", "tail")]


class ShardedReader:
    """The `Reader` of sharded batches. `triples` gives only the sharding and the partition mode."""

    def __init__(self, triples: PartitionedTripleSet, layout: str) -> None:
        self._table = triples.sharding.shard_and_idx_to_entity
        self._local_fields = () if layout == "global" else _LOCAL_FIELDS[triples.partition_mode]
        self._merged_axes = layout == "ipu"

    def __call__(self, batch: Mapping[str, Any]) -> list[NDArray[Any]]:
        n_shard = len(self._table)
        fields = {name: np.asarray(batch[name]) for name in ("head", "relation", "tail", "triple_mask")}
        if self._merged_axes:
            fields = {name: array.reshape(-1, n_shard, *array.shape[1:]) for name, array in fields.items()}
        for name in self._local_fields:
            fields[name] = self._global_ids(fields[name])
        if len(self._local_fields) == 2:
            fields["tail"] = fields["tail"].swapaxes(1, 2)  # it is served with the tail's shard first
        return [fields[name][fields["triple_mask"]] for name in ("head", "relation", "tail")]

    def _global_ids(self, local: NDArray[Any]) -> NDArray[Any]:
        """`local` is [batch, shard, ...]. An id that is no row of its shard's table becomes -1."""
        n_shard, n_row = self._table.shape
        shard = np.arange(n_shard).reshape(-1, *[1] * (local.ndim - 2))
        rows = local.clip(0, n_row - 1)
        return np.where(rows == local, self._table[shard, rows], -1)


class EpochCheck:
    """Compares batches with a split of the dataset, and with its inverses if they are served, as multisets."""

    def __init__(self, dataset: KGDataset, part: str, inverse: bool, read: Reader) -> None:
        self._read = read
        self._limits = dataset.n_entity, dataset.n_relation_type * (1 + inverse), dataset.n_entity
        head, relation, tail = dataset.triples[part].T
        keys = [pack([head, relation, tail], self._limits)]
        if inverse:
            keys.append(pack([tail, relation + dataset.n_relation_type, head], self._limits))
        self._expected = np.concatenate(keys)
        self._expected.sort()

    def fault(self, batches: Iterable[Mapping[str, Any]]) -> str | None:
        """What is wrong with an epoch, if anything."""
        missing, extra = self.compare(batches)
        return f"{missing:,} missing, {extra:,} extra" if missing or extra else None

    def compare(self, batches: Iterable[Mapping[str, Any]]) -> Difference:
        """Counts the triples that an epoch's batches lack, and those that they have too often."""
        keys, n_impossible = [self._expected[:0]], 0
        for batch in batches:
            columns = self._read(batch)
            possible = np.all([(ids >= 0) & (ids < limit) for ids, limit in zip(columns, self._limits)], axis=0)
            n_impossible += int(np.count_nonzero(~possible))
            keys.append(pack([ids[possible] for ids in columns], self._limits))
        found = np.concatenate(keys)
        found.sort()
        n_shared = _count_shared(self._expected, found)
        return Difference(len(self._expected) - n_shared, len(found) - n_shared + n_impossible)


class HashCensus(NamedTuple):
    """For a store, which need not fit in this process: compares the number of triples and the sum of their hashes."""

    n_triple: int
    sum_of_hashes: int
    read: Reader

    @classmethod
    def of_shards(cls, triples: PartitionedTripleSet, layout: str) -> HashCensus:
        """For sharded batches of `triples`. Each shard is summed where it is read."""
        total = sum(triples.by_shard.map(partial(_sum_of_row, triples.by_shard.in_blocks())))
        return cls(len(triples), total, ShardedReader(triples, layout))

    @classmethod
    def of_split(cls, store: Store, split: str, inverse: bool) -> HashCensus:
        """For plain batches of a split, and of its inverses if they are served."""
        total, to_inverse = 0, np.array([0, store.n_relation_type, 0], np.int32)
        for triples, _ in store.iter_triples(split):
            total += int(hash_triples(triples).sum())
            if inverse:
                total += int(hash_triples(triples[:, ::-1] + to_inverse).sum())
        return cls(store.splits[split] * (1 + inverse), total, read_plain)

    def fault(self, batches: Iterable[Mapping[str, Any]]) -> str | None:
        """What is wrong with an epoch, if anything."""
        n_triple, total = 0, 0
        for batch in batches:
            triples = np.column_stack(self.read(batch))
            n_triple, total = n_triple + len(triples), total + int(hash_triples(triples).sum())
        if n_triple != self.n_triple:
            return f"it had {n_triple:,} triples, not {self.n_triple:,}"
        return "some of its triples are not the store's" if (total - self.sum_of_hashes) % 2**64 else None


def _sum_of_row(blocks: ShardedTriples, shard: int) -> int:
    entities, total = blocks.sharding.shard_and_idx_to_entity, 0
    row = np.split(blocks.partition(shard).row, blocks.counts[shard].cumsum()[:-1])
    for other, (head, relation, tail) in enumerate(map(np.transpose, row)):
        triples = np.column_stack([global_ids(entities, shard, head), relation, global_ids(entities, other, tail)])
        total += int(hash_triples(triples).sum())
    return total


def pack(columns: list[NDArray[Any]], limits: tuple[int, ...]) -> NDArray[Any]:
    """[triple]: keys that are equal only for equal triples. They are int64, which sorts fastest, if that has room."""
    if math.prod(limits) < 2**63:
        return np.asarray(np.ravel_multi_index(columns, limits))
    return np.column_stack(columns).astype(np.int32).view("S12").ravel()


def _count_shared(first: NDArray[Any], second: NDArray[Any]) -> int:
    """The size of the intersection of two sorted multisets."""
    if np.array_equal(first, second):
        return len(first)
    keys, counts = np.unique(first, return_counts=True)
    return int(np.minimum(counts, second.searchsorted(keys, "right") - second.searchsorted(keys, "left")).sum())
