"""Reading and updating scattered rows of a float32 table, on torch's threads.

Between torch's operations its threads spin, so they start at once, and threads of our own would compete with them.

A large table's rows are in no cache, so each loop starts to load the rows that it will reach a little later.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from raykg.kernels.kernel import CACHE_LINE, Array, inline, intrinsic, kernel, prefetch

ONE_THREAD = 0


def find_threads(library: str) -> int:
    """The address of `torch_parallel_for`, which torch's stable C interface has from 2.10 on, or else ONE_THREAD."""
    try:
        return ctypes.cast(ctypes.CDLL(library).torch_parallel_for, ctypes.c_void_p).value or ONE_THREAD
    except (OSError, AttributeError):
        return ONE_THREAD


@intrinsic
def share_out(typing_context: Any, threads: Any, count: Any, fewest: Any, part: Any, arguments: Any) -> Any:
    """Calls the kernel `part(first, end, *arguments)` for runs of `range(count)`, and returns when all are done.

    `threads` is what `find_threads` gave. A count of up to `fewest` is not divided. `part` must not raise.
    """
    called = part.get_call_type(typing_context, (numba.int64, numba.int64, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, end, grain, _, packed = values
        compiled, word = part.dispatcher.overloads[called.args], ir.IntType(64)
        context.add_linking_libs([compiled.library])
        callback_type = ir.FunctionType(ir.VoidType(), [word, word, packed.type.as_pointer()])
        callback = ir.Function(builder.module, callback_type, builder.module.get_unique_name("part"))
        callback.linkage = "internal"
        inside = ir.IRBuilder(callback.append_basic_block())
        unpacked = cgutils.unpack_tuple(inside, inside.load(callback.args[2]))
        context.call_internal_no_propagate(inside, compiled.fndesc, called, [*callback.args[:2], *unpacked])
        inside.ret_void()

        shared = cgutils.alloca_once_value(builder, packed)
        parallel_for = ir.FunctionType(ir.IntType(32), [word, word, word, callback.type, shared.type]).as_pointer()
        with builder.if_else(builder.icmp_signed("==", address, word(ONE_THREAD))) as (alone, together):
            with alone:
                builder.call(callback, [word(0), end, shared])
            with together:
                builder.call(builder.inttoptr(address, parallel_for), [word(0), end, grain, callback, shared])

    return numba.void(numba.int64, numba.int64, numba.int64, part, arguments), generate


SGD, ADAGRAD, ROW_ADAGRAD = range(3)

_EPSILON = np.float32(1e-10)
_BYTES_AHEAD = 8192
_VALUES_FOR_A_THREAD, _TILE = 1 << 15, 8
_PAGE, _WILL_NEED = mmap.PAGESIZE, getattr(mmap, "MADV_WILLNEED", 0)
_madvise = numba.types.ExternalFunction("madvise", numba.int32(numba.int64, numba.int64, numba.int32))


@kernel
def all_below(ids: Array, end: int) -> bool:
    """Whether all int64 `ids` are from 0 to below `end`."""
    highest = np.uint64(0)
    for i in range(len(ids)):
        highest = max(highest, np.uint64(ids[i]))
    return bool(highest < np.uint64(end))


@kernel
def gather_rows(threads: int, table: Array, ids: Array, out: Array) -> None:
    """Copies the rows `ids` of `table` [entity, dim] to `out` [id, dim]."""
    share_out(threads, len(ids), _VALUES_FOR_A_THREAD // table.shape[1], _gather_part, (table, ids, out))


@kernel
def _gather_part(first: int, end: int, table: Array, ids: Array, out: Array) -> None:
    dim, start, target = table.shape[1], np.int64(table.ctypes.data), np.int64(out.ctypes.data)
    ahead = _rows_ahead(dim)
    for i in range(first, end):
        _prefetch_row(start, ids[min(i + ahead, end - 1)], dim)
        row, copy = _row(start, ids[i], dim), _row(target, i, dim)
        for column in range(dim):
            copy[column] = row[column]


@kernel
def update_rows(threads: int, table: Array, sums: Array, ids: Array, parts: Array, optimizer: int, lr: float) -> None:
    """Sums each entity's gradients, in their order, and updates its row once. Any threads give the same bytes.

    Args:
        threads: From `find_threads`.
        table: float32 [entity, dim].
        sums: The optimizer's state, float32 [entity, width]. The width is 0 for SGD, dim for ADAGRAD and else 1.
        ids: int64 [use]: the entities, which may repeat.
        parts: int64 [part, 2]: the address and length of each array, float32 [length, dim], of the uses' gradients in
            turn. They stay where autograd left them, since joining them would take as long as the update.
        optimizer: SGD, ADAGRAD or ROW_ADAGRAD.
        lr: The learning rate.
    """
    addresses, (firsts, following) = _row_addresses(parts, len(ids), table.shape[1]), _link_repeats(ids)
    arguments = table, sums, ids, addresses, firsts, following, optimizer, np.float32(lr)
    share_out(threads, len(firsts), _VALUES_FOR_A_THREAD // table.shape[1], _update_part, arguments)


@kernel
def _update_part(
    first: int,
    end: int,
    table: Array,
    sums: Array,
    ids: Array,
    addresses: Array,
    firsts: Array,
    following: Array,
    optimizer: int,
    lr: np.float32,
) -> None:
    """A row's rate waits on a sum, a root and a division. So a block's rates come first, and overlap each other."""
    dim, width = table.shape[1], sums.shape[1]
    rows_start, sums_start = np.int64(table.ctypes.data), np.int64(sums.ctypes.data)
    ahead = _rows_ahead(dim + width)
    totals, summed, rates = np.empty((ahead, dim), np.float32), np.empty(ahead, np.int64), np.full(ahead, lr)
    for block in range(first, end, ahead):
        size = min(ahead, end - block)
        for i in range(size):
            coming, use = ids[firsts[min(block + i + ahead, end - 1)]], firsts[block + i]
            _prefetch_row(rows_start, coming, dim)
            _prefetch_row(sums_start, coming, width)
            summed[i] = _summed(addresses, following, use, np.int64(totals.ctypes.data) + 4 * dim * i, dim)
            if optimizer == ROW_ADAGRAD:
                state = _row(sums_start, ids[use], 1)
                state[0] += _sum_of_squares(_floats_at(summed[i]), dim) / np.float32(dim)
                rates[i] = lr / (np.sqrt(state[0]) + _EPSILON)
        for i in range(size):
            entity, gradient, rate = ids[firsts[block + i]], _floats_at(summed[i]), rates[i]
            row, state = _row(rows_start, entity, dim), _row(sums_start, entity, width)
            if optimizer == ADAGRAD:
                for column in range(dim):
                    value = gradient[column]
                    state[column] = squares = state[column] + value * value
                    row[column] -= rate * (value / (np.sqrt(squares) + _EPSILON))
            else:
                for column in range(dim):
                    row[column] -= rate * gradient[column]


@inline
def _summed(addresses: Array, following: Array, first_use: int, room: np.int64, dim: int) -> Any:
    """The address of an entity's whole gradient: its only one, or the sum of several, which is written to `room`."""
    if not following[first_use]:
        return addresses[first_use]
    total, gradient, use = _floats_at(room), _floats_at(addresses[first_use]), following[first_use]
    for column in range(dim):
        total[column] = gradient[column]
    while use:
        gradient, use = _floats_at(addresses[use]), following[use]
        for column in range(dim):
            total[column] += gradient[column]
    return room


@inline
def _sum_of_squares(values: Any, count: int) -> np.float32:
    total = np.float32(0)
    for i in range(count):
        total = _add_in_any_order(total, values[i] * values[i])
    return total


@kernel
def _row_addresses(parts: Array, n_rows: int, dim: int) -> Array:
    addresses, first = np.empty(n_rows, np.int64), 0
    for part in range(len(parts)):
        for row in range(parts[part, 1]):
            addresses[first + row] = parts[part, 0] + 4 * dim * row
        first += parts[part, 1]
    return addresses


@kernel
def _link_repeats(ids: Array) -> tuple[Array, Array]:
    """The place of each distinct id's first use, and for each use the place of that id's next one, or 0."""
    bits = 2
    while 1 << bits < 4 * len(ids):
        bits += 1
    latest = np.zeros(1 << bits, np.uint32)  # a hash table of each id's latest place, plus one
    firsts, following, n_distinct = np.empty(len(ids), np.uint32), np.zeros(len(ids), np.uint32), 0
    for use in range(len(ids)):
        slot = np.uint64(ids[use]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
        while latest[slot] and ids[latest[slot] - 1] != ids[use]:
            slot = (slot + np.uint64(1)) & np.uint64(len(latest) - 1)
        if latest[slot]:
            following[latest[slot] - 1] = use
        else:
            firsts[n_distinct] = use
            n_distinct += 1
        latest[slot] = use + 1
    return firsts[:n_distinct], following


@kernel
def transpose(threads: int, source: Array, out: Array) -> None:
    """Copies float32 `source` [group, dim, row] to `out` [group, row, dim], several times as fast as torch does."""
    share_out(threads, len(source), _VALUES_FOR_A_THREAD // source[0].size, _transpose_part, (source, out))


@kernel
def _transpose_part(first: int, end: int, source: Array, out: Array) -> None:
    _, dim, n_rows = source.shape
    start, target = np.int64(source.ctypes.data), np.int64(out.ctypes.data)
    tiled_rows, tiled_columns = n_rows - n_rows % _TILE, dim - dim % _TILE
    for group in range(first, end):
        for row in range(0, tiled_rows, _TILE):
            for column in range(0, tiled_columns, _TILE):
                read, written = (group * dim + column) * n_rows + row, (group * n_rows + row) * dim + column
                _transpose_tile(start + 4 * read, 4 * n_rows, target + 4 * written, 4 * dim)
        for row in range(n_rows):
            for column in range(tiled_columns if row < tiled_rows else 0, dim):
                out[group, row, column] = source[group, column, row]


@kernel
def request_pages(table: Array, ids: Array) -> None:
    """Asks the system to read these rows of a mapped table, all at once. Page faults would read one after another."""
    start, row_bytes = np.int64(table.ctypes.data), 4 * table.shape[1]
    for entity in ids:
        first = start + entity * row_bytes
        _madvise(first - first % _PAGE, first % _PAGE + row_bytes, _WILL_NEED)


@inline
def _rows_ahead(width: int) -> int:
    return max(_BYTES_AHEAD // (4 * width), 1)


@inline
def _prefetch_row(start: np.int64, row: int, width: int) -> None:
    first = start + 4 * width * row
    for address in range(first & -CACHE_LINE, first + 4 * width, CACHE_LINE):
        prefetch(address)


@inline
def _row(start: np.int64, row: int, width: int) -> Any:
    return _floats_at(start + 4 * width * row)


@intrinsic
def _floats_at(typing_context: Any, address: Any) -> Any:
    """A pointer to float32, which unlike a view of an array has no references to count."""
    pointer = numba.types.CPointer(numba.float32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(numba.int64), generate


@intrinsic
def _add_in_any_order(typing_context: Any, total: Any, term: Any) -> Any:
    """An addition that the compiler may reorder, which lets it vectorise a sum."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=("reassoc",))

    return numba.float32(numba.float32, numba.float32), generate


@intrinsic
def _transpose_tile(typing_context: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Transposes a square of float32 in registers, by interleaving its halves again and again. Strides are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def line(start: Any, stride: Any, number: int) -> Any:
            address = builder.add(start, builder.mul(stride, stride.type(number)))
            return builder.inttoptr(address, ir.VectorType(ir.FloatType(), _TILE).as_pointer())

        half, order = _TILE // 2, ir.VectorType(ir.IntType(32), _TILE)
        zips = [order([first + lane // 2 + lane % 2 * _TILE for lane in range(_TILE)]) for first in (0, half)]
        lines = [builder.load(line(arguments[0], arguments[1], number), align=4) for number in range(_TILE)]
        for _ in range(half.bit_length()):
            lines = [builder.shuffle_vector(lines[i], lines[i + half], each) for i in range(half) for each in zips]
        for number, values in enumerate(lines):
            builder.store(values, line(arguments[2], arguments[3], number), align=4)

    return numba.void(*[numba.int64] * 4), generate
