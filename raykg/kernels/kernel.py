"""How kernels are compiled. A machine's processes take turns, so that one compiles a kernel and the rest load it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic as _numba_intrinsic
from numpy.typing import NDArray

_LONGEST_WAIT = 20.0  # seconds, after which the process that has the turn is taken to be stuck
_has_turn = False

if hasattr(os, "register_at_fork"):
    # A child that is forked while another thread compiles would wait for that thread for ever.
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def in_turn(dispatcher: Any) -> Callable[[Any], Any]:
    """The dispatcher's `compile`, which looks in the cache first, made to wait for its turn."""
    load_or_compile = dispatcher.compile

    def compile_in_turn(signature: Any) -> Any:
        global _has_turn
        with global_compiler_lock:
            if _has_turn:  # for the kernel that calls this one
                return load_or_compile(signature)
            rtsys.initialize(dispatcher.targetctx)  # slow the first time, and every process must do it anyway
            with _machines_turn():
                try:
                    _has_turn = True
                    return load_or_compile(signature)
                finally:
                    _has_turn = False

    # Before it looks in the cache, Numba imports all that it needs to compile, and SciPy's BLAS. That is most of a
    # process's wait for its first kernel, and compiled code needs only the runtime. Compiling imports the rest itself.
    with contextlib.suppress(AttributeError):
        dispatcher._cache.load_overload = partial(_quietly, dispatcher._cache._load_overload)  # noqa: SLF001
    return compile_in_turn


def _quietly(load: Callable[..., Any], *arguments: Any) -> Any:
    """Windows refuses to open a file that another process is replacing. The kernel is then compiled."""
    with contextlib.suppress(PermissionError):
        return load(*arguments)
    return None


@contextlib.contextmanager
def _machines_turn() -> Iterator[None]:
    """Locks this very file. Where that cannot be done, each process compiles for itself."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            _lock(stack.enter_context(open(__file__, "rb")))
        yield


def _lock(file: Any) -> None:
    import fcntl

    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.005)


WRITES_AHEAD, CACHE_LINE = 4096, 64  # bytes

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiles on first use and caches the result on disk. A kernel releases the GIL, and checks no bounds."""
    try:
        dispatcher = numba.njit(nogil=True, cache=True, error_model="numpy")(function)
    except RuntimeError:  # a read-only installation, with nowhere to keep the cache
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))
    if hasattr(dispatcher, "compile"):  # it has not if Numba is switched off
        dispatcher.compile = in_turn(dispatcher)
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """A piece of a kernel, pasted into its caller so that the caller's loop can be vectorised."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A piece of a kernel, written in LLVM's instructions."""
    return cast(Callable[..., Any], _numba_intrinsic(definition))


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Starts loading the cache line at `address`. It never faults, whatever the address.

    The line goes to the second-level cache, which can wait for more lines at once than the first.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return numba.void(numba.int64), generate


def emit_prefetch(builder: Any, address: Any) -> None:
    """`prefetch`, for use inside another intrinsic."""
    pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    hint = builder.module.declare_intrinsic(
        "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    )
    for_reading, into_l2, as_data = word(0), word(2), word(1)
    builder.call(hint, [builder.inttoptr(address, pointer), for_reading, into_l2, as_data])


@inline
def prepare_to_write(address: np.int64, n_bytes: int) -> None:
    """Starts loading the bytes one page past those being written. The processor does not look across pages itself."""
    for offset in range(0, n_bytes, CACHE_LINE):
        prefetch(address + WRITES_AHEAD + offset)
