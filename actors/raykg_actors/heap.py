"""How an actor's process treats the memory that it frees. These are glibc's settings, which other C libraries lack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Lets one call's temporary arrays use the last call's pages.

    By default glibc hands them back to the kernel in between, and faulting them in again can take a third of an actor's
    time.
    """
    _set_limits(largest_on_heap=32 << 20, kept=128 << 20)  # glibc allows no larger array on the heap


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For work that is done once, such as building an index, whose temporary arrays nothing would reuse."""
    _set_limits(largest_on_heap=1 << 20, kept=1 << 20)
    try:
        yield
    finally:
        keep_freed_memory()


def _set_limits(largest_on_heap: int, kept: int) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, largest_on_heap)
        mallopt(_M_TRIM_THRESHOLD, kept)
