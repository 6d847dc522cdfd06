"""NumPy arrays as Arrow columns and back, without copies. [row, n] is a fixed-size list."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Dict

import pyarrow as pa
from numpy.typing import NDArray

Columns = Dict[str, NDArray[Any]]


def to_batch(columns: Mapping[str, NDArray[Any] | pa.Array]) -> pa.RecordBatch:
    """Joins equally long arrays, of NumPy or Arrow, as a record batch."""
    return pa.record_batch([_to_arrow(values) for values in columns.values()], names=list(columns))


def from_batch(batch: pa.RecordBatch) -> Columns:
    """Returns each column as a NumPy array."""
    return {name: to_numpy(column) for name, column in zip(batch.schema.names, batch.columns)}


def to_numpy(column: pa.Array) -> NDArray[Any]:
    """Returns [row], or for fixed-size lists, [row, n]."""
    is_list = pa.types.is_fixed_size_list(column.type)
    values: NDArray[Any] = (column.flatten() if is_list else column).to_numpy(zero_copy_only=False)
    return values.reshape(-1, column.type.list_size) if is_list else values


def _to_arrow(values: NDArray[Any] | pa.Array) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    flat = pa.array(values.reshape(-1))
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def in_one_piece(values: Any) -> Any:
    """Returns a chunked array as one array, and anything else as it is. A single chunk is not copied."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else pa.concat_arrays([pa.nulls(0, values.type), *values.chunks])
