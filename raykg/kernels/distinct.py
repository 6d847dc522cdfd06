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

_RUN, _GROUP = 1 << 15, 64
_ODD = -0x61C8864680B583EB  # 2**64 divided by the golden ratio


def distinct_labels(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int32]]:
    """Returns a large_string column's labels, each once, and each row's place among them. None may be null."""
    slots, records = np.zeros((1, 2), np.int64), np.empty(1, np.int64)
    places, found = np.empty(len(column), np.int32), [pa.array([], column.type)]
    n_row, n_label, n_word = 0, 0, 1
    for run in (chunk[at : at + _RUN] for chunk in column.chunks for at in range(0, len(chunk), _RUN)):
        offsets = np.frombuffer(run.buffers()[1], np.int64, len(run) + 1, run.offset * 8)
        text = np.frombuffer(run.buffers()[2] or b"", np.uint8)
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
def _last_word(text: Array, start: int, length: int) -> Any:
    """A label's last eight bytes, or all of a shorter one. It reads nothing outside `text`."""
    if length >= 8:
        return _load(np.int64(text.ctypes.data) + start + length - 8)
    if start + 8 <= len(text):
        return _load(np.int64(text.ctypes.data) + start) & ((1 << 8 * length) - 1)
    word = 0
    for at in range(length):
        word |= np.int64(text[start + at]) << 8 * at
    return word


@inline
def _mixed(state: Any, word: Any) -> Any:
    product = (state ^ word) * _ODD
    return product ^ np.int64(np.uint64(product) >> np.uint64(32))


@kernel
def _look_up(
    offsets: Array, text: Array, slots: Array, records: Array, n_label: int, n_word: int, places: Array, new_rows: Array
) -> tuple[int, int]:
    """Fills `places`, and adds the labels that are new. Returns how many those are, and the words now in use."""
    hashes, last_words = np.empty(_GROUP, np.int64), np.empty(_GROUP, np.int64)
    n_row, mask, address, n_new = len(offsets) - 1, len(slots) - 1, np.int64(text.ctypes.data), 0
    for first in range(0, n_row, _GROUP):
        size = min(_GROUP, n_row - first)
        for member in range(size):
            start, length = offsets[first + member], offsets[first + member + 1] - offsets[first + member]
            last_words[member] = _last_word(text, start, length)
            state = _mixed(length, last_words[member])
            for at in range((length - 1) >> 3):
                state = _mixed(state, _load(address + start + 8 * at))
            hashes[member] = _mixed(state, 0)
            prefetch(np.int64(slots.ctypes.data) + 16 * (hashes[member] & mask))
        for member in range(size):
            record = np.int64(records.ctypes.data) + 8 * slots[hashes[member] & mask, 1]
            prefetch(record)
            prefetch(record + offsets[first + member + 1] - offsets[first + member] + 8)
        for member in range(size):
            row, slot = first + member, hashes[member] & mask
            start, length = address + offsets[row], offsets[row + 1] - offsets[row]
            place = slots[slot, 1]
            while place:
                if slots[slot, 0] == hashes[member] and records[place] >> 31 == length:
                    difference = records[place + 1] ^ last_words[member]
                    for at in range((length - 1) >> 3):
                        difference |= records[place + 2 + at] ^ _load(start + 8 * at)
                    if not difference:
                        break
                slot = (slot + 1) & mask
                place = slots[slot, 1]
            if not place:
                slots[slot, 0], slots[slot, 1], place, new_rows[n_new] = hashes[member], n_word, n_word, row
                records[place], records[place + 1] = length << 31 | (n_label + n_new), last_words[member]
                for at in range((length - 1) >> 3):
                    records[place + 2 + at] = _load(start + 8 * at)
                n_new, n_word = n_new + 1, n_word + 2 + max((length - 1) >> 3, 0)
            places[row] = records[place] & 0x7FFFFFFF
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
