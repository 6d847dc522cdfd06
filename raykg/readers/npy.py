"""NumPy's .npy files of ids. Rows are read a range at a time, from any filesystem, so no file is ever loaded whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from raykg.readers import interface
from raykg.readers.columns import pick
from raykg.readers.files import Entry
from raykg.readers.ids import Limits, id_table, limits
from raykg.readers.interface import BATCH_ROWS, Ids, Nothing, Piece, Skipped
from raykg.readers.messages import blame_rows, blaming
from raykg.readers.options import Options


def open_npy(file: Entry, options: Options) -> list[Piece]:
    array = NpyFile.open(file)
    with blaming(file.path):
        positions = pick([str(position) for position in range(array.n_column)], options)
    return row_ranges([array], positions, limits(Ids()))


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
    def open(cls, file: Entry) -> NpyFile:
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


def row_ranges(arrays: Sequence[NpyFile], positions: Sequence[int], ends: Limits) -> list[Piece]:
    """Pieces of `arrays` side by side, whose columns at `positions` are the head, the relation and the tail."""
    name, row_bytes = " and ".join(array.file.path for array in arrays), sum(array.row_bytes for array in arrays)
    runs = _runs(range(arrays[0].n_row), max(interface.PIECE_BYTES // row_bytes, 1))
    pieces: list[Piece] = [RowRange(name, len(rows) * row_bytes, arrays, positions, ends, rows) for rows in runs]
    return pieces or [Nothing(name)]


@dataclass(frozen=True)
class RowRange(Piece):
    has_ids = True

    arrays: Sequence[NpyFile]
    positions: Sequence[int]
    limits: Limits
    rows: range

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        for rows in _runs(self.rows, BATCH_ROWS):
            columns = [column for array in self.arrays for column in array.columns(rows)]
            yield id_table([columns[at] for at in self.positions], self.limits, blame_rows(self.name, rows.start))


def _runs(rows: range, length: int) -> list[range]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]
