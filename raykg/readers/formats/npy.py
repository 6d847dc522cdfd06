"""NumPy's .npy files of ids. Rows are read a range at a time, from any filesystem, so no file is ever loaded whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from raykg.readers.columns import numbered, pick
from raykg.readers.files import Entry
from raykg.readers.ids import Limits, id_table, limits
from raykg.readers.interface import BATCH_ROWS, EmptyPiece, Ids, Piece, Skipped, row_runs
from raykg.readers.messages import blame_rows, blaming
from raykg.readers.options import Options
from raykg.readers.tables import with_extra


def open_npy(file: Entry, options: Options) -> list[Piece]:
    array = NpyFile.open(file)
    with blaming(file.path):
        positions = pick(numbered(array.n_column), options)
    return row_ranges([array], positions, limits(Ids()), options.extra_columns)


@dataclass(frozen=True)
class NpyFile:
    """An integer array of shape [row, column] whose data start at `offset`. A vector is one column."""

    file: Entry
    offset: int
    dtype: np.dtype[Any]
    n_row: int
    n_column: int
    is_fortran: bool

    @classmethod
    def open(cls, file: Entry, n_column: int | None = None) -> NpyFile:
        with file.open_seekable() as source, blaming(file.path):
            is_first_version = npy_format.read_magic(source) == (1, 0)
            read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
            shape, is_fortran, dtype = read_header(source)
            offset = source.tell()
        if dtype.kind not in "iu" or len(shape) not in (1, 2):
            raise file.error(f"expected rows of integer ids, found {dtype} {list(shape)}")
        array = cls(file, offset, dtype, shape[0], shape[1] if len(shape) == 2 else 1, is_fortran)
        if file.size != offset + array.n_row * array.row_bytes:
            raise file.error(f"expected {offset + array.n_row * array.row_bytes} bytes, found {file.size}")
        if n_column not in (None, array.n_column):
            raise file.error(f"expected {n_column} columns, found {array.n_column}")
        return array

    @property
    def row_bytes(self) -> int:
        return self.n_column * self.dtype.itemsize

    def columns(self, rows: range) -> list[NDArray[Any]]:
        with self.file.open_seekable() as source:

            def read(start: int, count: int) -> NDArray[Any]:
                size = self.dtype.itemsize
                return np.frombuffer(source.read_at(count * size, self.offset + start * size), self.dtype, count)

            if self.is_fortran:
                return [read(column * self.n_row + rows.start, len(rows)) for column in range(self.n_column)]
            return list(read(rows.start * self.n_column, len(rows) * self.n_column).reshape(len(rows), -1).T)


def row_ranges(
    arrays: Sequence[NpyFile], positions: Sequence[int], ends: Limits, extra: tuple[str, ...] = ()
) -> list[Piece]:
    """Pieces of `arrays` side by side. The columns at `positions` are the head, the relation, the tail and `extra`."""
    name, row_bytes = " and ".join(array.file.path for array in arrays), sum(array.row_bytes for array in arrays)
    runs = row_runs(arrays[0].n_row, arrays[0].n_row * row_bytes)
    return [
        RowRange(name, len(run) * row_bytes, arrays, positions, ends, run, extra) if run else EmptyPiece(name)
        for run in runs
    ]


@dataclass(frozen=True)
class RowRange(Piece):
    has_ids = True

    arrays: Sequence[NpyFile]
    positions: Sequence[int]
    limits: Limits
    rows: range
    extra_columns: tuple[str, ...]

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for rows in (self.rows[start : start + BATCH_ROWS] for start in range(0, len(self.rows), BATCH_ROWS)):
            columns = [column for array in self.arrays for column in array.columns(rows)]
            columns = [columns[at] for at in self.positions]
            table = id_table(columns, self.limits, blame_rows(self.name, rows.start))
            yield with_extra(table, self.extra_columns, columns[3:])
