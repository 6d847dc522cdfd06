"""Known triples, grouped by query: the tails of each (head, relation), or the heads of each (relation, tail)."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph.digest import digest
from raykg.graph.partition import LOCAL_COLUMNS, RELATION, Partition
from raykg.graph.partitioned import PartitionedTripleSet, partition_triples

NO_QUERY = -1
_ROWS_PER_BUCKET = 1 << 15


def query_keys(triples: NDArray[np.int32], kept: int) -> NDArray[np.int64]:
    """One number for each triple's `kept` entity and relation. Two 31-bit ids cannot overflow it."""
    return triples[:, kept].astype(np.int64) << 32 | triples[:, RELATION]


class Answers(NamedTuple):
    """Query q, which is `keys[q]`, has the answers `values[starts[q] : starts[q + 1]]`. All ascend, with no repeats."""

    keys: NDArray[np.int64]
    starts: NDArray[np.int64]
    values: NDArray[np.int32]

    @classmethod
    def of(cls, partitions: Sequence[Partition], kept: int, names: NDArray[np.int32], rename: Any = None) -> Answers:
        """Groups the triples around one shard. `names` is `shard_and_idx_to_entity`, and `rename` maps global ids."""
        keys = np.concatenate([query_keys(p.around(kept), kept) for p in partitions])
        values = np.concatenate([p.far_ends(kept, names) for p in partitions])
        values = values if rename is None else rename(values)
        keys, sizes, values = map(np.concatenate, zip(*(_grouped(keys[rows], values[rows]) for rows in _buckets(keys))))
        return cls(keys, np.concatenate([[0], sizes.cumsum()]), values)

    def find(self, keys: NDArray[np.int64]) -> NDArray[np.int32]:
        """Each key's query, or NO_QUERY."""
        found, known = np.empty(len(keys), np.int32), np.append(self.keys, -1)
        for bucket in _buckets(keys):
            rows = bucket[np.argsort(keys[bucket])]  # searching in order keeps to the cache
            wanted = keys[rows]
            places = np.searchsorted(self.keys, wanted)
            found[rows] = np.where(known[places] == wanted, places, NO_QUERY)
        return found


def _buckets(keys: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The rows of ascending ranges of entities, each about as many as can be sorted inside the cache."""
    bits = min((len(keys) // _ROWS_PER_BUCKET).bit_length(), 16)
    bucket = (keys >> max(int(keys.max(initial=0)).bit_length() - bits, 32)).astype(np.uint16)
    return np.split(np.argsort(bucket, kind="stable"), np.bincount(bucket).cumsum()[:-1])


def _grouped(keys: NDArray[np.int64], values: NDArray[np.int32]) -> tuple[NDArray[Any], ...]:
    """The distinct keys, how many distinct values each has, and those values."""
    distinct, query = np.unique(keys, return_inverse=True)
    pairs = np.sort(query.astype(np.int64) << 32 | values)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return distinct, np.bincount(pairs >> 32, minlength=len(distinct)), (pairs & 0xFFFFFFFF).astype(np.int32)


class KnownTriples:
    """A `known` argument, partitioned so that each shard can be handed the triples around it."""

    def __init__(self, known: Any, triples: PartitionedTripleSet, kept: Collection[int]) -> None:
        self._triples = triples
        sharding = triples.sharding
        if known is None or isinstance(known, PartitionedTripleSet):
            known = [triples if known is None else known]
        if isinstance(known, (list, tuple)) and any(isinstance(part, PartitionedTripleSet) for part in known):
            sets = list(map(self._checked, known))
        else:
            ids = checks.ids("known", known, ("triple", 3), (sharding.n_entity, 2**31, sharding.n_entity))
            sets = [partition_triples(ids, sharding, "ht_shardpair")]
            if triples.inverse_triples and len(ids) and ids[:, RELATION].max() < triples._first_inverse:
                warnings.warn(
                    "the set being sampled has inverse triples and known has none, so inverse relations get no "
                    "answers; pass sets created with add_inverse_triples=True",
                    stacklevel=4,
                )
        self._sets = [
            part if set(kept) <= set(LOCAL_COLUMNS[part.partition_mode]) else part._in_blocks() for part in sets
        ]

    def _checked(self, part: Any) -> PartitionedTripleSet:
        checked = checks.instance("each of known", part, PartitionedTripleSet)
        if checked.sharding._fingerprint != self._triples.sharding._fingerprint:
            raise ValueError("a set in known has another sharding than the set being sampled; partition both with one")
        if checked.dummy != "none":
            raise ValueError("queries without ground truth are no known triples; pass the true triples as known")
        if self._triples.inverse_triples and not checked.inverse_triples:
            warnings.warn(
                "the set being sampled has inverse triples and a set in known has none, so that set gives no answers "
                "to inverse relations; create it with add_inverse_triples=True",
                stacklevel=5,
            )
        return checked

    def around(self, shard: int) -> list[Any]:
        """Partitions, or a store's stand-ins for them. None stands for the one that the shard's actor holds already."""
        return [None if part == self._triples else part._partition(shard) for part in self._sets]

    def fingerprint(self) -> str:
        return digest(np.array([part._fingerprint for part in self._sets], "S"))
