"""The source with one sample for each row of an Arrow table."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from raykg import checks
from raykg.batches.padded.padding import Sheet
from raykg.batches.padded.ragged import Ragged, without_nulls
from raykg.batches.padded.source import Column, SampleSource
from raykg.graph.books import build_partition_book
from raykg.graph.digest import digest
from raykg.graph.sharding import MAX_SHARDS
from raykg.kernels.kernel import Array
from raykg.kernels.windows import narrowed


class TableSamples(SampleSource):
    """One sample for each row. Numeric and bool columns become fields of the same dtype, and lists of them are padded.

    Args:
        table: An Arrow table or dataset, or the path of a Parquet file or folder. It is read into memory.
        n_shard: Each shard takes a run of consecutive rows, as `build_partition_book` deals them.
        padding_values: By column; 0 for the others. A scalar column has that value in rows that only fill up a shard.
    """

    def __init__(self, table: Any, n_shard: int, padding_values: Mapping[str, float] | None = None) -> None:
        self._source = self
        self._n_shard = checks.integer("n_shard", n_shard, 1, MAX_SHARDS)
        table = _numeric_columns(table)
        self._book = build_partition_book(table.num_rows, 0, self._n_shard)
        self._data = {name: _decoded(name, table[name]) for name in table.column_names}
        self._groups: list[Ragged] = []
        self._columns = {}
        for name, data in self._data.items():
            self._add_column(name, data)
        given = {} if padding_values is None else checks.instance("padding_values", padding_values, Mapping)  # type: ignore[type-abstract]
        for name in given:
            checks.choice("each key of padding_values", name, self._data)
        self._fillers = {
            name: checks.padding_value(name, given.get(name, 0), self._columns[name].dtype, _stored)
            for name in self._data
        }
        self._make_writer = partial(_TableWriter, self._columns, self._fillers)

    def _add_column(self, name: str, data: Array | Ragged) -> None:
        fields = {name: Column(data.dtype.name)} if isinstance(data, np.ndarray) else self._list_fields(name, data)
        for field in fields:
            if field in self._columns:
                raise ValueError(f"column {name!r} needs the field name {field!r}, which is taken; rename it")
        self._columns.update(fields)

    def _list_fields(self, name: str, lists: Ragged) -> dict[str, Column]:
        alike = [np.array_equal(lists.offsets, other.offsets) for other in self._groups]
        if not any(alike):
            self._groups.append(lists)
        group = [*alike, True].index(True)
        return {name: Column(lists.values.dtype.name, group), f"{name}_mask": Column("bool", group, is_mask=True)}

    @cached_property
    def _lengths(self) -> list[Array]:
        ends = self._book.partition_ranges
        lengths = np.array([lists.lengths for lists in self._groups], np.int64).reshape(len(self._groups), ends[-1])
        return np.split(narrowed(lengths), ends[:-1], axis=1)

    def _describe(self, shard: int, row: int) -> str:
        return f"row {self._book.ids_on(shard)[row]}"

    def _settings(self) -> dict[str, Any]:
        return {"source": "table", "padding_values": {name: repr(value) for name, value in self._fillers.items()}}

    # The table is also the data that its pool holds.

    @cached_property
    def _identity(self) -> dict[str, Any]:
        hashes = {
            name: digest(*data) if isinstance(data, Ragged) else digest(data) for name, data in self._data.items()
        }
        return {"n_shard": self._n_shard, "columns": hashes}

    def _partition(self, shard: int) -> _Rows:
        rows = self._book.ids_on(shard)
        return _Rows(
            {
                name: data.part(rows) if isinstance(data, Ragged) else data[rows.start : rows.stop]
                for name, data in self._data.items()
            }
        )


class _Rows(NamedTuple):
    columns: dict[str, Array | Ragged]

    @property
    def nbytes(self) -> int:
        return sum(data.nbytes for data in self.columns.values())


class _TableWriter(NamedTuple):
    columns: Mapping[str, Column]
    fillers: Mapping[str, Any]
    rows: _Rows
    tables: Mapping[str, Array]
    extra: None

    def write(self, sheet: Sheet) -> None:
        for name, data in self.rows.columns.items():
            if isinstance(data, Ragged):
                sheet.pad(name, self.columns[name].group or 0, data, self.fillers[name])
            else:
                sheet.put(name, data, self.fillers[name])


def _numeric_columns(table: Any) -> Any:
    import pyarrow as pa  # not at the top: actors can do without it
    import pyarrow.dataset as ds

    if isinstance(table, (str, os.PathLike)):
        table = ds.dataset(os.fspath(table), format="parquet", partitioning="hive")
    if not isinstance(table, (pa.Table, pa.RecordBatch, ds.Dataset)):
        raise TypeError(f"table must be an Arrow table or dataset, or a Parquet path, not {type(table).__name__}")
    names = table.schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {max(names, key=names.count)!r}; rename one")
    kept = [column.name for column in table.schema if _is_numeric(column.name, column.type)]
    if not kept:
        raise ValueError(f"the table has no column of numbers, or of lists of numbers, among {names}")
    if len(kept) < len(names):
        left_out = [name for name in names if name not in kept]
        warnings.warn(f"the columns {left_out} hold no numbers, so batches leave them out", stacklevel=3)
    if isinstance(table, ds.Dataset):
        return table.to_table(columns={name: ds.field(name) for name in kept})
    return table.select(kept)


def _is_numeric(name: str, kind: Any) -> bool:
    from pyarrow import types

    item, depth = kind.value_type if types.is_dictionary(kind) else kind, 0
    while hasattr(item, "value_field"):
        item, depth = item.value_type, depth + 1
    is_number = types.is_integer(item) or types.is_floating(item) or types.is_boolean(item)
    if is_number and depth > 1:
        raise ValueError(f"field {name!r} holds lists of lists, {kind}, which cannot be padded; flatten or drop it")
    return bool(is_number)


def _decoded(name: str, column: Any) -> Array | Ragged:
    if hasattr(column.type, "index_type"):  # dictionary-encoded
        column = column.cast(column.type.value_type)
    decode = Ragged.from_arrow if hasattr(column.type, "value_field") else without_nulls
    return decode(f"field {name!r}", column)


def _stored(value: float, dtype: str) -> Any:
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype).item()
