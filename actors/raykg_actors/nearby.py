"""A channel that sends no bytes over the network which the consumer's own machine could make."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykg_actors.actor import PartitionActor
from raykg_actors.calls import Call, PoolActor, in_background
from raykg_actors.hosts import SHARED_MEMORY, Deadline, Rank, Run
from raykg_actors.ring import Ring, SlotLayout
from raykg_actors.transport import ActorChannel, Replicas

_START_SECONDS = 30.0
_MOST_HELPERS = 2
_SHARE_WORTH_A_HELPER = 0.25  # of a slot's bytes
# A reply from another node costs milliseconds of CPU however small it is. So far actors that have little left to send
# make many runs in one call: as many as fit in this share of the ring's bytes, up to this many rings of runs.
_SHARE_OF_RING_PER_CALL, _MOST_RINGS_PER_CALL = 0.125, 2


class _Reply(NamedTuple):
    """A far actor's answer to one call, which may not have arrived yet."""

    member: PoolActor
    who: str
    reference: Any
    arrival: Future[Any]


class _Bulk(NamedTuple):
    """One call to each far team."""

    entries: dict[tuple[Any, ...], int]
    """Where the replies have each run."""
    replies: list[_Reply]


def _key(run: Run) -> tuple[Any, ...]:
    return run.epoch, run.step, run.n_steps, run.shuffle


class _Helpers:
    """Actors on this machine. They end with the last channel that holds this object, so they outlive a reconnection."""

    def __init__(self, far: list[PoolActor], node: str) -> None:
        options = {
            "num_cpus": 0,
            "max_restarts": -1,
            "runtime_env": far[0].options.get("runtime_env"),  # a user's own code may need it
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        }
        actor_class = ray.remote(PartitionActor).options(**options)
        self.members = [PoolActor(-1 - i, actor_class.remote(), options) for i in range(min(len(far), _MOST_HELPERS))]
        weakref.finalize(self, in_background, partial(_stop, self.members), False).atexit = False


def _stop(members: list[PoolActor]) -> None:
    for member in members:
        member.stop()


_helpers_by_first_far_actor: weakref.WeakValueDictionary[PoolActor, _Helpers] = weakref.WeakValueDictionary()


class NearbyChannel(ActorChannel):
    """Moves the portable work of far actors to *helpers*: actors that it starts on the consumer's machine.

    If each actor makes whole batches and some are on this machine, the others are left out. If no helper can start,
    reach the ring or open the plan, the far actors do everything.
    """

    def __init__(self, teams: list[Replicas], rank: Rank, slot: SlotLayout, ring: Ring) -> None:
        super().__init__(teams, rank, slot, ring)
        self._assignment = teams[0].assignment
        self._helpers: _Helpers | None = None
        # The far teams that helpers have relieved are not among `_teams`, since they are called less often.
        self._relieved: list[Replicas] = []
        self._runs_per_bulk, self._bulk, self._bulk_turn = 0, _Bulk({}, []), 0

    def connect(self, deadline: Deadline) -> None:
        super().connect(deadline)
        if self._assignment.holdings is None:
            self._teams = [team._replace(members=self._near(team) or team.members) for team in self._teams]
        node = ray.get_runtime_context().get_node_id()
        far = [team for team in self._teams if all(self._greetings[each].node != node for each in team.members)]
        far = [team for team in far if not self._near(team)]
        if far and self._portable_share() >= _SHARE_WORTH_A_HELPER and self._ring.address:
            self._take_over(far, node, deadline)

    def _portable_share(self) -> float:
        sizes = {name: spec.nbytes for name, spec in self._slot.fields.items()}
        return sum(sizes.get(name, 0) for name in self._assignment.portable_fields) / max(sum(sizes.values()), 1)

    def _near(self, team: Replicas) -> list[PoolActor]:
        return [member for member in team.members if self._greetings[member].shares_memory]

    def _take_over(self, far: list[Replicas], node: str, deadline: Deadline) -> None:
        far_members = [member for team in far for member in team.members]
        self._helpers = _helpers_by_first_far_actor.get(far_members[0]) or _Helpers(far_members, node)
        _helpers_by_first_far_actor[far_members[0]] = self._helpers
        shards, fields = tuple(shard for team in far for shard in team.shards), self._assignment.portable_fields
        others = [name for name in self._slot.fields if name not in fields]
        portable = self._assignment.portable or self._assignment
        helpers = Replicas(self._helpers.members, portable, shards, "the actor on this machine", others)
        if not self._can_serve(helpers, deadline):
            self._helpers = None
            return
        self._teams = [*(team for team in self._teams if team not in far), helpers]
        if others:
            self._relieved = [team._replace(skipped=fields) for team in far]
            share_sent = max(1 - self._portable_share(), _SHARE_OF_RING_PER_CALL / _MOST_RINGS_PER_CALL)
            self._runs_per_bulk = int(self._ring.n_slots * _SHARE_OF_RING_PER_CALL / share_sent)
        else:
            self.transports = {member.number: SHARED_MEMORY for member in helpers.members}

    def _can_serve(self, helpers: Replicas, deadline: Deadline) -> bool:
        """It leaves the far actors half of the time. A whole graph may take longer to arrive than an actor to start."""
        try:
            start = Deadline(min(_START_SECONDS, deadline.seconds_left / 2), deadline.check_open)
            self._greet_all([helpers._replace(shards=())], start)
            if self._near(helpers) != helpers.members:
                return False
            self._greet_all([helpers], Deadline(deadline.seconds_left / 2, deadline.check_open))
        except (TimeoutError, RuntimeError, RayTaskError):
            return False
        return True

    def submit(self, runs: Mapping[int, Run], upcoming: Iterable[Run]) -> list[Call]:
        calls = super().submit(runs, upcoming)
        if self._relieved:
            missing = {slot: run for slot, run in runs.items() if _key(run) not in self._bulk.entries}
            calls += self._take_from_bulk({slot: run for slot, run in runs.items() if slot not in missing})
            if missing:
                extra = itertools.islice(upcoming, max(self._runs_per_bulk - len(missing), 0))
                self._order_bulk([*missing.values(), *extra])
                calls += self._take_from_bulk(missing)
        return calls

    def _order_bulk(self, runs: list[Run]) -> None:
        self._relieved[0].members[0].check_callable()
        replies = []
        for team in self._relieved:
            member = team.members[self._bulk_turn % len(team.members)]
            reference = self._ask(team, member, dict(enumerate(runs)))
            replies.append(_Reply(member, team.who, reference, reference.future()))
        self._bulk = _Bulk({_key(run): entry for entry, run in enumerate(runs)}, replies)
        self._bulk_turn += 1

    def _take_from_bulk(self, runs: Mapping[int, Run]) -> list[Call]:
        """An entry is used only once, since a user's code may give other results for the same steps."""
        slots = {self._bulk.entries.pop(_key(run)): slot for slot, run in runs.items()}
        return [
            Call(reply.member, reply.who, reply.reference, self._paste_on_arrival(reply.arrival, runs, slots))
            for reply in (self._bulk.replies if slots else ())
        ]

    def _disconnect(self) -> None:
        super()._disconnect()
        self._helpers, self._bulk = None, _Bulk({}, [])
