"""How kernels are compiled."""

from __future__ import annotations

import os
from typing import Any, Callable, TypeVar, cast

import numba
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic as _numba_intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

if hasattr(os, "register_at_fork"):
    # A child that is forked while another thread compiles would wait for that thread for ever.
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def kernel(function: Function) -> Function:
    """Compiles on first use and caches the result on disk. A kernel releases the GIL, and checks no bounds."""
    try:
        return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
    except RuntimeError:  # a read-only installation, with nowhere to keep the cache
        return cast(Function, numba.njit(nogil=True, error_model="numpy")(function))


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
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        )
        for_reading, into_l2, as_data = word(0), word(2), word(1)
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), for_reading, into_l2, as_data])

    return numba.void(numba.int64), generate
