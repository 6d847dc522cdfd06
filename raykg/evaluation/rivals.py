"""What each batch of queries is scored against, chunk by chunk."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raykg.evaluation.candidate_list import ABSENT, CandidateList
from raykg.evaluation.known_answers import KnownAnswers
from raykg.kernels.kernel import Array


class Chunk(NamedTuple):
    """Some of a batch's candidates."""

    entities: Array
    """Global ids: [column] for all rows, or [row, column]."""
    excluded: Array
    """int64: the cells of the flattened [row, column] matrix that are no rivals, each once."""


class ListedRivals:
    """All queries share one list of candidates, of which a query's known answers and its true one are no rivals.

    Args:
        candidates: This worker's.
        known: The known answers among them.
        answers: [query], the true answers, whose types choose the candidates. None if there are none.
    """

    def __init__(self, candidates: CandidateList, known: KnownAnswers, answers: Array | None, chunk_size: int) -> None:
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
        """At least one chunk. `longest` [type] has the most candidates that any worker has, so all make as many."""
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
        own: The entities that this worker scores.
        answers: [query].
    """

    def __init__(self, given: Array, own: CandidateList, answers: Array, chunk_size: int) -> None:
        self._given, self._own, self._answers, self._chunk_size = given, own, answers, chunk_size

    def batches(self, size: int) -> list[Array]:
        """The rows of each batch."""
        return np.split(np.arange(len(self._answers)), range(size, len(self._answers), size))

    def chunks(self, rows: Array, longest: Array) -> Iterator[Chunk]:
        """Every worker has the same columns to go through, so `longest` is not needed."""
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
