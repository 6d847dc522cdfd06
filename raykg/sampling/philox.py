"""Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011), sixteen counters at a time.

It is written with LLVM's vector types because the plain loop, left to the auto-vectoriser, waits on its multiplies
and runs at half the speed. LLVM lowers these types for any processor, and the words are the same on all.
"""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir

from raykg.sampling.kernel import intrinsic

_ROUNDS = 7
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LANES = 16
# Which counter each lane takes. In this order, AVX2 interleaves the results without crossing halves of a register.
_LANE_COUNTERS = [group + lane for group in range(0, _LANES, 4) for lane in (0, 2, 1, 3)]

TILE = 4 * _LANES


@intrinsic
def philox_tile(typing_context: Any, address: Any, key: Any, c0: Any, c1: Any, c2: Any, c3: Any) -> Any:
    """Writes TILE uint32 at `address`: four for each of the counters (c0, c1, c2, c3), (c0 + 1, c1, c2, c3), ..."""
    return numba.void(*[numba.int64] * 6), _generate


def _generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
    # Each 32-bit word sits in the low half of a 64-bit lane. The high half is ignored until a product fills it.
    vector, index = ir.VectorType(ir.IntType(64), _LANES), ir.IntType(32)

    def constant(value: int) -> Any:
        return vector([value] * _LANES)

    def shuffle(left: Any, right: Any, lanes: list[int]) -> Any:
        return b.shuffle_vector(left, right, ir.VectorType(index, len(lanes))(lanes))

    def broadcast(value: Any) -> Any:
        return shuffle(b.insert_element(constant(0), value, index(0)), constant(0), [0] * _LANES)

    def low(x: Any) -> Any:
        return b.and_(x, constant(0xFFFFFFFF))

    def high(x: Any) -> Any:
        return b.lshr(x, constant(32))

    key, x0, x1, x2, x3 = map(broadcast, arguments[1:])
    k0, k1 = key, high(key)
    x0 = b.add(x0, vector(_LANE_COUNTERS))
    for _ in range(_ROUNDS):
        p0, p1 = b.mul(low(x0), constant(_MULTIPLIERS[0])), b.mul(low(x2), constant(_MULTIPLIERS[1]))
        x0, x1, x2, x3 = b.xor(high(p1), b.xor(x1, k0)), p1, b.xor(high(p0), b.xor(x3, k1)), p0
        k0, k1 = b.add(k0, constant(_KEY_STEPS[0])), b.add(k1, constant(_KEY_STEPS[1]))

    front, back = (b.or_(low(x), b.shl(y, constant(32))) for x, y in ((x0, x1), (x2, x3)))
    order = [_LANE_COUNTERS.index(counter) + half * _LANES for counter in range(_LANES) for half in (0, 1)]
    words = shuffle(front, back, order)
    b.store(words, b.inttoptr(arguments[0], words.type.as_pointer()), align=4)
