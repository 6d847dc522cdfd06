"""What each query is scored against, chunk by chunk: the candidates, less those that are known answers to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raykg.evaluation.arguments import checked_ids
from raykg.evaluation.known import ABSENT, KnownCandidates, find
from raykg.kernels.answers import sorted_distinct
from raykg.kernels.kernel import Array
from raykg.ranks import Ranks


class CandidateList:
    """Distinct entities, in order of type and then of id. A *place* is a position in this list.

    Args:
        n_entity: The graph's number of entities.
        ids: The candidates, distinct and ascending, or None for all entities.
        own: The user's `own_entities`, or None. A plain list of all entities takes no memory.
        types: int [entity], if a query's candidates depend on their type. Otherwise all are of type 0.

    Attributes:
        is_divided: Whether the ranks divide the candidates, and so must all go through all queries.
    """

    def __init__(self, n_entity: int, ids: Array | None, own: Any, types: Array | None = None) -> None:
        self._n_entity, self._types, self.is_divided = n_entity, types, own is not None
        self._checksum_of_all = _checksum_below(n_entity) if ids is None else _checksum(ids)
        if own is not None:
            own = sorted_distinct(checked_ids("own_entities", own, n_entity))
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


class RivalChunk(NamedTuple):
    """Some of a batch's candidates."""

    entities: Array
    """Global ids: [column], ascending, for all rows, or [row, column]."""
    excluded: Array
    """int64: the cells of the flattened [row, column] matrix that are no rivals, each once."""


class ListedRivals:
    """All queries share one list of candidates, of which a query's known answers and its true one are no rivals.

    Args:
        candidates: This rank's.
        known: The known answers among them.
        answers: [query], the true answers. None if there are none.
    """

    def __init__(self, candidates: CandidateList, known: KnownCandidates, answers: Array | None) -> None:
        self._candidates, self._known = candidates, known
        places = np.full(len(known), ABSENT) if answers is None else candidates.places_of(answers)
        self._answer_places = np.where(known.holds(places), ABSENT, places)  # A known one is excluded already.

    def chunks(self, rows: Array, entity_type: int, longest: Array, size: int) -> Iterator[RivalChunk]:
        """The candidates of one type, in at least one chunk of at most `size`.

        `longest` [type] has the most candidates that any rank has, so that all make as many chunks.
        """
        places = self._candidates.places_of_type(entity_type)
        n_chunks = max(-(-int(longest[entity_type]) // size), 1)
        for i in range(n_chunks):
            part = places[len(places) * i // n_chunks : len(places) * (i + 1) // n_chunks]
            columns = self._answer_places[rows] - part.start
            own_cells = (np.arange(len(rows)) * len(part) + columns)[(columns >= 0) & (columns < len(part))]
            yield RivalChunk(self._candidates.entities_at(part), np.append(self._known.in_chunk(rows, part), own_cells))


class GivenRivals:
    """Each query has candidates of its own, and as in OGB all are rivals, even one that is the true answer.

    Args:
        given: [1 or query, candidate], in which -1 is padding.
        own: The entities that this rank scores.
        answers: [query].
    """

    def __init__(self, given: Array, own: CandidateList, answers: Array) -> None:
        self._given, self._own, self._answers = given, own, answers

    def chunks(self, rows: Array, entity_type: int, longest: Array, size: int) -> Iterator[RivalChunk]:
        """As for `ListedRivals`. Every rank has the same columns to go through, so only `size` matters."""
        given = np.broadcast_to(self._given, (len(self._answers), self._given.shape[1]))
        for start in range(0, given.shape[1], size):
            entities = given[rows, start : start + size]
            is_own = self._own.places_of(entities) != ABSENT  # Padding has no place either.
            if is_own.all():
                yield RivalChunk(entities, np.empty(0, np.int64))
                continue
            # Each row's own candidates move to its front, and the true answer fills it up to the longest row.
            counts = is_own.sum(axis=1, keepdims=True)
            is_filled = np.arange(counts.max()) < counts
            packed = np.repeat(self._answers[rows, None], is_filled.shape[1], axis=1)
            packed[is_filled] = entities[is_own]
            yield RivalChunk(packed, np.flatnonzero(~is_filled))


def batches_by(keys: Sequence[Array], size: int) -> list[Array]:
    """The rows of each batch. Those of one batch are equal in all `keys`, each [query], by which the batches ascend."""
    order = np.lexsort(keys[::-1])
    is_new = np.logical_or.reduce([key[order[1:]] != key[order[:-1]] for key in keys])
    groups = np.split(order, np.flatnonzero(is_new) + 1)
    return [rows[start : start + size] for rows in groups for start in range(0, len(rows), size)]


def _checksum(ids: Array) -> list[int]:
    """The ids' count, sum and sum of squares, modulo 2**64. Those of disjoint lists add up to those of their union."""
    wide = ids.astype(np.uint64)
    return [len(wide), int(wide.sum()), int(wide @ wide)]


def _checksum_below(n: int) -> list[int]:
    """`_checksum(numpy.arange(n))`, without the array."""
    return [n, n * (n - 1) // 2, n * (n - 1) * (2 * n - 1) // 6 % 2**64]
