"""How an actor's process treats the memory that it frees."""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_ON_HEAP = 32 << 20  # the most that glibc allows
_KEPT_BYTES = 128 << 20


def keep_freed_memory() -> None:
    """Lets one call's temporary arrays use the last call's pages.

    By default glibc hands them back to the kernel in between, and faulting them in again can take a third of an actor's
    time. Other C libraries lack or ignore the setting.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
