"""How the fields of a run of steps lie in one slot's bytes, and in as few bits as hold them on the network."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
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


_ALIGNMENT = 64


class ArraySpec(NamedTuple):
    """One step's array. In a slot, the steps of a run are joined along the first axis."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        """The size of such an array."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Stripes(NamedTuple):
    """A region of a flattened field: the cells from each of `starts` to below the matching one of `ends`."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def views(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """The stripes of a field, each as a view."""
        cells = array.reshape(-1)
        return [cells[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist())]


class Patch(NamedTuple):
    """What one actor wrote to `field[region]`."""

    field: str
    region: Any
    values: Packed | NDArray[Any]

    @classmethod
    def cut(cls, arrays: Mapping[str, NDArray[Any]], field: str, region: Any) -> Patch:
        """Copies a region out of the arrays that a worker wrote."""
        if isinstance(region, Stripes):
            return cls(field, region, pack(np.concatenate(region.views(arrays[field]))))
        return cls(field, region, pack(arrays[field][region]))

    def paste(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Copies the values into the same region of the consumer's arrays."""
        values = unpack(self.values)
        if not isinstance(self.region, Stripes):
            arrays[self.field][self.region] = values
            return
        start = 0
        for stripe in self.region.views(arrays[self.field]):
            stripe[:] = values[start : start + len(stripe)]
            start += len(stripe)


class SlotLayout:
    """Room for up to `capacity` steps."""

    def __init__(self, fields: Mapping[str, ArraySpec], capacity: int) -> None:
        self.fields, self.capacity = dict(fields), capacity
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, field in fields.items():
            self.offsets[name] = self.nbytes
            self.nbytes += -(-field.nbytes * capacity // _ALIGNMENT) * _ALIGNMENT

    def carve(self, memory: NDArray[np.uint8], n_steps: int) -> dict[str, NDArray[Any]]:
        """Views of a slot's bytes."""
        arrays = {}
        for name, field in self.fields.items():
            start = self.offsets[name]
            flat = memory[start : start + field.nbytes * n_steps].view(field.dtype)
            arrays[name] = flat.reshape(n_steps * field.shape[0], *field.shape[1:])
        return arrays


class Output:
    """A slot's arrays as workers write them. It notes the regions written, for when they must be sent elsewhere."""

    def __init__(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.arrays = arrays
        self._written: list[tuple[str, Any]] = []

    def __contains__(self, field: str) -> bool:
        return field in self.arrays

    def claim(self, field: str, region: Any) -> NDArray[Any]:
        """A view of `field[region]`, all of which the caller must write."""
        self._written.append((field, region))
        view: NDArray[Any] = self.arrays[field][region]
        return view

    def claim_stripes(self, field: str, stripes: Stripes) -> NDArray[Any]:
        """The whole field, flattened, of which the caller must write those stripes."""
        self._written.append((field, stripes))
        return self.arrays[field].reshape(-1)

    def put(self, field: str, region: Any, values: Any) -> None:
        """Writes `values` to `field[region]`."""
        self._written.append((field, region))
        self.arrays[field][region] = values

    def patches(self) -> list[Patch]:
        """Copies of all that was written."""
        return [Patch.cut(self.arrays, field, region) for field, region in self._written]
