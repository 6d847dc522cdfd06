"""An actor's handle, and whether this process can still call it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ray


class Member:
    """An actor of a pool."""

    def __init__(self, number: int, handle: Any, shards: tuple[int, ...], options: Mapping[str, Any]) -> None:
        self.number, self.handle, self.shards, self.options = number, handle, shards, options
        self._context = ray.get_runtime_context()  # kept, because getting it takes a lock, and finalizers need it
        self._made_in = self._connection()

    def _connection(self) -> tuple[str, str]:
        """After `ray.shutdown()` and `ray.init()`, the node is new for a new cluster, and the job for the same one."""
        return self._context.get_node_id(), self._context.get_job_id()

    def is_callable(self) -> bool:
        """False once Ray has been shut down here. A call would then go to a new Ray, which does not know the actor."""
        return ray.is_initialized() and self._connection() == self._made_in

    def check_callable(self) -> None:
        if not self.is_callable():
            raise RuntimeError("Ray was shut down, and this loader's actors with it; make a new Loader")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to the connection of the process that unpickles it."""
        return Member, (self.number, self.handle, self.shards, self.options)

    def __str__(self) -> str:
        return f"the actor for shard{'s' * (len(self.shards) > 1)} {', '.join(map(str, self.shards))}"
