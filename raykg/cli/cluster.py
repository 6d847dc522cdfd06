"""The Ray that a command runs on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from raykg.cli.terminal import report
from raykg.local_ray import joined_or_local_ray


@contextlib.contextmanager
def reported_ray() -> Iterator[None]:
    """As `joined_or_local_ray`, and prints which Ray it is and how long it took to get."""
    started = time.perf_counter()
    with joined_or_local_ray() as address:
        action = f"joined {address}" if address else "started on this machine, loopback only,"
        report("Ray", f"{action} in {time.perf_counter() - started:.1f} s")
        yield
