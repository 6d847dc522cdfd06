"""Keyed permutations of range(n) that are computed one index at a time, so that a shuffle needs no memory.

An index is split into a high and a low digit, and eight Feistel rounds add a hash of each to the other. The digits
cover little more than n; a result past n is permuted again until it falls inside.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from raykg.kernels.kernel import Array, intrinsic, kernel
from raykg.kernels.streams import fill_words, new_scratch

_ROUNDS = 8
_MIN_DIGIT_BITS = 4  # with shorter digits, eight rounds leave neighbours measurably related
_LANES = 64
_WORD = ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, _LANES)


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
    keys, tile = new_scratch(), np.empty(_LANES, np.uint32)
    waiting = np.empty(out.shape[1] + 1, np.int32)  # the entries that are not yet below n
    for p in range(len(places)):
        if p == 0 or places[p] != places[p - 1]:
            fill_words(keys, _ROUNDS, (key, places[p], 0, 0), 0)
        row, n_waiting = out[p], 0
        for first in range(0, len(row), _LANES):
            for i in range(_LANES):
                tile[i] = firsts[p] + first + i
            size = min(_LANES, len(row) - first)
            is_outside = _feistel(tile.ctypes.data, keys.ctypes.data, low_bits, n_high, n)
            for i in range(size):
                row[np.uint64(first + i)] = tile[i]
            for i in range(size if is_outside else 0):
                waiting[np.uint64(n_waiting)] = first + i
                n_waiting += tile[i] >= n
        while n_waiting:
            size = min(_LANES, n_waiting)
            first = n_waiting = n_waiting - size
            for i in range(size):
                tile[i] = row[waiting[first + i]]
            _feistel(tile.ctypes.data, keys.ctypes.data, low_bits, n_high, n)
            for i in range(size):
                row[waiting[first + i]], waiting[n_waiting] = tile[i], waiting[first + i]
                n_waiting += tile[i] >= n


@intrinsic
def _feistel(typing_context: Any, tile: Any, keys: Any, low_bits: Any, n_high: Any, n: Any) -> Any:
    """Puts the uint32 at the address `tile` through the rounds, and returns whether any result is `n` or more.

    Each round waits for the last one's multiplies, so it takes several vectors at once to keep a processor busy. They
    are written with LLVM's vector types, since its auto-vectoriser takes too few.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        def each(value: Any) -> Any:
            if isinstance(value, int):
                return _VECTOR([value] * _LANES)
            return b.shuffle_vector(b.insert_element(each(0), b.trunc(value, _WORD), _WORD(0)), each(0), each(0))

        def hash16(digit: Any, number: int) -> Any:
            key = b.load(b.gep(b.inttoptr(arguments[1], _WORD.as_pointer()), [_WORD(number)]))
            x = b.mul(b.xor(digit, each(key)), each(0x85EBCA6B))
            return b.lshr(b.mul(b.xor(x, b.lshr(x, each(15))), each(0xC2B2AE35)), each(16))

        address, (bits, base, end) = b.inttoptr(arguments[0], _VECTOR.as_pointer()), map(each, arguments[2:])
        index, mask = b.load(address, align=4), b.sub(b.shl(each(1), bits), each(1))
        high, low = b.lshr(index, bits), b.and_(index, mask)
        for number in range(0, _ROUNDS, 2):
            high = b.add(high, b.lshr(b.mul(hash16(low, number), base), each(16)))
            high = b.select(b.icmp_unsigned("<", b.sub(high, base), high), b.sub(high, base), high)
            low = b.and_(b.add(low, hash16(high, number + 1)), mask)
        result = b.or_(b.shl(high, bits), low)
        b.store(result, address, align=4)
        flags = b.bitcast(b.icmp_unsigned(">=", result, end), ir.IntType(_LANES))
        return b.icmp_unsigned("!=", flags, flags.type(0))

    return numba.boolean(*[numba.int64] * 5), generate
