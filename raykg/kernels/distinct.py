"""Finds the distinct labels of a long column, with a hash table that loads its memory ahead of use.

A table for a million labels misses the processor's cache on nearly every row. So rows go through in groups: the first
pass hashes them and asks for their slots, the second asks for the labels in those slots, and the third compares.

A *slot* has the top bits of a label's hash, and below those the place of its *record*; or 0 if it is free. A record is
the label's number and length in one word, then its last eight bytes, and then those before them as words.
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
_PLACE = (1 << 40) - 1
_ODD = -0x61C8864680B583EB  # 2**64 divided by the golden ratio


class LabelTable:
    """Numbers large_string labels, of which none may be null, in the order in which they first appear."""

    def __init__(self) -> None:
        self._slots, self._records = np.zeros(1, np.int64), np.empty(1, np.int64)
        self._found, self._n_label, self._n_word = [pa.array([], pa.large_string())], 0, 1

    def labels(self) -> pa.Array:
        """Returns the labels so far, each once."""
        return pa.concat_arrays(self._found)

    def add(self, column: pa.ChunkedArray) -> NDArray[np.int32]:
        """Returns each row's place among the `labels`."""
        places, n_row = np.empty(len(column), np.int32), 0
        for run in (chunk[at : at + _RUN] for chunk in column.chunks for at in range(0, len(chunk), _RUN)):
            offsets = np.frombuffer(run.buffers()[1], np.int64, len(run) + 1, run.offset * 8)
            text = np.frombuffer(run.buffers()[2] or b"", np.uint8)
            text = text if len(text) >= 8 else np.resize(text, 8)  # The kernel loads eight bytes at a time.
            offsets.flags.writeable = text.flags.writeable = False  # so that the kernel is compiled only once
            self._make_room(len(run), int(offsets[-1] - offsets[0]))
            new_rows = np.empty(len(run), np.int32)
            n_new, self._n_word = _look_up(
                offsets, text, self._slots, self._records, self._n_label, self._n_word, places[n_row:], new_rows
            )
            if n_new:
                self._found.append(run.take(new_rows[:n_new]))
            n_row, self._n_label = n_row + len(run), self._n_label + n_new
        return places

    def _make_room(self, n_row: int, n_bytes: int) -> None:
        """Every row of a run may be new."""
        if len(self._slots) < (n_slot := 2 * self._n_label + n_row + 1):
            self._slots = np.zeros(2 << n_slot.bit_length(), np.int64)
            _fill(self._slots, self._records, self._n_word)
        if len(self._records) < (n_needed := self._n_word + 2 * n_row + n_bytes // 8):
            self._records, before = np.empty(2 * n_needed, np.int64), self._records
            self._records[: self._n_word] = before[: self._n_word]


@intrinsic
def load_word(typing_context: Any, address: Any) -> Any:
    """The eight bytes at any address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)

    return numba.int64(numba.int64), generate


@inline
def _last_word(start: Any, length: Any, end: Any) -> Any:
    """The last eight bytes of the label at an address, or all of a shorter one. It reads nothing from `end` on."""
    if length >= 8:
        return load_word(start + length - 8)
    n_before = max(start + 8 - end, 0)
    return load_word(start - n_before) >> 8 * min(n_before, 7) & ((1 << 8 * length) - 1)


@inline
def _mixed(state: Any) -> Any:
    product = state * _ODD
    return product ^ np.int64(np.uint64(product) >> np.uint64(32))


@inline
def _hash(start: Any, length: Any, last_word: Any) -> Any:
    state, at = last_word + length, 0
    while at + 8 < length:
        state, at = _mixed(state) ^ load_word(start + at), at + 8
    return _mixed(_mixed(state))


@inline
def _next_match(first_slot: Any, mask: Any, slot: Any, hash: Any) -> Any:
    """The first slot from this one on that is free, or has the top bits of the `hash`."""
    content = load_word(first_slot + 8 * slot)
    while (content ^ hash) & ~_PLACE and content:
        slot = (slot + 1) & mask
        content = load_word(first_slot + 8 * slot)
    return slot


@inline
def _has_label(record: Any, start: Any, length: Any, last_word: Any) -> bool:
    """Whether the record at one address is of the label at another."""
    if load_word(record) >> 31 != length or load_word(record + 8) != last_word:
        return False
    at = 0
    while at + 8 < length and load_word(record + 16 + at) == load_word(start + at):
        at += 8
    return bool(at + 8 >= length)


@kernel
def _look_up(
    offsets: Array, text: Array, slots: Array, records: Array, n_label: int, n_word: int, places: Array, new_rows: Array
) -> tuple[int, int]:
    """Fills `places`, and adds the labels that are new. Returns how many those are, and the words now in use."""
    hashes, last_words, found = np.empty(_GROUP, np.int64), np.empty(_GROUP, np.int64), np.empty(_GROUP, np.int64)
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
            hashes[row] = _hash(start, length, last_words[row])
            prefetch(first_slot + 8 * (hashes[row] & mask))
        for row in range(size):
            found[row] = _next_match(first_slot, mask, hashes[row] & mask, hashes[row])
            record = first_record + 8 * (load_word(first_slot + 8 * found[row]) & _PLACE)
            prefetch(record)
            prefetch(record + bounds[row + 1] - bounds[row] + 8)
        for row in range(size):
            start, length, slot = address + bounds[row], bounds[row + 1] - bounds[row], found[row]
            place = load_word(first_slot + 8 * slot) & _PLACE
            while place and not _has_label(first_record + 8 * place, start, length, last_words[row]):
                slot = _next_match(first_slot, mask, (slot + 1) & mask, hashes[row])
                place = load_word(first_slot + 8 * slot) & _PLACE
            if not place:
                slots[slot], place, new_rows[n_new] = hashes[row] & ~_PLACE | n_word, n_word, first + row
                records[place], records[place + 1] = length << 31 | (n_label + n_new), last_words[row]
                for at in range((length - 1) >> 3):
                    records[place + 2 + at] = load_word(start + 8 * at)
                n_new, n_word = n_new + 1, n_word + 2 + max((length - 1) >> 3, 0)
            places[np.uint64(first + row)] = load_word(first_record + 8 * place) & 0x7FFFFFFF
    return n_new, n_word


@kernel
def _fill(slots: Array, records: Array, n_word: int) -> None:
    """Gives every record a slot in an empty table."""
    place, mask = 1, len(slots) - 1
    while place < n_word:
        length = records[place] >> 31
        hash = _hash(np.int64(records.ctypes.data) + 8 * place + 16, length, records[place + 1])
        slot = hash & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot], place = hash & ~_PLACE | place, place + 2 + max((length - 1) >> 3, 0)
