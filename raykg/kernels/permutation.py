"""Keyed permutations of range(n) that are computed one index at a time, so that a shuffle needs no memory.

An index is split into a high and a low digit, and eight Feistel rounds add a hash of each to the other. The digits
cover little more than n; a result past n is permuted again until it falls inside.
"""

from __future__ import annotations

import numpy as np

from raykg.kernels.kernel import Array, inline, kernel
from raykg.kernels.streams import fill_words, new_scratch

_ROUNDS = 8
_MIN_DIGIT_BITS = 4  # with shorter digits, eight rounds leave neighbours measurably related


def permuted(key: int, places: Array, n: int, first: int | Array, count: int) -> Array:
    """int32 [place, count]: for each place's own permutation of range(n), its entries from `first` on.

    `first` is one number, or one for each place. A place may be named more than once.
    """
    firsts = np.full(len(places), first, np.int64)
    if firsts.max(initial=0) + count > n:  # the kernel would search for ever
        raise IndexError(f"a permutation of {n} has no entry {firsts.max(initial=0) + count - 1}")
    low_bits = max(((n - 1).bit_length() + 1) // 2, _MIN_DIGIT_BITS)
    n_high = max(-(-n >> low_bits), 1 << _MIN_DIGIT_BITS)
    out = np.empty((len(places), count), np.int32)
    _permute(out, key, np.array(places, np.int64), n, firsts, low_bits, n_high)
    return out


@kernel
def _permute(out: Array, key: int, places: Array, n: int, firsts: Array, low_bits: int, n_high: int) -> None:
    words = new_scratch()
    bits, base = np.uint32(low_bits & 31), np.uint32(n_high)
    for p in range(len(places)):
        fill_words(words, _ROUNDS, (key, places[p], 0, 0), 0)
        keys = (words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7])
        row, first = out[p], firsts[p]
        for i in range(len(row)):
            row[i] = _feistel(np.uint32(first + i), keys, bits, base)
        for i in range(len(row)):
            while np.uint32(row[i]) >= n:
                row[i] = _feistel(np.uint32(row[i]), keys, bits, base)


@inline
def _feistel(index: np.uint32, keys: tuple[np.uint32, ...], low_bits: np.uint32, n_high: np.uint32) -> np.uint32:
    # Numba widens every result to 64 bits. Narrowing each one again lets LLVM use twice as many lanes.
    mask = np.uint32((np.uint32(1) << low_bits) - np.uint32(1))
    high, low = np.uint32(index >> low_bits), np.uint32(index & mask)
    for r in range(0, _ROUNDS, 2):
        high = np.uint32(high + np.uint32(np.uint32(_hash16(low, keys[r]) * n_high) >> np.uint32(16)))
        high = min(high, np.uint32(high - n_high))
        low = np.uint32(np.uint32(low + _hash16(high, keys[r + 1])) & mask)
    return np.uint32(np.uint32(high << low_bits) | low)


@inline
def _hash16(digit: np.uint32, key: np.uint32) -> np.uint32:
    x = np.uint32(np.uint32(digit ^ key) * np.uint32(0x85EBCA6B))
    x = np.uint32(np.uint32(x ^ np.uint32(x >> np.uint32(15))) * np.uint32(0xC2B2AE35))
    return np.uint32(x >> np.uint32(16))
