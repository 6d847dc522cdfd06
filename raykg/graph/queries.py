"""Queries, which are (head, relation) or (relation, tail), and the triples whose answers to them count as known."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph.digest import digest
from raykg.graph.partition import LOCAL_COLUMNS, RELATION
from raykg.graph.partitioned import PartitionedTripleSet, partition_triples


def query_keys(triples: NDArray[np.int32], kept: int) -> NDArray[np.int64]:
    """One number for each triple's `kept` entity and relation. Two 31-bit ids cannot overflow it."""
    return triples[:, kept].astype(np.int64) << 32 | triples[:, RELATION]


class KnownTriples:
    """A `known` argument, partitioned so that each shard can be handed the triples around it."""

    def __init__(self, known: Any, triples: PartitionedTripleSet, kept: Collection[int]) -> None:
        self._triples = triples
        sharding = triples.sharding
        if known is None or isinstance(known, PartitionedTripleSet):
            known = [triples if known is None else known]
        if isinstance(known, (list, tuple)) and any(isinstance(part, PartitionedTripleSet) for part in known):
            sets = list(map(self._checked, known))
            lacking = None if all(part.inverse_triples for part in sets) else "a set in known"
        else:
            ids = checks.ids("known", known, ("triple", 3), (sharding.n_entity, 2**31, sharding.n_entity))
            sets = [partition_triples(ids, sharding, "ht_shardpair")]
            lacking = "known" if len(ids) and ids[:, RELATION].max() < triples._first_inverse else None
        if triples.inverse_triples and lacking:
            warnings.warn(
                f"the set being sampled has inverse triples and {lacking} has none, so it gives no answers to inverse "
                "relations; pass sets created with add_inverse_triples=True",
                stacklevel=4,
            )
        self._sets = [
            part if set(kept) <= set(LOCAL_COLUMNS[part.partition_mode]) else part._in_blocks() for part in sets
        ]

    def _checked(self, part: Any) -> PartitionedTripleSet:
        checked = checks.instance("each of known", part, PartitionedTripleSet)
        if checked.sharding.fingerprint != self._triples.sharding.fingerprint:
            raise ValueError("a set in known has another sharding than the set being sampled; partition both with one")
        if checked.dummy != "none":
            raise ValueError("queries without ground truth are no known triples; pass the true triples as known")
        return checked

    def around(self, shard: int) -> list[Any]:
        """Partitions, or a store's stand-ins for them. None stands for the one that the shard's actor holds already."""
        return [None if part == self._triples else part._partition(shard) for part in self._sets]

    def fingerprint(self) -> str:
        return digest(np.array([part._fingerprint for part in self._sets], "S"))
