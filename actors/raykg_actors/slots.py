"""How the fields of a run of steps lie in one slot's bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raykg_actors.packing import Packed, pack, unpack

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
