"""Known triples grouped by query, and the exact test of whether a negative makes one of them.

A query's *key* is an int64 with its entity in the high half, and its relation, or other context, in the low half.
Sorting millions of keys at once waits on main memory. So they are first dealt, in one pass, into ranges of entities
that are small enough to be sorted inside the cache.

A query with a few answers compares each with all its negatives at once. One with more has a bitmap, so a negative
costs a single probe however large the hub. A bit stands for one entity, or where that would take too much memory,
for a short range of them; a hit on such a bit is settled by searching the answers.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raykg.checks import frozen
from raykg.kernels.bulk_draws import AT_ONCE, draw_next, new_stream
from raykg.kernels.kernel import Array, inline, kernel, prefetch, prepare_to_write

T = TypeVar("T")

NO_QUERY, REPEATED = -1, -2
_ROWS_PER_BUCKET = 1 << 14
_DIGIT_BITS = 11
_MOST_THREADS = 8


class Answers(NamedTuple):
    """Query q, which is `keys[q]`, has the answers `values[starts[q] : starts[q + 1]]`. All ascend, with no repeats."""

    keys: Array
    """int64"""
    starts: Array
    """int64"""
    values: Array
    """int32"""

    @classmethod
    def of(cls, keys: Array, values: Array) -> Answers:
        """Groups int32 `values` by their `keys`."""
        distinct, sizes, kept = zip(*map_buckets(_grouped, keys, values))
        starts = np.concatenate([[0], *sizes], dtype=np.int64)
        return cls(np.concatenate(distinct), starts.cumsum(out=starts), np.concatenate(kept))

    def find(self, keys: Array, only_first: bool = False) -> Array:
        """int32: each key's query, or NO_QUERY. With `only_first`, a key that equals an earlier one gives REPEATED."""
        found = np.empty(len(keys), np.int32)

        def look_up(some: Array, rows: Array) -> None:
            if len(some):
                some, rows = _sorted_pairs(some, rows, False)
                _match(some, rows, self.keys, self.keys.searchsorted(some[0]), only_first, found)

        map_buckets(look_up, keys, np.arange(len(keys), dtype=np.int32))
        return found


def sorted_distinct(values: Array) -> Array:
    """Integers in ascending order, each once. `numpy.unique` hashes them first, which is many times slower."""
    ascending = np.sort(values)
    return np.append(ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]])


def count_repeats(keys: Array) -> Array:
    """int32: for each of `keys`, how many are equal to it."""
    counts = np.empty(len(keys), np.int32)

    def count(some: Array, rows: Array) -> None:
        some, rows = _sorted_pairs(some, rows, False)
        sizes = np.diff(np.flatnonzero(np.diff(some, prepend=-1, append=-1)))
        counts[rows] = sizes.repeat(sizes)

    map_buckets(count, keys, np.arange(len(keys), dtype=np.int32))
    return counts


def map_buckets(function: Callable[[Array, Array], T], keys: Array, values: Array) -> list[T]:
    """`function` of the keys and values in one range of entities after another. Each range keeps its order."""
    n_buckets = len(keys) // _ROWS_PER_BUCKET + 1
    width = (int(keys.max(initial=0)) >> 32) // n_buckets + 1
    dealt_keys, dealt_values, ends = np.empty_like(keys), np.empty_like(values), np.zeros(n_buckets + 1, np.int64)
    _deal(keys, values, width, dealt_keys, dealt_values, ends)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return list(threads.map(function, np.split(dealt_keys, ends[:-2]), np.split(dealt_values, ends[:-2])))


@kernel
def _deal(keys: Array, values: Array, width: int, dealt_keys: Array, dealt_values: Array, ends: Array) -> None:
    """A counting sort by `entity // width`. `ends` starts as zeros, with one to spare."""
    for key in keys:
        ends[(key >> 32) // width + 1] += 1
    for bucket in range(1, len(ends)):
        ends[bucket] += ends[bucket - 1]
    for i in range(len(keys)):
        bucket = (keys[i] >> 32) // width
        dealt_keys[ends[bucket]], dealt_values[ends[bucket]] = keys[i], values[i]
        ends[bucket] += 1


@kernel
def _sorted_pairs(keys: Array, values: Array, by_value_too: bool) -> tuple[Array, Array]:
    """A stable radix sort by key, of keys and int32 values that are not negative. It overwrites both arrays."""
    spare_keys, spare_values, starts = np.empty_like(keys), np.empty_like(values), np.empty(1 << _DIGIT_BITS, np.uint32)
    least, mask = np.int64(2**63 - 1), len(starts) - 1
    for key in keys:
        least = min(least, key >> 32 << 32)
    for is_key in range(0 if by_value_too else 1, 2):
        bits, shift = np.int64(0), 0
        for i in range(len(keys)):
            bits |= keys[i] - least if is_key else values[i]
        while bits:
            while not bits & 1:  # Most bits of a key are never set, and need no pass.
                bits, shift = bits >> 1, shift + 1
            starts[:] = 0
            for i in range(len(keys)):
                starts[np.uint64((keys[i] - least if is_key else values[i]) >> shift & mask)] += 1
            total = 0
            for digit in range(len(starts)):
                starts[digit], total = total, total + starts[digit]
            for i in range(len(keys)):
                bucket = np.uint64((keys[i] - least if is_key else values[i]) >> shift & mask)
                place, starts[bucket] = starts[bucket], starts[bucket] + 1
                spare_keys[place], spare_values[place] = keys[i], values[i]
            keys, values, spare_keys, spare_values = spare_keys, spare_values, keys, values
            bits, shift = bits >> _DIGIT_BITS, shift + _DIGIT_BITS
    return keys, values


def _grouped(keys: Array, values: Array) -> tuple[Array, Array, Array]:
    """The distinct keys, how many distinct values each has, and those values, in the memory of the arguments."""
    sizes = np.zeros(len(keys), np.int32)
    n_keys, n_values = _drop_repeats(*_sorted_pairs(keys, values, True), keys, sizes, values)
    return keys[:n_keys], sizes[:n_keys], values[:n_values]


@kernel
def _drop_repeats(keys: Array, values: Array, distinct: Array, sizes: Array, kept: Array) -> tuple[int, int]:
    """Fills the fronts of the last three arrays, as `_grouped` gives them, and returns the two lengths."""
    n_keys, n_values, last_key, last_value = 0, 0, np.int64(-1), np.int32(0)
    for i in range(len(keys)):
        key, value = keys[i], values[i]
        is_new = (key != last_key) | (value != last_value)
        n_keys, n_values, last_key, last_value = n_keys + (key != last_key), n_values + is_new, key, value
        distinct[np.uint64(n_keys - 1)], kept[np.uint64(n_values - 1)] = key, value
        sizes[np.uint64(n_keys - 1)] += is_new
    return n_keys, n_values


@kernel
def _match(wanted: Array, rows: Array, keys: Array, place: int, only_first: bool, found: Array) -> None:
    """Walks along two ascending arrays together, `keys` from `place` on."""
    for i in range(len(wanted)):
        while place < len(keys) and keys[place] < wanted[i]:
            place += 1
        query = place if place < len(keys) and keys[place] == wanted[i] else NO_QUERY
        found[rows[i]] = REPEATED if only_first and i and wanted[i] == wanted[i - 1] else query


_FEW = 12
_LOOK_AHEAD = 64  # rows
_IDS_AT_A_TIME = 4096  # few enough to stay in the first-level cache
_BITS_PER_ANSWER = 64  # at most


class _Tables(NamedTuple):
    """A `KnownIndex`, as kernels take it."""

    query_of_row: Array
    starts: Array
    values: Array
    hubs: Array
    shifts: Array
    bitmap_starts: Array
    bitmaps: Array


class KnownIndex:
    """Says which entities are among the `answers` to each of some rows' queries, whose keys are `keys`."""

    def __init__(self, answers: Answers, keys: Array, n_entity: int) -> None:
        self._starts, self._values = answers.starts, answers.values
        self._query_of_row = np.append(answers.find(keys), np.int32(NO_QUERY))
        sizes = np.diff(answers.starts)
        self._hubs = np.flatnonzero(sizes > _FEW)
        self._shifts = np.ceil(np.log2(n_entity / (_BITS_PER_ANSWER * sizes[self._hubs]))).clip(0).astype(np.int64)
        self._bitmap_starts = np.concatenate([[0], ((n_entity >> self._shifts) // 8 + 1).cumsum()])
        self._bitmaps = np.zeros(self._bitmap_starts[-1], np.uint8)
        _set_bits(self._starts, self._values, self._hubs, self._shifts, self._bitmap_starts, self._bitmaps)
        self._hubs = answers.starts[self._hubs]  # from here on, a hub is known by where its answers start

    @property
    def nbytes(self) -> int:
        """The size of the index's arrays."""
        return sum(array.nbytes for array in vars(self).values())

    def mask(self, out: Array, rows: Array, negatives: Array, lane_firsts: Array, group: int = 1) -> None:
        """Fills `out`, bool [batch, triple, lane * negative], with false where the negative is a known answer.

        `rows` is [batch, triple], and -1 for no triple. `negatives` is [batch, lane, group or 1, negative], counted
        from each lane's entry in `lane_firsts`, where each `group` triples in turn share a row of negatives.
        """
        _mask_known(out, rows, negatives, lane_firsts, group, self._tables())

    def draw_and_mask(self, negatives: Array, out: Array, rows: Array, key: int, numbers: Array, count: int) -> None:
        """Fills `negatives`, [batch, triple, negative], as `draw_uniform` does, and `out` as `mask` does.

        Each row is masked while it is still in the first-level cache.
        """
        _draw_and_mask(out, rows, negatives, key, numbers, count, self._tables())

    def _tables(self) -> _Tables:
        return _Tables(*map(frozen, (getattr(self, f"_{name}") for name in _Tables._fields)))


@kernel
def _set_bits(starts: Array, values: Array, hubs: Array, shifts: Array, bitmap_starts: Array, bitmaps: Array) -> None:
    for hub in range(len(hubs)):
        for value in values[starts[hubs[hub]] : starts[hubs[hub] + 1]]:
            bit = value >> shifts[hub]
            bitmaps[bitmap_starts[hub] + (bit >> 3)] |= 1 << (bit & 7)


@kernel
def _mask_known(mask: Array, rows: Array, negatives: Array, lane_firsts: Array, group: int, index: _Tables) -> None:
    _, n_lanes, n_rows, n_negative = negatives.shape
    ids = np.empty((max(_IDS_AT_A_TIME // (n_lanes * n_negative), 1), n_lanes * n_negative), np.int32)
    group = group if n_rows > 1 else mask.shape[1]
    for batch in range(len(mask)):
        found = _find_answers(rows[batch], index)
        for first in range(0, n_rows, len(ids)):
            for row in range(min(len(ids), n_rows - first)):
                for lane in range(n_lanes):
                    shift, at = lane_firsts[lane], lane * n_negative
                    for k in range(n_negative):
                        ids[row, np.uint64(at + k)] = shift + negatives[batch, lane, np.uint64(first + row), k]
            start, end = first * group, (first + len(ids)) * group
            _mask_rows(mask[batch, start:end], ids, group, found[start:end], index)


@kernel
def _draw_and_mask(
    mask: Array, rows: Array, negatives: Array, key: int, numbers: Array, count: int, index: _Tables
) -> None:
    rest = np.empty(AT_ONCE, negatives.dtype)
    step = AT_ONCE * max(_IDS_AT_A_TIME // (AT_ONCE * mask.shape[2]), 1)  # rows that use up whole rounds of draws
    for batch in range(len(mask)):
        state, found = new_stream(key, numbers[batch]), _find_answers(rows[batch], index)
        for first in range(0, mask.shape[1], step):
            ids = negatives[batch, first : first + step]
            draw_next(ids.reshape(-1), state, count, rest)
            _mask_rows(mask[batch, first : first + step], ids, np.int64(1), found[first : first + step], index)


@kernel
def _find_answers(rows: Array, index: _Tables) -> Array:
    """int32 [row, 3]: where each row's answers start, how many there are, and the first of them or -1.

    That is three loads which each miss the cache, so each has a loop of its own that looks ahead.
    """
    found, last = np.empty((len(rows), 3), np.int32), len(rows) - 1
    query_of_row, starts, values = index.query_of_row, index.starts, index.values
    for i in range(len(rows)):
        prefetch(np.int64(query_of_row.ctypes.data) + 4 * np.int64(rows[np.uint64(min(i + _LOOK_AHEAD, last))]))
        found[i, 0] = query_of_row[rows[i]]
    for i in range(len(rows)):
        prefetch(np.int64(starts.ctypes.data) + 8 * np.int64(found[np.uint64(min(i + _LOOK_AHEAD, last)), 0]))
        start, end = starts[np.uint64(max(found[i, 0], 0))], starts[np.uint64(found[i, 0] + 1)]
        found[i, 0], found[i, 1] = start, end - start
    for i in range(len(rows)):
        prefetch(np.int64(values.ctypes.data) + 4 * np.int64(found[np.uint64(min(i + _LOOK_AHEAD, last)), 0]))
        found[i, 2] = values[np.uint64(found[i, 0])] if found[i, 1] else -1
    return found


@kernel
def _mask_rows(mask: Array, ids: Array, group: Any, found: Array, index: _Tables) -> None:
    """Fills `mask`, [row, negative], for `ids`, [group, negative], and for the answers that were `found`."""
    values, width, row = index.values, mask.shape[1], 0
    for triple in range(len(mask)):
        row += triple == (row + 1) * group
        start, size, answer = found[triple, 0], found[triple, 1], found[triple, 2]
        prepare_to_write(np.int64(mask.ctypes.data) + triple * width, width)
        if size > _FEW:
            continue
        for i in range(width):
            mask[triple, i] = np.int32(ids[np.uint64(row), i]) != answer
        for place in range(start + 1, start + size):
            answer = values[np.uint64(place)]
            for i in range(width):
                mask[triple, i] &= np.int32(ids[np.uint64(row), i]) != answer
    for triple in range(len(mask)):  # apart, since slicing arrays would slow down the loop above
        start, size = found[triple, 0], found[triple, 1]
        if size > _FEW:
            hub = _place_of(start, index.hubs)
            bitmap = index.bitmaps[index.bitmap_starts[hub] :]
            _probe(mask[triple], ids[triple // group], values[start : start + size], bitmap, index.shifts[hub])


@inline
def _probe(usable: Array, numbers: Array, answers: Array, bitmap: Array, shift: int) -> None:
    for i in range(len(numbers)):
        bit = numbers[i] >> shift
        usable[i] = not (bitmap[np.uint64(bit >> 3)] >> (bit & 7)) & 1
    for i in range(len(numbers) if shift else 0):
        if not usable[i]:
            usable[i] = answers[_place_of(numbers[i], answers)] != numbers[i]


@inline
def _place_of(value: int, ascending: Array) -> int:
    """The last place that holds no more than `value`, or 0."""
    place, size = 0, len(ascending)
    while size > 1:
        half = size >> 1
        place += half if ascending[np.uint64(place + half)] <= value else 0
        size -= half
    return place
