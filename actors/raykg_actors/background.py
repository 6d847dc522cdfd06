"""Calling Ray from code that must not block on it.

Closing and garbage collection can happen anywhere: in a signal handler, inside one of Ray's own calls, or on the thread
that receives Ray's replies. A call that waited for Ray there would wait for ever.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable

PATIENCE_SECONDS = 2.0


def in_background(work: Callable[[], None], wait: bool) -> None:
    """Runs `work` on a thread of its own. With `wait`, this gives it a moment to finish, which is normally enough."""
    done = _thread.allocate_lock()
    done.acquire()

    def supervise() -> None:
        thread = threading.Thread(target=_while_connected, args=(work,), name="raykg-close", daemon=True)
        try:
            thread.start()
            thread.join()
        finally:
            done.release()

    # Starting a `threading.Thread` takes a lock that the interrupted code may hold. This way of starting one does not.
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, and the actors will end with it
        _thread.start_new_thread(supervise, ())
        done.acquire(timeout=PATIENCE_SECONDS if wait else 0)


def _while_connected(work: Callable[[], None]) -> None:
    """Keeps `ray.shutdown()` from running in the middle of `work`, in the versions of Ray that have a lock for it."""
    with getattr(sys.modules.get("ray._private.worker"), "_connect_or_shutdown_lock", contextlib.nullcontext()):
        work()
