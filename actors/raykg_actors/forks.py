"""Tells whether this process may use Ray. A forked child has a copy of its parent's connection, which it must not use.

The copy shares the parent's sockets but has none of the threads that serve them. A call through it never returns, and
can leave the parent waiting too.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of /proc/self/stat
_RAY_THREAD = "worker.io"  # runs in every driver and worker for as long as it is connected

_forked_while_connected = False


def ray_was_inherited() -> bool:
    """Whether this process was forked from one that was connected to Ray. It neither imports nor calls Ray.

    On Linux the answer is right even if raykg was first imported after the fork, except under Ray Client.
    """
    return _forked_while_connected or (_has_worker() and _lost_ray_threads())


def ray_is_usable() -> bool:
    """Whether this process has a connection to Ray of its own. It neither imports nor calls Ray."""
    return (_has_worker() or _has_client()) and not ray_was_inherited()


def _has_worker() -> bool:
    # Not ray.is_initialized(), which under Ray Client asks the server. Another thread may be importing Ray just now.
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return worker is not None and bool(worker.connected)


def _has_client() -> bool:
    client = getattr(sys.modules.get("ray.util.client"), "ray", None)
    return client is not None and bool(client.is_connected())


def _lost_ray_threads() -> bool:
    """Whether Linux says that this process came from a fork, and that Ray's thread does not run in it."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC) and _RAY_THREAD not in map(_thread_name, os.listdir("/proc/self/task"))


def _thread_name(thread_id: str) -> str:
    try:
        return Path("/proc/self/task", thread_id, "comm").read_text(errors="replace").strip()
    except OSError:  # the thread has just ended
        return ""


def _note_fork() -> None:
    global _forked_while_connected
    _forked_while_connected = _forked_while_connected or _has_worker() or _has_client()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
