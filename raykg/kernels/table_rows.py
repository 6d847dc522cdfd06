"""Reading and updating scattered rows of a float32 table.

A large table's rows are in no cache, so each loop starts to load the rows that it will reach a little later.
"""

from __future__ import annotations

import mmap
from typing import Any

import numba
import numpy as np

from raykg.kernels.kernel import Array, inline, intrinsic, kernel, prefetch

SGD, ADAGRAD, ROW_ADAGRAD = range(3)

_EPSILON = np.float32(1e-10)
_CACHE_LINE, _BYTES_AHEAD = 64, 4096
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
def gather_rows(table: Array, ids: Array, out: Array) -> None:
    """Copies the rows `ids` of `table` [entity, dim] to `out` [id, dim]."""
    dim, start, target = table.shape[1], np.int64(table.ctypes.data), np.int64(out.ctypes.data)
    ahead = _rows_ahead(dim)
    for i in range(len(ids)):
        _prefetch_row(start, ids[min(i + ahead, len(ids) - 1)], dim)
        row, copy = _row(start, ids[i], dim), _row(target, i, dim)
        for column in range(dim):
            copy[column] = row[column]


@kernel
def update_rows(table: Array, sums: Array, ids: Array, gradients: Array, optimizer: int, rate: float) -> None:
    """Sums each entity's gradients, in their order, and updates its row once.

    Args:
        table: float32 [entity, dim].
        sums: The optimizer's state, float32 [entity, width]. The width is 0 for SGD, dim for ADAGRAD and else 1.
        ids: int64 [use]: the entities, which may repeat.
        gradients: int64 [part, 2]: the address and length of each array, float32 [length, dim], of the uses in turn.
            They stay where autograd left them, since joining them would take as long as the update.
        optimizer: SGD, ADAGRAD or ROW_ADAGRAD.
        rate: The learning rate.
    """
    dim, width, lr = table.shape[1], sums.shape[1], np.float32(rate)
    rows_start, sums_start = np.int64(table.ctypes.data), np.int64(sums.ctypes.data)
    addresses, (firsts, following) = _row_addresses(gradients, len(ids), dim), _link_repeats(ids)
    scratch, ahead = np.empty(dim, np.float32), _rows_ahead(dim + width)
    for i in range(len(firsts)):
        coming = firsts[min(i + ahead, len(firsts) - 1)]
        _prefetch_row(rows_start, ids[coming], dim)
        _prefetch_row(sums_start, ids[coming], width)
        use = firsts[i]
        row, state = _row(rows_start, ids[use], dim), _row(sums_start, ids[use], width)
        gradient = _floats_at(addresses[use])
        if following[use]:
            for column in range(dim):
                scratch[column] = gradient[column]
            while following[use]:
                use = following[use]
                repeat = _floats_at(addresses[use])
                for column in range(dim):
                    scratch[column] += repeat[column]
            gradient = _floats_at(np.int64(scratch.ctypes.data))
        _update_row(row, state, gradient, dim, optimizer, lr)
    scratch[0] = 0  # Numba frees an array after its last use by name.


@inline
def _update_row(row: Any, state: Any, gradient: Any, dim: int, optimizer: int, lr: np.float32) -> None:
    if optimizer == ADAGRAD:
        for column in range(dim):
            value = gradient[column]
            total = state[column] + value * value
            state[column] = total
            row[column] -= lr * (value / (np.sqrt(total) + _EPSILON))
        return
    scale = lr
    if optimizer == ROW_ADAGRAD:
        squares = np.float32(0)
        for column in range(dim):
            squares = _add_in_any_order(squares, gradient[column] * gradient[column])
        state[0] += squares / np.float32(dim)
        scale = lr / (np.sqrt(state[0]) + _EPSILON)
    for column in range(dim):
        row[column] -= scale * gradient[column]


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
    for address in range(first & -_CACHE_LINE, first + 4 * width, _CACHE_LINE):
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
