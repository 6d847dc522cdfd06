"""The known answers to the rows that a plain loader serves, and the stage that gives them for k-vs-all training.

A triple has two queries. *Forwards* it asks for its tail, and *backwards* for its head. Asking for the tail of its
inverse is asking backwards too, so inverses need no entries of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from raykg import checks
from raykg.batches.stage import AtMost, Field, Length, Stage
from raykg.checks import frozen
from raykg.graph.shards import HEAD, RELATION, TAIL, joined_ranges, query_keys
from raykg.kernels.answers import REPEATED, Answers
from raykg.kernels.kernel import Array, kernel
from raykg.kernels.positives import gather_rows
from raykg.plain.layout import PlainLayout, PlainWork
from raykg.plain.rows import Rows, Split, derive
from raykg_actors.shared_values import SharedValue

T = TypeVar("T")

FORWARDS, BACKWARDS = 0, 1


def index_answers(
    asked: Split,
    directions: tuple[int, ...],
    known: Sequence[Split],
    match: Sequence[str],
    build: Callable[[Answers, Array], T],
) -> SharedValue[T]:
    """Groups the `known` triples by query, and builds an index of them for the queries of the `asked` split.

    Args:
        asked: The split whose triples will be looked up.
        directions: FORWARDS, BACKWARDS or both.
        known: The splits that give the answers.
        match: The extra columns that an answer's triple must share with the query's.
        build: Makes the index, from the answers and from the asked triples' keys, one direction after the other.
    """
    for splits in ([asked], known):
        n_queries = len(directions) * sum(split.n_triple for split in splits)
        checks.integer("the number of triples to index, counted once for each side", n_queries, 0, checks.MAX_ID)
    arrays = [array for each in (asked, *known) for array in (each.triples, *(each.columns[name] for name in match))]
    return derive(_answer, build, directions, 1 + len(known), *arrays)


def _answer(build: Callable[[Answers, Array], T], directions: tuple[int, ...], n_splits: int, *arrays: Array) -> T:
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
    return build(Answers.of(keys(range(1, n_splits)), np.concatenate(values)), keys(range(1)))


def _numbered_pairs(contexts: Sequence[Array], column: Sequence[Array]) -> list[Array]:
    """For each split, a small number for each triple's pair of context and value."""
    values = np.unique(np.concatenate(column), return_inverse=True)[1]
    numbers = np.unique(np.concatenate(contexts).astype(np.int64) << 32 | values, return_inverse=True)[1]
    return np.split(numbers, np.cumsum([len(each) for each in contexts])[:-1])


class QueryTable(NamedTuple):
    """The distinct queries, in the order in which the served rows first have them."""

    queries: Array
    """int32 [query, 3]: the first served row with each, where its answers start, and how many it has."""
    answers: Array

    def measure(self, batch_size: int) -> tuple[int, int]:
        """How many queries there are, and the most answers that one batch of them can have."""
        n_reaching = np.bincount(self.queries[:, 2])[:0:-1].cumsum()  # for each size, from the largest down to 1
        return len(self.queries), int(np.minimum(n_reaching, batch_size).sum())


def query_table(served: Rows, side: str, known: Sequence[Split], match: Sequence[str]) -> SharedValue[QueryTable]:
    """The distinct queries of the served rows, with the answers that the `known` splits give them."""
    directions = (FORWARDS, BACKWARDS) if side == "tail" else (BACKWARDS, FORWARDS)
    return index_answers(served.split, directions[: 1 + served.inverse], known, match, _table)


def _table(answers: Answers, keys: Array) -> QueryTable:
    lists = answers.find(keys, only_first=True)
    queries = np.empty((np.count_nonzero(lists != REPEATED), 3), np.int32)
    _fill_table(queries, lists, answers.starts)
    return QueryTable(queries, answers.values)


@kernel
def _fill_table(queries: Array, lists: Array, starts: Array) -> None:
    query = 0
    for row in range(len(lists)):
        if lists[row] != REPEATED:  # NO_QUERY, which is -1, gets no answers.
            start, end = starts[np.uint64(max(lists[row], 0))], starts[np.uint64(lists[row] + 1)]
            queries[query, 0], queries[query, 1], queries[query, 2] = row, start, end - start
            query += 1


@dataclass(frozen=True, eq=False)
class QueryFields(Stage):
    """Writes each query's entity, relation and columns, and its answers. The layout's rows are those of `table`."""

    table: SharedValue[QueryTable]
    most_pairs: int
    side: str
    triples: SharedValue[Array]
    n_relation: int
    columns: dict[str, tuple[str, SharedValue[Array]]]
    """The dtype and the values of each column that is part of a query."""

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return {"pair": AtMost(self.most_pairs)}

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {
            **{name: Field(("row",), layout.id_dtype) for name in ("entity", "relation")},
            **{name: Field(("row",), dtype) for name, (dtype, _) in self.columns.items()},
            "answer_index": Field((2, "pair"), layout.id_dtype),
        }

    def fill(self, work: PlainWork) -> None:
        triples, table = self.triples.get(), self.table.get()  # in this order, so that a store is read only once
        rows, starts, sizes = table.queries.take(work.rows, axis=0).transpose(2, 0, 1).copy()
        head, relation, tail = np.empty((3, rows.size), np.int32)
        gather_rows(frozen(triples), rows.reshape(-1), self.n_relation, head, relation, tail)
        work.put("entity", (head if self.side == "tail" else tail).reshape(rows.shape))
        work.put("relation", relation.reshape(rows.shape))
        for name, (_, values) in self.columns.items():
            work.put(name, values.get().take(rows, mode="wrap"))
        if "answer_index" in work:
            places = np.tile(np.arange(work.size), len(sizes)).repeat(sizes.ravel())
            pairs = np.stack([places, table.answers.take(joined_ranges(starts.ravel(), sizes.ravel()))])
            ends = sizes.sum(axis=1).cumsum().tolist()
            work.put("answer_index", [pairs[:, start:end] for start, end in zip([0, *ends], ends)])
