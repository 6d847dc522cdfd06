"""Writing one shard's samples, padded, into a run of steps whose widths differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from raykg.batches.padded.ragged import Ragged
from raykg.batches.padded.schedule import NO_SAMPLE
from raykg.kernels.kernel import Array, kernel


class Frame(NamedTuple):
    """Where a group's fields go. Sample i of batch b fills `widths[b]` cells from `starts[b] + i * widths[b]`."""

    starts: Array
    """int64 [batch]"""
    widths: Array
    """int64 [batch]"""
    lengths: Array
    """int64 [batch, sample]: after cutting, and 0 for NO_SAMPLE."""


class Sheet(NamedTuple):
    """What a source is asked to write."""

    rows: Array
    """int32 [batch, sample]: numbers within the shard, or NO_SAMPLE."""
    frames: list[Frame]
    """By group."""
    arrays: Mapping[str, Array]
    """The fields that are wanted: [batch, sample] for a scalar, and else flat cells, which other shards share."""
    key: int
    """For the epoch's random draws."""

    def put(self, name: str, values: Array, filler: Any = 0) -> None:
        """Writes a scalar field from `values`, which has one for each of the shard's samples."""
        if name in self.arrays:
            real = self.rows != NO_SAMPLE
            self.arrays[name][...] = filler
            self.arrays[name][real] = values[self.rows[real]]

    def pad(self, name: str, group: int, lists: Ragged, filler: Any = 0, rows: Array | None = None) -> None:
        """Writes a field from `lists`, which has one for each of the shard's samples, unless `rows` says which."""
        if name in self.arrays:
            # As raw bits, so that one kernel for each item size serves every type.
            cells, bits = self.arrays[name], f"u{lists.values.itemsize}"
            padding = np.full(1, filler, cells.dtype).view(bits)[0]
            rows = self.rows if rows is None else rows
            _pad(cells.view(bits), *self.frames[group], rows, lists.values.view(bits), lists.offsets, padding)


@kernel
def _pad(
    cells: Array, starts: Array, widths: Array, lengths: Array, rows: Array, values: Array, offsets: Array, padding: Any
) -> None:
    for batch in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            at, first = starts[batch] + i * widths[batch], offsets[rows[batch, i]]
            for k in range(lengths[batch, i]):
                cells[np.uint64(at + k)] = values[np.uint64(first + k)]
            for k in range(lengths[batch, i], widths[batch]):
                cells[np.uint64(at + k)] = padding


@kernel
def write_mask(cells: Array, starts: Array, widths: Array, lengths: Array) -> None:
    """Makes the cells true that hold a value."""
    for batch in range(lengths.shape[0]):
        for i in range(lengths.shape[1]):
            at, length = starts[batch] + i * widths[batch], np.int32(lengths[batch, i])
            for k in range(widths[batch]):
                cells[np.uint64(at + k)] = np.int32(k) < length
