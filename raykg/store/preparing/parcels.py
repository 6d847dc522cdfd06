"""The scratch files through which the phases of `prepare` pass their data."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.folders import Folder
from raykg.ids.arrays import Columns, from_batch, to_batch


@dataclass(frozen=True, eq=False)
class Parcel:
    """A file of record batches, its *parts*. Any run of them is one read, also on object storage."""

    folder: Folder
    name: str
    schema: pa.Schema
    offsets: NDArray[np.int64]
    """[part + 1], in bytes."""
    lengths: NDArray[np.int64]
    """[part], in rows."""

    @classmethod
    def write(cls, folder: Folder, parts: Iterable[pa.RecordBatch]) -> Parcel:
        """There must be at least one part. The name is new, so a task that is repeated overwrites nothing."""
        name, offsets, lengths = secrets.token_hex(8), [0], []
        with folder.writing(name) as file:
            for part in parts:
                offsets.append(offsets[-1] + file.write(part.serialize()))
                lengths.append(len(part))
        return cls(folder, name, part.schema, np.array(offsets), np.array(lengths))

    @classmethod
    def of(cls, folder: Folder, columns: Mapping[str, Any]) -> Parcel:
        """Writes arrays as a parcel with a single part."""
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
