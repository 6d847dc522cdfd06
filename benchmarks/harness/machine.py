"""The hardware, and what processes take of it. Memory is read as Linux reports it."""

from __future__ import annotations

import contextlib
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def describe_machine() -> str:
    processor = _proc_entry("cpuinfo", "model name") or platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in ("ray", "torch", "numpy", "numba", "pyarrow", "pykeen"))
    return f"{core_count()} cores of {processor}, {memory:.0f} GiB. Python {platform.python_version()}, {packages}"


def peak_bytes() -> int:
    """The most that this process has had resident. `getrusage` would start from its parent's peak."""
    return int(_proc_entry("self/status", "VmHWM").split()[0]) * 1024


def own_bytes(_actor: Any) -> int:
    """Resident memory of the process that runs this, without what it maps: libraries, object store and rings."""
    return int(_proc_entry("self/status", "RssAnon").split()[0]) * 1024


def cpu_seconds() -> dict[int, float]:
    """By process id, for this process and its descendants, which include all of a local Ray."""
    driver, spent = psutil.Process(), {}
    for process in [driver, *driver.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            spent[process.pid] = times.user + times.system
    return spent


def _proc_entry(file: str, key: str) -> str:
    lines = Path("/proc", file).read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")
