"""The stages that give each row's own values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.batches.stage import Field, Stage
from raykg.checks import frozen
from raykg.graph.shards import HEAD, TAIL, query_keys_of
from raykg.kernels.answers import count_repeats
from raykg.kernels.kernel import Array
from raykg.kernels.positives import gather_rows
from raykg.plain.layout import PlainLayout, PlainWork
from raykg.plain.rows import Rows, derive
from raykg_actors.shared_values import SharedValue

IDS = ("head", "relation", "tail")
_ROTATE_SMOOTHING = 6  # RotatE starts each of its two counts at 4, where counting starts at 1


@dataclass(frozen=True)
class Triples(Stage):
    """Writes each row's head, relation and tail."""

    triples: SharedValue[Array]
    n_relation: int

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {name: Field(("row",), layout.id_dtype) for name in IDS}

    def fill(self, work: PlainWork) -> None:
        rows, dtype = work.rows.reshape(-1), work.layout.id_dtype
        head, relation, tail = (
            work.claim(name).ravel() if name in work else np.empty(len(rows), dtype) for name in IDS
        )
        gather_rows(frozen(self.triples.get()), rows, self.n_relation, head, relation, tail)


@dataclass(frozen=True)
class TripleColumn(Stage):
    """A value for each triple, which its inverse shares."""

    name: str
    dtype: str
    values: SharedValue[Array]

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {self.name: Field(("row",), self.dtype)}

    def fill(self, work: PlainWork) -> None:
        self.values.get().take(work.rows, mode="wrap", out=work.claim(self.name))


class RowNumbers(Stage):
    """Writes each row's number in the split."""

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {"triple_idx": Field(("row",), "int64")}

    def fill(self, work: PlainWork) -> None:
        work.put("triple_idx", work.rows)


def weight_column(served: Rows) -> TripleColumn:
    """The stage for `triple_weight`, which is lower for a triple whose (head, relation) or (relation, tail) is common.

    Inverting a triple only swaps those two counts, so a triple and its inverse have the same weight.
    """
    return TripleColumn("triple_weight", "float32", derive(_weights, served.split.triples))


def _weights(triples: Array) -> Array:
    counts = sum(count_repeats(query_keys_of(triples, end)).astype(np.float64) for end in (HEAD, TAIL))
    return np.asarray(1 / np.sqrt(counts + _ROTATE_SMOOTHING), np.float32)
