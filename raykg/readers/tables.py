"""What all pieces of tables share: typed columns as labels, constant columns, id spaces and the marks on rows."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raykg.readers.interface import (
    MAX_LABEL_BYTES,
    ROLES,
    TO_SKIP,
    TYPE_ROLES,
    Piece,
    RowError,
    Skipped,
    blame_rows,
    blaming,
    content_error,
    label_problem,
    shorten,
)
from raykg.readers.options import FileOptions
from raykg.readers.selection import EDGE_LABEL, MARKS, NEGATED, TRUTH, Selection, id_space

SAMPLE_ROWS, SEARCH_ROWS = 20_000, 4_000_000
YES, NO = ("1", "+1", "1.0", "true", "t", "yes", "y"), ("-1", "-1.0", "0", "0.0", "false", "f", "no", "n")


@dataclass(frozen=True, eq=False)
class RowPiece(Piece):
    """A piece of a table, from which it reads the columns in `selection`."""

    options: FileOptions
    selection: Selection

    @abstractmethod
    def _rows(self, skipped: Skipped) -> Iterator[pa.Table]:
        """The good rows, with the columns in `selection.positions`."""

    @abstractmethod
    def _traced_rows(self) -> Iterator[tuple[pa.Table, RowError]]:
        """The same, perhaps slowly and with bad rows too, and with a way to name each row in an error."""

    def marked(self, skipped: Skipped) -> Iterator[pa.Table]:
        """The rows that are not marked false, with every column of the selection. Marks are in lower case."""
        for table in map(self._completed, self._rows(skipped)):
            n_row = len(table)
            if TRUTH in self.selection:
                if len(unclear := table[TRUTH].filter(pc.invert(is_among(table[TRUTH], YES + NO)))):
                    value = unclear[0].as_py()
                    raise self.error_about(TRUTH, value, f"truth_column must hold 1, -1 or 0, not {shorten(value)}")
                table = table.filter(is_among(table[TRUTH], NO if self.options.reads_false else YES))
            if NEGATED in self.selection and not self.options.reads_false:
                is_negated = is_among(table[NEGATED], YES)
                table = table.filter(pc.invert(is_negated)) if pc.any(is_negated).as_py() else table
            if len(table) < n_row:
                skipped.false_triples[self.name] += n_row - len(table)
            yield table

    def has_rows(self) -> bool:
        """Whether there is a good row, be it true or false."""
        return any(map(len, self._rows(Skipped())))

    def unmarked(self, table: pa.Table) -> pa.Table:
        """The columns of a batch."""
        return table.select(self.options.all_roles + self.options.extra_columns)

    def error_about(self, column: str, value: str | None, problem: str) -> ValueError:
        """The error for the first row that has `value` in `column`. It reads the piece again to find that row."""
        for table, blame in self._traced_rows():
            values = self._completed(table)[column]
            row = pc.index(values.is_null(nan_is_null=True), True) if value is None else pc.index(values, value)
            if row.as_py() >= 0:
                return blame(problem, row.as_py())
        return content_error(self.name, problem)

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        return map(self.unmarked, self.marked(skipped))

    def _completed(self, table: pa.Table) -> pa.Table:
        columns = dict(zip(table.column_names, table.columns))
        for name, value in self.selection.fixed.items():
            kind = pa.int32() if isinstance(value, int) else pa.large_string()
            columns[name] = pa.repeat(pa.scalar(value, kind), len(table))
        for name, at in self.selection.labels.items():
            if space := id_space(self.selection.names[at]):
                columns[name] = pc.utf8_replace_slice(columns[name], 0, 0, f"{space}:")
        for mark in columns.keys() & MARKS:
            columns[mark] = pc.ascii_lower(pc.ascii_trim_whitespace(columns[mark])).fill_null("")
        return pa.table(columns)


def is_among(column: pa.ChunkedArray, values: Sequence[str]) -> pa.ChunkedArray:
    """For each row of a column of text, whether it is one of `values`."""
    return pc.is_in(column, pa.array(values, pa.large_string()))


def as_false(piece: RowPiece) -> RowPiece:
    """The piece's rows that a truth column rejects; or if it has none, all its rows, even those that are negated."""
    return replace(piece, options=replace(piece.options, reads_false=True))


def row_pieces(pieces: Sequence[Piece]) -> list[RowPiece]:
    """Those of the pieces that are parts of tables."""
    return [piece for piece in pieces if isinstance(piece, RowPiece)]


def check_agreement(name: str, pieces: Sequence[Piece], options: FileOptions) -> None:
    """Refuses edge lists among triples, and a `truth_column` that none of the pieces of the input `name` has."""
    examples = {piece.selection.fixed.get("relation") in (EDGE_LABEL, 0): piece.name for piece in row_pieces(pieces)}
    if len(examples) > 1:
        raise content_error(examples[True], f"found just two columns, but {examples[False]!r} has triples")
    if options.truth_column is not None and not any(TRUTH in piece.selection for piece in row_pieces(pieces)):
        raise content_error(name, f"no file has truth_column={options.truth_column!r}")


def top_tables(pieces: Sequence[RowPiece], n_row: int = SEARCH_ROWS) -> Iterator[pa.Table]:
    """The good rows of `pieces` with their marks, until there have been `n_row`."""
    for piece in pieces:
        for table in replace(piece, options=replace(piece.options, skip_bad_rows=True)).marked(Skipped()):
            yield table
            n_row -= len(table)
            if n_row <= 0:
                return


def sample_of(piece: RowPiece, n_row: int = SAMPLE_ROWS) -> pa.Table | None:
    """Up to `n_row` good triples from the top of a piece. None if it has no good row."""
    tables = [table.select(ROLES) for table in top_tables([piece], n_row)]
    return pa.concat_tables(tables)[:n_row] if any(map(len, tables)) else None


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
    array = _decoded(array)
    if integers and array.null_count and array.type == pa.float64():
        with contextlib.suppress(pa.ArrowInvalid):  # One missing value turns pandas' integers into floats.
            array = array.cast(pa.int64()).cast(pa.float64()).cast(pa.int64())  # Each cast refuses to round.
    if array.type not in _TEXT and not (integers and pa.types.is_integer(array.type)):
        raise TypeError(f"{expected}, not {array.type}")
    return array.cast(pa.large_string())


def as_extra(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    """`values` as an extra column: an Arrow array of their own type, with a dictionary decoded."""
    if isinstance(values, np.ndarray):
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return _decoded(values)
    try:
        array = pa.array(values, from_pandas=True)
    except (TypeError, OverflowError, pa.ArrowException) as error:
        examples = list({type(value): value for value in values if value is not None}.values())
        if examples[1:] and all(
            type(each) in (str, int, float) or isinstance(each, datetime.date) for each in examples
        ):
            return _written(values)
        found = f"it has {shorten(examples)}" if examples[1:] else error
        raise TypeError(f"the column {name!r} must hold values of one type, but {found}") from None
    return _written(values) if _cuts_times(array.type, values) else _decoded(array)


def _written(values: Any) -> pa.Array:
    """As in a text file, so that "n/a" among numbers or dates is a missing one. pandas marks those with NaN or NaT."""
    return pa.array([None if value is None or value != value else str(value) for value in values], pa.large_string())


def _cuts_times(kind: pa.DataType, values: Any) -> bool:
    """Whether Arrow has cut Python's objects: to days if it met a date first, and otherwise to microseconds."""
    if not pa.types.is_temporal(kind) or getattr(values, "dtype", object) != object:  # noqa: E721
        return False
    if pa.types.is_date(kind):
        return any(getattr(value, "hour", -1) >= 0 for value in values)
    return any(getattr(value, "nanosecond", 0) > 0 for value in values)


def _decoded(array: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The same values, without a dictionary or Polars' string views, which few of Arrow's kernels take."""
    if not pa.types.is_dictionary(array.type):
        return array.cast(pa.large_string()) if array.type == pa.string_view() else array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array(map(_decoded, array.chunks or [pa.array([], array.type)]))
    return _decoded(array.dictionary).take(array.indices)


def _joined_lists(values: Any) -> Any:
    """Lists of types, of any of Arrow's kinds, as KGX's TSV writes them: joined by `|`. Other values as they are."""
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        if not any(isinstance(value, (list, tuple, np.ndarray)) for value in itertools.islice(values, 100)):
            return values
        values = pa.array(values, from_pandas=True)
    if not isinstance(values.type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        return values
    names = pa.chunked_array(as_text("the type column", pc.list_flatten(values), integers=True)).combine_chunks()
    ends = np.cumsum(np.append(0, pc.list_value_length(values).fill_null(0)), dtype=np.int64)
    return pc.binary_join(pa.LargeListArray.from_arrays(ends, names), pa.scalar("|", pa.large_string()))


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
        if name in ("type", *TYPE_ROLES):
            values = _joined_lists(values)
        if name in selection.labels:
            table[name] = as_text(f"the {name} column", values, integers=True)
        else:
            table[name] = as_mark(values) if name in MARKS else as_extra(selection.names[at], values)
    return pa.table(table)


def has_labels(table: pa.Table) -> NDArray[np.bool_]:
    """For each row, whether no label is null, empty or too long. `label_problem` says the same in words."""
    is_good = np.ones(len(table), bool)
    for lengths in (pc.binary_length(column).to_numpy() for column in table.columns):  # A null's is NaN.
        is_good &= (lengths > 0) & (lengths <= MAX_LABEL_BYTES)
    return is_good


def first_bad_row(table: pa.Table) -> tuple[int, str] | None:
    """The first row that `has_labels` rejects, counted from 0, and why."""
    if (is_good := has_labels(table)).all():
        return None
    row = int(is_good.argmin())
    labels = [column[row].as_py() for column in table.columns]
    return row, next(filter(None, map(label_problem, table.column_names, labels)))


def _is_ascii(values: pa.Array) -> bool:
    """Looking at all the bytes at once is many times as fast as validating each text."""
    if values.type != pa.large_string() or not len(values):
        return False
    values.validate()
    offsets = np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, values.offset * 8)
    return bool(np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]].max(initial=0) < 128)


@dataclass(frozen=True, eq=False)
class TablePiece(RowPiece):
    """A piece whose errors name a row, counted from 1. It starts after `first_row` others."""

    first_row: int

    @abstractmethod
    def _columns(self) -> Iterator[Sequence[Any]]:
        """Runs of rows, each as an array for each of the selection's `positions`."""

    def _traced_rows(self) -> Iterator[tuple[pa.Table, RowError]]:
        n_before = self.first_row
        for columns in self._columns():
            with blaming(self.name):
                table = selected_table(self.selection, columns)
                for column in table.columns:  # Readers take a file's word for it that its text is UTF-8.
                    for chunk in column.chunks:
                        (chunk.view(pa.large_binary()) if _is_ascii(chunk) else chunk).validate(full=True)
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
