"""What each query is scored against, chunk by chunk: the candidates, less those that are known answers to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from raykg import checks
from raykg.evaluation.scoring import RankingQueries
from raykg.graph.shards import query_keys
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array
from raykg.ranks import Ranks

ABSENT = -1
_SIEVE_SLOTS_PER_QUERY = 16


class CandidateList:
    """Distinct entities, in order of type and then of id. A *place* is a position in this list.

    Args:
        n_entity: The graph's number of entities.
        listed: The user's array of candidates, or None for all entities.
        own: The user's `own_entities`, or None. A plain list of all entities takes no memory.
        types: int [entity], if queries are ranked within their answer's type. Otherwise all are of type 0.

    Attributes:
        is_divided: Whether the ranks divide the candidates, and so must all go through all queries.
    """

    def __init__(self, n_entity: int, listed: Any, own: Any, types: Array | None = None) -> None:
        self._n_entity, self._types, self.is_divided = n_entity, types, own is not None
        ids = None if listed is None else _checked_ids("candidates", listed, n_entity)
        if ids is not None and not len(ids):
            raise ValueError("candidates must have at least one entity id")
        self._checksum_of_all = _checksum_below(n_entity) if ids is None else _checksum(ids)
        if own is not None:
            own = _checked_ids("own_entities", own, n_entity)
            ids = own if ids is None else own[find(ids, own) != ABSENT]
        self._own_checksum = self._checksum_of_all if ids is None else _checksum(ids)
        if ids is None and types is not None:
            ids = np.arange(n_entity)
        self._keys = None if ids is None else np.sort(self._keys_of(ids))

    def longest_by_type(self, ranks: Ranks) -> Array:
        """[type]: the most candidates that any rank has. It also checks that the ranks' lists fit together."""
        ranks.agree({"own_entities": self.is_divided, "candidates": self._checksum_of_all})
        n_types = 1 if self._types is None else int(self._types.max()) + 1
        own_sizes = [len(self.places_of_type(entity_type)) for entity_type in range(n_types)]
        checksums, sizes = zip(*ranks.gather((self._own_checksum, own_sizes)))
        total = [sum(parts) % 2**64 for parts in zip(*checksums)]
        if self.is_divided and total != self._checksum_of_all:
            raise ValueError(
                f"own_entities must give each of the {self._checksum_of_all[0]:,} candidates to exactly one rank, but "
                f"some are missing or shared: the {ranks.size} rank(s) own {total[0]:,} in all. Give each rank "
                "its table's own_entities; to rank against only some entities, give those as candidates"
            )
        return np.asarray(np.max(sizes, axis=0))

    def types_of(self, entities: Array) -> Array:
        """int64, in the shape of `entities`."""
        return np.zeros_like(entities, np.int64) if self._types is None else self._types[entities].astype(np.int64)

    def places_of(self, entities: Array) -> Array:
        """int64: each entity's place, or ABSENT."""
        return entities.astype(np.int64) if self._keys is None else find(self._keys, self._keys_of(entities))

    def places_of_type(self, entity_type: int) -> range:
        """The places that hold one type."""
        if self._keys is None:
            return range(self._n_entity)
        return range(*self._keys.searchsorted([entity_type * self._n_entity, (entity_type + 1) * self._n_entity]))

    def entities_at(self, places: range) -> Array:
        """int64 global ids."""
        if self._keys is None:
            return np.arange(places.start, places.stop, dtype=np.int64)
        return np.asarray(self._keys[places.start : places.stop] % self._n_entity)

    def _keys_of(self, entities: Array) -> Array:
        return np.asarray(self.types_of(entities) * self._n_entity + entities)


class KnownCandidates:
    """Each query's known answers among `candidates`. Make it with `find_known_answers`."""

    def __init__(self, number_of_query: Array, pairs: Array) -> None:
        """`pairs` holds `query number << 32 | place in the candidate list`, in ascending order."""
        self._first_pair_of_query, self._pairs = number_of_query << 32, pairs

    def __len__(self) -> int:
        """The number of queries."""
        return len(self._first_pair_of_query)

    def holds(self, places: Array) -> Array:
        """bool [query]: whether the candidate at each query's place is one of its known answers."""
        return np.asarray(find(self._pairs, self._first_pair_of_query + places) != ABSENT)

    def in_chunk(self, rows: Array, places: range) -> Array:
        """int64: where a flattened [row, place] matrix has a known answer. A hub gives at most a whole row."""
        firsts = self._first_pair_of_query[rows] + places.start
        starts = self._pairs.searchsorted(firsts)
        sizes = self._pairs.searchsorted(firsts + len(places)) - starts
        taken = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        taken += np.arange(len(taken))
        cells: Array = self._pairs[taken]
        cells += np.repeat(np.arange(len(rows)) * len(places) - firsts, sizes)
        return cells


def find_known_answers(
    graph: WholeGraph,
    asked: Sequence[RankingQueries],
    splits: Iterable[str],
    match: Sequence[str],
    candidates: CandidateList,
) -> list[KnownCandidates]:
    """For each set of queries, the answers in `splits` whose triples agree with the query in the `match` columns.

    The known triples stream past in chunks, and only those that answer one of the queries are kept. So memory follows
    the queries' answers and not the graph, which may be a store that is larger than memory.
    """
    numberings = [_QueryNumbers(queries, match) for queries in asked]
    found: list[list[Array]] = [[np.empty(0, np.int64)] for _ in asked]
    for split in splits:
        for triples, columns in graph.iter_triples(split, match):
            for queries, numbering, pairs in zip(asked, numberings, found):
                known, answers = RankingQueries.of_triples(queries.side, triples, columns)
                rows, numbers = numbering.look_up(known)
                places = candidates.places_of(answers[rows])
                pairs.append(sorted_distinct((numbers << 32 | places)[places != ABSENT]))
    return [
        KnownCandidates(each.numbers, sorted_distinct(np.concatenate(pairs))) for each, pairs in zip(numberings, found)
    ]


class _QueryNumbers:
    """Numbers the distinct queries from 0, and recognises them among others.

    They are numbered by entity and relation first. Each matched column then refines the numbers, so that any number
    of columns of any dtype fits in an int64.

    Attributes:
        numbers: int64 [query].
    """

    def __init__(self, queries: RankingQueries, match: Sequence[str]) -> None:
        self._keys, self.numbers = np.unique(query_keys(queries.entity, queries.relation), return_inverse=True)
        # Most triples answer none of the queries. One look in this table turns them away, where a search takes many.
        self._sieve = np.zeros(_SIEVE_SLOTS_PER_QUERY * len(self._keys) + 1, np.bool_)
        self._sieve[self._keys % len(self._sieve)] = True
        refinements = {}
        for name in match:
            values = np.unique(queries.extra[name])
            refined = self.numbers * len(values) + find(values, queries.extra[name])
            keys, self.numbers = np.unique(refined, return_inverse=True)
            refinements[name] = values, keys
        self._refinements: Mapping[str, tuple[Array, Array]] = refinements

    def look_up(self, others: RankingQueries) -> tuple[Array, Array]:
        """The rows of `others` that are among the numbered queries, and their numbers."""
        keys = query_keys(others.entity, others.relation)
        rows = np.flatnonzero(self._sieve[keys % len(self._sieve)])
        numbers = find(self._keys, keys[rows])
        for name, (values, refined_keys) in self._refinements.items():
            places = find(values, others.extra[name][rows])
            is_possible = (numbers != ABSENT) & (places != ABSENT)
            rows, numbers = rows[is_possible], find(refined_keys, (numbers * len(values) + places)[is_possible])
        return rows[numbers != ABSENT], numbers[numbers != ABSENT]


class Chunk(NamedTuple):
    """Some of a batch's candidates."""

    entities: Array
    """Global ids: [column] for all rows, or [row, column]."""
    excluded: Array
    """int64: the cells of the flattened [row, column] matrix that are no rivals, each once."""


class ListedRivals:
    """All queries share one list of candidates, of which a query's known answers and its true one are no rivals.

    Args:
        candidates: This rank's.
        known: The known answers among them.
        answers: [query], the true answers, whose types choose the candidates. None if there are none.
    """

    def __init__(
        self, candidates: CandidateList, known: KnownCandidates, answers: Array | None, chunk_size: int
    ) -> None:
        self._candidates, self._known, self._chunk_size = candidates, known, chunk_size
        self._types = np.zeros(len(known), np.int64) if answers is None else candidates.types_of(answers)
        places = np.full(len(known), ABSENT) if answers is None else candidates.places_of(answers)
        self._answer_places = np.where(known.holds(places), ABSENT, places)  # A known one is excluded already.

    def batches(self, size: int) -> list[Array]:
        """The rows of each batch. Its queries' answers are of one type."""
        order = np.argsort(self._types, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(self._types[order])) + 1)
        return [rows[start : start + size] for rows in groups for start in range(0, len(rows), size)]

    def chunks(self, rows: Array, longest: Array) -> Iterator[Chunk]:
        """At least one chunk. `longest` [type] has the most candidates that any rank has, so all make as many."""
        entity_type = int(self._types[rows[0]])
        places = self._candidates.places_of_type(entity_type)
        n_chunks = max(-(-int(longest[entity_type]) // self._chunk_size), 1)
        for i in range(n_chunks):
            part = places[len(places) * i // n_chunks : len(places) * (i + 1) // n_chunks]
            columns = self._answer_places[rows] - part.start
            own_cells = (np.arange(len(rows)) * len(part) + columns)[(columns >= 0) & (columns < len(part))]
            yield Chunk(self._candidates.entities_at(part), np.append(self._known.in_chunk(rows, part), own_cells))


class GivenRivals:
    """Each query has candidates of its own, and as in OGB all are rivals, even one that is the true answer.

    Args:
        given: [1 or query, candidate].
        own: The entities that this rank scores.
        answers: [query].
    """

    def __init__(self, given: Array, own: CandidateList, answers: Array, chunk_size: int) -> None:
        self._given, self._own, self._answers, self._chunk_size = given, own, answers, chunk_size

    def batches(self, size: int) -> list[Array]:
        """The rows of each batch."""
        return np.split(np.arange(len(self._answers)), range(size, len(self._answers), size))

    def chunks(self, rows: Array, longest: Array) -> Iterator[Chunk]:
        """Every rank has the same columns to go through, so `longest` is not needed."""
        given = np.broadcast_to(self._given, (len(self._answers), self._given.shape[1]))
        for start in range(0, given.shape[1], self._chunk_size):
            entities = given[rows, start : start + self._chunk_size]
            is_own = self._own.places_of(entities) != ABSENT
            # Each row's own candidates move to its front, and the true answer fills it up to the longest row.
            counts = is_own.sum(axis=1, keepdims=True)
            is_filled = np.arange(counts.max()) < counts
            packed = np.repeat(self._answers[rows, None], is_filled.shape[1], axis=1)
            packed[is_filled] = entities[is_own]
            yield Chunk(packed, np.flatnonzero(~is_filled))


def check_suits_both_sides(graph: WholeGraph, triples: Array, candidates: Any) -> None:
    """Raises a `ValueError` if the candidates are those of one end of `triples`, as diseases are for "treats".

    The other end would be ranked among entities that it is trivial to beat. A sample of all entities passes, since it
    holds about the same share of the heads as of the tails.
    """
    is_listed = np.zeros(graph.n_entity, np.bool_)
    is_listed[_checked_ids("candidates", candidates, graph.n_entity)] = True
    is_asked = np.bincount(triples[:, 1], minlength=graph.n_relation_type) > 0
    is_at_end = np.zeros((2, graph.n_entity), np.bool_)  # as the tail, or the head, of any relation that is asked about
    for split in graph.splits:
        for known, _ in graph.iter_triples(split):
            heads, _, tails = known[is_asked[known[:, 1]]].T
            is_at_end[0, tails] = is_at_end[1, heads] = True

    # [end, group]: how many distinct entities there are, and are listed. The groups are each relation, and then all.
    sizes, listed = np.zeros((2, 2, graph.n_relation_type + 1))
    for end, column in enumerate((2, 0)):
        keys = sorted_distinct(query_keys(triples[:, column], triples[:, 1]))
        entities, relations = np.divmod(keys, 1 << 32)
        sizes[end, :-1] = np.bincount(relations, minlength=graph.n_relation_type)
        listed[end, :-1] = np.bincount(relations, is_listed[entities], graph.n_relation_type)
    sizes[:, -1], listed[:, -1] = is_at_end.sum(1), (is_at_end & is_listed).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        shares, fair = listed / sizes, listed.sum(0) * sizes / sizes.sum(0)
        # Chernoff's bound on the chance that a sample of all entities is as one-sided as this, in any group.
        is_unlikely = np.exp(np.nansum(listed * np.log(fair / listed), 0)) * is_asked.sum() < 1e-3
    fewest, most = shares.min(0), shares.max(0)
    is_one_sided = (fewest == 0) & (most == 1) & is_unlikely
    is_one_sided[-1] = fewest[-1] < most[-1] / 10 and (most[-1] == 1 or is_unlikely[-1])
    if is_one_sided.any():
        group = int(np.flatnonzero(is_one_sided)[-1])
        labels, what = graph.relation_dict, "the split's relations"
        if group < graph.n_relation_type:
            what = f"the relation {group if labels is None else labels[group]!r} in the split"
        suited, other = ("tail", "head") if shares[0, group] > shares[1, group] else ("head", "tail")
        raise ValueError(
            f"candidates has {most[group]:.0%} of the {suited}s of {what} but {fewest[group]:.0%} of the {other}s, so "
            f"{other}s would be ranked among {suited}s, and look far better than they are. Evaluate one side at a "
            f"time, each with its own candidates, as in sides=[{suited!r}]; or give candidates='type'"
        )


def sorted_distinct(values: Array) -> Array:
    """Integers in ascending order, each once. `numpy.unique` hashes them first, which is many times slower."""
    ascending = np.sort(values)
    return np.append(ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]])


def find(ascending: Array, wanted: Array) -> Array:
    """int64: where each of `wanted` is in `ascending`, or ABSENT. NaN, a missing value, finds NaN."""
    if not len(ascending):
        return np.full(wanted.shape, ABSENT, np.int64)
    places = np.minimum(ascending.searchsorted(wanted), len(ascending) - 1)
    is_found = ascending[places] == wanted
    if wanted.dtype.kind == "f":
        is_found |= np.isnan(wanted) & np.isnan(ascending[places])
    return np.where(is_found, places, ABSENT)


def _checked_ids(name: str, values: Any, n_entity: int) -> Array:
    values = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    return sorted_distinct(checks.ids(name, values, ("entity",), n_entity))


def _checksum(ids: Array) -> list[int]:
    """The ids' count, sum and sum of squares, modulo 2**64. Those of disjoint lists add up to those of their union."""
    wide = ids.astype(np.uint64)
    return [len(wide), int(wide.sum()), int(wide @ wide)]


def _checksum_below(n: int) -> list[int]:
    """`_checksum(numpy.arange(n))`, without the array."""
    return [n, n * (n - 1) // 2, n * (n - 1) * (2 * n - 1) // 6 % 2**64]
