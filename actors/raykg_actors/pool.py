"""Starting and stopping actors, and handing them plans."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raykg_actors.actor import PartitionActor
from raykg_actors.calls import PoolActor, in_background
from raykg_actors.channels import Channel, Deployment
from raykg_actors.nearby import NearbyChannel, PortableWork
from raykg_actors.parcels import Packer
from raykg_actors.plans import Assignment, Rank, Worker
from raykg_actors.ring import Ring
from raykg_actors.slots import SlotLayout
from raykg_actors.transport import Replicas

_PROCESS_BYTES = 200 << 20  # Python, Ray and the kernels

_RESERVED_OPTIONS = {
    "max_task_retries": "the loader retries calls itself, into fresh memory",
    "max_concurrency": "an actor takes its calls in order",
    "lifetime": "the actors end with the pool",
    "name": "a pool has several actors; pass the pool itself to share them",
}
_PLACING_OPTIONS = ("scheduling_strategy", "placement_group", "label_selector", "resources", "accelerator_type")


def check_options(options: Mapping[str, Any]) -> None:
    """Raises a ValueError if Ray would refuse these actor options, or if the loader needs one of them for itself."""
    for name, reason in _RESERVED_OPTIONS.items():
        if name in options:
            raise ValueError(f"actor_options cannot set {name!r}: {reason}")
    ray.remote(PartitionActor).options(**options)


def cluster_cpus() -> int:
    """The CPUs of the Ray that this process is connected to."""
    return int(ray.cluster_resources().get("CPU", 0))


def this_node() -> str:
    """Ray's id of the node that this process runs on."""
    return str(ray.get_runtime_context().get_node_id())


def is_connected_to(node: str) -> bool:
    """Whether this process is connected to the Ray that has, or once had, that node."""
    if not ray.is_initialized():
        return False
    return node == this_node() or any(each["NodeID"] == node for each in ray.nodes())  # type: ignore[no-untyped-call]


def _with_defaults(options: Mapping[str, Any], data_bytes: int, prefers_this_node: bool) -> dict[str, Any]:
    """No CPU is reserved, or actors could starve the trainers that they feed. Memory still places them."""
    defaults: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1}
    strategy = options.get("scheduling_strategy", "SPREAD")
    is_captured = strategy in (None, "DEFAULT") and ray.util.get_current_placement_group() is not None
    if isinstance(strategy, PlacementGroupSchedulingStrategy) or options.get("placement_group") or is_captured:
        return {**defaults, **options}  # an ordinary bundle has no memory to reserve
    if prefers_this_node and not options.keys() & _PLACING_OPTIONS:
        strategy = NodeAffinitySchedulingStrategy(this_node(), soft=True, _spill_on_unavailable=True)
    return {**defaults, "memory": _PROCESS_BYTES + data_bytes, "scheduling_strategy": strategy, **options}


class ActorPool:
    """An actor for each of `options`, with room for as many `data_bytes`. It pickles to handles and references."""

    def __init__(
        self, options: Sequence[Mapping[str, Any]], data_bytes: Sequence[int], prefers_this_node: bool
    ) -> None:
        actor_class, self.packer = ray.remote(PartitionActor), Packer()
        self.origin = this_node()
        """The node of the process that started the actors."""
        self.is_placed = any(each.keys() & _PLACING_OPTIONS for each in options)
        """Whether the user has said where the actors go."""
        chosen = [_with_defaults(*each, prefers_this_node) for each in zip(options, data_bytes)]
        self.members = [PoolActor(i, actor_class.options(**each).remote(), each) for i, each in enumerate(chosen)]

    def store(self, partitions: Mapping[int, Any]) -> dict[int, Any]:
        """References to the partitions. They must be kept alive, for restarted actors to fetch again."""
        self.members[0].check_callable()
        return {shard: ray.put(partition) for shard, partition in partitions.items()}

    def assign(self, workers: Iterable[tuple[int, Worker]], partitions: Mapping[int, Any]) -> Assignment:
        """Stores each shard's worker. `partitions` are what `store` gave."""
        self.members[0].check_callable()
        self.packer.forget_writable()
        stored = {shard: self.packer.put(worker) for shard, worker in workers}
        return Assignment(secrets.token_hex(8), stored, partitions)

    def stop(self, wait: bool) -> None:
        """It may be called from a finalizer, which must not `wait`."""
        for member in self.members:
            member.is_stopped = True
        in_background(self._kill, wait)

    def _kill(self) -> None:
        for member in self.members:
            member.stop()


class ActorDeployment(Deployment):
    """A plan on a pool's `members`. `holdings` has the shards of each, or is None if each makes whole batches."""

    def __init__(
        self,
        members: list[PoolActor],
        holdings: Sequence[Collection[int]] | None,
        assignment: Assignment,
        portable: PortableWork,
    ) -> None:
        self._members, self._holdings, self._assignment, self._portable = members, holdings, assignment, portable

    def _teams(self, shards: Iterable[int]) -> list[Replicas]:
        if self._holdings is None:
            return [Replicas(self._members, self._assignment, tuple(shards), "an actor of the loader")]
        wanted = set(shards)
        teams: dict[tuple[int, ...], Replicas] = {}
        for member, held in zip(self._members, self._holdings):
            if part := tuple(shard for shard in held if shard in wanted):
                who = f"the actor for shard{'s' * (len(held) > 1)} {', '.join(map(str, held))}"
                teams.setdefault(part, Replicas([], self._assignment, part, who)).members.append(member)
        return list(teams.values())

    def count_actors(self, shards: Iterable[int]) -> int:
        return len(self._teams(shards))

    def channel(self, shards: Iterable[int], rank: Rank, slot: SlotLayout, ring: Ring) -> Channel:
        return NearbyChannel(self._teams(shards), self._portable, self._holdings is None, rank, slot, ring)
