"""A Ray for a program to run on: the cluster that is there, or else a quiet one that talks to loopback only."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

# Despite its name, 0 keeps a node on loopback on Linux too. Ray reads it once, when it is imported.
_LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def joined_or_local_ray() -> Iterator[str | None]:
    """Joins the job's or the running cluster, and gives its address. Without one, runs `local_ray` and gives None."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"].get_runtime_context().gcs_address
        return
    address = _cluster_address()
    with _connected(address) if address else local_ray():
        yield address


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Runs a new Ray for the length of the block. Enter it before importing Ray. `options` go to `ray.init`.

    Inside the block, HOME is a throwaway folder, so open what needs the real one, such as cloud storage, first.
    """
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_SWITCH) != "0":
        raise RuntimeError("Ray is imported already, too late to keep it on loopback; import it inside local_ray()")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise RuntimeError("this process is connected to a Ray already; to use that one, call joined_or_local_ray()")
    os.environ[_LOOPBACK_SWITCH] = "0"  # never undone, since the imported Ray remembers it
    environment = _environment(
        HOME=_throwaway_home(),
        PYTHONUSERBASE=site.getuserbase(),
        XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # or under `uv run`, Ray would rebuild the environment for its workers
    )
    with environment, _connected("local", **{"include_dashboard": False, **options}):
        yield


@contextlib.contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray

    try:
        ray.init(address, **{"logging_level": logging.ERROR, "log_to_driver": False, **options})
        yield
    finally:
        ray.shutdown()  # stops a Ray that this process started, and only leaves any other


def _cluster_address() -> str | None:
    """Found without importing Ray. Ray's own address="auto" would also take another program's private Ray."""
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if address:
        if address != "auto" and "://" not in address and not _answers(address):
            raise ConnectionError(f"no Ray answers at RAY_ADDRESS={address}; correct it, or unset it for a local Ray")
        return address
    system_folder = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    note = Path(os.environ.get("RAY_TMPDIR", system_folder), "ray", "ray_current_cluster")  # written by `ray start`
    address = note.read_text().strip() if note.exists() else None
    if address and not _answers(address):
        warnings.warn(f"the cluster at {address}, named in {note}, is gone; starting a local Ray", stacklevel=1)
        return None
    return address


def _answers(address: str) -> bool:
    """Whether anything listens at host:port. Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        with socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS):
            return True
    except (OSError, ValueError):
        return False


@functools.lru_cache(maxsize=None)
def _throwaway_home() -> str:
    """There is one for the whole process, because Ray reads its token only once."""
    home = tempfile.mkdtemp(prefix="raykg-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, a head node asks the cloud metadata addresses where it runs, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray would make a token itself, but not quietly.
    token = Path(home, ".ray", "auth_token")
    token.parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    return home


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
