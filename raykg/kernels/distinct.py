"""Finds the distinct labels of a long column, with a hash table that loads its memory ahead of use.

A table for a million labels misses the processor's cache on nearly every row. So rows go through in groups: the first
pass hashes them and asks for their slots, the second asks for the labels in those slots, and the third compares.

A *slot* is a label's hash, and the place of its *record*, or 0 if the slot is free. A record is the label's number and
length in one word, and then its bytes as words.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import pyarrow as pa
from llvmlite import ir
from numpy.typing import NDArray

from raykg.kernels.kernel import Array, inline, intrinsic, kernel, prefetch

_RUN, _GROUP = 1 << 15, 128
_ODD = -0x61C8864680B583EB  # 2**64 divided by the golden ratio


def distinct_labels(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """Returns a large_string column's labels, each once, and each row's place among them. None may be null."""
    slots, records = np.zeros((1, 2), np.int64), np.empty(1, np.int64)
    places, found = np.empty(len(column), np.int32), [pa.array([], column.type)]
    n_row, n_label, n_word = 0, 0, 1
    for run in (chunk[at : at + _RUN] for chunk in column.chunks for at in range(0, len(chunk), _RUN)):
        offsets = np.frombuffer(run.buffers()[1], np.int64, len(run) + 1, run.offset * 8)
        text = np.frombuffer(run.buffers()[2] or b"", np.uint8)
        text = text if len(text) >= 8 else np.resize(text, 8)  # The kernel loads eight bytes at a time.
        offsets.flags.writeable = text.flags.writeable = False  # so that the kernel is compiled only once
        # There is room for every row of the run to be new.
        if len(slots) < (n_slot := 2 * n_label + len(run) + 1):
            slots = _moved(slots, np.zeros((2 << n_slot.bit_length() - 1, 2), np.int64))
        if len(records) < (n_needed := n_word + 2 * len(run) + int(offsets[-1] - offsets[0]) // 8):
            records, before = np.empty(2 * n_needed, np.int64), records
            records[:n_word] = before[:n_word]
        new_rows = np.empty(len(run), np.int32)
        n_new, n_word = _look_up(offsets, text, slots, records, n_label, n_word, places[n_row:], new_rows)
        found.append(run.take(new_rows[:n_new]))
        n_row, n_label = n_row + len(run), n_label + n_new
    return pa.concat_arrays(found), places


@intrinsic
def _load(typing_context: Any, address: Any) -> Any:
    """The eight bytes at any address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)

    return numba.int64(numba.int64), generate


@inline
def _last_word(start: Any, length: Any, end: Any) -> Any:
    """The last eight bytes of the label at an address, or all of a shorter one. It reads nothing from `end` on."""
    if length >= 8:
        return _load(start + length - 8)
    n_before = max(start + 8 - end, 0)
    return _load(start - n_before) >> 8 * min(n_before, 7) & ((1 << 8 * length) - 1)


@inline
def _mixed(state: Any) -> Any:
    product = state * _ODD
    return product ^ np.int64(np.uint64(product) >> np.uint64(32))


@inline
def _has_label(record: Any, start: Any, length: Any, last_word: Any) -> bool:
    """Whether the record at one address is of the label at another."""
    if _load(record) >> 31 != length or _load(record + 8) != last_word:
        return False
    at = 0
    while at + 8 < length and _load(record + 16 + at) == _load(start + at):
        at += 8
    return bool(at + 8 >= length)


@kernel
def _look_up(
    offsets: Array, text: Array, slots: Array, records: Array, n_label: int, n_word: int, places: Array, new_rows: Array
) -> tuple[int, int]:
    """Fills `places`, and adds the labels that are new. Returns how many those are, and the words now in use."""
    hashes, last_words = np.empty(_GROUP, np.int64), np.empty(_GROUP, np.int64)
    address, first_slot, first_record = (
        np.int64(text.ctypes.data),
        np.int64(slots.ctypes.data),
        np.int64(records.ctypes.data),
    )
    n_row, mask, end, n_new = len(offsets) - 1, len(slots) - 1, address + len(text), 0
    for first in range(0, n_row, _GROUP):
        bounds, size = offsets[first:], min(_GROUP, n_row - first)
        for row in range(size):
            start, length = address + bounds[row], bounds[row + 1] - bounds[row]
            last_words[row] = _last_word(start, length, end)
            state, at = last_words[row] + length, 0
            while at + 8 < length:
                state, at = _mixed(state) ^ _load(start + at), at + 8
            hashes[row] = _mixed(_mixed(state))
            prefetch(first_slot + 16 * (hashes[row] & mask))
        for row in range(size):
            record = first_record + 8 * _load(first_slot + 16 * (hashes[row] & mask) + 8)
            prefetch(record)
            prefetch(record + bounds[row + 1] - bounds[row] + 8)
        for row in range(size):
            start, length, slot = address + bounds[row], bounds[row + 1] - bounds[row], hashes[row] & mask
            while True:
                its_hash, place = _load(first_slot + 16 * slot), _load(first_slot + 16 * slot + 8)
                if not place:
                    slots[slot, 0], slots[slot, 1], place, new_rows[n_new] = hashes[row], n_word, n_word, first + row
                    records[place], records[place + 1] = length << 31 | (n_label + n_new), last_words[row]
                    for at in range((length - 1) >> 3):
                        records[place + 2 + at] = _load(start + 8 * at)
                    n_new, n_word = n_new + 1, n_word + 2 + max((length - 1) >> 3, 0)
                    break
                if its_hash == hashes[row] and _has_label(first_record + 8 * place, start, length, last_words[row]):
                    break
                slot = (slot + 1) & mask
            places[first + row] = _load(first_record + 8 * place) & 0x7FFFFFFF
    return n_new, n_word


@kernel
def _moved(slots: Array, larger: Array) -> Array:
    """Puts the slots that are in use into an empty, larger table."""
    mask = len(larger) - 1
    for old in range(len(slots)):
        if slots[old, 1]:
            slot = slots[old, 0] & mask
            while larger[slot, 1]:
                slot = (slot + 1) & mask
            larger[slot, 0], larger[slot, 1] = slots[old, 0], slots[old, 1]
    return larger
