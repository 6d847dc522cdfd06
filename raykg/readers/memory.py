"""Tables and arrays in memory. pandas, Polars and Ray Data are optional, so they are recognised without an import."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.readers.column_names import numbered
from raykg.readers.ids import IdRows, limits, select_ids
from raykg.readers.interface import Ids, Piece, row_runs
from raykg.readers.libraries import is_a
from raykg.readers.marks import with_unread_marks
from raykg.readers.messages import blame_rows, blaming
from raykg.readers.options import Options
from raykg.readers.selection import roles_by_name, select
from raykg.readers.tables import TablePiece, selected_table


def open_data(name: str, data: Any, options: Options, ids: Ids | None = None) -> list[Piece]:
    """The pieces of one table or array, which messages call `name`. `ids` has the counts for an integer array."""
    if is_a(data, "ray.data", "Dataset"):
        return _ray_blocks(name, data, options)
    if is_a(data, "pandas", "DataFrame"):
        return _data_frame(name, data, options)
    if is_a(data, "polars", "DataFrame"):
        data = data.to_arrow()
    if isinstance(data, (pa.Table, pa.RecordBatch, pa.RecordBatchReader)):
        table = pa.table(data)
        return table_pieces(name, table.columns, table.column_names, options)
    if isinstance(data, (list, tuple)):
        return _rows(name, data, options)
    if not (isinstance(data, np.ndarray) or is_a(data, "torch", "Tensor")):
        raise TypeError(
            f"{name} must be a path, a dict, a list of tuples, a NumPy array, a table of Arrow, pandas, Polars or Ray "
            f"Data, or a graph of PyKEEN or PyG, not {type(data).__name__}"
        )
    array = np.asarray(data)
    if array.ndim != 2:
        raise ValueError(f"{name} must have a row for each triple, but its shape is {list(array.shape)}")
    if array.dtype.kind not in "iu" or options.integers == "labels":
        return table_pieces(name, list(array.T), numbered(array.shape[1]), options)
    selection, ends = select_ids(name, array.shape[1], options), limits(ids or Ids())
    selection = with_unread_marks(selection, array.T.__getitem__)
    parts = {run: array[run.start : run.stop] for run in row_runs(len(array), array.nbytes) if run}
    return [
        IdRows(name, part.nbytes, options, selection, ends, run, partial(_columns_of, part, run.start))
        for run, part in parts.items()
    ]


@dataclass(frozen=True, eq=False)
class MemoryTable(TablePiece):
    """Some rows of a table in memory, with just the selected columns."""

    table: pa.Table

    def _columns(self) -> Iterator[Sequence[pa.ChunkedArray]]:
        yield self.table.columns


@dataclass(frozen=True, eq=False)
class RayBlock(TablePiece):
    """A block in Ray's object store. Only Ray can pickle it."""

    block: Any

    def _columns(self) -> Iterator[Sequence[pa.ChunkedArray]]:
        import ray

        table = ray.get(self.block)
        if len(table):  # An empty block may have no columns at all, and one that lacks a column has nulls there.
            names = (self.selection.names[at] for at in self.selection.positions.values())
            yield [table[name] if name in table.column_names else pa.nulls(len(table)) for name in names]


def _columns_of(part: NDArray[Any], first_row: int, rows: range) -> list[NDArray[Any]]:
    return list(part[rows.start - first_row : rows.stop - first_row].T)


def _data_frame(name: str, frame: Any, options: Options) -> list[Piece]:
    """An index that marks rows, as after `set_index("split")`, counts as a column."""
    marks = [level for level in frame.index.names if level in ("split", "negated") and level not in frame.columns]
    columns = [*(column for _, column in frame.items()), *map(frame.index.get_level_values, marks)]
    return table_pieces(name, columns, [*map(str, frame.columns), *marks], options)


def _rows(name: str, rows: Sequence[Any], options: Options) -> list[Piece]:
    """Tuples or dicts. As in an array, tuples of nothing but integers are ids."""
    if not rows:
        return []
    names, columns = columns_of_rows(name, rows, options)
    are_integers = (type(field) is int or isinstance(field, np.integer) for column in columns for field in column)
    if names == numbered(len(names)) and all(are_integers):
        return open_data(name, np.array(columns).T, options)
    return table_pieces(name, columns, names, options)


def columns_of_rows(name: str, rows: Sequence[Any], options: Options) -> tuple[list[str], list[list[Any]]]:
    """The names and the values of the columns of some dicts, or of tuples, the first of which may be a header."""
    if all(isinstance(row, Mapping) for row in rows):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        return list(map(str, keys)), [[row.get(key) for row in rows] for key in keys]
    for number, row in enumerate(rows):
        if not isinstance(row, (tuple, list, np.ndarray)):
            raise TypeError(
                f"{name} must be a list of tuples, not of {type(row).__name__}. For many files, pass a glob"
            )
        if len(row) != len(rows[0]):
            raise blame_rows(name)(f"expected {len(rows[0])} fields, found {len(row)}", number)
    names, fields = numbered(len(rows[0])), list(getattr(rows[0], "_fields", ()))
    if all(isinstance(field, str) for field in rows[0]) and roles_by_name(list(rows[0]), options):
        names, rows = list(rows[0]), rows[1:]
    elif fields and roles_by_name(fields, options) and any(isinstance(field, str) for field in rows[0]):
        names = fields  # Named tuples
    return names, [[row[at] for row in rows] for at in range(len(names))]


def table_pieces(
    name: str,
    columns: Sequence[Any],
    names: Sequence[str],
    options: Options,
    partition: Mapping[str, str | None] | None = None,
) -> list[Piece]:
    """The pieces of a table of labels, given its columns as arrays or lists."""
    with blaming(name):
        selection = with_unread_marks(select(names, options, partition), columns.__getitem__)
        table = selected_table(selection, [columns[at] for at in selection.positions.values()])
    runs = row_runs(len(table), table.nbytes)
    # A slice would pickle with all the bytes of its table.
    parts = [table] if len(runs) == 1 else [table.take(np.arange(run.start, run.stop)) for run in runs]
    return [
        MemoryTable(name, part.nbytes, options, selection, run.start, part) for run, part in zip(runs, parts) if run
    ]


def _ray_blocks(name: str, dataset: Any, options: Options) -> list[Piece]:
    import ray

    # By default, Ray Data hands out blocks in the order in which they happen to be finished.
    execution = dataset.context.execution_options
    before, execution.preserve_order = execution.preserve_order, True
    try:
        materialized = dataset.materialize()
        blocks = materialized.to_arrow_refs()
    finally:
        execution.preserve_order = before
    if not materialized.count():
        return []
    with blaming(name):
        selection = select(materialized.columns(), options)
    top = next(filter(len, map(ray.get, blocks)))
    columns = dict(zip(top.column_names, top.columns))
    selection = with_unread_marks(selection, lambda at: columns.get(selection.names[at], ()))
    size = (materialized.size_bytes() or 0) // len(blocks)
    return [RayBlock(f"{name}, block {n}", size, options, selection, 0, block) for n, block in enumerate(blocks, 1)]
