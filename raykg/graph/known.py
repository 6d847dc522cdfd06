"""The `known` argument of the filter and of `AnswerLists`: the triples that count as true."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.graph.partition import LOCAL_COLUMNS, RELATION, Partition
from raykg.graph.partitioned import PartitionedTripleSet
from raykg.graph.shards import ShardedTriples, TriplesInMemory
from raykg.ids.digest import digest


class KnownTriples:
    """`known`, partitioned so that each shard can be handed the triples whose `kept` entities are on it.

    If the sampled `triples` have inverse relations, the inverse of each known triple is known too.
    """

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
            sets, have_inverses = list(map(self._checked, known)), [part.inverse_triples for part in known]
        else:
            ids = checks.ids("known", known, ("triple", 3), (sharding.n_entity, 2**31, sharding.n_entity))
            sets, have_inverses = [TriplesInMemory.arrange(ids, sharding)[0]], [False]
        self._given = [part if set(kept) <= set(LOCAL_COLUMNS[part.mode]) else part.in_blocks() for part in sets]
        self._sets = self._given
        if _has_inverse_relations(triples):
            first = self._sampled.first_inverse
            if others := {part.first_inverse for part in sets} - {0, first}:  # an array has no graph, and 0
                raise ValueError(
                    f"a set in known is from a graph of {min(others)} relations, and the set being sampled from one of "
                    f"{first}, so their inverses have different ids; partition both from one graph"
                )
            pairs = zip(self._given, have_inverses)
            self._sets = [each for part, has in pairs for each in ([part] if has else part.with_inverses(first))]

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
        """A hash of the triples that were given, for the fingerprint."""
        return digest(np.array([part.digest for part in self._given], "S"))


def _has_inverse_relations(triples: PartitionedTripleSet) -> bool:
    held = triples.by_shard
    if triples.inverse_triples or not isinstance(held, TriplesInMemory):
        return triples.inverse_triples
    return 0 < held.first_inverse <= int(held.triples[:, RELATION].max(initial=0))  # as a set of queries may
