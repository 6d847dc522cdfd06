"""Giving huge pages to large arrays in shared memory, which makes look-ups at random places quicker.

NumPy asks for huge pages for its own arrays, but Linux normally gives shared memory only small ones. Since version 6.1
it will join those on request. That helps only where an array's address and its place in the file are equal modulo the
size of a huge page, so the same memory is mapped a second time, at such an address. No copy remains.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
import weakref
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

_HUGE_PAGE = 2 << 20
_FEWEST_BYTES = 16 << 20  # The processor's cache of page addresses covers a smaller array anyway.
_MADV_COLLAPSE, _MREMAP_MAYMOVE_FIXED = 25, 3
_ATTEMPTS = 3  # it fails while another process is at the same page


def in_huge_pages(value: T) -> T:
    """Returns a read-only `value` that has just been unpickled: an array, or a named tuple or an object with arrays.

    The pages are joined in the background. Where that cannot be done, the arrays work as before.
    """
    if type(value) is np.ndarray:
        return cast(T, _mapped_again(value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return cast(T, value._make(map(in_huge_pages, value)))
    for name, part in list(getattr(value, "__dict__", {}).items()):
        if type(part) is np.ndarray:
            vars(value)[name] = _mapped_again(part)
    return value


class _SecondMap(mmap.mmap):
    original: NDArray[Any]
    """The array in its first mapping. Holding it keeps Ray from reusing that memory."""


def _mapped_again(array: Any) -> Any:
    if sys.platform != "linux" or array.nbytes < _FEWEST_BYTES or not array.flags.c_contiguous:
        return array
    address, place = array.ctypes.data, _place_in_shared_file(array)
    if place is None:
        return array
    try:
        memory = _SecondMap(-1, array.nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    except OSError:  # a limit on address space
        return array
    memory.original, first = array, np.frombuffer(memory, np.uint8).ctypes.data
    start, margin = first + (place - first) % _HUGE_PAGE, address % mmap.PAGESIZE
    # With an old size of 0, mremap maps the same shared pages a second time.
    if _libc().mremap(address - margin, 0, margin + array.nbytes, _MREMAP_MAYMOVE_FIXED, start - margin) == -1:
        return array
    pages = range(start + -start % _HUGE_PAGE, start + array.nbytes - _HUGE_PAGE + 1, _HUGE_PAGE)
    threading.Thread(target=_join, args=(weakref.ref(memory), pages), name="raykg-pages", daemon=True).start()
    return np.ndarray(array.shape, array.dtype, memory, start - first)


def _place_in_shared_file(array: NDArray[Any]) -> int | None:
    """Where the array starts in its file, if that is one in memory."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, *others = line.split()
        low, high = (int(end, 16) for end in span.split(b"-"))
        if low <= array.ctypes.data <= high - array.nbytes:
            is_in_memory = b"".join(others[2:]).startswith((b"/dev/shm/", b"/memfd:"))
            return int(offset, 16) + array.ctypes.data - low if is_in_memory else None
    return None


def _join(mapped: weakref.ref[_SecondMap], pages: range) -> None:
    for page in pages:
        if (memory := mapped()) is None:
            return
        for _ in range(_ATTEMPTS):
            if not _libc().madvise(page, _HUGE_PAGE, _MADV_COLLAPSE):
                break
        del memory


@lru_cache(maxsize=None)
def _libc() -> ctypes.CDLL:
    libc, size, number = ctypes.CDLL(None), ctypes.c_size_t, ctypes.c_int
    libc.mremap.argtypes, libc.mremap.restype = [size, size, size, number, size], ctypes.c_ssize_t
    libc.madvise.argtypes = [size, size, number]
    return libc
