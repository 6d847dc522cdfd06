"""The ring: slots of memory that a consumer owns, and that actors on its machine write into.

It is an anonymous file (`memfd_create`), so the size of /dev/shm does not limit it, and the kernel frees it once its
last user is gone, however that user ends. An actor opens it through the consumer's /proc entry. One that
cannot sends what it has written as patches, in as few bits as hold the values.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import secrets
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_HEADER = mmap.PAGESIZE  # starts with the token
_MFD_CLOEXEC = 1
_ALIGNMENT = 64
_FEWEST_TO_PACK = 1 << 16  # a smaller array is only given a narrower dtype, which takes fewer calls to NumPy


class RingAddress(NamedTuple):
    """What another process on this machine needs to open a ring, and to know that it is the right one."""

    path: str
    token: str
    slot_bytes: int

    def is_live(self) -> bool:
        """Whether `path` leads to this very ring. On another machine it may lead anywhere, so ask before opening."""
        try:
            return os.readlink(self.path).startswith(f"/memfd:raykg-{self.token}")
        except OSError:
            return False


class _Slots:
    def __init__(self, memory: mmap.mmap, slot_bytes: int) -> None:
        self._memory, self.slot_bytes = memory, slot_bytes

    def slot(self, index: int) -> NDArray[np.uint8]:
        """A new array over the slot. Every view of it, and every tensor on a view, keeps that array alive."""
        return np.frombuffer(self._memory, np.uint8, self.slot_bytes, _HEADER + index * self.slot_bytes)


class Ring(_Slots):
    """The consumer's end. `address` is None if no other process can open it."""

    def __init__(self, n_slots: int, slot_bytes: int, shared: bool) -> None:
        self.n_slots = n_slots
        slot_bytes = in_whole_pages(slot_bytes)
        size, token = _HEADER + n_slots * slot_bytes, secrets.token_hex(16)
        self._file = anonymous_file(f"raykg-{token}") if shared else None
        try:
            super().__init__(_map(self._file, size), slot_bytes)
        except OSError as error:
            if self._file is not None:
                os.close(self._file)
            raise OSError(
                error.errno,
                f"cannot make the loader's ring of {size:,} bytes: {error.strerror}. Lower buffer_bytes, or raise this "
                "process's limits on file size, address space and open files (ulimit -f, -v and -n)",
            ) from error
        self._memory[: len(token)] = token.encode()
        self.address = None
        if self._file is not None:
            self.address = RingAddress(f"/proc/{os.getpid()}/fd/{self._file}", token, slot_bytes)

    def all_slots(self) -> NDArray[np.uint8]:
        """The bytes of all the slots, as one array."""
        return np.frombuffer(self._memory, np.uint8, offset=_HEADER)

    def wipe_token(self) -> None:
        """Makes the actors that write into this ring skip the runs that they have not begun."""
        self._memory[:_HEADER] = bytes(_HEADER)

    def close(self, held: Collection[int]) -> None:
        """Frees all but the `held` slots, which last until the last batch in any of them is dropped."""
        if self._file is not None:
            os.close(self._file)
            self.wipe_token()
        advice = getattr(mmap, "MADV_DONTNEED" if self._file is None else "MADV_REMOVE", None)
        if advice is not None:  # Windows and some sandboxes cannot free a part; the memory then goes with the mapping
            for index in set(range(self.n_slots)) - set(held):
                with contextlib.suppress(OSError):
                    self._memory.madvise(advice, _HEADER + index * self.slot_bytes, self.slot_bytes)
        del self._memory


class AttachedRing(_Slots):
    """An actor's end."""

    def __init__(self, address: RingAddress) -> None:
        with open(address.path, "r+b") as file:
            super().__init__(mmap.mmap(file.fileno(), 0), address.slot_bytes)
        self.address = address

    @classmethod
    def attach(cls, address: RingAddress | None) -> AttachedRing | None:
        """The ring, or None if this process cannot really write into it."""
        if address is None or os.environ.get("RAYKG_SHARED_MEMORY") == "0" or not address.is_live():
            return None
        try:
            ring = cls(address)
        except OSError:
            return None
        return ring if ring.has_token() else None

    def has_token(self) -> bool:
        """Whether the consumer still wants the ring filled."""
        token = self.address.token.encode()
        return self._memory[: len(token)] == token


def in_whole_pages(n_bytes: int) -> int:
    """Rounds a size up to whole pages of memory."""
    return -(-n_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _map(file: int | None, size: int) -> mmap.mmap:
    if file is None:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, so a forked child cannot write into it
    os.ftruncate(file, size)
    return mmap.mmap(file, size)


def anonymous_file(name: str) -> int | None:
    """The descriptor of a new, empty file in memory, or None if this system has no such files."""
    # Through libc, because some builds of Python 3.8 lack os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptor = -1 if create is None else int(create(name.encode(), _MFD_CLOEXEC))
    return descriptor if descriptor >= 0 else None


class ArraySpec(NamedTuple):
    """One step's array. In a slot, the steps of a run are joined along the first axis."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        """The size of such an array."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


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
