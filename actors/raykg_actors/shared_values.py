"""Large values, such as indexes, that are built once and shared, even by processes that know nothing of each other.

A value that is shared on a node lies in an anonymous file, named for what it holds. Each process that maps the file
keeps it open, and the others find it there, under /proc. So it has no owner, and the kernel frees it with its last
user, however that user ends.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import mmap
import os
import pickle
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from raykg_actors.huge_pages import in_huge_pages
from raykg_actors.ring import anonymous_file

T = TypeVar("T")

_PREFIX = "raykg.shared"
_FINISHED = 0o400  # a file's permissions, once its value is all there
_ALIGNMENT = 64
_BYTES_AT_A_TIME = 32 << 20
_POLL_SECONDS = 0.01


class SharedValue(Generic[T]):
    """`function(*arguments)`, worked out when it is first needed. An argument that is a SharedValue gives its value.

    When a stage that holds one goes to actors, the value is built once and put in Ray's object store, so that all the
    actors on a node map the same arrays.

    Args:
        function: It must depend on its arguments alone.
        *arguments: They must pickle.
        scope: If it is given, all of this user's processes on a machine map one read-only copy instead, provided that
            their scope, function and arguments are equal. The first to need it builds it. The same then holds for
            every SharedValue that has this one as an argument.
        is_remote: With a scope: a process that sends it to actors does not build it, and so stays small.
    """

    def __init__(self, function: Callable[..., T], *arguments: Any, scope: str = "", is_remote: bool = False) -> None:
        self.function, self.arguments, self.is_remote = function, arguments, is_remote
        is_on_node = scope or any(isinstance(each, SharedValue) and each.key for each in arguments)
        self.key: str | None = _digest((scope, function, arguments)) if is_on_node else None
        """What the processes of a machine know it by."""
        self.reference: Any = None
        """Where the object store has the value or, if there is a key, the function and arguments."""
        self._value: list[T] = []

    def get(self) -> T:
        """The value, in this process."""
        if not self._value:
            build = partial(called, self.function, self.arguments)
            self._value = [_find_or_build(self.key, build) if self.key else build()]
        return self._value[0]

    def keep_if_built(self) -> None:
        """Maps this machine's copy if there is one, so that it outlasts its present holders. It builds nothing."""
        if self.key and (memory := _map_finished(_open_files(self.key))):
            self._value = [_Unpickler(memory).load()]

    def forget(self) -> None:
        """Frees this process's copy of the value."""
        self._value = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": [], "reference": None}


def called(function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """The result of `function`, which gets the value of each SharedValue among its arguments."""
    return function(*[each.get() if isinstance(each, SharedValue) else each for each in arguments])


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    pickler = _Describing(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True  # or the bytes would depend on which equal parts are one object
    pickler.dump(value)
    return digest.hexdigest()


class _Describing(pickle.Pickler):
    def persistent_id(self, part: Any) -> str | None:
        return part.key if isinstance(part, SharedValue) else None


class _File(NamedTuple):
    """A value's file, as some process has it open at `path`. They sort by their names, which have a time in them."""

    name: str
    path: Path

    def is_finished(self) -> bool:
        with contextlib.suppress(OSError):
            return stat.S_IMODE(self.path.stat().st_mode) == _FINISHED
        return False

    def is_being_written(self) -> bool:
        """False also if its maker has ended or is paused, so that nobody waits for ever."""
        process, maker = self.path.parents[1], self.name.split()[3]
        with contextlib.suppress(OSError):
            is_paused = (process / "stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
            is_open = process.name == maker and os.readlink(self.path) == self.name
            return is_open and not is_paused and not self.is_finished()
        return False

    def wait(self) -> None:
        while self.is_being_written():
            time.sleep(_POLL_SECONDS)

    def map(self) -> mmap.mmap | None:
        """A map keeps its file open. None if `path` has meanwhile come to lead elsewhere, or nowhere."""
        try:
            file = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return None
        try:
            # It is unpickled, so it must be this user's own.
            is_right = os.readlink(f"/proc/self/fd/{file}") == self.name and os.fstat(file).st_uid == os.geteuid()
            return mmap.mmap(file, 0, access=mmap.ACCESS_READ) if is_right else None
        finally:
            os.close(file)


def _find_or_build(key: str, build: Callable[[], Any]) -> Any:
    """A process claims the key with an empty file, and builds only if it then sees no other claim.

    Of two that claim at once, at least one sees the other. The claim whose name sorts first stays, and the other is
    withdrawn. This is Burns's mutual exclusion.
    """
    while True:
        name = f"{_PREFIX} {key} {time.monotonic_ns():020} {os.getpid()}"
        own = anonymous_file(name)
        if own is None:
            return build()
        with contextlib.ExitStack() as claim:
            claim.callback(os.close, own)
            found = _look_past_later_claims(key, f"/memfd:{name} ")
            if found is None:
                _write(own, build)
                found = mmap.mmap(own, 0, access=mmap.ACCESS_READ)
                os.fchmod(own, _FINISHED)
                weakref.finalize(found, claim.pop_all().close)
        if isinstance(found, mmap.mmap):
            return _Unpickler(found).load()
        found.wait()


def _look_past_later_claims(key: str, own_name: str) -> mmap.mmap | _File | None:
    """The map of a finished file, or else a claim to give way to, or None once there is no other claim."""
    while True:
        files = sorted(file for file in _open_files(key) if not file.name.startswith(own_name))
        rival = next(filter(_File.is_being_written, files), None)
        if memory := _map_finished(files):
            return memory
        if rival is None or rival.name < own_name:
            return rival
        rival.wait()


def _map_finished(files: Iterable[_File]) -> mmap.mmap | None:
    return next(filter(None, (file.map() for file in files if file.is_finished())), None)


def _open_files(key: str) -> Iterator[_File]:
    """The files for `key` that this user's processes have open."""
    for process in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        folder = f"/proc/{process}/fd"
        with contextlib.suppress(OSError):  # processes end, and close files, at any time
            for number in os.listdir(folder) if os.stat(folder).st_uid == os.geteuid() else ():
                with contextlib.suppress(OSError):
                    if (name := os.readlink(f"{folder}/{number}")).startswith(f"/memfd:{_PREFIX} {key} "):
                        yield _File(name, Path(folder, number))


def _write(file: int, build: Callable[[], Any]) -> None:
    """The file gets the value's arrays, then a pickle of the rest, and then where that pickle starts."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(build())
    pickler.clear_memo()
    try:
        _write_at(file, pickled.getvalue() + pickler.end.to_bytes(8, "little"), pickler.end)
        while pickler.arrays:
            _move(pickler.arrays, file)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot put {pickler.end:,} bytes of the graph in shared memory: {error.strerror}. Free some memory, or "
            "raise this process's limit on file size (ulimit -f)",
        ) from error


def _move(arrays: dict[int, tuple[int, Any]], file: int) -> None:
    """Writes one of the arrays from its end backwards, and shrinks it on the way, so that it is never held twice."""
    offset, array = arrays.popitem()[1]
    array = np.ascontiguousarray(array)
    if type(array.base) is np.ndarray and array.base.flags.c_contiguous and array.base.nbytes == array.nbytes:
        array = array.base
    for start in reversed(range(0, array.nbytes, _BYTES_AT_A_TIME)):
        _write_at(file, array.reshape(-1).view(np.uint8)[start : start + _BYTES_AT_A_TIME], offset + start)
        with contextlib.suppress(ValueError):  # NumPy refuses if anything else still uses the array
            array.resize(-(-start // array.itemsize))


def _write_at(file: int, data: Any, offset: int) -> None:
    n_written = 0
    while n_written < len(data):
        n_written += os.pwrite(file, data[n_written:], offset + n_written)


class _Pickler(pickle.Pickler):
    """Leaves the arrays out, and gives each a place in the file."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.arrays: dict[int, tuple[int, Any]] = {}
        self.end = 0

    def persistent_id(self, part: Any) -> Any:
        if type(part) is not np.ndarray or part.dtype.hasobject:
            return None
        if id(part) not in self.arrays:
            self.arrays[id(part)] = self.end, part
            self.end += -(-part.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self.arrays[id(part)][0], part.shape, part.dtype


class _Unpickler(pickle.Unpickler):
    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__(io.BytesIO(memory[int.from_bytes(memory[-8:], "little") :]))
        self._memory = memory

    def persistent_load(self, place: Any) -> Any:
        offset, shape, dtype = place
        return in_huge_pages(np.ndarray(shape, dtype, self._memory, offset))
