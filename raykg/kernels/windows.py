"""Sorting a window of samples by length, and cutting it into batches."""

from __future__ import annotations

import numpy as np

from raykg.kernels.kernel import Array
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
