"""A Ray for a program to run on: the cluster that is there, or else a quiet one that talks to loopback only."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import site
import socket
import sys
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
    """Joins the job's or the running cluster for the length of the block, or else runs a local Ray for it.

    A local Ray talks to loopback only, and its tasks and actors have the program's environment, home included.

    Yields:
        The address of the cluster that was joined, or None for a local Ray.

    Raises:
        ConnectionError: RAY_ADDRESS names a cluster that does not answer.
        RuntimeError: A local Ray is needed, but Ray was imported before the block, too early to be kept on loopback.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"].get_runtime_context().gcs_address
        return
    address = _cluster_address()
    with _connected(address) if address else local_ray():
        yield address


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Runs a new Ray for the length of the block. Enter it before importing Ray. `options` go to `ray.init`."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_SWITCH) != "0":
        raise RuntimeError("Ray is imported already, too late to keep it on loopback; import it inside the block")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise RuntimeError("this process is connected to a Ray already; to use that one, call joined_or_local_ray()")
    os.environ[_LOOPBACK_SWITCH] = "0"  # never undone, since the imported Ray remembers it
    environment = _environment(
        **_token_variables(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # or under `uv run`, Ray would rebuild the environment for its workers
    )
    with environment, _no_cloud_detection(), _connected("local", **{"include_dashboard": False, **options}):
        yield


@contextlib.contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray

    owner = os.getpid()
    try:
        ray.init(address, **{"logging_level": logging.ERROR, "log_to_driver": False, **options})
        yield
    finally:
        if os.getpid() == owner:  # A forked child that leaves the block must not cut its parent's connection.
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


@contextlib.contextmanager
def _no_cloud_detection() -> Iterator[None]:
    """Gives Ray's dashboard process, and no other, a home of its own.

    That process runs even when the dashboard is off. Unless it finds ~/ray_bootstrap_config.yaml, it asks the cloud
    metadata addresses where it runs, even with usage statistics off. Ray has no setting for this, nor for the
    environment of one of its processes, so the function that starts them all is wrapped.
    """
    from ray._private import services

    start = services.start_ray_process

    def start_process(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == "dashboard":
            options["env_updates"] = {**(options.get("env_updates") or {}), **_dashboard_home(command)}
        return start(command, process_type, *arguments, **options)

    services.start_ray_process = start_process
    try:
        yield
    finally:
        services.start_ray_process = start


def _dashboard_home(command: list[str]) -> dict[str, str]:
    """Makes a home in Ray's session folder, where it lasts however the program ends. Gives the variables for it."""
    (session,) = (word.partition("=")[2] for word in command if word.startswith("--session-dir="))
    home = Path(session, "dashboard-home")
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "USERPROFILE": str(home), "PYTHONUSERBASE": site.getuserbase()}


@functools.lru_cache(maxsize=None)  # because Ray reads its token only once in a process
def _token_variables() -> dict[str, str]:
    """Names the user's token so that the dashboard process finds it too, or else makes one that is never saved."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    saved = os.path.expanduser("~/.ray/auth_token")
    if os.path.isfile(saved) and os.path.getsize(saved):
        return {"RAY_AUTH_TOKEN_PATH": saved}
    return {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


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
