"""The stage that gives distinct queries with all their known answers, for k-vs-all training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raykg.batches.plain.graph import Split
from raykg.batches.plain.known import BACKWARDS, FORWARDS, Question
from raykg.batches.plain.layout import PlainLayout, PlainStage, PlainWork
from raykg.batches.plain.served import ServedRows
from raykg.batches.stage import Field
from raykg.checks import frozen
from raykg.kernels.answers import Answers, first_rows
from raykg.kernels.kernel import Array
from raykg.kernels.served_rows import gather_rows, pair_up_answers
from raykg_actors.derived import Derived

_N_PAIRS = "_n_pairs"


class QueryTable(NamedTuple):
    """The distinct queries, in the order in which the served rows first have them."""

    rows: Array
    """int32 [query]: the first served row with each."""
    lists: Array
    """int32 [query]: which list of answers it has, or NO_QUERY."""
    starts: Array
    answers: Array

    def sizes(self, queries: Array | slice) -> Array:
        lists = self.lists[queries]
        return np.where(lists < 0, 0, self.starts[lists + 1] - self.starts[lists])

    def measure(self, batch_size: int) -> tuple[int, int]:
        """How many queries there are, and the most answers that one batch of them can have."""
        return len(self.rows), int(np.sort(self.sizes(slice(None)))[-batch_size:].sum())


def query_table(served: ServedRows, side: str, known: Sequence[Split], match: Sequence[str]) -> Derived[QueryTable]:
    """The distinct queries of the served rows, with the answers that the `known` splits give them."""
    directions = (FORWARDS, BACKWARDS) if side == "tail" else (BACKWARDS, FORWARDS)
    return Question(served.split, directions[: 1 + served.inverse], known, match).answered(_table)


def _table(answers: Answers, keys: Array) -> QueryTable:
    rows = first_rows(keys)
    return QueryTable(rows, answers.find(keys[rows]), answers.starts, answers.values)


@dataclass(frozen=True, eq=False)
class Queries(PlainStage):
    """Its layout's rows are the queries of `table`."""

    table: Derived[QueryTable]
    most_pairs: int
    side: str
    triples: Derived[Array]
    n_relation: int
    columns: dict[str, tuple[str, Derived[Array]]]
    """The dtype and the values of each column that is part of a query."""

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {
            **{name: layout.per_row(layout.id_dtype) for name in ("entity", "relation")},
            **{name: layout.per_row(dtype) for name, (dtype, _) in self.columns.items()},
            "answer_index": Field((2, self.most_pairs), layout.id_dtype, length_field=_N_PAIRS),
            _N_PAIRS: Field((), "int64", is_hidden=True),
        }

    def fill(self, work: PlainWork) -> None:
        table = self.table.get()
        rows = table.rows[work.rows]
        head, relation, tail = np.empty((3, rows.size), np.int32)
        gather_rows(frozen(self.triples.get()), rows.reshape(-1), self.n_relation, head, relation, tail)
        work.put("entity", (head if self.side == "tail" else tail).reshape(rows.shape))
        work.put("relation", relation.reshape(rows.shape))
        for name, (_, values) in self.columns.items():
            work.put(name, values.get().take(rows, mode="wrap"))
        n_pairs = table.sizes(work.rows).sum(axis=1)
        work.put(_N_PAIRS, n_pairs)
        for batch, queries in enumerate(work.rows if "answer_index" in work else ()):
            pairs = work.claim_varying("answer_index", batch, n_pairs[batch])
            pair_up_answers(pairs, table.lists[queries], frozen(table.starts), frozen(table.answers))
