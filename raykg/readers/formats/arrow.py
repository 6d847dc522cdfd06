"""Arrow's IPC formats: the file, also known as Feather, and the stream, which Hugging Face's datasets write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from raykg.readers.files import Entry
from raykg.readers.interface import Piece
from raykg.readers.marks import N_TOP_VALUES, with_unread_marks
from raykg.readers.messages import blaming
from raykg.readers.options import Options
from raykg.readers.selection import select
from raykg.readers.tables import TablePiece

_FILE_MAGIC = b"ARROW1"


def open_arrow(file: Entry, options: Options) -> list[Piece]:
    """The whole file as one piece."""
    with file.reading_as("Arrow"), file.open_seekable() as source:
        names = _reader(source).schema.names
    with blaming(file.path):
        selection = select(names, options, file.partition)
    if len(selection.labels) < len(names) and (top := next(filter(len, _batches(file)), None)):
        selection = with_unread_marks(selection, lambda at: _validated(file, top[:N_TOP_VALUES], [at])[0])
    return [ArrowFile(file.path, file.size, options, selection, 0, file)]


@dataclass(frozen=True)
class ArrowFile(TablePiece):
    """An IPC file or stream, read one record batch at a time."""

    file: Entry

    def _columns(self) -> Iterator[Sequence[pa.Array]]:
        positions = list(self.selection.positions.values())
        return (_validated(self.file, batch, positions) for batch in _batches(self.file))


def _batches(file: Entry) -> Iterator[pa.RecordBatch]:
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
