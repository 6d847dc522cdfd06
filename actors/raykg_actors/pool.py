"""Starting and stopping actors, and putting their data where they can fetch it."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from numpy.typing import NDArray

from raykg_actors.actor import Assignment, PartitionActor
from raykg_actors.channels import Channel
from raykg_actors.member import Member
from raykg_actors.plans import Plan
from raykg_actors.ring import Ring
from raykg_actors.slots import SlotLayout
from raykg_actors.transport import ActorChannel

_PROCESS_BYTES = 200 << 20  # Python, Ray and the kernels

_RESERVED_OPTIONS = {
    "max_task_retries": "the loader retries calls itself, into fresh memory",
    "max_concurrency": "an actor takes its calls in order",
    "lifetime": "the actors end with the pool",
    "name": "a pool has several actors; pass the pool itself to share them",
}


def check_options(options: Mapping[str, Any]) -> None:
    for name, reason in _RESERVED_OPTIONS.items():
        if name in options:
            raise ValueError(f"actor_options cannot set {name!r}: {reason}")
    ray.remote(PartitionActor).options(**options)


def cluster_cpus() -> int:
    """Joins the job's cluster or the running one if this process has not yet, or else starts a local Ray."""
    if not ray.is_initialized():
        ray.init()
    return int(ray.cluster_resources().get("CPU", 0))


class ActorPool:
    """An actor for each entry of `holdings`, its shards, and of `options`. It pickles to handles and references."""

    def __init__(
        self, holdings: Sequence[tuple[int, ...]], partitions: Mapping[int, Any], options: Sequence[Mapping[str, Any]]
    ) -> None:
        actor_class = ray.remote(PartitionActor)
        self.members: list[Member] = []
        for index, (shards, given) in enumerate(zip(holdings, options)):
            # No CPU is reserved, or actors could starve the trainers that they feed. Memory still places them.
            memory = _PROCESS_BYTES + sum(partitions[shard].nbytes for shard in shards)
            chosen = {"num_cpus": 0, "memory": memory, "max_restarts": -1, "scheduling_strategy": "SPREAD", **given}
            self.members.append(Member(index, actor_class.options(**chosen).remote(), shards, chosen))
        # These references stay alive with the pool, for restarted actors to fetch again.
        self._partitions = {shard: ray.put(partition) for shard, partition in partitions.items()}
        self._tables: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def deploy(self, plan: Plan, tables: Mapping[str, NDArray[Any]], extra: Callable[[int], Any]) -> ActorDeployment:
        self.members[0].check_callable()
        shared = {name: self._share(table) for name, table in tables.items()}
        extras = {shard: ray.put(extra(shard)) for shard in self._partitions}
        return ActorDeployment(self.members, Assignment(secrets.token_hex(8), plan, self._partitions, shared, extras))

    def _share(self, table: NDArray[Any]) -> Any:
        """One copy in the object store for all plans, for as long as the array lives."""
        tables, key = self._tables, id(table)
        if key not in tables:
            tables[key] = weakref.ref(table, lambda _: tables.pop(key, None)), ray.put(table)
        return tables[key][1]

    def stop(self) -> None:
        for member in filter(Member.is_callable, self.members):
            ray.kill(member.handle)
        self._partitions = {}
        self._tables.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": {}}


class ActorDeployment:
    def __init__(self, members: list[Member], assignment: Assignment) -> None:
        self._members, self._assignment = members, assignment

    def _teams(self, writers: Iterable[int]) -> dict[tuple[int, ...], list[Member]]:
        """The actors that take turns at each group of the wanted shards."""
        wanted = set(writers)
        teams: dict[tuple[int, ...], list[Member]] = {}
        for member in self._members:
            shards = tuple(shard for shard in member.shards if shard in wanted)
            if shards:
                teams.setdefault(shards, []).append(member)
        return teams

    def count_actors(self, writers: Iterable[int]) -> int:
        return len(self._teams(writers))

    def channel(self, writers: Iterable[int], shards: range, layout: SlotLayout, ring: Ring) -> Channel:
        return ActorChannel(self._teams(writers), self._assignment, shards, layout, ring.address)
