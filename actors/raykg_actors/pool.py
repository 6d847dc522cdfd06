"""Hosts on actors: starting and stopping them, and handing them plans."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raykg_actors.actor import Consumer, PartitionActor
from raykg_actors.calls import PoolActor, in_background
from raykg_actors.forks import ray_was_inherited
from raykg_actors.hosts import Assignment, Channel, Hosts, Rank, Run, StandIn
from raykg_actors.nearby import NearbyChannel
from raykg_actors.parcels import ForSpawnedProcess, Packer
from raykg_actors.ring import Ring, SlotLayout
from raykg_actors.transport import Replicas

_ACTORS_FOR_A_GRAPH = 4
_PROCESS_BYTES = 200 << 20  # Python, Ray and the kernels

_RESERVED_OPTIONS = {
    "max_task_retries": "the loader retries calls itself, into fresh memory",
    "max_concurrency": "an actor takes its calls in order",
    "lifetime": "the actors end with the pool",
    "name": "a pool has several actors; pass the pool itself to share them",
}
_PLACING_OPTIONS = ("scheduling_strategy", "placement_group", "label_selector", "resources", "accelerator_type")


class ActorHosts(Hosts):
    """Starts actors, and runs plans on them. It pickles to handles and references.

    Args:
        sizes: The bytes of each shard's partition. If there are none, each actor makes whole batches of a graph.
        num_actors: None for one a shard, or four for a whole graph, and at most the cluster's CPUs.
        options: Ray's actor options, or a function from an actor's shards to them.
    """

    members: list[PoolActor]

    def __init__(self, sizes: Mapping[int, int], num_actors: int | None, options: Any) -> None:
        cpus = int(ray.cluster_resources().get("CPU", 0))
        num_actors = num_actors or max(min(len(sizes) or _ACTORS_FOR_A_GRAPH, cpus), 1)
        holdings = _deal(list(sizes) or range(num_actors), num_actors)
        given = [options if isinstance(options, Mapping) else options(held) for held in holdings]
        for held, each in zip(holdings, given):
            if not isinstance(each, Mapping):
                raise TypeError(f"actor_options must return a dict, and for shards {held} it returned {each!r}")
            check_options(each)
        # This comes first, since Ray cannot unpickle the handles of another Ray's actors, and does not say why.
        self._same_ray = _SameRay()
        self._packer, self._is_placed = Packer(), any(each.keys() & _PLACING_OPTIONS for each in given)
        self._has_options = any(given)
        needs = [sum(sizes.get(shard, 0) for shard in held) for held in holdings]
        chosen = [_with_defaults(*each, prefers_this_node=not sizes) for each in zip(given, needs)]
        actor_class = ray.remote(PartitionActor)
        self.members = [PoolActor(i, actor_class.options(**each).remote(), each) for i, each in enumerate(chosen)]

    def put(self, partition: Any) -> Any:
        self.members[0].check_callable()
        return ray.put(partition)

    def assign(self, plan: Any, writers: range, shards: range, partitions: Mapping[int, Any]) -> Assignment:
        self.members[0].check_callable()
        self._packer.forget_writable()
        is_all_portable = not partitions and not self._is_placed
        fields, whole, part = list(plan.fields) if is_all_portable else plan.portable_fields, {}, {}
        for shard in writers:
            worker = plan.worker(shard)  # kept meanwhile, so that its portable part has the same arrays, stored once
            whole[shard] = self.pack(worker)
            if fields and not is_all_portable:
                part[shard] = self.pack(plan.worker(shard, portable_only=True))
        holdings = _deal(shards, len(self.members)) if partitions else None
        portable = Assignment(secrets.token_hex(8), part, {}) if part else None
        return Assignment(secrets.token_hex(8), whole, partitions, holdings, portable, fields)

    def count_actors(self, assignment: Assignment, shards: range) -> int:
        return sum(len(team.members) for team in self._teams(assignment, shards))

    def channel(self, assignment: Assignment, shards: range, rank: Rank, slot: SlotLayout, ring: Ring) -> Channel:
        return NearbyChannel(self._teams(assignment, shards), rank, slot, ring)

    def _teams(self, assignment: Assignment, shards: range) -> list[Replicas]:
        if assignment.holdings is None:
            return [Replicas(self.members, assignment, tuple(shards), "an actor of the loader")]
        teams: dict[tuple[int, ...], Replicas] = {}
        for member, held in zip(self.members, assignment.holdings):
            if part := tuple(shard for shard in held if shard in shards):
                who = f"the actor for shard{'s' * (len(held) > 1)} {', '.join(map(str, held))}"
                teams.setdefault(part, Replicas([], assignment, part, who)).members.append(member)
        return list(teams.values())

    def stand_in(self, assignment: Assignment, rank: Rank, slot: SlotLayout, run: Run) -> StandIn | None:
        first = self.members[0]
        is_client = not isinstance(first.handle, ray.actor.ActorHandle)
        # A user's options may name what the plan needs, or what no node has, which is better learnt at once.
        if assignment.partitions or self._has_options or is_client or self._packer.has_remote_values:
            return None
        first.check_callable()
        consumer = Consumer(secrets.token_hex(8), rank, slot, None)
        replies = [member.handle.rehearse.remote(consumer, assignment, run) for member in self.members]
        arrivals = {reply: reply.future() for reply in replies}

        def is_needed() -> bool:
            first.check_callable()
            return not all(arrival.done() for arrival in arrivals.values())

        workers = {shard: self.unpack(worker) for shard, worker in assignment.workers.items()}
        return StandIn(Assignment(None, workers, {}), is_needed)

    def pack(self, value: Any) -> Any:
        return self._packer.put(value)

    def unpack(self, packed: Any) -> Any:
        return self._packer.fetch(packed)

    def reduce_for_spawning(self, owner: Any) -> tuple[Any, ...] | None:
        if get_spawning_popen() is None or self.members[0].is_stopped:
            return None
        return _blank, (type(owner),), ForSpawnedProcess(self.members[0], owner.__getstate__)

    def stop(self, wait: bool) -> None:
        """It may be called from a finalizer, which must not `wait`."""
        for member in self.members:
            member.is_stopped = True
        in_background(self._kill, wait)

    def _kill(self) -> None:
        for member in self.members:
            member.stop()


class _SameRay:
    """Unpickling it raises an error, unless the process is connected to the Ray in which it was made."""

    def __init__(self) -> None:
        self._node = _this_node()

    def __setstate__(self, state: dict[str, str]) -> None:
        self._node = state["_node"]
        if not ray_was_inherited() and not _is_connected_to(self._node):  # a forked child gets its error at first use
            raise RuntimeError(
                "this loader or pool is a handle to actors in a Ray that this process is not connected to. Join that "
                "Ray with ray.init() before unpickling it, or make a new Loader and give it the old one's state_dict()"
            )


def check_options(options: Mapping[str, Any]) -> None:
    """Raises a ValueError if Ray would refuse these actor options, or if the loader needs one of them for itself."""
    for name, reason in _RESERVED_OPTIONS.items():
        if name in options:
            raise ValueError(f"actor_options cannot set {name!r}: {reason}")
    ray.remote(PartitionActor).options(**options)


def _this_node() -> str:
    """Ray's id of the node that this process runs on."""
    return str(ray.get_runtime_context().get_node_id())


def _is_connected_to(node: str) -> bool:
    """Whether this process is connected to the Ray that has, or once had, that node."""
    if not ray.is_initialized():
        return False
    return node == _this_node() or any(each["NodeID"] == node for each in ray.nodes())  # type: ignore[no-untyped-call]


def _with_defaults(options: Mapping[str, Any], data_bytes: int, prefers_this_node: bool) -> dict[str, Any]:
    """No CPU is reserved, or actors could starve the trainers that they feed. Memory still places them."""
    defaults: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1}
    strategy = options.get("scheduling_strategy", "SPREAD")
    is_captured = strategy in (None, "DEFAULT") and ray.util.get_current_placement_group() is not None
    if isinstance(strategy, PlacementGroupSchedulingStrategy) or options.get("placement_group") or is_captured:
        return {**defaults, **options}  # an ordinary bundle has no memory to reserve
    if prefers_this_node and not options.keys() & _PLACING_OPTIONS:
        strategy = NodeAffinitySchedulingStrategy(_this_node(), soft=True, _spill_on_unavailable=True)
    return {**defaults, "memory": _PROCESS_BYTES + data_bytes, "scheduling_strategy": strategy, **options}


def _deal(shards: Sequence[int], num_actors: int) -> list[tuple[int, ...]]:
    """Each actor's shards."""
    if num_actors > len(shards):
        return [(shards[actor % len(shards)],) for actor in range(num_actors)]
    ends = [actor * len(shards) // num_actors for actor in range(num_actors + 1)]
    return [tuple(shards[first:end]) for first, end in zip(ends, ends[1:])]


def _blank(cls: type) -> object:
    return object.__new__(cls)
