"""A Ray for a program to run on: the cluster that is there, or else a quiet one that talks to loopback only."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import secrets
import shlex
import site
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from raykg_actors import with_parent
from raykg_actors.forks import ray_was_inherited

# Despite its name, 0 keeps a node on loopback on Linux too. Ray reads it once, when it is imported.
_LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_CONNECT_SECONDS = 10
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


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
    if _is_connected():
        yield sys.modules["ray"].get_runtime_context().gcs_address
        return
    address = _cluster_address()
    if address is None:
        with local_ray():
            yield None
        return
    import ray

    with _shutting_down():
        ray.init(address, **_QUIET)
        yield address


def ensure_ray(check: Callable[[], None] = lambda: None) -> None:
    """Joins or starts a Ray as `joined_or_local_ray` does, but for the rest of the program.

    Call it before importing Ray, or a local one is quiet but not kept on loopback. `check` may import Ray, and can
    raise an error before there is a Ray to wait for.
    """
    if _is_connected() or ray_was_inherited():
        check()
    elif address := _cluster_address():
        import ray

        check()
        ray.init(address)  # not quietly, since the cluster's other work may be the user's, and log to this process
    else:
        os.environ.update(_local_variables())  # they stay, for any process that this one starts and that joins it
        check()
        _start_local()


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Runs a new Ray for the length of the block. Enter it before importing Ray. `options` go to `ray.init`."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_SWITCH) != "0":
        raise RuntimeError("Ray is imported already, too late to keep it on loopback; import it inside the block")
    if _is_connected():
        raise RuntimeError("this process is connected to a Ray already; to use that one, call joined_or_local_ray()")
    os.environ[_LOOPBACK_SWITCH] = "0"  # never undone, since the imported Ray remembers it
    with _environment(**_local_variables()), _shutting_down():
        _start_local(**options)
        yield


def uses_a_cluster() -> bool:
    """Whether the Ray that this process has, or that `ensure_ray` would give it, may be on other machines.

    It is not if this process started it. Ray's clusters run on Linux, so elsewhere only Ray Client leads to one.
    """
    if ray_was_inherited():
        return False
    if not _is_connected():
        address = _cluster_address()
        return address is not None and (sys.platform == "linux" or "://" in address)
    node = getattr(sys.modules["ray._private.worker"], "_global_node", None)  # None under Ray Client
    return node is None or (sys.platform == "linux" and not node.head)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _local_variables() -> dict[str, str]:
    """The environment in which to import and start a local Ray."""
    return {
        **({} if "ray" in sys.modules else {_LOOPBACK_SWITCH: "0"}),
        **_token_variables(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, Ray would rebuild the environment for its workers
    }


def _start_local(**options: Any) -> None:
    import ray

    with _adjusting_processes():
        ray.init("local", **{**_QUIET, "include_dashboard": False, **options})


@contextlib.contextmanager
def _shutting_down() -> Iterator[None]:
    import ray

    owner = os.getpid()
    try:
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
def _adjusting_processes() -> Iterator[None]:
    """Wraps the function that starts all of Ray's processes, since Ray has no setting for any of three changes.

    The dashboard process gets a home of its own. It runs even when the dashboard is off, and unless it finds
    ~/ray_bootstrap_config.yaml, it asks the cloud metadata addresses where it runs, even with usage statistics off.

    The node's agents end with it. If this program is killed, they would spend a minute trying to report that.

    The processes end with the program, and not with the thread that happened to need Ray first.
    """
    from ray._private import services

    start = services.start_ray_process

    def start_process(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == "dashboard":
            options["env_updates"] = {**(options.get("env_updates") or {}), **_dashboard_home(command)}
        if process_type == "raylet" and sys.platform != "win32":
            through = f" -u {shlex.quote(with_parent.__file__)} "
            command = [word.replace(" -u ", through, 1) if "_agent_command=" in word else word for word in command]
        return _on_a_lasting_thread(lambda: start(command, process_type, *arguments, **options))

    services.start_ray_process = start_process
    try:
        yield
    finally:
        services.start_ray_process = start


def _on_a_lasting_thread(start: Callable[[], Any]) -> Any:
    """Ray has Linux kill each of its processes when its parent ends, and to Linux that parent is a thread."""
    if threading.current_thread() is threading.main_thread():
        return start()
    started: Future[Any] = Future()

    def start_and_stay() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        else:
            started.result().process.wait()

    threading.Thread(target=start_and_stay, name="raykg-parent", daemon=True).start()
    return started.result()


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
