"""The stages that give each row's own values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raykg.batches.stage import Field
from raykg.checks import frozen
from raykg.graph.partition import HEAD, TAIL
from raykg.graph.shards import query_keys_of
from raykg.kernels.answers import count_repeats
from raykg.kernels.kernel import Array
from raykg.kernels.positives import gather_rows
from raykg.plain.layout import PlainLayout, PlainStage, PlainWork
from raykg.plain.rows import Rows, derive
from raykg_actors.derived import SharedValue

IDS = ("head", "relation", "tail")
_ROTATE_SMOOTHING = 6  # RotatE starts each of its two counts at 4, where counting starts at 1


@dataclass(frozen=True)
class Triples(PlainStage):
    """Writes each row's head, relation and tail."""

    triples: SharedValue[Array]
    n_relation: int

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {name: layout.per_row(layout.id_dtype) for name in IDS}

    def fill(self, work: PlainWork) -> None:
        rows, dtype = work.rows.reshape(-1), work.layout.id_dtype
        head, relation, tail = (
            work.claim(name).ravel() if name in work else np.empty(len(rows), dtype) for name in IDS
        )
        gather_rows(frozen(self.triples.get()), rows, self.n_relation, head, relation, tail)


@dataclass(frozen=True)
class Column(PlainStage):
    """A value for each triple, which its inverse shares."""

    name: str
    dtype: str
    values: SharedValue[Array]

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {self.name: layout.per_row(self.dtype)}

    def fill(self, work: PlainWork) -> None:
        self.values.get().take(work.rows, mode="wrap", out=work.claim(self.name))


class RowNumbers(PlainStage):
    """Writes each row's number in the split."""

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return {"triple_idx": layout.per_row("int64")}

    def fill(self, work: PlainWork) -> None:
        work.put("triple_idx", work.rows)


def subsampling_weights(served: Rows) -> Column:
    """An inverse's two counts are its original's, the other way round, so the two have one weight."""
    return Column("triple_weight", "float32", derive(_weights, served.split.triples))


def _weights(triples: Array) -> Array:
    counts = count_repeats(query_keys_of(triples, HEAD)).astype(np.float64) + count_repeats(
        query_keys_of(triples, TAIL)
    )
    return np.asarray(1 / np.sqrt(counts + _ROTATE_SMOOTHING), np.float32)
