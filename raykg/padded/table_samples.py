"""The source with one sample for each row of an Arrow table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raykg import checks
from raykg.batches.stage import Stage
from raykg.caching import cached_property
from raykg.ids.books import build_partition_book
from raykg.ids.hashing import digest
from raykg.ids.sharding import MAX_SHARDS
from raykg.kernels.kernel import Array
from raykg.padded.layout import PaddedLayout, PaddedWork, SampleSource
from raykg.padded.schedule import Ragged, narrowed, without_nulls


class TableSamples(SampleSource):
    """One sample for each row. Numeric and bool columns become fields of the same dtype, and lists of them are padded.

    A list whose type fixes its size is a vector: it is neither padded nor cut.

    Args:
        table: An Arrow table or dataset, or a Parquet file, folder or list of files, of one split. It is copied into
            memory.
        n_shard: Each shard takes a run of consecutive rows, as `build_partition_book` deals them.
        padding_values: By column; 0 for the others. A scalar column has that value in rows that only fill up a shard.
        columns: The columns to serve. By default, all that hold numbers.
    """

    by_shard: _Table
    fixed_widths: dict[int, int]

    def __init__(
        self,
        table: Any,
        n_shard: int,
        padding_values: Mapping[str, float] | None = None,
        *,
        columns: Iterable[str] | None = None,
    ) -> None:
        from raykg.padded.table_reading import numeric_table

        n_shard, table = checks.integer("n_shard", n_shard, 1, MAX_SHARDS), numeric_table(table, columns)
        self._columns = {name: _decoded(name, table[name]) for name in table.column_names}
        self.by_shard = _Table(self._columns, table.num_rows, n_shard)
        self.dtypes, self.groups, self.fixed_widths = {}, {}, {}
        self._first_of_group: list[Ragged] = []
        for name, data in self._columns.items():
            self._add_column(name, data, getattr(table[name].type, "list_size", None))
        given = {} if padding_values is None else checks.instance("padding_values", padding_values, Mapping)  # type: ignore[type-abstract]
        for name in given:
            checks.choice("each key of padding_values", name, self._columns)
        self._fillers = {
            name: checks.padding_value(name, given.get(name, 0), self.dtypes[name], _stored) for name in self._columns
        }

    def _add_column(self, name: str, data: Array | Ragged, fixed_width: int | None) -> None:
        if isinstance(data, Ragged):
            alike = [
                self.fixed_widths.get(group) == fixed_width and np.array_equal(data.offsets, other.offsets)
                for group, other in enumerate(self._first_of_group)
            ]
            if not any(alike):
                if fixed_width is not None:
                    self.fixed_widths[len(alike)] = fixed_width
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

    def for_shard(self, layout: PaddedLayout, source: Any, shard: int) -> Stage:
        return _TableWriter(self._fillers)

    @cached_property
    def lengths(self) -> list[Array]:
        ends, groups = self.by_shard.book.partition_ranges, self._first_of_group
        lengths = np.array([lists.lengths for lists in groups], np.int64).reshape(len(groups), ends[-1])
        return np.split(narrowed(lengths), ends[:-1], axis=1)

    def describe(self, shard: int, row: int) -> str:
        return f"row {self.by_shard.book.ids_on(shard)[row]}"

    def check_cut(self, max_length: int, name_longest: Callable[[], str]) -> None:
        """Refuses to cut what looks like a vector beside the sequences: pandas writes those as ordinary lists."""
        lists = {
            name: data
            for name, data in self._columns.items()
            if isinstance(data, Ragged) and self.groups[name] not in self.fixed_widths
        }
        even = [name for name, data in lists.items() if data.lengths.min() == data.lengths.max()]
        for name in even if len(even) < len(lists) else ():
            if (size := lists[name].lengths[0]) > max_length and lists[name].values.dtype.kind == "f":
                raise ValueError(
                    f"max_length={max_length} would cut field {name!r}, which has {size} floats in every row, as a "
                    f"vector does. To keep it whole, cast it to pyarrow.list_(its float type, {size}); to cut it, use "
                    "pyarrow.compute.list_slice"
                )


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
class _TableWriter(Stage):
    fillers: Mapping[str, Any]

    def fill(self, work: PaddedWork) -> None:
        for name, data in work.partition.columns.items():
            if isinstance(data, Ragged):
                work.put_lists(name, data, self.fillers[name])
                work.put_mask(f"{name}_mask")
            else:
                work.put(name, data, self.fillers[name])


def _decoded(name: str, column: Any) -> Array | Ragged:
    decode = Ragged.from_arrow if hasattr(column.type, "value_field") else without_nulls
    return decode(f"field {name!r}", column)


def _stored(value: float, dtype: str) -> Any:
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype).item()
