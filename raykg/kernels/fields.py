"""Cuts the lines of a text that all have one shape into columns, 32 bytes at a time.

It knows no format. A reader says what its usual line looks like, and parses any other line itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
from llvmlite import ir
from numpy.typing import NDArray

from raykg.kernels.distinct import load_word
from raykg.kernels.kernel import Array, inline, intrinsic, kernel

_STEP = 32
_LINE_FEED, _RETURN, _QUOTE = b'\n\r"'


class CutLines(NamedTuple):
    """The fields of the lines that fit a shape, and where the other lines are."""

    columns: list[pa.LargeStringArray]
    fits: NDArray[np.bool_]
    """[line]"""
    starts: NDArray[np.int32]
    """[line + 1]: each line's first byte, and then the length of the text."""

    def other_lines(self, data: bytes) -> dict[int, bytes]:
        """The lines of `data` that neither fit nor are empty, by their number from 0, and without their ends."""
        numbers = np.flatnonzero(~self.fits)
        bounds = zip(numbers.tolist(), self.starts[numbers].tolist(), self.starts[numbers + 1].tolist())
        return {number: line for number, start, end in bounds if (line := data[start:end].rstrip(b"\r\n"))}

    def in_order(self, fitting: pa.Table, others: pa.Table, numbers: Sequence[int]) -> pa.Table:
        """Joins the rows of the lines that fit with `others`, which are from the lines with these `numbers`."""
        order = np.argsort(np.append(np.flatnonzero(self.fits), np.array(numbers, np.int64)), kind="stable")
        return pa.concat_tables([fitting, others]).take(order) if len(others) else fitting


def cut_lines(data: bytes, gaps: Sequence[bytes], stops: bytes, lowest: int, quoting: bool) -> CutLines:
    """Finds the lines that are exactly the `gaps`, with a field between each two.

    Args:
        data: Whole lines, which may have any of the three kinds of line end.
        gaps: The text before each field, and after the last. None has a line end, and only those two may be empty.
        stops: One to three bytes that no field has.
        lowest: No field has a byte below this either, which must be above those that end lines.
        quoting: Whether a field may be in quotes as in CSV, within which it may have the `stops`.
    """
    width, n_bytes = len(gaps) - 1, len(data)
    text, by_row, by_column = (_scratch(n_bytes + 2 * _STEP, np.uint8) for _ in range(3))
    text[:n_bytes], text[n_bytes:] = np.frombuffer(data, np.uint8), _LINE_FEED
    # Each byte may end a field or a line. A block is far shorter than 2 GiB.
    ends, starts = (_scratch(n_bytes + width + 2, np.int32) for _ in range(2))
    fits = _scratch(n_bytes + 1, np.bool_)
    lengths = np.array([len(gap) for gap in gaps], np.int64)
    padded = np.array(gaps, f"S{lengths.max() + 8}").view(np.uint8).reshape(len(gaps), -1)
    banned = (lowest, *(stops * 3)[:3])
    n_line, n_row = _cut(text, n_bytes, padded, lengths, banned, quoting, by_row, ends, fits, starts)
    offsets = _scratch(width * (n_row + 1), np.int64).reshape(width, -1)
    _transpose(by_row, ends, by_column, offsets)
    # These are no slices of one array, since `if_else` of pyarrow 17 garbles text whose first offset is not 0.
    parts = zip(offsets, np.split(by_column, offsets[:, -1].cumsum()))
    columns = [pa.LargeStringArray.from_buffers(n_row, *map(pa.py_buffer, part)) for part in parts]
    return CutLines(columns, fits[:n_line], starts[: n_line + 1])


def _scratch(size: int, dtype: Any) -> Array:
    """Arrow's allocator keeps freed pages for the next block, where NumPy's would have them fault again."""
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(dtype).itemsize), dtype)


@intrinsic
def _copy_step(typing_context: Any, source: Any, target: Any, banned: Any) -> Any:
    """Copies `_STEP` bytes between two addresses, and returns how many come before the first that is `banned`.

    That is one below the first of those four numbers, or equal to another.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, wide = ir.VectorType(ir.IntType(8), _STEP), ir.IntType(64)
        source, target = (builder.inttoptr(address, vector.as_pointer()) for address in arguments[:2])
        text = builder.load(source, align=1)
        builder.store(text, target, align=1)
        is_banned = ir.VectorType(ir.IntType(1), _STEP)(None)
        for at, comparison in enumerate(("<", "==", "==", "==")):
            byte = builder.trunc(builder.extract_value(arguments[2], at), vector.element)
            lane = builder.insert_element(vector(None), byte, ir.IntType(32)(0))
            repeated = builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), _STEP)(None))
            is_banned = builder.or_(is_banned, builder.icmp_unsigned(comparison, text, repeated))
        bits = builder.zext(builder.bitcast(is_banned, ir.IntType(_STEP)), wide)
        return builder.cttz(builder.or_(bits, wide(1 << _STEP)), ir.IntType(1)(1))

    return numba.int64(numba.int64, numba.int64, numba.types.UniTuple(numba.int64, 4)), generate


@inline
def _copy_field(source: Any, target: Any, banned: Any) -> Any:
    """Copies up to the first byte that is `banned`, and a little further. Returns that byte's place."""
    length = _copy_step(source, target, banned)
    n_copied = _STEP
    while length == n_copied:
        length += _copy_step(source + n_copied, target + n_copied, banned)
        n_copied += _STEP
    return length


@inline
def _starts_with(address: Any, gap: Any, length: Any) -> bool:
    at = 0
    while at + 8 <= length and load_word(address + at) == load_word(gap + at):
        at += 8
    return bool(at + 8 > length and load_word(address + at) & ((1 << 8 * (length - at)) - 1) == load_word(gap + at))


@inline
def _byte(address: Any) -> Any:
    return load_word(address) & 0xFF


@kernel
def _cut(
    text: Array,
    n_bytes: int,
    gaps: Array,
    lengths: Array,
    banned: tuple[int, ...],
    quoting: bool,
    fields: Array,
    ends: Array,
    fits: Array,
    starts: Array,
) -> tuple[int, int]:
    """Writes the `fields` of the lines that fit, and where each `ends`, after a 0. Returns the lines and the rows."""
    first, first_out, first_gap = np.int64(text.ctypes.data), np.int64(fields.ctypes.data), np.int64(gaps.ctypes.data)
    at, width, n_line, n_row, ends[0] = first, len(lengths) - 1, 0, 0, 0
    in_quotes = banned[0], _QUOTE, _QUOTE, _QUOTE
    while at < first + n_bytes:
        starts[n_line], out, field = at - first, first_out + ends[n_row * width], 0
        while _starts_with(at, first_gap + field * gaps.shape[1], lengths[field]):
            at, field = at + lengths[field], field + 1
            if field > width:
                break
            is_quoted = quoting and _byte(at) == _QUOTE
            at += is_quoted
            length = _copy_field(at, out, in_quotes if is_quoted else banned)
            at, out = at + length, out + length
            while is_quoted and load_word(at) & 0xFFFF == _QUOTE * 0x101:  # Of two quotes, the first has been copied.
                length = _copy_field(at + 2, out + 1, in_quotes)
                at, out = at + 2 + length, out + 1 + length
            if is_quoted and _byte(at) != _QUOTE:
                break
            at, ends[n_row * width + field] = at + is_quoted, out - first_out
        is_fit = field > width
        while _byte(at) != _LINE_FEED and _byte(at) != _RETURN:
            at, is_fit = at + 1, False
        at += 2 if load_word(at) & 0xFFFF == _LINE_FEED << 8 | _RETURN else 1
        fits[n_line], n_line, n_row = is_fit, n_line + 1, n_row + is_fit
    starts[n_line] = n_bytes
    return n_line, n_row


@kernel
def _transpose(by_row: Array, ends: Array, by_column: Array, offsets: Array) -> None:
    """Puts the fields that `_cut` wrote in order of column. `offsets`, [column, row + 1], start at 0 for each."""
    source, target, width = np.int64(by_row.ctypes.data), np.int64(by_column.ctypes.data), len(offsets)
    for column in range(width):
        size = offsets[column, 0] = 0
        for row in range(offsets.shape[1] - 1):
            start, end = ends[np.uint64(row * width + column)], ends[np.uint64(row * width + column + 1)]
            at = 0
            while at < end - start:
                _copy_step(source + start + at, target + size + at, (0, 0, 0, 0))
                at += _STEP
            size += end - start
            offsets[column, row + 1] = size
        target += size
