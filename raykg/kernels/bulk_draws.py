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

from raykg.kernels.kernel import CACHE_LINE, WRITES_AHEAD, Array, emit_prefetch, inline, intrinsic, kernel, prefetch
from raykg.kernels.philox import TILE, philox_tile
from raykg.kernels.streams import unfair_below

_LANES = 8
AT_ONCE = 2 * _LANES
_SPARE = 4 * _LANES  # where the ninth generator's state starts
_REJECTED = -1
_LOOK_AHEAD = 256  # draws
_STATE, _DRAWS = ir.VectorType(ir.IntType(64), _LANES), ir.VectorType(ir.IntType(32), AT_ONCE)


@kernel
def draw_uniform(out: Array, key: int, numbers: Array, count: int) -> None:
    """Fills `out`, [batch, draw], with draws below `count`. `numbers` are the batches' numbers."""
    rest = np.empty(AT_ONCE, out.dtype)
    for batch in range(len(numbers)):
        state = new_stream(key, numbers[batch])
        draw_next(out[batch], state, count, rest)


@kernel
def draw_from_pools(out: Array, key: int, numbers: Array, starts: Array, counts: Array, members: Array) -> None:
    """Fills `out`, [batch, row, draw], from `members[start : start + count]`, with a start and count for each row.

    If there are no `members`, the pools are those ranges themselves.
    """
    rest, (_, n_rows, width) = np.empty(AT_ONCE, out.dtype), out.shape
    address, lag = np.int64(members.ctypes.data), 1 + _LOOK_AHEAD // width
    for batch in range(len(numbers)):
        state = new_stream(key, numbers[batch])
        for row in range(n_rows + lag):
            if row < n_rows:
                start, count = np.int64(starts[batch, row]), np.int64(counts[batch, row])
                draw_next(out[batch, row], state, count, rest)  # type: ignore[arg-type]
                if not len(members):
                    for k in range(width):
                        out[batch, row, k] += start
                elif 4 * count < CACHE_LINE * width:  # the whole pool is in fewer cache lines than the draws may be
                    for offset in range(0, 4 * count + CACHE_LINE - 1, CACHE_LINE):
                        prefetch(address + 4 * start + offset)
                else:
                    for k in range(width):
                        prefetch(address + 4 * (start + out[batch, row, k]))
            if row >= lag and len(members):  # these members have arrived by now
                done = np.uint64(row - lag)
                start = starts[batch, done]
                for k in range(width):
                    out[batch, done, k] = members[np.uint64(start + out[batch, done, k])]


@kernel
def new_stream(key: int, number: int) -> Array:
    """The state of the stream of batch `number`."""
    state = np.empty(TILE, np.uint64)
    for tile in range(2):
        philox_tile(np.int64(state.ctypes.data) + 4 * TILE * tile, key, tile * TILE // 4, 0, 0, number)
    return state


@kernel
def draw_next(out: Array, state: Array, count: int, rest: Array) -> None:
    """Fills `out` with a stream's next draws. It uses up whole rounds of AT_ONCE, and `rest` has room for one."""
    unfair, done = unfair_below(count), 0
    while done < len(out):
        n_rounds = (len(out) - done) // AT_ONCE
        if n_rounds:
            n_fair = _rounds(out, done, n_rounds, rest, state.ctypes.data, count, unfair)
            done += n_fair * AT_ONCE
            if n_fair == n_rounds:
                continue
        else:
            _rounds(rest, 0, 1, rest, state.ctypes.data, count, unfair)
        for i in range(min(AT_ONCE, len(out) - done)):
            out[np.uint64(done + i)] = draw_one(state, count) if rest[i] == _REJECTED else rest[i]
        done += AT_ONCE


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
def _rounds(
    typing_context: Any, out: Any, first: Any, n_rounds: Any, rest: Any, state: Any, count: Any, unfair: Any
) -> Any:
    """Writes rounds of draws from `out[first]` on, until one has an unfair word, and returns how many it wrote.

    That one goes to `rest`, with _REJECTED for each such word. It is written with LLVM's vector types, so that the
    generators' states stay in registers.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        def each(value: int) -> Any:
            return _STATE([value] * _LANES)

        def broadcast(value: Any) -> Any:
            return b.shuffle_vector(
                b.insert_element(each(0), value, zero), each(0), ir.VectorType(zero.type, _LANES)(None)
            )

        def halves(even: Any, odd: Any, half: int) -> Any:
            """The low or the high half of each number, from `even` and `odd` in turn."""
            order = [2 * lane + half + side for lane in range(_LANES) for side in (0, AT_ONCE)]
            return b.shuffle_vector(b.bitcast(even, _DRAWS), b.bitcast(odd, _DRAWS), _DRAWS(order))

        zero, low = ir.IntType(32)(0), each(0xFFFFFFFF)
        a_round = ir.VectorType(ir.IntType(out.dtype.bitwidth), AT_ONCE)
        start = b.gep(context.make_array(out)(context, b, arguments[0]).data, [arguments[1]])
        aside = context.make_array(rest)(context, b, arguments[3]).data
        target, aside = (b.bitcast(address, a_round.as_pointer()) for address in (start, aside))
        saved = [b.gep(b.inttoptr(arguments[4], _STATE.as_pointer()), [zero.type(part)]) for part in range(4)]
        held = [cgutils.alloca_once_value(b, b.load(part, align=8)) for part in saved]
        count, unfair = b.and_(broadcast(arguments[5]), low), broadcast(arguments[6])
        unfair, n_fair = halves(unfair, unfair, 0), cgutils.alloca_once_value(b, arguments[2])
        with cgutils.for_range(b, arguments[2]) as loop:
            x, y, z, counter = map(b.load, held)
            result, turned = b.add(b.add(x, y), counter), b.or_(b.shl(z, each(24)), b.lshr(z, each(40)))
            following = b.xor(y, b.lshr(y, each(11))), b.add(z, b.shl(z, each(3))), b.add(turned, result)
            for value, place in zip((*following, b.add(counter, each(1))), held):
                b.store(value, place)
            even, odd = b.mul(b.and_(result, low), count), b.mul(b.lshr(result, each(32)), count)
            is_unfair = b.icmp_unsigned("<", halves(even, odd, 0), unfair)
            draws, flags = halves(even, odd, 1), b.bitcast(is_unfair, ir.IntType(AT_ONCE))
            with cgutils.if_unlikely(b, b.icmp_unsigned("!=", flags, flags.type(0))):
                b.store(b.sext(b.select(is_unfair, _DRAWS([_REJECTED] * AT_ONCE), draws), a_round), aside, align=4)
                b.store(loop.index, n_fair)
                loop.do_break()
            place = b.gep(target, [loop.index])
            for line in range(0, out.dtype.bitwidth // 8 * AT_ONCE, CACHE_LINE):
                emit_prefetch(b, b.add(b.ptrtoint(place, ir.IntType(64)), ir.IntType(64)(WRITES_AHEAD + line)))
            b.store(b.sext(draws, a_round), place, align=4)
        for place, part in zip(held, saved):
            b.store(b.load(place), part, align=8)
        return b.load(n_fair)

    return numba.int64(out, numba.int64, numba.int64, rest, *[numba.int64] * 3), generate
