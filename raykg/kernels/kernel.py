"""How kernels are compiled."""

from __future__ import annotations

from typing import Any, Callable, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic as _numba_intrinsic
from numpy.typing import NDArray

from raykg.kernels.compiling import in_turn

_WRITES_AHEAD, _CACHE_LINE = 4096, 64  # bytes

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
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        )
        for_reading, into_l2, as_data = word(0), word(2), word(1)
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), for_reading, into_l2, as_data])

    return numba.void(numba.int64), generate


@inline
def prepare_to_write(address: np.int64, n_bytes: int) -> None:
    """Starts loading the bytes one page past those being written. The processor does not look across pages itself."""
    for offset in range(0, n_bytes, _CACHE_LINE):
        prefetch(address + _WRITES_AHEAD + offset)
