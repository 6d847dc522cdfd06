"""Writing lists, padded, into a run of batches whose widths differ.

List i of batch b has `lengths[b, i]` values, and fills `widths[b]` cells from `starts[b] + i * widths[b]`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from raykg.kernels.kernel import Array, kernel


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
