"""The ring: slots of memory that a consumer owns, and that actors on its machine write into.

It is an anonymous file (`memfd_create`), so the size of /dev/shm does not limit it, and the kernel frees it once its
last user is gone, however that user ends. An actor opens it through the consumer's /proc entry.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_HEADER = mmap.PAGESIZE  # starts with the token
_MFD_CLOEXEC = 1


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

    def close(self, held: Collection[int]) -> None:
        """Frees all but the `held` slots, which last until the last batch in any of them is dropped."""
        if self._file is not None:
            os.close(self._file)
            self._memory[:_HEADER] = bytes(_HEADER)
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
        """Whether the consumer still has the ring open. It wipes the token when it closes it."""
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
