"""The random streams of plain batches, in which one batch's draws are always made together.

The stream of (key, batch number) is eight SFC64 generators (Doty-Humphrey, PractRand) side by side, and a ninth that
replaces rejected draws. Philox gives their starting states. Each output is two 32-bit words, low half first, and a word
becomes a draw by Lemire's method, so draws are exactly uniform. Any change to them needs a new STREAM_VERSION.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from raykg.kernels.kernel import Array, inline, intrinsic, kernel, prepare_to_write
from raykg.kernels.philox import TILE, philox_tile
from raykg.kernels.streams import unfair_below

_LANES = 8
_AT_ONCE = 2 * _LANES
_CHUNK = 16 * _AT_ONCE  # draws that are made before looking for rejected ones
_SPARE = 4 * _LANES  # where the ninth generator's state starts
_REJECTED = -1
_STATE, _DRAWS = ir.VectorType(ir.IntType(64), _LANES), ir.VectorType(ir.IntType(32), _AT_ONCE)


@kernel
def draw_uniform(out: Array, key: int, numbers: Array, count: int) -> None:
    """Fills `out`, [batch, draw], with draws below `count`. `numbers` are the batches' numbers."""
    rest = np.empty(_AT_ONCE, out.dtype)
    for batch in range(len(numbers)):
        state = new_stream(key, numbers[batch])
        _draw(out[batch], state, count, rest)


@kernel
def draw_from_pools(out: Array, key: int, numbers: Array, starts: Array, counts: Array, members: Array) -> None:
    """Fills `out`, [batch, row, draw], from `members[start : start + count]`, with a start and count for each row."""
    rest = np.empty(_AT_ONCE, out.dtype)
    for batch in range(len(numbers)):
        state = new_stream(key, numbers[batch])
        for row in range(out.shape[1]):
            _draw(out[batch, row], state, np.int64(counts[batch, row]), rest)  # type: ignore[arg-type]
        # In a loop of their own, the look-ups do not wait for one another.
        for row in range(out.shape[1]):
            start = starts[batch, row]
            for k in range(out.shape[2]):
                out[batch, row, k] = members[np.uint64(start + out[batch, row, k])]


@kernel
def new_stream(key: int, number: int) -> Array:
    """The state of the stream of batch `number`."""
    state = np.empty(TILE, np.uint64)
    for tile in range(2):
        philox_tile(np.int64(state.ctypes.data) + 4 * TILE * tile, key, tile * TILE // 4, 0, 0, number)
    return state


@kernel
def _draw(out: Array, state: Array, count: int, rest: Array) -> None:
    """Uses up whole rounds of the eight generators. `rest` has room for the last round."""
    unfair = unfair_below(count)
    for first in range(0, len(out), _CHUNK):
        n_rounds, n_left = divmod(min(_CHUNK, len(out) - first), _AT_ONCE)
        prepare_to_write(np.int64(out.ctypes.data) + out.itemsize * first, out.itemsize * n_rounds * _AT_ONCE)
        is_rejected = _rounds(out, first, n_rounds, state.ctypes.data, count, unfair)
        end = first + n_rounds * _AT_ONCE
        if n_left:
            is_rejected |= _rounds(rest, 0, 1, state.ctypes.data, count, unfair)
            for i in range(n_left):
                out[end + i] = rest[i]
        for i in range(first, end + n_left if is_rejected else first):
            if out[np.uint64(i)] == _REJECTED:
                out[np.uint64(i)] = draw_one(state, count)


@inline
def draw_one(state: Array, count: int) -> int:
    """One draw below `count`, from the ninth generator."""
    product = (_next_spare(state) >> np.uint64(32)) * np.uint64(count)
    while np.uint32(product) < count and np.uint32(product) < unfair_below(count):
        product = (_next_spare(state) >> np.uint64(32)) * np.uint64(count)
    return np.int64(product >> np.uint64(32))  # type: ignore[return-value]


@inline
def _next_spare(state: Array) -> np.uint64:
    a, b, c, counter = state[_SPARE], state[_SPARE + 1], state[_SPARE + 2], state[_SPARE + 3]
    result: np.uint64 = a + b + counter
    state[_SPARE], state[_SPARE + 1] = b ^ (b >> np.uint64(11)), c + (c << np.uint64(3))
    state[_SPARE + 2] = ((c << np.uint64(24)) | (c >> np.uint64(40))) + result
    state[_SPARE + 3] = counter + np.uint64(1)
    return result


@intrinsic
def _rounds(typing_context: Any, out: Any, first: Any, n_rounds: Any, state: Any, count: Any, unfair: Any) -> Any:
    """Writes draws from `out[first]` on, with _REJECTED for an unfair word, and returns whether there was one.

    It is written with LLVM's vector types, so that the generators' states stay in registers.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        def each(value: int) -> Any:
            return _STATE([value] * _LANES)

        def broadcast(value: Any) -> Any:
            return b.shuffle_vector(
                b.insert_element(each(0), value, zero), each(0), ir.VectorType(zero.type, _LANES)(None)
            )

        def halves(even: Any, odd: Any) -> Any:
            return b.bitcast(b.or_(b.and_(even, low), b.and_(odd, b.not_(low))), _DRAWS)

        zero, low = ir.IntType(32)(0), each(0xFFFFFFFF)
        start = b.gep(context.make_array(out)(context, b, arguments[0]).data, [arguments[1]])
        target = b.bitcast(start, ir.VectorType(ir.IntType(out.dtype.bitwidth), _AT_ONCE).as_pointer())
        saved = [b.gep(b.inttoptr(arguments[3], _STATE.as_pointer()), [zero.type(part)]) for part in range(4)]
        held = [cgutils.alloca_once_value(b, b.load(part, align=8)) for part in saved]
        count, unfair = b.and_(broadcast(arguments[4]), low), broadcast(arguments[5])
        unfair, least = halves(unfair, b.shl(unfair, each(32))), cgutils.alloca_once_value(b, _DRAWS([-1] * _AT_ONCE))
        with cgutils.for_range(b, arguments[2]) as loop:
            x, y, z, counter = map(b.load, held)
            result, turned = b.add(b.add(x, y), counter), b.or_(b.shl(z, each(24)), b.lshr(z, each(40)))
            following = b.xor(y, b.lshr(y, each(11))), b.add(z, b.shl(z, each(3))), b.add(turned, result)
            for value, place in zip((*following, b.add(counter, each(1))), held):
                b.store(value, place)
            even, odd = b.mul(b.and_(result, low), count), b.mul(b.lshr(result, each(32)), count)
            fractions, so_far = halves(even, b.shl(odd, each(32))), b.load(least)
            b.store(b.select(b.icmp_unsigned("<", fractions, so_far), fractions, so_far), least)
            is_unfair = b.icmp_unsigned("<", fractions, unfair)
            draws = b.select(is_unfair, _DRAWS([_REJECTED] * _AT_ONCE), halves(b.lshr(even, each(32)), odd))
            b.store(b.sext(draws, target.type.pointee), b.gep(target, [loop.index]), align=4)
        for place, part in zip(held, saved):
            b.store(b.load(place), part, align=8)
        flags = b.bitcast(b.icmp_unsigned("<", b.load(least), unfair), ir.IntType(_AT_ONCE))
        return b.icmp_unsigned("!=", flags, flags.type(0))

    return numba.boolean(out, *[numba.int64] * 5), generate
