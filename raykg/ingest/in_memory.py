"""The driver of `KGDataset.read`. It keeps chunks in this process, has one bucket, and writes no file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.numbering import NO_TYPES, distinct, label_order, ranks, types_of
from raykg.ids.vocabulary import IdSpace, constant
from raykg.ingest.chunks import Chunk, Driver, Kept, Numbered, R, RowValues, T


class MemoryDriver(Driver):
    """Runs one task at a time."""

    keeps_original_ids = True
    task_bytes = 32 << 20

    def run(self, title: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return list(map(function, items))

    def keep(self, values: NDArray[Any] | pa.Array | pa.ChunkedArray) -> Kept:
        return constant(values)

    def keep_chunk(self, rows: Columns) -> Chunk:
        return Chunk.of(rows)

    def keep_rows(self, rows: Columns) -> list[Chunk]:
        # Candidates are large and never split, so they are spared the copy of being joined again.
        return [Chunk.of(rows)] if rows.keys() & CANDIDATE_COLUMNS else super().keep_rows(rows)

    def to_buckets(self, rows: pa.Table, hash_of: Any, n_bytes: int) -> pa.Table:
        return rows

    def per_bucket(self, title: str, dealt: Sequence[Any], function: Callable[[pa.Table], NDArray[Any]]) -> RowValues:
        return _cut(function(pa.concat_tables(dealt)), dealt).__getitem__

    def labels_to_buckets(self, labels: pa.ChunkedArray, uses: NDArray[np.int32] | None, n_bytes: int) -> Any:
        return labels, uses

    def number(
        self, kind: str, dealt: Sequence[Any], types: Sequence[Any] | None = None, may_be_untyped: bool = False
    ) -> Numbered:
        runs, uses = zip(*dealt)
        every = pa.chunked_array([chunk for run in runs for chunk in run.chunks], runs[0].type)
        labels, codes = distinct(every)
        if types is None:
            order, type_offsets = label_order(labels), None
        else:
            order, type_offsets = _by_type(
                labels, types_of(labels, pa.concat_tables(types or [NO_TYPES]), may_be_untyped)
            )
        ids, by_chunk = ranks(order), _cut(codes, runs)

        def ids_of(place: int) -> NDArray[np.int32]:
            its_ids = ids[by_chunk[place]]
            return its_ids if uses[place] is None else np.asarray(its_ids[uses[place]])

        return Numbered(IdSpace(len(labels), [constant(labels.take(order))]), type_offsets, ids_of)


def _cut(values: NDArray[Any], like: Sequence[Any]) -> list[NDArray[Any]]:
    return np.split(values, np.cumsum([len(run) for run in like])[:-1])


def _by_type(entities: pa.Array, kinds: pa.Array) -> tuple[NDArray[np.int64], dict[str, int]]:
    """Returns the order of the entities by type and then by label, and where each type starts in it."""
    (names, codes), order = distinct(pa.chunked_array([kinds])), label_order(entities)
    order = order[np.argsort(ranks(label_order(names))[codes[order]], kind="stable")]
    runs = pc.value_counts(kinds.take(order))
    counts = runs.field("counts").to_numpy()
    return order, dict(zip(runs.field("values").to_pylist(), (np.cumsum(counts) - counts).tolist()))
