"""Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), sixteen counters at a time.

It is written with LLVM's vector types because the plain loop, left to the auto-vectoriser, waits on its multiplies
and runs at half the speed. LLVM lowers these types for any processor, and the words are the same on all.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

import numba
from llvmlite import ir

from raykg.kernels.kernel import intrinsic

_ROUNDS = 7
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LANES = 16
# Which counter each lane takes. In this order, AVX2 interleaves the results without crossing halves of a register.
_LANE_COUNTERS = [group + lane for group in range(0, _LANES, 4) for lane in (0, 2, 1, 3)]
_WORD, _VECTOR = ir.IntType(32), ir.VectorType(ir.IntType(64), _LANES)

TILE = 4 * _LANES


@intrinsic
def philox_tile(typing_context: Any, address: Any, key: Any, c0: Any, c1: Any, c2: Any, c3: Any) -> Any:
    """Writes TILE uint32 at `address`: four for each of the counters (c0, c1, c2, c3), (c0 + 1, c1, c2, c3), ..."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _Lanes(builder)
        lanes.store(lanes.philox(*arguments[1:]), arguments[0])

    return numba.void(*[numba.int64] * 6), generate


@intrinsic
def scaled_tile(
    typing_context: Any, address: Any, key: Any, c0: Any, c1: Any, c2: Any, c3: Any, low: Any, count: Any, unfair: Any
) -> Any:
    """As `philox_tile`, but writes `low + (word * count >> 32)`, without the words ever leaving the registers.

    It returns false if any product's low half is below `unfair`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _Lanes(builder)
        low, count, unfair = map(lanes.broadcast, arguments[6:])
        products = [builder.mul(lanes.low(word), lanes.low(count)) for word in lanes.philox(*arguments[1:6])]
        lanes.store([lanes.high(product) for product in products], arguments[0], plus=low)
        return lanes.none_below(products, unfair)

    return numba.boolean(*[numba.int64] * 9), generate


class _Lanes:
    """Builds vector code. Each 32-bit word sits in the low half of a 64-bit lane, whose high half is ignored."""

    def __init__(self, builder: Any) -> None:
        self._b = builder

    def philox(self, *key_and_counter: Any) -> list[Any]:
        b = self._b
        key, x0, x1, x2, x3 = map(self.broadcast, key_and_counter)
        k0, k1 = key, self.high(key)
        x0 = b.add(x0, _VECTOR(_LANE_COUNTERS))
        for _ in range(_ROUNDS):
            p0, p1 = b.mul(self.low(x0), _constant(_MULTIPLIERS[0])), b.mul(self.low(x2), _constant(_MULTIPLIERS[1]))
            x0, x1, x2, x3 = b.xor(self.high(p1), b.xor(x1, k0)), p1, b.xor(self.high(p0), b.xor(x3, k1)), p0
            k0, k1 = b.add(k0, _constant(_KEY_STEPS[0])), b.add(k1, _constant(_KEY_STEPS[1]))
        return [x0, x1, x2, x3]

    def store(self, words: list[Any], address: Any, plus: Any = None) -> None:
        """Writes the four words of one counter after another."""
        front, back = self._pair(*words[:2]), self._pair(*words[2:])
        if plus is not None:
            front, back = (self._b.add(pair, self._pair(plus, plus)) for pair in (front, back))
        order = [_LANE_COUNTERS.index(counter) + half * _LANES for counter in range(_LANES) for half in (0, 1)]
        tile = self._shuffle(front, back, order)
        self._b.store(tile, self._b.inttoptr(address, tile.type.as_pointer()), align=4)

    def none_below(self, words: list[Any], bound: Any) -> Any:
        b, halves, bits = self._b, ir.VectorType(_WORD, 2 * _LANES), ir.IntType(2 * _LANES)
        least = reduce(lambda x, y: b.select(b.icmp_unsigned("<", x, y), x, y), [b.bitcast(x, halves) for x in words])
        below = b.icmp_unsigned("<", least, b.bitcast(self.low(bound), halves))  # no high half is below 0
        return b.icmp_unsigned("==", b.bitcast(below, bits), bits(0))

    def broadcast(self, value: Any) -> Any:
        return self._shuffle(self._b.insert_element(_constant(0), value, _WORD(0)), _constant(0), [0] * _LANES)

    def low(self, x: Any) -> Any:
        return self._b.and_(x, _constant(0xFFFFFFFF))

    def high(self, x: Any) -> Any:
        return self._b.lshr(x, _constant(32))

    def _pair(self, first: Any, second: Any) -> Any:
        return self._b.or_(self.low(first), self._b.shl(second, _constant(32)))

    def _shuffle(self, left: Any, right: Any, lanes: list[int]) -> Any:
        return self._b.shuffle_vector(left, right, ir.VectorType(_WORD, len(lanes))(lanes))


def _constant(value: int) -> Any:
    return _VECTOR([value] * _LANES)
