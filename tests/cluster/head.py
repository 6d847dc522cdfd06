"""A head node made by `ray start`, on loopback, with its own ports, token and folder."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil

from helpers import eventually

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_SERVERS = ["port", "dashboard-port", "dashboard-agent-listen-port"]
if find_spec("grpc"):  # without it there is no server for Ray Client, and a port for one is refused
    _SERVERS.append("ray-client-server-port")


@contextlib.contextmanager
def started_head(*options):
    """Gives the environment in which a program finds it."""
    ports = dict(zip(_SERVERS, _free_ports(len(_SERVERS))))
    fixed = ["--min-worker-port=0", "--max-worker-port=0", "--num-cpus=2", f"--object-store-memory={200 << 20}"]
    command = [*RAY, "start", "--head", "--block", *(f"--{name}={port}" for name, port in ports.items()), *fixed]
    # Not the folder of the tests' other Rays, which would find this head's address there and join it.
    with tempfile.TemporaryDirectory(prefix="raykg-", dir="/tmp") as folder:
        environment = {**os.environ, "RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment["PYTHONUNBUFFERED"] = "1"
        log = Path(folder, "output")
        with log.open("w") as output, running([*command, *options], env=environment, stdout=output) as head:
            eventually(lambda: head.poll() is not None or "--block" in log.read_text(), 240)
            assert "Ray runtime started" in log.read_text()
            yield {
                **environment,
                "RAY_ADDRESS": f"127.0.0.1:{ports['port']}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}",
            }


@contextlib.contextmanager
def running(command, **options):
    """A process that is killed, with its descendants, when the block ends."""
    with subprocess.Popen(command, text=True, **options) as process:
        root = psutil.Process(process.pid)
        try:
            yield process
        finally:
            family = [root, *root.children(recursive=True)] if process.poll() is None else []
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
