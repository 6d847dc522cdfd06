"""An actor's handle, and whether this process can still call it."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from typing import Any

import ray

from raykg_actors.forks import ray_was_inherited

_PLACEMENT_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector")


class Member:
    """An actor of a pool. `options` are those that it was started with."""

    def __init__(self, number: int, handle: Any, options: Mapping[str, Any]) -> None:
        self.number, self.handle, self.options = number, handle, options
        self.is_stopped = False
        self._context = ray.get_runtime_context()
        self._process, self._made_in = os.getpid(), self._connection()

    def _connection(self) -> tuple[str, str]:
        """After `ray.shutdown()` and `ray.init()`, the node is new for a new cluster, and the job for the same one."""
        return self._context.get_node_id(), self._context.get_job_id()

    def is_callable(self) -> bool:
        """False in a forked child, and once Ray has been shut down here, since a new Ray would not know the actor."""
        return self._process == os.getpid() and ray.is_initialized() and self._connection() == self._made_in

    def check_callable(self) -> None:
        """Raises a ValueError if the pool is closed, or a RuntimeError if Ray has been shut down."""
        if self.is_stopped:
            raise ValueError("the pool is closed")
        if not self.is_callable():
            raise RuntimeError("Ray was shut down, and this loader's actors with it; make a new Loader")

    def stop(self) -> None:
        """Kills the actor for good, if this process can still reach it."""
        if self.is_callable():
            ray.kill(self.handle)

    def placement_report(self) -> str:
        """Why the actor may not have started, for an error."""
        asked = {name: self.options[name] for name in _PLACEMENT_OPTIONS if name in self.options}
        free = ray.available_resources()
        free = {name: amount for name, amount in sorted(free.items()) if not name.startswith("node:")}
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        labels = {f"{key}={node['Labels'].get(key)}" for key in asked.get("label_selector") or () for node in nodes}
        offered = f"{free} free" + (f", on nodes with {', '.join(sorted(labels))}" if labels else "")
        return (
            f"It asks for {asked}, and the cluster has {offered}. Change actor_options or add a node; "
            "or raise timeout if a node is still starting or a large index is being built"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to the connection of the process that unpickles it."""
        if isinstance(self.handle, ray.actor.ActorHandle):  # and not Ray Client's, which only its own pickler knows
            return _unpickled, (self.number, ray.cloudpickle.dumps(self.handle), self.options)  # type: ignore[no-untyped-call]
        return Member, (self.number, self.handle, self.options)


def _unpickled(number: int, handle: bytes, options: Mapping[str, Any]) -> Member:
    """Ray would wait for ever to unpickle a handle in a forked child. The child gets its error at first use."""
    return Member(number, None if ray_was_inherited() else pickle.loads(handle), options)
