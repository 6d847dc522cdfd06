"""Releasing a resource once, whether its owner is closed, is collected, or lives until the program ends."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable


class Release:
    """Calls `release(wait)` when this is called, when `owner` is collected, or at exit. A forked child never does.

    `wait` is false under garbage collection, which can happen on any thread, even one that Ray needs for its answer.
    """

    def __init__(self, owner: object, release: Callable[[bool], None]) -> None:
        self._release, self._process = release, os.getpid()
        self._finalizer = weakref.finalize(owner, self._run, False)
        self._finalizer.atexit = False
        # Registered anew, so that it runs before the handler by which Ray, started earlier, shuts down.
        atexit.unregister(_release_all)
        atexit.register(_release_all)
        _PENDING.add(self)

    def __call__(self, wait: bool = True) -> None:
        if self._finalizer.detach():
            self._run(wait)

    def _run(self, wait: bool) -> None:
        if os.getpid() == self._process:
            self._release(wait)


_PENDING: weakref.WeakSet[Release] = weakref.WeakSet()


def _release_all() -> None:
    for release in list(_PENDING):
        release()
