"""A Ray cluster on one Linux machine whose nodes share no network stack, memory or process table.

A program started through `isolated` is the head node. It makes the other nodes and the bridge that joins them, with no
route to anywhere else. It is process 1 of its namespace, so however it ends, the kernel removes them all.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

SHM_BYTES = 64 << 20  # on every node, as in a Docker container

_BRIDGE = "switch"  # also the head node's own interface
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SUBNET = "192.0.2"  # reserved for examples
_HEAD = f"{_SUBNET}.1"
_STORE_BYTES = 1 << 30
_TRIES_TO_START = 5  # on a busy machine, a raylet gives up waiting for its agent
# A Ray process that may join a cluster finds its own address by asking for a route to a public name server. So only
# `ray start` may, and it is told the answer. The processes that it starts get their address as an argument.
_RAY_COMMAND = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: {address!r}
main()
"""


def isolated(*command: str) -> list[str]:
    return [*_UNSHARE, *command]


def why_not_isolated() -> str | None:
    """What keeps this user from making such a cluster, if anything does."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "needs Linux with unshare and ip, from util-linux and iproute2"
    trial = subprocess.run(isolated("ip", "link", "add", "type", "veth"), capture_output=True, text=True)
    return f"needs the privilege to make namespaces: {trial.stderr.strip()}" if trial.returncode else None


def network_bytes() -> int:
    """All that the head node has sent and received."""
    counters = psutil.net_io_counters(pernic=True)[_BRIDGE]
    return int(counters.bytes_sent + counters.bytes_recv)


class Node:
    """A worker node, which starts in the background."""

    def __init__(self, number: int, ray_folder: Path, options: list[str]) -> None:
        self.address, self._link = f"{_SUBNET}.{number}", f"node{number}"
        setup = [*_machine_setup(ray_folder), *_interface_setup("eth0", self.address)]
        script = " && ".join(["echo", "read wired", *setup, 'exec "$@" >/dev/null'])
        ray_command = [sys.executable, "-c", _RAY_COMMAND.format(address=self.address)]
        start = [*ray_command, "start", "--block", f"--node-ip-address={self.address}"]
        # In a session of its own, Linux schedules it apart from the other nodes, as a machine would be.
        how: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        self._process = process = subprocess.Popen(isolated("sh", "-c", script, "sh", *start, *options), **how)
        with process.stdin, process.stdout:
            process.stdout.readline()  # its namespaces exist now
            _run(f"ip link add {self._link} up master {_BRIDGE} type veth peer name eth0 netns {process.pid}")
            process.stdin.write(b"\n")

    def join(self) -> str:
        """Waits until it is part of the cluster, and gives Ray's id for it."""
        while (record := self._record()) is None:
            if self._process.poll() is not None:
                raise RuntimeError(f"the node at {self.address} ended before it joined")
            time.sleep(0.05)
        return str(record["NodeID"])

    def is_alive(self) -> bool:
        """False once it has ended, or Ray has declared it dead."""
        record = self._record()
        return self._process.poll() is None and (record is None or record["Alive"])

    def _record(self) -> dict[str, Any] | None:
        import ray

        return next((record for record in ray.nodes() if record["NodeManagerAddress"] == self.address), None)

    def cut(self) -> None:
        """Drops its packets, both ways, and tells neither end."""
        _run(f"ip link set {self._link} nomaster")

    def heal(self) -> None:
        _run(f"ip link set {self._link} master {_BRIDGE}")

    def lose_power(self) -> None:
        """Ends all its processes, without even a closed connection to show for it."""
        self.cut()
        self._process.kill()
        self._process.wait()


class Cluster:
    def __init__(self, head_id: str, address: str, ray_folder: Path) -> None:
        self.head_id, self._address, self._ray_folder = head_id, address, ray_folder
        self.nodes: list[Node] = []

    def add_node(self, **labels: str) -> Node:
        options = [f"--address={self._address}", "--num-cpus=0", f"--object-store-memory={_STORE_BYTES}"]
        self.nodes.append(Node(2 + len(self.nodes), self._ray_folder, [*options, f"--labels={json.dumps(labels)}"]))
        return self.nodes[-1]

    def loader_nodes(self, count: int) -> dict[str, Node]:
        """That many live nodes with the role "loader", by id. Lost ones are replaced, as are any too slow to start."""
        for _ in range(_TRIES_TO_START):
            alive = [node for node in self.nodes if node.is_alive()]
            alive += [self.add_node(role="loader") for _ in range(count - len(alive))]
            with contextlib.suppress(RuntimeError):
                return {node.join(): node for node in alive}
        raise RuntimeError("the nodes end before they join")


@contextlib.contextmanager
def isolated_cluster(ray_settings: Mapping[str, int] | None = None) -> Iterator[Cluster]:
    """Starts the head, and connects this process to it. Enter it before importing Ray."""
    if os.getpid() != 1 or _run("ip route"):
        raise RuntimeError("this changes mounts and the network, so it runs only in a program started by isolated()")
    with tempfile.TemporaryDirectory(prefix="raykg-", dir="/tmp") as home:  # Ray's socket paths must be short
        ray_folder = Path(home, "ray")
        ray_folder.mkdir()
        # Without this file, a head node asks the cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, Ray then never looks its address up
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=secrets.token_hex(32))
        _run(f"ip link add {_BRIDGE} type bridge")
        for command in [*_machine_setup(ray_folder), *_interface_setup(_BRIDGE, _HEAD)]:
            _run(command)
        import ray

        try:
            ray.init(
                "local",
                num_cpus=0,
                object_store_memory=_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _node_ip_address=_HEAD,
                _system_config=dict(ray_settings or {}),
            )
            context = ray.get_runtime_context()
            yield Cluster(context.get_node_id(), context.gcs_address, ray_folder)
        finally:
            ray.shutdown()
            _run(f"umount --lazy {ray_folder}")


def _machine_setup(ray_folder: Path) -> list[str]:
    return [
        f"mount -t tmpfs -o size={SHM_BYTES} shm /dev/shm",
        f"mount -t tmpfs ray {ray_folder}",
        "ip link set lo up",
    ]


def _interface_setup(name: str, address: str) -> list[str]:
    # Left alone, a bridge would take a new hardware address whenever a node is cut off, and so cut off the others.
    hardware = f"02:00:00:00:00:{int(address.rpartition('.')[2]):02x}"
    return [f"ip address add {address}/24 dev {name}", f"ip link set {name} address {hardware} up"]


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout
