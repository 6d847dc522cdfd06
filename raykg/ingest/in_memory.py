"""The driver of `KGDataset.read`. It keeps chunks in this process, has one bucket, and writes no file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.ids.arguments import CANDIDATE_COLUMNS
from raykg.ids.arrays import Columns
from raykg.ids.numbering import distinct, ranks, sort_order, types_of
from raykg.ids.vocabulary import ENTITIES, IdSpace, constant
from raykg.ingest.chunks import Chunk, Driver, Kept, Numbered, R, RowValues, T
from raykg.readers.interface import NODE_ROLES

_N_BUCKET = 32
_RUN_LENGTH = 1 << 18


class MemoryDriver(Driver):
    """Runs one task at a time. The threads are inside the costly ones: Arrow's parsers, and `many_distinct`."""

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
        labels, codes = many_distinct(every) if kind == ENTITIES else distinct(every)
        if types is None:
            order, type_offsets = pc.sort_indices(labels), None
        else:
            no_types = pa.schema(dict.fromkeys(NODE_ROLES, pa.large_string())).empty_table()
            order, type_offsets = _by_type(
                labels, types_of(labels, pa.concat_tables(types or [no_types]), may_be_untyped)
            )
        ids, by_chunk = ranks(order), _cut(codes, runs)

        def ids_of(place: int) -> NDArray[np.int32]:
            its_ids = ids[by_chunk[place]]
            return its_ids if uses[place] is None else its_ids[uses[place]]

        return Numbered(IdSpace(len(labels), [constant(labels.take(order))]), type_offsets, ids_of)


def _cut(values: NDArray[Any], like: Sequence[Any]) -> list[NDArray[Any]]:
    return np.split(values, np.cumsum([len(run) for run in like])[:-1])


def _by_type(entities: pa.Array, kinds: pa.Array) -> tuple[NDArray[np.int64], dict[str, int]]:
    """Returns the order of the entities by type and then by label, and where each type starts in it."""
    order = sort_order(pa.table({"type": kinds, "label": entities}))
    runs = pc.value_counts(kinds.take(order))
    counts = runs.field("counts").to_numpy()
    return order, dict(zip(runs.field("values").to_pylist(), (np.cumsum(counts) - counts).tolist()))


def many_distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """As `distinct`, for large_string labels that are neither null nor empty, and too many for the cache.

    One hash table for a million labels misses the cache on every row. Dealing the rows into buckets first gives small
    tables, which threads can also fill side by side.
    """
    runs = [chunk[at : at + _RUN_LENGTH] for chunk in column.chunks for at in range(0, len(chunk), _RUN_LENGTH)]
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        dealt = list(pool.map(_deal, runs, np.cumsum([0, *map(len, runs)])))
        buckets = list(pool.map(partial(_distinct_in_bucket, dealt), range(_N_BUCKET)))
    positions, n_before = np.empty(len(column), np.int32), 0
    for bucket, (labels, in_bucket) in enumerate(buckets):
        positions[np.concatenate([run.rows[run.of(bucket)] for run in dealt])] = in_bucket + n_before
        n_before += len(labels)
    return pa.concat_arrays([labels for labels, _ in buckets]), positions


class _Dealt(NamedTuple):
    """A run of labels in order of bucket, with the row that each came from."""

    labels: pa.Array
    rows: NDArray[np.int64]
    bucket_starts: NDArray[np.int64]

    def of(self, bucket: int) -> slice:
        return slice(self.bucket_starts[bucket], self.bucket_starts[bucket + 1])


def _deal(run: pa.Array, first_row: int) -> _Dealt:
    _, offset_buffer, text_buffer = run.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(run) + 1, run.offset * 8)
    text, first, last = np.frombuffer(text_buffer, np.uint8), offsets[:-1], offsets[1:] - 1
    # Any function of a label's own bytes is right. Labels tend to differ at the end, or failing that, in the middle.
    buckets = (text[last] + 5 * text[np.maximum(last - 1, first)] + 11 * text[(first + last) >> 1]) % _N_BUCKET
    order = np.argsort(buckets, kind="stable")
    return _Dealt(run.take(order), order + first_row, np.searchsorted(buckets[order], np.arange(_N_BUCKET + 1)))


def _distinct_in_bucket(dealt: list[_Dealt], bucket: int) -> tuple[pa.Array, NDArray[np.int32]]:
    return distinct(pa.chunked_array([run.labels[run.of(bucket)] for run in dealt]))
