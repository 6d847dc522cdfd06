"""Turns typed columns into labels, for Parquet, Arrow and tables in memory."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raykg.readers.interface import MAX_LABEL_BYTES, Skipped
from raykg.readers.messages import TO_SKIP, Blame, blame_rows, blaming, label_problem, shorten
from raykg.readers.rows import RowPiece
from raykg.readers.selection import MARKS, Selection

_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def as_text(name: str, values: Any, integers: bool = False) -> pa.LargeStringArray | pa.ChunkedArray:
    """`values` as large_string, with nulls kept. Integers, if allowed, become their digits; floats have no one text."""
    expected = f"{name} must hold only str{' or only integers' if integers else ''}"
    try:
        array = values if isinstance(values, (pa.Array, pa.ChunkedArray)) else pa.array(values, from_pandas=True)
    except (TypeError, OverflowError, pa.ArrowException) as error:
        raise TypeError(f"{expected}: {error}") from None
    if array.null_count == len(array):
        return pa.nulls(len(array), pa.large_string())
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if kind not in _TEXT and not (integers and pa.types.is_integer(kind)):
        raise TypeError(f"{expected}, not {kind}")
    return array.cast(pa.large_string())


def as_extra(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    """`values` as an extra column: an Arrow array of their own type, with a dictionary decoded."""
    if isinstance(values, np.ndarray):
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
    try:
        array = values if isinstance(values, (pa.Array, pa.ChunkedArray)) else pa.array(values, from_pandas=True)
    except (TypeError, OverflowError, pa.ArrowException) as error:
        examples = list({type(value): value for value in values if value is not None}.values())
        found = f"it has {shorten(examples)}" if examples[1:] else error
        raise TypeError(f"the column {name!r} must hold values of one type, but {found}") from None
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    return array.cast(pa.large_string() if kind == pa.string_view() else kind)


def as_mark(values: Any) -> pa.Array | pa.ChunkedArray:
    """`values` as text, whatever their type."""
    try:
        return as_extra("mark", values).cast(pa.large_string())
    except (TypeError, pa.ArrowException):
        return pa.array(map(str, values), pa.large_string())


def selected_table(selection: Selection, columns: Sequence[Any]) -> pa.Table:
    """A table of the arrays in `columns`, which has one for each of the selection's `positions`."""
    table = {}
    for (name, at), values in zip(selection.positions.items(), columns):
        if name == "type" and isinstance(getattr(values, "type", None), pa.ListType):
            values = pc.binary_join(values, "|")  # As KGX's TSV writes a node's list of categories.
        if name in selection.labels:
            table[name] = as_text(f"the {name} column", values, integers=True)
        else:
            table[name] = as_mark(values) if name in MARKS else as_extra(selection.names[at], values)
    return pa.table(table)


def has_labels(table: pa.Table) -> pa.ChunkedArray:
    """For each row, whether no label is null, empty or too long. `label_problem` says the same in words."""
    lengths = (pc.binary_length(column) for column in table.columns)
    fits = (pc.and_(pc.greater(length, 0), pc.less_equal(length, MAX_LABEL_BYTES)) for length in lengths)
    return functools.reduce(pc.and_, fits).fill_null(False)


def first_bad_row(table: pa.Table) -> tuple[int, str] | None:
    """The first row that `has_labels` rejects, counted from 0, and why."""
    row: int = pc.index(has_labels(table), False).as_py()
    if row < 0:
        return None
    labels = [column[row].as_py() for column in table.columns]
    return row, next(filter(None, map(label_problem, table.column_names, labels)))


@dataclass(frozen=True, eq=False)
class TablePiece(RowPiece):
    """A piece whose errors name a row, counted from 1. It starts after `first_row` others."""

    first_row: int

    @abstractmethod
    def _columns(self) -> Iterator[Sequence[Any]]:
        """Runs of rows, each as an array for each of the selection's `positions`."""

    def _traced_rows(self) -> Iterator[tuple[pa.Table, Blame]]:
        n_before = self.first_row
        for columns in self._columns():
            with blaming(self.name):
                table = selected_table(self.selection, columns)
                table.validate(full=True)  # Readers take a file's word for it that its text is UTF-8.
            yield table, blame_rows(self.name, n_before)
            n_before += len(table)

    def _rows(self, skipped: Skipped) -> Iterator[pa.Table]:
        for table, blame in self._traced_rows():
            labels = table.select(list(self.selection.labels))
            if bad := first_bad_row(labels):
                if not self.options.skip_bad_rows:
                    raise blame(f"{bad[1]}. {TO_SKIP}", bad[0])
                table = table.filter(has_labels(labels))
                skipped.rows[self.name] += len(labels) - len(table)
            yield table
