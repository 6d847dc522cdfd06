"""Queries, and what the graph already says about them: their known answers, and the types of their answers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from raykg.graph.dataset import KGDataset
from raykg.graph.shards import HEAD, RELATION, TAIL, joined_ranges, query_keys
from raykg.graph.whole import TripleChunk, WholeGraph
from raykg.kernels.answers import sorted_distinct
from raykg.kernels.kernel import Array, kernel

T = TypeVar("T")

ABSENT = -1
_SIEVE_SLOTS_PER_QUERY = 16
_LARGEST_INDEXED_STORE = 1 << 24  # triples and entities together

# For each graph, what was worked out from its splits. Kept here, it is never pickled, and is freed with the graph.
_KEPT: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class RankingQueries:
    """Queries that all ask for the same side.

    Attributes:
        side: "tail" or "head", the end that is asked for.
        entity: [query], the global id of the end that is given.
        relation: [query], never an inverse.
        extra: The values of extra columns, each [query].
        split_rows: [query], each one's row in its split, if only some rows were chosen.
    """

    side: str
    entity: Array
    relation: Array
    extra: Mapping[str, Array]
    split_rows: Array | None = None

    @classmethod
    def of_triples(
        cls, side: str, triples: Array, extra: Mapping[str, Array], split_rows: Array | None = None
    ) -> tuple[RankingQueries, Array]:
        """The queries for one side of `triples` [triple, 3], and their answers [triple]."""
        head, relation, tail = triples.T
        given, answers = (head, tail) if side == "tail" else (tail, head)
        return cls(side, given, relation, extra, split_rows), answers

    def __len__(self) -> int:
        return len(self.entity)


class KnownCandidates:
    """Each query's known answers among a list of candidates. Make it with `find_known_answers`."""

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
        cells: Array = self._pairs[joined_ranges(starts, sizes)]
        cells += np.repeat(np.arange(len(rows)) * len(places) - firsts, sizes)
        return cells


def find_known_answers(
    queries: RankingQueries, triples: Iterable[TripleChunk], match: Sequence[str], places_of: Callable[[Array], Array]
) -> KnownCandidates:
    """The answers among the known `triples` that agree with their query in the `match` columns.

    The triples stream past in chunks, and only those that answer one of the queries are kept. So memory follows the
    queries' answers and not the graph, which may be a store that is larger than memory. `places_of` gives entities'
    places in the list of candidates.
    """
    numbering, pairs = _QueryNumbers(queries, match), [np.empty(0, np.int64)]
    for chunk in triples:
        known, answers = RankingQueries.of_triples(queries.side, *chunk)
        rows, numbers = numbering.look_up(known)
        places = places_of(answers[rows])
        pairs.append(sorted_distinct((numbers << 32 | places)[places != ABSENT]))
    return KnownCandidates(numbering.numbers, sorted_distinct(np.concatenate(pairs)))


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


def triples_near(graph: WholeGraph, split: str, queries: RankingQueries, match: Sequence[str]) -> Iterable[TripleChunk]:
    """Some of a split's triples, with their `match` columns, among which are all that answer `queries`.

    They are those of the queries' entities, from an index that stays with the graph. A large store is read through.
    """
    if not isinstance(graph, KGDataset) and graph.n_entity + sum(graph.splits.values()) > _LARGEST_INDEXED_STORE:
        return graph.iter_triples(split, match)

    def index() -> tuple[Array, Array]:
        starts, rows = np.zeros(graph.n_entity + 2, np.int64), np.empty(len(triples), np.uint32)
        _group_rows(triples, HEAD if queries.side == "tail" else TAIL, starts, rows)
        return starts, rows

    def column(name: str) -> Array:
        if isinstance(graph, KGDataset):
            return graph.read_column(split, name)
        return _kept(graph, split, ("column", name), lambda: graph.read_column(split, name))

    triples = _kept(graph, split, "triples", lambda: graph.read_triples(split))
    (starts, rows), entities = _kept(graph, split, ("index", queries.side), index), sorted_distinct(queries.entity)
    near = rows[joined_ranges(starts[entities], starts[entities + 1] - starts[entities])]
    return [(triples.take(near, axis=0), {name: column(name)[near] for name in match})]


@kernel
def _group_rows(triples: Array, end: int, starts: Array, rows: Array) -> None:
    """A counting sort. Entity e then has `rows[starts[e] : starts[e + 1]]`. `starts` begins as zeros."""
    for row in range(len(triples)):
        starts[triples[row, end] + 2] += 1
    for entity in range(1, len(starts)):
        starts[entity] += starts[entity - 1]
    for row in range(len(triples)):
        rows[starts[triples[row, end] + 1]] = row
        starts[triples[row, end] + 1] += 1


def types_in_train(graph: WholeGraph, side: str) -> Array:
    """int64, ascending: `relation << 32 | type`, for each type that a relation has at that end in train."""

    def collect() -> Array:
        types, end = np.asarray(graph.entity_types), TAIL if side == "tail" else HEAD
        keys = (query_keys(each[:, RELATION], types[each[:, end]]) for each, _ in graph.iter_triples("train"))
        return sorted_distinct(np.concatenate([np.empty(0, np.int64), *map(sorted_distinct, keys)]))

    return _kept(graph, "train", ("types", side), collect) if "train" in graph.splits else np.empty(0, np.int64)


def _kept(graph: WholeGraph, split: str, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, worked out once for a graph's split. A dataset's split is read-only, but a user may replace it."""
    source, kept = graph.triples[split] if isinstance(graph, KGDataset) else None, _KEPT.setdefault(graph, {})
    if (split, key) not in kept or kept[split, key][0] is not source:
        kept[split, key] = source, make()
    return cast(T, kept[split, key][1])


def find(ascending: Array, wanted: Array) -> Array:
    """int64: where each of `wanted` is in `ascending`, or ABSENT. NaN, a missing value, finds NaN."""
    if not len(ascending):
        return np.full(wanted.shape, ABSENT, np.int64)
    places = np.minimum(ascending.searchsorted(wanted), len(ascending) - 1)
    is_found = ascending[places] == wanted
    if wanted.dtype.kind == "f":
        is_found |= np.isnan(wanted) & np.isnan(ascending[places])
    return np.where(is_found, places, ABSENT)
