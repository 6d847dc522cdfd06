"""Running a kernel's loop on torch's threads.

Between torch's operations its threads spin, so they start at once, and threads of our own would compete with them.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from raykg.kernels.kernel import intrinsic

ONE_THREAD = 0


def find_threads(library: str) -> int:
    """The address of `torch_parallel_for`, which torch's stable C interface has from 2.10 on, or else ONE_THREAD."""
    try:
        return ctypes.cast(ctypes.CDLL(library).torch_parallel_for, ctypes.c_void_p).value or ONE_THREAD
    except (OSError, AttributeError):
        return ONE_THREAD


@intrinsic
def share_out(typing_context: Any, threads: Any, count: Any, fewest: Any, part: Any, arguments: Any) -> Any:
    """Calls the kernel `part(first, end, *arguments)` for runs of `range(count)`, and returns when all are done.

    `threads` is what `find_threads` gave. A count of up to `fewest` is not divided. `part` must not raise.
    """
    called = part.get_call_type(typing_context, (numba.int64, numba.int64, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, end, grain, _, packed = values
        compiled, word = part.dispatcher.overloads[called.args], ir.IntType(64)
        context.add_linking_libs([compiled.library])
        callback_type = ir.FunctionType(ir.VoidType(), [word, word, packed.type.as_pointer()])
        callback = ir.Function(builder.module, callback_type, builder.module.get_unique_name("part"))
        callback.linkage = "internal"
        inside = ir.IRBuilder(callback.append_basic_block())
        unpacked = cgutils.unpack_tuple(inside, inside.load(callback.args[2]))
        context.call_internal_no_propagate(inside, compiled.fndesc, called, [*callback.args[:2], *unpacked])
        inside.ret_void()

        shared = cgutils.alloca_once_value(builder, packed)
        parallel_for = ir.FunctionType(ir.IntType(32), [word, word, word, callback.type, shared.type]).as_pointer()
        with builder.if_else(builder.icmp_signed("==", address, word(ONE_THREAD))) as (alone, together):
            with alone:
                builder.call(callback, [word(0), end, shared])
            with together:
                builder.call(builder.inttoptr(address, parallel_for), [word(0), end, grain, callback, shared])

    return numba.void(numba.int64, numba.int64, numba.int64, part, arguments), generate
