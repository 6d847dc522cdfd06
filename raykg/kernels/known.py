"""The exact test of whether a negative makes a known triple.

A query with a few answers compares each with all its negatives at once. One with more has a bitmap, so a negative
costs a single probe however large the hub. A bit stands for one entity, or where that would take too much memory,
for a short range of them; a hit on such a bit is settled by searching the answers.
"""

from __future__ import annotations

import numpy as np

from raykg.kernels.answers import NO_QUERY, Answers
from raykg.kernels.kernel import Array, inline, kernel, prefetch

_FEW = 12
_LOOK_AHEAD = 8  # rows
_BITS_PER_ANSWER = 64  # at most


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

    @property
    def nbytes(self) -> int:
        """The size of the index's arrays."""
        return sum(array.nbytes for array in vars(self).values())

    def mask(self, out: Array, rows: Array, negatives: Array, lane_firsts: Array) -> None:
        """Fills `out`, bool [batch, triple, lane * negative], with false where the negative is a known answer.

        `rows` is [batch, triple], and -1 for no triple. `negatives` is [batch, lane, triple or 1, negative], counted
        from each lane's entry in `lane_firsts`.
        """
        hubs = self._hubs, self._shifts, self._bitmap_starts, self._bitmaps
        _mask_known(out, self._query_of_row[rows], negatives, lane_firsts, self._starts, self._values, *hubs)


@kernel
def _set_bits(starts: Array, values: Array, hubs: Array, shifts: Array, bitmap_starts: Array, bitmaps: Array) -> None:
    for hub in range(len(hubs)):
        for value in values[starts[hubs[hub]] : starts[hubs[hub] + 1]]:
            bit = value >> shifts[hub]
            bitmaps[bitmap_starts[hub] + (bit >> 3)] |= 1 << (bit & 7)


@kernel
def _mask_known(
    mask: Array,
    queries: Array,
    negatives: Array,
    lane_firsts: Array,
    starts: Array,
    values: Array,
    hubs: Array,
    shifts: Array,
    bitmap_starts: Array,
    bitmaps: Array,
) -> None:
    _, n_lanes, n_rows, n_negative = negatives.shape
    numbers, last = np.empty(n_lanes * n_negative, np.int32), mask.shape[1] - 1
    for batch in range(mask.shape[0]):
        for triple in range(mask.shape[1]):
            if triple < n_rows:  # shared negatives are numbered once
                for lane in range(n_lanes):
                    for k in range(n_negative):
                        numbers[np.uint64(lane * n_negative + k)] = (
                            lane_firsts[lane] + negatives[batch, lane, triple, k]
                        )
            # A row's answers are two loads away, and both are likely to miss the cache.
            far, near = (
                queries[batch, min(triple + 2 * _LOOK_AHEAD, last)],
                queries[batch, min(triple + _LOOK_AHEAD, last)],
            )
            prefetch(np.int64(starts.ctypes.data) + 8 * np.int64(far))
            prefetch(np.int64(values.ctypes.data) + 4 * starts[np.uint64(max(near, 0))])
            usable, query = mask[batch, triple], queries[batch, triple]
            usable[:] = True
            if query == NO_QUERY:
                continue
            answers = values[starts[query] : starts[query + 1]]
            if len(answers) <= _FEW:
                for answer in answers:
                    for i in range(len(numbers)):
                        usable[i] &= numbers[i] != answer
            else:
                hub = _place_of(query, hubs)
                _probe(usable, numbers, answers, bitmaps[bitmap_starts[hub] :], shifts[hub])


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
