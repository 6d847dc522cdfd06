"""The known answers to a fixed set of queries.

The known triples stream past in chunks, and only those that answer one of the queries are kept. So memory follows the
queries' answers and not the graph, which may be a store that is larger than memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from raykg.evaluation.candidate_list import ABSENT, CandidateList, find, sorted_distinct
from raykg.evaluation.queries import Queries
from raykg.graph.whole import WholeGraph
from raykg.kernels.kernel import Array

_SIEVE_SLOTS_PER_QUERY = 16


class KnownAnswers:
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
    graph: WholeGraph, asked: Sequence[Queries], splits: Iterable[str], match: Sequence[str], candidates: CandidateList
) -> list[KnownAnswers]:
    """For each set of queries, the answers in `splits` whose triples agree with the query in the `match` columns."""
    numberings = [_QueryNumbers(queries, match) for queries in asked]
    found: list[list[Array]] = [[np.empty(0, np.int64)] for _ in asked]
    for split in splits:
        for triples, columns in graph.iter_triples(split, match):
            for queries, numbering, pairs in zip(asked, numberings, found):
                known, answers = Queries.of_triples(queries.side, triples, columns)
                rows, numbers = numbering.look_up(known)
                places = candidates.places_of(answers[rows])
                pairs.append(sorted_distinct((numbers << 32 | places)[places != ABSENT]))
    return [
        KnownAnswers(each.numbers, sorted_distinct(np.concatenate(pairs))) for each, pairs in zip(numberings, found)
    ]


class _QueryNumbers:
    """Numbers the distinct queries from 0, and recognises them among others.

    They are numbered by entity and relation first. Each matched column then refines the numbers, so that any number
    of columns of any dtype fits in an int64.

    Attributes:
        numbers: int64 [query].
    """

    def __init__(self, queries: Queries, match: Sequence[str]) -> None:
        self._keys, self.numbers = np.unique(_keys_of(queries), return_inverse=True)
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

    def look_up(self, others: Queries) -> tuple[Array, Array]:
        """The rows of `others` that are among the numbered queries, and their numbers."""
        keys = _keys_of(others)
        rows = np.flatnonzero(self._sieve[keys % len(self._sieve)])
        numbers = find(self._keys, keys[rows])
        for name, (values, refined_keys) in self._refinements.items():
            places = find(values, others.extra[name][rows])
            is_possible = (numbers != ABSENT) & (places != ABSENT)
            rows, numbers = rows[is_possible], find(refined_keys, (numbers * len(values) + places)[is_possible])
        return rows[numbers != ABSENT], numbers[numbers != ABSENT]


def _keys_of(queries: Queries) -> Array:
    return np.asarray(queries.entity.astype(np.int64) << 32 | queries.relation)
