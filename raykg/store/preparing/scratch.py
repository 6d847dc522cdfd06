"""The scratch files through which the tasks of `prepare` pass their data."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.ids.arrays import Columns, from_batch, to_batch, to_numpy
from raykg.ids.numbering import ranks


def new_scratch_folder(data: Folder) -> Folder:
    """Makes an empty folder inside `data`. Whoever asks for it removes it."""
    folder = data / f"scratch-{secrets.token_hex(4)}"
    folder.create()
    return folder


@dataclass(frozen=True, eq=False)
class FileChunk:
    """A scratch file of record batches, its *parts*. Any run of them is one read, also on object storage."""

    folder: Folder
    name: str
    schema: pa.Schema
    offsets: NDArray[np.int64]
    """[part + 1], in bytes."""
    lengths: NDArray[np.int64]
    """[part], in rows."""

    @classmethod
    def write(cls, folder: Folder, parts: Iterable[pa.RecordBatch]) -> FileChunk:
        """There must be at least one part. The name is new, so a task that is repeated overwrites nothing."""
        name, offsets, lengths = secrets.token_hex(8), [0], []
        with folder.writing(name) as file:
            for part in parts:
                offsets.append(offsets[-1] + file.write(part.serialize()))
                lengths.append(len(part))
        return cls(folder, name, part.schema, np.array(offsets), np.array(lengths))

    @classmethod
    def of(cls, folder: Folder, columns: Mapping[str, Any]) -> FileChunk:
        """Writes arrays as a file with a single part."""
        return cls.write(folder, [to_batch(columns)])

    def __len__(self) -> int:
        return int(self.lengths.sum())

    @property
    def n_bytes(self) -> int:
        """The size of the file."""
        return int(self.offsets[-1])

    def parts(self, wanted: range) -> list[pa.RecordBatch]:
        """Reads a run of parts."""
        offsets = self.offsets[wanted.start : wanted.stop + 1].tolist()
        content = self.folder.read(self.name, offsets[0], offsets[-1] - offsets[0])
        return [pa.ipc.read_record_batch(content.slice(offset - offsets[0]), self.schema) for offset in offsets[:-1]]

    def part(self, number: int = 0) -> pa.RecordBatch:
        """Reads one part."""
        return self.parts(range(number, number + 1))[0]

    def column(self, name: str) -> pa.Array:
        """Returns one column of the first part."""
        return self.part()[name]

    def columns(self, number: int = 0) -> Columns:
        """Reads one part as NumPy arrays."""
        return from_batch(self.part(number))

    def array(self, name: str) -> NDArray[Any]:
        """Returns one column of the first part as a NumPy array."""
        return to_numpy(self.column(name))

    def remove(self) -> None:
        """Removes the file."""
        self.folder.remove_file(self.name)


class Buckets(NamedTuple):
    """One chunk's rows, dealt to buckets."""

    rows: FileChunk
    """With a part for each bucket."""
    places: FileChunk
    """For each of the chunk's rows, its place among `rows`."""

    @classmethod
    def write(cls, folder: Folder, parts: Iterable[pa.RecordBatch], places: NDArray[np.int32]) -> Buckets:
        """Writes what `cut` returns to scratch files in `folder`."""
        return cls(FileChunk.write(folder, parts), FileChunk.of(folder, {"place": places}))


@dataclass(frozen=True)
class BucketResults:
    """A value for each row that some chunks have dealt to buckets."""

    dealt: Sequence[Buckets]
    results: Sequence[FileChunk]
    """From each task in order of bucket, with a part for each chunk."""

    def __call__(self, chunk: int) -> NDArray[Any]:
        """Loads the values for one chunk, in the order of its rows."""
        values = np.concatenate([result.columns(chunk)["value"] for result in self.results])
        return values.take(self.dealt[chunk].places.array("place"), axis=0)


def cut(rows: pa.RecordBatch, bucket_of: NDArray[Any], n_bucket: int) -> tuple[list[pa.RecordBatch], NDArray[np.int32]]:
    """Returns the rows of each bucket, in their order, and each row's place among them all."""
    order = np.argsort(bucket_of.astype(np.uint16), kind="stable")
    return runs(rows.take(order), np.bincount(bucket_of, minlength=n_bucket)), ranks(order)


def runs(rows: pa.RecordBatch, lengths: NDArray[np.int64]) -> list[pa.RecordBatch]:
    """Cuts rows into consecutive runs of the given lengths."""
    return [rows.slice(end - length, length) for end, length in zip(lengths.cumsum().tolist(), lengths.tolist())]


def gathered(dealt: Sequence[Buckets], buckets: range) -> Iterator[pa.Table]:
    """Yields each of some buckets, with its rows from all the chunks in order."""
    return map(pa.Table.from_batches, zip(*(chunk.rows.parts(buckets) for chunk in dealt)))


def write_results(
    folder: Folder, dealt: Sequence[Buckets], buckets: range, values: Sequence[NDArray[Any]]
) -> FileChunk:
    """Writes one of `BucketResults.results`, given an array for each of the `gathered` buckets."""
    lengths = np.stack([chunk.rows.lengths[buckets.start : buckets.stop] for chunk in dealt], axis=1)
    by_bucket = [np.split(its_values, sizes.cumsum()[:-1]) for its_values, sizes in zip(values, lengths)]
    return FileChunk.write(folder, (to_batch({"value": np.concatenate(parts)}) for parts in zip(*by_bucket)))
