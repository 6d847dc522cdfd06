"""Finds the distinct labels of a column, which is most of the time that reading takes."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_N_BUCKET = 32
_RUN_LENGTH = 1 << 18


def distinct(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct labels, in no particular order, and each row's position among them."""
    chunks = column.dictionary_encode().chunks
    if not chunks:
        return pa.array([], column.type), np.empty(0, np.int32)
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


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
