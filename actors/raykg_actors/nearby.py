"""A channel that sends no bytes over the network which the consumer's own machine could make."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykg_actors.actor import PartitionActor
from raykg_actors.deadline import Deadline
from raykg_actors.member import Member
from raykg_actors.plans import Assignment, Rank
from raykg_actors.ring import Ring
from raykg_actors.slots import SlotLayout
from raykg_actors.transport import ActorChannel, Team

_START_SECONDS = 30.0
_MOST_HELPERS = 2
_SHARE_WORTH_A_HELPER = 0.25  # of a slot's bytes


class PortableWork(NamedTuple):
    """The part of a plan that needs no partition, and so can run in any actor."""

    assignment: Assignment
    fields: Collection[str]


class NearbyChannel(ActorChannel):
    """Moves the `portable` work of far actors to *helpers*: actors that it starts on the consumer's machine.

    With `prefers_near`, a team that has actors on this machine leaves its others out. If no helper can start, or reach
    the ring, the far actors do everything.
    """

    def __init__(
        self, teams: list[Team], portable: PortableWork, prefers_near: bool, rank: Rank, slot: SlotLayout, ring: Ring
    ) -> None:
        super().__init__(teams, rank, slot, ring)
        self._portable, self._prefers_near = portable, prefers_near
        self._helpers: list[Member] = []

    def connect(self, deadline: Deadline) -> None:
        super().connect(deadline)
        if self._prefers_near:
            self._teams = [team._replace(members=self._near(team) or team.members) for team in self._teams]
        node = ray.get_runtime_context().get_node_id()
        far = [team for team in self._teams if all(self._greetings[each].node != node for each in team.members)]
        far = [team for team in far if not self._near(team)]
        made_here = [spec.nbytes for name, spec in self._slot.fields.items() if name in self._portable.fields]
        is_worth_it = sum(made_here) * self._slot.capacity >= _SHARE_WORTH_A_HELPER * self._slot.nbytes
        if far and is_worth_it and self._ring.address:
            self._take_over(far, node, deadline)

    def _near(self, team: Team) -> list[Member]:
        return [member for member in team.members if self._greetings[member].shares_memory]

    def _take_over(self, far: list[Team], node: str, deadline: Deadline) -> None:
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
        n_helpers = min(sum(len(team.members) for team in far), _MOST_HELPERS)
        actor_class = ray.remote(PartitionActor).options(**options)
        self._helpers = [Member(-1 - number, actor_class.remote(), options) for number in range(n_helpers)]
        shards, fields = tuple(shard for team in far for shard in team.shards), self._portable.fields
        others = [name for name in self._slot.fields if name not in fields]
        helpers = Team(self._helpers, self._portable.assignment, shards, "the actor on this machine", others)
        with contextlib.suppress(TimeoutError, RuntimeError):
            self._greet_all([helpers], Deadline(min(_START_SECONDS, deadline.seconds_left / 2), deadline.check_open))
            if len(self._near(helpers)) == n_helpers:
                kept = [team for team in self._teams if team not in far]
                self._teams = [*kept, *(team._replace(skipped=fields) for team in far if others), helpers]
                return
        self._stop_helpers()

    def _stop_helpers(self) -> None:
        for helper in self._helpers:
            helper.stop()
        self._helpers = []

    def _disconnect(self) -> None:
        super()._disconnect()
        self._stop_helpers()
