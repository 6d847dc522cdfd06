"""The command in a child process, on a real Ray that it starts."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from helpers import eventually

pytestmark = pytest.mark.ray


@contextlib.contextmanager
def command(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "raykg", "run", *arguments], start_new_session=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_serves_epochs_from_actors_and_says_nothing_else():
    with command("--epochs=2", "--actors=2") as child:
        out, err = child.communicate()
    assert (child.returncode, err) == (0, "")
    assert "started on this machine" in out
    assert "(2 actors)" in out
    assert "each of 2 epochs held every triple once" in out


@pytest.mark.slow
def test_its_ray_is_confined_and_ctrl_c_leaves_nothing():
    with command("--epochs=1000000000", "--actors=1") as child:
        assert any(line.startswith("Transport") for line in child.stdout)
        family = psutil.Process(child.pid).children(recursive=True)
        servers = [process for process in family if is_alive(process) and process.name() in ("gcs_server", "raylet")]
        assert len(servers) == 2
        for server in servers:
            assert Path(server.environ()["HOME"]) == Path.home()
            assert all(is_loopback(connection.laddr.ip) for connection in server.net_connections())

        os.killpg(child.pid, signal.SIGINT)  # as a terminal does
        _, err = child.communicate()
    assert (child.returncode, err.strip()) == (130, "")
    assert eventually(lambda: not any(map(is_alive, family)))
