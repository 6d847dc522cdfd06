"""Lists of numbers, kept flat with offsets, as Arrow keeps them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from raykg.checks import frozen
from raykg.kernels.kernel import Array


class Ragged(NamedTuple):
    """List i is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array
    """int64 [list + 1], from 0."""

    @classmethod
    def of_lengths(cls, values: Array, lengths: Array) -> Ragged:
        """Cuts `values` into consecutive lists of these lengths."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(frozen(values), frozen(offsets))

    @classmethod
    def from_arrow(cls, name: str, lists: Any) -> Ragged:
        """From an Arrow array, or chunked array, of lists. `name` is for errors."""
        import pyarrow.compute as pc  # not at the top: actors can do without it

        lengths = without_nulls(name, pc.list_value_length(lists))
        values = pc.list_flatten(lists)
        if values.null_count:
            sample = np.searchsorted(lengths.cumsum(), _first_null(values), side="right")
            raise ValueError(f"{name} has a null inside sample {sample}; fill or drop it")
        return cls.of_lengths(without_nulls(name, values), lengths)

    @property
    def lengths(self) -> Array:
        """int64 [list]: each list's length."""
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        """The size of the values and the offsets together."""
        return self.values.nbytes + self.offsets.nbytes

    def part(self, lists: range) -> Ragged:
        """Some consecutive lists, on the same values."""
        offsets = self.offsets[lists.start : lists.stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], frozen(offsets - offsets[0]))


def without_nulls(name: str, numbers: Any) -> Array:
    """A copy of an Arrow array of numbers. NumPy alone would turn a null into NaN and the rest into floats."""
    if numbers.null_count:
        raise ValueError(f"{name} is null in sample {_first_null(numbers)}; fill or drop it")
    # Arrow may share its memory with an array that its owner goes on to change.
    return frozen(np.asarray(numbers).copy())


def _first_null(array: Any) -> int:
    return int(np.argmax(np.asarray(array.is_null())))
