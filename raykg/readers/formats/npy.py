"""NumPy's .npy files of ids. Rows are read a range at a time, from any filesystem, so no file is ever loaded whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from raykg.readers.files import Entry
from raykg.readers.ids import IdRows, limits, select_ids
from raykg.readers.interface import EmptyPiece, Ids, Piece, blaming, row_runs
from raykg.readers.marks import N_TOP_VALUES, with_unread_marks
from raykg.readers.options import FileOptions


def open_npy(file: Entry, options: FileOptions) -> list[Piece]:
    """The pieces of a file of integers, [triple, column]."""
    return row_ranges([NpyFile.open(file)], options, Ids())


def read_header(source: Any) -> Any:
    """The shape of a file's array, whether it is in Fortran's order, and its dtype. `source` is left at the data."""
    is_first_version = npy_format.read_magic(source) == (1, 0)
    return (npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0)(source)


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
        """Reads the header, and checks it against the file's size and against `n_column`, if that is given."""
        with file.open_seekable() as source, blaming(file.path):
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
        """The size of one row."""
        return self.n_column * self.dtype.itemsize

    def columns(self, rows: range) -> list[NDArray[Any]]:
        """Reads some consecutive rows, as an array for each column."""
        with self.file.open_seekable() as source:

            def read(start: int, count: int) -> NDArray[Any]:
                size = self.dtype.itemsize
                return np.frombuffer(source.read_at(count * size, self.offset + start * size), self.dtype, count)

            if self.is_fortran:
                return [read(column * self.n_row + rows.start, len(rows)) for column in range(self.n_column)]
            return list(read(rows.start * self.n_column, len(rows) * self.n_column).reshape(len(rows), -1).T)


def row_ranges(arrays: Sequence[NpyFile], options: FileOptions, ids: Ids) -> list[Piece]:
    """Pieces of `arrays` side by side."""
    name, row_bytes = " and ".join(array.file.path for array in arrays), sum(array.row_bytes for array in arrays)
    selection, load = select_ids(name, sum(array.n_column for array in arrays), options), partial(_columns, arrays)
    if top := range(min(arrays[0].n_row, N_TOP_VALUES)):
        selection = with_unread_marks(selection, lambda at: load(top)[at])
    return [
        IdRows(name, len(run) * row_bytes, options, selection, limits(ids), run, load) if run else EmptyPiece(name)
        for run in row_runs(arrays[0].n_row, arrays[0].n_row * row_bytes)
    ]


def _columns(arrays: Sequence[NpyFile], rows: range) -> list[NDArray[Any]]:
    return [column for array in arrays for column in array.columns(rows)]
