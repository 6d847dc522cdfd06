"""Cutting windows of samples into batches of similar length, and writing their lists padded.

List i of batch b has `lengths[b, i]` values, and fills `widths[b]` cells from `starts[b] + i * widths[b]`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from raykg.kernels.kernel import Array, kernel
from raykg.kernels.permutation import permuted


def cut_window(lengths: Array, size: int, key: int | None, window: int) -> list[Array]:
    """The places of each batch's samples, along the last axis of `lengths`. Earlier axes are sorted side by side.

    A `key` shuffles the batches, so that lengths do not climb through the window. A short batch stays last.
    """
    order = np.argsort(lengths, kind="stable")
    n_whole, left_over = divmod(order.shape[-1], size)
    turns = range(n_whole) if key is None else permuted(key, np.array([window]), n_whole, 0, n_whole)[0].tolist()
    return [order[..., turn * size : (turn + 1) * size] for turn in [*turns, *[n_whole] * bool(left_over)]]


def narrowed(lengths: Array) -> Array:
    """Lengths in the smallest type that holds them. NumPy sorts up to 16 bits by radix, in linear time."""
    return lengths.astype(np.min_scalar_type(int(lengths.max(initial=0))), copy=False)


@kernel
def write_lists(
    cells: Array, starts: Array, widths: Array, lengths: Array, rows: Array, values: Array, offsets: Array, padding: Any
) -> None:
    """Copies list `rows[b, i]` of `values` and `offsets` into its cells, and fills the rest with `padding`."""
    for batch in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            at, first = starts[batch] + i * widths[batch], offsets[rows[batch, i]]
            for k in range(lengths[batch, i]):
                cells[np.uint64(at + k)] = values[np.uint64(first + k)]
            for k in range(lengths[batch, i], widths[batch]):
                cells[np.uint64(at + k)] = padding


@kernel
def write_mask(cells: Array, starts: Array, widths: Array, lengths: Array) -> None:
    """Makes the cells true that hold a value."""
    for batch in range(lengths.shape[0]):
        for i in range(lengths.shape[1]):
            at, length = starts[batch] + i * widths[batch], np.int32(lengths[batch, i])
            for k in range(widths[batch]):
                cells[np.uint64(at + k)] = np.int32(k) < length
