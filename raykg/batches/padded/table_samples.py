"""The source with one sample for each row of an Arrow table."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raykg import checks
from raykg.batches.padded.layout import PaddedLayout, PaddedStage, PaddedWork
from raykg.batches.padded.ragged import Ragged, without_nulls
from raykg.batches.padded.source import SampleSource
from raykg.caching import cached_property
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

    by_shard: _Table

    def __init__(self, table: Any, n_shard: int, padding_values: Mapping[str, float] | None = None) -> None:
        n_shard, table = checks.integer("n_shard", n_shard, 1, MAX_SHARDS), _numeric_columns(table)
        columns = {name: _decoded(name, table[name]) for name in table.column_names}
        self.by_shard = _Table(columns, table.num_rows, n_shard)
        self.dtypes, self.groups = {}, {}
        self._first_of_group: list[Ragged] = []
        for name, data in columns.items():
            self._add_column(name, data)
        given = {} if padding_values is None else checks.instance("padding_values", padding_values, Mapping)  # type: ignore[type-abstract]
        for name in given:
            checks.choice("each key of padding_values", name, columns)
        self._fillers = {
            name: checks.padding_value(name, given.get(name, 0), self.dtypes[name], _stored) for name in columns
        }

    def _add_column(self, name: str, data: Array | Ragged) -> None:
        if isinstance(data, Ragged):
            alike = [np.array_equal(data.offsets, other.offsets) for other in self._first_of_group]
            if not any(alike):
                self._first_of_group.append(data)
            dtypes = {name: data.values.dtype.name, f"{name}_mask": "bool"}
            self.groups.update(dict.fromkeys(dtypes, [*alike, True].index(True)))
        else:
            dtypes = {name: data.dtype.name}
        for field in dtypes.keys() & self.dtypes.keys():
            raise ValueError(f"column {name!r} needs the field name {field!r}, which is taken; rename it")
        self.dtypes.update(dtypes)

    def fingerprint(self, source: Any) -> dict[str, Any]:
        return {"source": "table", "padding_values": {name: repr(value) for name, value in self._fillers.items()}}

    def for_shard(self, layout: PaddedLayout, source: Any, shard: int) -> PaddedStage:
        return _TableWriter(self._fillers)

    @cached_property
    def lengths(self) -> list[Array]:
        ends, groups = self.by_shard.book.partition_ranges, self._first_of_group
        lengths = np.array([lists.lengths for lists in groups], np.int64).reshape(len(groups), ends[-1])
        return np.split(narrowed(lengths), ends[:-1], axis=1)

    def describe(self, shard: int, row: int) -> str:
        return f"row {self.by_shard.book.ids_on(shard)[row]}"


class _Table:
    """The columns, as a pool holds them."""

    n_entity = None

    def __init__(self, columns: dict[str, Array | Ragged], n_rows: int, n_shard: int) -> None:
        self._columns, self.n_shard, self.book = columns, n_shard, build_partition_book(n_rows, 0, n_shard)

    def partition(self, shard: int) -> _Rows:
        rows = self.book.ids_on(shard)
        return _Rows(
            {
                name: data.part(rows) if isinstance(data, Ragged) else data[rows.start : rows.stop]
                for name, data in self._columns.items()
            }
        )

    def fingerprint(self) -> dict[str, Any]:
        return {"n_shard": self.n_shard, "columns": self._digests}

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {
            name: digest(*data) if isinstance(data, Ragged) else digest(data) for name, data in self._columns.items()
        }


class _Rows(NamedTuple):
    columns: dict[str, Array | Ragged]

    @property
    def nbytes(self) -> int:
        return sum(data.nbytes for data in self.columns.values())


@dataclass(frozen=True)
class _TableWriter(PaddedStage):
    fillers: Mapping[str, Any]

    def fill(self, work: PaddedWork) -> None:
        for name, data in work.partition.columns.items():
            if isinstance(data, Ragged):
                work.put_lists(name, data, self.fillers[name])
                work.put_mask(f"{name}_mask")
            else:
                work.put(name, data, self.fillers[name])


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
