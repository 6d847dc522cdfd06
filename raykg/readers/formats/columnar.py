"""Parquet, and Arrow's IPC formats: the file, also known as Feather, and the stream."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raykg.readers import interface
from raykg.readers.files import Entry
from raykg.readers.interface import BATCH_ROWS, EmptyPiece, Piece, blaming
from raykg.readers.marks import N_TOP_VALUES, may_mark_rows, with_unread_marks
from raykg.readers.options import FileOptions
from raykg.readers.selection import select
from raykg.readers.tables import TablePiece

# A column of repeated labels takes next to no space in the file, so bytes alone would let a piece grow far too long.
_MIN_BYTES_A_ROW = 16
_READ_BYTES = 1 << 20


def open_parquet(file: Entry, options: FileOptions) -> list[Piece]:
    """The pieces of a file, each of about `PIECE_BYTES` once it is decompressed."""
    if not file.size:
        return [EmptyPiece(file.path)]
    with file.reading_as("Parquet"), file.open_seekable() as source:
        parquet = pq.ParquetFile(source)
        names, metadata = parquet.schema_arrow.names, parquet.metadata
    if not metadata.num_rows:
        return [EmptyPiece(file.path)]
    with blaming(file.path):
        selection = select(names, options, file.partition)
    fields = enumerate(parquet.schema_arrow)
    if unread := [
        field.name for at, field in fields if at not in selection.positions.values() and may_mark_rows(field.type)
    ]:
        top = _top_rows(file, metadata, unread)
        selection = with_unread_marks(selection, lambda at: top.get(names[at], ()))

    pieces: list[Piece] = []
    first_group = first_row = n_row = n_bytes = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        n_row += group.num_rows
        n_bytes += max(group.total_byte_size, group.num_rows * _MIN_BYTES_A_ROW)
        if n_bytes >= interface.PIECE_BYTES or number + 1 == metadata.num_row_groups:
            size, groups = file.size * n_row // metadata.num_rows, range(first_group, number + 1)
            pieces.append(RowGroups(file.path, size, options, selection, first_row, file, groups))
            first_group, first_row, n_row, n_bytes = number + 1, first_row + n_row, 0, 0
    return pieces


def _top_rows(file: Entry, metadata: pq.FileMetaData, names: list[str]) -> dict[str, pa.Array]:
    with file.reading_as("Parquet"), file.open_seekable() as source:
        parquet = pq.ParquetFile(source, metadata=metadata, buffer_size=_READ_BYTES, pre_buffer=False)
        batch = next(parquet.iter_batches(N_TOP_VALUES, columns=names))
        batch.validate(full=True)
    return dict(zip(batch.schema.names, batch.columns))


@dataclass(frozen=True)
class RowGroups(TablePiece):
    """Some consecutive row groups of a file."""

    file: Entry
    groups: range

    def _columns(self) -> Iterator[Sequence[pa.Array]]:
        names = [self.selection.names[at] for at in self.selection.positions.values()]
        with self.file.reading_as("Parquet"), self.file.open_seekable() as source:
            # Spark's INT96 times have nanoseconds, but in that unit years outside 1677 to 2262 wrap round.
            coarse, fine = (
                pq.ParquetFile(source, buffer_size=_READ_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=unit)
                for unit in ("us", "ns")
            )
            wanted, groups = list(dict.fromkeys(names)), list(self.groups)
            times = [column.path for column in coarse.schema if column.physical_type == "INT96"]
            has_times = not set(times).isdisjoint(wanted)
            again: Any = fine.iter_batches(BATCH_ROWS, groups, wanted) if has_times else itertools.repeat(None)
            for batch, finer in zip(coarse.iter_batches(BATCH_ROWS, groups, wanted), again):
                yield [self._exact(name, batch[name], finer[name]) if name in times else batch[name] for name in names]

    def _exact(self, name: str, micros: pa.Array, nanos: pa.Array) -> pa.Array:
        """The times in microseconds, unless some are finer than that."""
        if pc.multiply(micros.cast(pa.int64()), 1000).equals(nanos.cast(pa.int64())):  # Both wrap alike.
            return micros
        if not pc.all(pc.less(pc.abs(micros.cast(pa.int64())), 2**63 // 1000)).as_py():
            raise self.file.error(f"the column {name!r} has both nanoseconds and years outside 1677 to 2262. Round it")
        return nanos


_FILE_MAGIC = b"ARROW1"


def open_arrow(file: Entry, options: FileOptions) -> list[Piece]:
    """The whole file as one piece."""
    with file.reading_as("Arrow"), file.open_seekable() as source:
        names = _reader(source).schema.names
    with blaming(file.path):
        selection = select(names, options, file.partition)
    if len(selection.labels) < len(names) and (top := next(filter(len, arrow_batches(file)), None)):
        selection = with_unread_marks(selection, lambda at: _validated(file, top[:N_TOP_VALUES], [at])[0])
    return [ArrowFile(file.path, file.size, options, selection, 0, file)]


@dataclass(frozen=True)
class ArrowFile(TablePiece):
    """An IPC file or stream, read one record batch at a time."""

    file: Entry

    def _columns(self) -> Iterator[Sequence[pa.Array]]:
        positions = list(self.selection.positions.values())
        return (_validated(self.file, batch, positions) for batch in arrow_batches(self.file))


def arrow_batches(file: Entry) -> Iterator[pa.RecordBatch]:
    """The record batches of an IPC file or stream, not yet validated."""
    with file.reading_as("Arrow"), file.open_seekable() as source:
        reader = _reader(source)
        is_file = isinstance(reader, pa.RecordBatchFileReader)
        yield from map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader


def _validated(file: Entry, batch: pa.RecordBatch, positions: list[int]) -> Sequence[pa.Array]:
    """Some columns of a batch. A damaged offset would crash the first kernel that followed it."""
    wanted = batch.select(positions)
    with file.reading_as("Arrow"):
        wanted.validate(full=True)
    return list(wanted.columns)


def _reader(source: pa.NativeFile) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
    is_file = source.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
