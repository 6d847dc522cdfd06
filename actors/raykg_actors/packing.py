"""Integers and flags in as few bits as hold them. Ray spends more on sending a byte than it costs to save one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEWEST_TO_PACK = 1 << 16  # a smaller array is only given a narrower dtype, which takes fewer calls to NumPy


class Packed(NamedTuple):
    """An array's values, cut into as many rows as a word has bits. Each column of those lies in a column of `words`."""

    words: NDArray[Any]
    """Unsigned, [bit of a value, column]."""
    shape: tuple[int, ...]


def pack(values: NDArray[Any]) -> Packed | NDArray[Any]:
    """A copy of `values` for `unpack`."""
    if values.dtype.kind not in "biu" or not values.size:
        return values.copy()
    values = values.copy()  # every pass below is quicker over contiguous values
    unsigned = values.view(f"u{values.itemsize}").reshape(-1)  # a negative number counts as huge
    bits = max(int(unsigned.max()).bit_length(), 1)
    if bits == 8 * values.itemsize:
        return values
    dtype = np.min_scalar_type((1 << bits) - 1)
    width = 8 * dtype.itemsize
    if values.size < _FEWEST_TO_PACK or bits == width:
        return values.astype(dtype)
    padded = np.pad(unsigned, (0, -values.size % width)) if values.size % width else unsigned
    rows = padded.astype(dtype, copy=False).reshape(width, -1)
    words = np.zeros((bits, rows.shape[1]), dtype)
    for row, word, shift in _places(rows, bits):
        words[word] |= row << shift
        if shift + bits > width:
            np.right_shift(row, width - shift, out=words[word + 1])
    return Packed(words, values.shape)


def unpack(packed: Packed | NDArray[Any]) -> NDArray[Any]:
    """The values that `pack` was given, perhaps in a narrower dtype."""
    if not isinstance(packed, Packed):
        return packed
    words, bits, width = packed.words, len(packed.words), 8 * packed.words.itemsize
    rows = np.empty((width, words.shape[1]), words.dtype)
    for row, word, shift in _places(rows, bits):
        np.right_shift(words[word], shift, out=row)
        if shift + bits > width:
            row |= words[word + 1] << (width - shift)
        row &= (1 << bits) - 1
    return rows.reshape(-1)[: math.prod(packed.shape)].reshape(packed.shape)


def _places(rows: NDArray[Any], bits: int) -> Iterator[tuple[NDArray[Any], int, int]]:
    """Each row, with the row of words in which its bits start, and where in those words."""
    return ((row, *divmod(number * bits, len(rows))) for number, row in enumerate(rows))
