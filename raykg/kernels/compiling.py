"""Lets the processes on a machine take turns to compile, so that one compiles a kernel and the others load it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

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
            dispatcher.targetctx.refresh()  # slow the first time, and every process must do it anyway
            with _machines_turn():
                try:
                    _has_turn = True
                    return load_or_compile(signature)
                finally:
                    _has_turn = False

    return compile_in_turn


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
