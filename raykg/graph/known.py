"""The `known` argument of the filter and of `AnswerLists`: the triples that count as true."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph.digest import digest
from raykg.graph.partition import LOCAL_COLUMNS, RELATION, Partition
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import ShardedTriples, TriplesInMemory


class KnownTriples:
    """`known`, partitioned so that each shard can be handed the triples whose `kept` entities are on it."""

    def __init__(self, known: Any, triples: PartitionedTripleSet, kept: Collection[int]) -> None:
        self._sampled, sharding = triples.by_shard, triples.sharding
        if hasattr(known, "n_relation_type"):
            raise TypeError(
                f"known must be triples, not a whole {type(known).__name__}. Pass "
                "numpy.concatenate(list(dataset.triples.values())), or a list of partitioned sets"
            )
        if known is None or isinstance(known, PartitionedTripleSet):
            known = [triples if known is None else known]
        if isinstance(known, (list, tuple)) and any(isinstance(part, PartitionedTripleSet) for part in known):
            sets = list(map(self._checked, known))
            lacking = None if all(part.inverse_triples for part in known) else "a set in known"
        else:
            ids = checks.ids("known", known, ("triple", 3), (sharding.n_entity, 2**31, sharding.n_entity))
            sets = [TriplesInMemory.arrange(ids, sharding)[0]]
            lacking = "known" if len(ids) and ids[:, RELATION].max() < self._sampled.first_inverse else None
        if triples.inverse_triples and lacking:
            warnings.warn(
                f"the set being sampled has inverse triples and {lacking} has none, so it gives no answers to inverse "
                "relations; pass sets created with add_inverse_triples=True",
                stacklevel=4,
            )
        self._sets = [part if set(kept) <= set(LOCAL_COLUMNS[part.mode]) else part.in_blocks() for part in sets]

    def _checked(self, part: Any) -> ShardedTriples:
        checked = checks.instance("each of known", part, PartitionedTripleSet)
        if checked.sharding.fingerprint != self._sampled.sharding.fingerprint:
            raise ValueError("a set in known has another sharding than the set being sampled; partition both with one")
        if checked.dummy != "none":
            raise ValueError("queries without ground truth are no known triples; pass the true triples as known")
        return checked.by_shard

    def around(self, shard: int) -> list[Partition | None]:
        """Each set's partition. None stands for the one that the shard's actor holds already."""
        return [None if part == self._sampled else part.partition(shard) for part in self._sets]

    def sharding_tables(self) -> tuple[NDArray[np.int32], ...]:
        """Each entity's shard and local id, if any of the sets has global ids that they must translate."""
        sharding, has_global_ids = self._sampled.sharding, any(part.mode != "ht_shardpair" for part in self._sets)
        return (sharding.entity_to_shard, sharding.entity_to_idx) if has_global_ids else ()

    def digest(self) -> str:
        """A hash of the known triples, for the fingerprint."""
        return digest(np.array([part.digest for part in self._sets], "S"))
