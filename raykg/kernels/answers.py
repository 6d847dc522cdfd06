"""Known triples, grouped by query: the tails of each (head, relation), or the heads of each (relation, tail).

A query's *key* is an int64 with its entity in the high half, and its relation, or other context, in the low half.
Sorting millions of keys at once waits on main memory. So they are first dealt, in one pass, into ranges of entities
that are small enough to be sorted inside the cache.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from raykg.kernels.kernel import Array, kernel

T = TypeVar("T")

NO_QUERY = -1
_ROWS_PER_BUCKET = 1 << 14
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
        keys, sizes, values = map(np.concatenate, zip(*map_buckets(_grouped, keys, values)))
        return cls(keys, np.concatenate([[0], sizes.cumsum()]), values)

    def find(self, keys: Array) -> Array:
        """int32: each key's query, or NO_QUERY."""
        found = np.full(len(keys), NO_QUERY, np.int32)

        def look_up(wanted: Array, rows: Array) -> None:
            if len(wanted):
                order = np.argsort(wanted)
                _match(wanted[order], rows[order], self.keys, self.keys.searchsorted(wanted[order[0]]), found)

        map_buckets(look_up, keys, np.arange(len(keys), dtype=np.int32))
        return found


def count_repeats(keys: Array) -> Array:
    """int32: for each of `keys`, how many are equal to it."""
    counts = np.empty(len(keys), np.int32)

    def count(some: Array, rows: Array) -> None:
        _, which, sizes = np.unique(some, return_inverse=True, return_counts=True)
        counts[rows] = sizes[which]

    map_buckets(count, keys, np.arange(len(keys), dtype=np.int32))
    return counts


def first_rows(keys: Array) -> Array:
    """int32, ascending: the place at which each distinct key is first met."""
    rows = np.arange(len(keys), dtype=np.int32)
    firsts = map_buckets(lambda some, their_rows: their_rows[np.unique(some, return_index=True)[1]], keys, rows)
    return np.sort(np.concatenate(firsts))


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


def _grouped(keys: Array, values: Array) -> tuple[Array, Array, Array]:
    """The distinct keys, how many distinct values each has, and those values."""
    distinct, query = np.unique(keys, return_inverse=True)
    pairs = np.sort(query.astype(np.int64) << 32 | values)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return distinct, np.bincount(pairs >> 32, minlength=len(distinct)), (pairs & 0xFFFFFFFF).astype(np.int32)


@kernel
def _match(wanted: Array, rows: Array, keys: Array, place: int, found: Array) -> None:
    """Walks along two ascending arrays together, `keys` from `place` on."""
    for i in range(len(wanted)):
        while place < len(keys) and keys[place] < wanted[i]:
            place += 1
        if place < len(keys) and keys[place] == wanted[i]:
            found[rows[i]] = place
