"""The known answers to the queries of the rows that a plain loader serves.

A triple has two queries. *Forwards* it asks for its tail, and *backwards* for its head. Asking for the tail of its
inverse is asking backwards too, so inverses need no entries of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from raykg import checks
from raykg.batches.plain.graph import Split, derive
from raykg.graph.partition import HEAD, RELATION, TAIL
from raykg.graph.shards import query_keys
from raykg.kernels.answers import Answers
from raykg.kernels.kernel import Array
from raykg_actors.derived import Derived

T = TypeVar("T")

FORWARDS, BACKWARDS = 0, 1


class Question(NamedTuple):
    """Which queries to look up, and where."""

    asked: Split
    directions: tuple[int, ...]
    known: Sequence[Split]
    match: Sequence[str]
    """The extra columns that an answer's triple must share with the query's."""

    def answered(self, finish: Callable[[Answers, Array], T]) -> Derived[T]:
        """`finish` of the known answers, and of the keys of the asked triples, in one direction after the other."""
        for splits in ([self.asked], self.known):
            n_queries = len(self.directions) * sum(split.n_triple for split in splits)
            checks.integer("the number of triples to index, counted once for each side", n_queries, 0, checks.MAX_ID)
        splits = [self.asked, *self.known]
        arrays = [array for each in splits for array in (each.triples, *(each.columns[name] for name in self.match))]
        return derive(_answer, finish, self.directions, len(splits), *arrays)


def _answer(finish: Callable[[Answers, Array], T], directions: tuple[int, ...], n_splits: int, *arrays: Array) -> T:
    per_split = len(arrays) // n_splits
    triples, *columns = (arrays[place::per_split] for place in range(per_split))
    contexts = [each[:, RELATION] for each in triples]
    for column in columns:
        contexts = _numbered_pairs(contexts, column)

    def keys(splits: range) -> Array:
        out, first = np.empty(len(directions) * sum(len(triples[split]) for split in splits), np.int64), 0
        for direction in directions:
            for split in splits:
                part, first = out[first : first + len(triples[split])], first + len(triples[split])
                part[:] = query_keys(triples[split][:, TAIL if direction else HEAD], contexts[split])
                part |= direction << 31
        return out

    values = [each[:, HEAD if direction else TAIL] for direction in directions for each in triples[1:]]
    return finish(Answers.of(keys(range(1, n_splits)), np.concatenate(values)), keys(range(1)))


def _numbered_pairs(contexts: Sequence[Array], column: Sequence[Array]) -> list[Array]:
    """For each split, a small number for each triple's pair of context and value."""
    values = np.unique(np.concatenate(column), return_inverse=True)[1]
    numbers = np.unique(np.concatenate(contexts).astype(np.int64) << 32 | values, return_inverse=True)[1]
    return np.split(numbers, np.cumsum([len(each) for each in contexts])[:-1])
