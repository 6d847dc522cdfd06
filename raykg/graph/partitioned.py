"""A set of triples, ordered by the shards of their entities; and the sets whose triples count as known."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raykg import checks
from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.graph.dataset import KGDataset
from raykg.graph.shards import HEAD, LOCAL_COLUMNS, RELATION, TAIL, MemoryShards, Partition, Shards
from raykg.ids.arguments import check_invertible, checked_candidates, with_inverses
from raykg.ids.hashing import digest
from raykg.ids.sharding import Sharding, check_seed


@dataclass(frozen=True, eq=False, repr=False)
class PartitionedTripleSet:
    """Triples ordered by partition, in input order within each. Make one with a `create_from_` method.

    | `partition_mode` | Partitions                           | Local ids  | Global ids |
    |------------------|--------------------------------------|------------|------------|
    | `ht_shardpair`   | (head shard, tail shard), row by row | head, tail |            |
    | `h_shard`        | head shard                           | head       | tail       |
    | `t_shard`        | tail shard                           | tail       | head       |

    Attributes:
        sharding: Where each entity lives.
        inverse_triples: Whether the set also has the inverse of each triple.
        partition_mode: As in the table.
        dummy: For queries without answers, the column that only fills their place: "head" or "tail". Else "none".
        triples: int32 [triple, 3]: head, relation and tail, with the ids that the table gives.
        triple_counts: int64 [head shard, tail shard] or [shard]: each partition's size.
        triple_offsets: int64, with the same axes: each partition's first row in `triples`.
        triple_sort_idx: int64 [triple]: each triple's row in the input, where inverses follow all the originals.
        neg_heads: int32 [1 or triple, candidate]: global ids to rank the true head against, or None.
        neg_tails: The same for tails.
        extra: The dataset's extra columns by name, each [triple] in the order of `triples`.
    """

    sharding: Sharding
    inverse_triples: bool
    partition_mode: str
    dummy: str
    triples: NDArray[np.int32]
    triple_counts: NDArray[np.int64]
    triple_offsets: NDArray[np.int64]
    triple_sort_idx: NDArray[np.int64]
    neg_heads: NDArray[np.int32] | None = None
    neg_tails: NDArray[np.int32] | None = None
    _type_firsts: NDArray[np.int64] | None = None
    _first_inverse: int = 0  # the graph's number of relations
    extra: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def create_from_dataset(
        cls,
        dataset: KGDataset,
        part: str,
        sharding: Sharding,
        partition_mode: str = "ht_shardpair",
        add_inverse_triples: bool = False,
    ) -> PartitionedTripleSet:
        """Partitions one split of a dataset, with its candidates and extra columns.

        Args:
            dataset: The graph.
            part: The split's name.
            sharding: A sharding of the dataset's entities.
            partition_mode: "ht_shardpair", "h_shard" or "t_shard". The class's table says what each means.
            add_inverse_triples: Also take (t, r + n_relation_type, h) for each (h, r, t).

        Raises:
            ValueError: There is no such split or mode, or the sharding is for other entities or types.
        """
        firsts = _shared_type_firsts(dataset, sharding)
        triples = dataset.triples[checks.choice("part", part, dataset.triples)]
        checks.choice("partition_mode", partition_mode, LOCAL_COLUMNS)
        heads, tails = ((candidates or {}).get(part) for candidates in (dataset.neg_heads, dataset.neg_tails))
        inverse = checks.flag("add_inverse_triples", add_inverse_triples)
        if inverse:
            check_invertible(dataset.n_relation_type, *(None if c is None else c.shape[1] for c in (heads, tails)))
            heads, tails = with_inverses(heads, tails, len(triples))
            triples = np.concatenate([triples, triples[:, ::-1] + np.array([0, dataset.n_relation_type, 0], np.int32)])
        made = _partitioned(triples, sharding, partition_mode, "none", heads, tails, firsts)
        check_seed(sharding, triples, made.triple_counts)
        rows = made.triple_sort_idx  # an inverse's row wraps round to its original's
        extra = {name: frozen(values.take(rows, mode="wrap")) for name, values in dataset.extra[part].items()}
        return replace(made, inverse_triples=inverse, _first_inverse=dataset.n_relation_type, extra=extra)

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
        """Partitions queries by the entity that they give.

        Args:
            dataset: The graph that the queries are about.
            sharding: A sharding of its entities.
            queries: Integers [query, 2]. Relation ids may be those of inverse triples.
            query_mode: "hr" if the queries are (head, relation), or "rt" if they are (relation, tail).
            ground_truth: Integers [query]: each query's answer, if it is known.
            negative: Integers [1 or query, candidate]: the candidates. By default they are every entity.
            negative_type: Without `negative`, make the candidates every entity of this type.

        Raises:
            ValueError: An array has the wrong shape or an id out of range, or there is no such mode or type.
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
            made = _partitioned(triples, sharding, "h_shard", dummy, None, candidates, firsts)
        else:
            triples = np.column_stack([answers, queries])
            made = _partitioned(triples, sharding, "t_shard", dummy, candidates, None, firsts)
        return replace(made, _first_inverse=dataset.n_relation_type)

    @cached_property
    def types(self) -> NDArray[np.int32] | None:
        """[triple, 2]: the types of head and tail. None without entity types, or with a dummy side."""
        if self._type_firsts is None:
            return None
        assert isinstance(self.by_shard, MemoryShards)
        types = np.empty((len(self.triples), 2), np.int32)
        for side, column in enumerate((HEAD, TAIL)):
            types[:, side] = np.searchsorted(self._type_firsts, self.by_shard.global_column(column), side="right") - 1
        return frozen(types)

    def __len__(self) -> int:
        """The number of triples."""
        return int(self.triple_counts.sum())

    def __repr__(self) -> str:
        return f"PartitionedTripleSet({len(self)} triples, {self.sharding.n_shard} shards, {self.partition_mode!r})"

    @cached_property
    def by_shard(self) -> Shards:
        """The same triples as samplers and actors reach them, one shard at a time."""
        return MemoryShards(self.sharding, self.partition_mode, self.triples, self.triple_counts, self._first_inverse)


def _partitioned(
    triples: NDArray[np.int32],
    sharding: Sharding,
    mode: str,
    dummy: str,
    heads: NDArray[np.int32] | None,
    tails: NDArray[np.int32] | None,
    type_firsts: NDArray[np.int64] | None,
) -> PartitionedTripleSet:
    """Orders checked triples of global ids, and their candidates, by partition."""
    made, order = MemoryShards.arrange(triples, sharding, mode)
    heads, tails = (rows if rows is None or len(rows) == 1 else checks.owned(rows[order]) for rows in (heads, tails))
    return PartitionedTripleSet(
        sharding, False, mode, dummy, made.triples, made.counts, made.offsets, order, heads, tails, type_firsts
    )


def _shared_type_firsts(dataset: KGDataset, sharding: Sharding) -> NDArray[np.int64] | None:
    """Each type's first id, once the dataset and the sharding are seen to describe the same entities."""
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
    if negative_type is not None:
        if dataset.type_dict is None:
            raise ValueError(f"negative_type is {negative_type!r}, but the dataset has no entity types")
        ids = dataset.entities_of(checks.choice("negative_type", negative_type, dataset.type_dict))
        return frozen(ids.astype(np.int32)[None])
    return frozen(np.arange(dataset.n_entity, dtype=np.int32)[None])


class KnownTriples:
    """The `known` argument of the filter and of `AnswerLists`, partitioned by each of the `ends` that queries give.

    If the sampled `triples` have inverse relations, the inverse of each known triple is known too.
    """

    def __init__(self, known: Any, triples: PartitionedTripleSet, ends: Collection[int]) -> None:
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
            sets, have_inverses = [MemoryShards.arrange(ids, sharding)[0]], [False]
        self._given = [part if set(ends) <= set(LOCAL_COLUMNS[part.mode]) else part.in_blocks() for part in sets]
        self._sets = self._given
        if _has_inverse_relations(triples):
            first = self._sampled.first_inverse
            for part, has in zip(sets, have_inverses):
                # An array has no graph, and 0. A dataset of twice as many relations spells the inverses out.
                spells_them_out = part.first_inverse == 2 * first and isinstance(part, MemoryShards) and not has
                if part.first_inverse not in (0, first) and not spells_them_out:
                    raise ValueError(
                        f"a set in known is from a graph of {part.first_inverse} relations, and the set being sampled "
                        f"from one of {first}, so their inverses have different ids; partition both from one graph"
                    )
            pairs = zip(self._given, have_inverses)
            self._sets = [each for part, has in pairs for each in ([part] if has else part.with_inverses(first))]

    def _checked(self, part: Any) -> Shards:
        checked = checks.instance("each of known", part, PartitionedTripleSet)
        if checked.sharding.fingerprint != self._sampled.sharding.fingerprint:
            raise ValueError("a set in known has another sharding than the set being sampled; partition both with one")
        if checked.dummy != "none":
            raise ValueError("queries without ground truth are no known triples; pass the true triples as known")
        return checked.by_shard

    def on_shard(self, shard: int) -> list[Partition | None]:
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
    if triples.inverse_triples or not isinstance(held, MemoryShards):
        return triples.inverse_triples
    return 0 < held.first_inverse <= int(held.triples[:, RELATION].max(initial=0))  # as a set of queries may
