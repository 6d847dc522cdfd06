"""A consumer's calls to its actors, which answer through the ring or the object store."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray
from numpy.typing import NDArray
from ray.exceptions import RayTaskError

from raykg_actors.actor import Consumer, Greeting
from raykg_actors.calls import Call, PoolActor, Receiver, in_background
from raykg_actors.hosts import OBJECT_STORE, SHARED_MEMORY, Assignment, Channel, ChannelLostError, Deadline, Rank, Run
from raykg_actors.ring import Patch, Ring, SlotLayout

_RETRY_SECONDS = 0.1
# Ray reports an actor's death once for the calls in flight. Only one that will not restart fails call after call so.
_DEATHS_TO_GIVE_UP = 10
_ActorDiedError = getattr(ray.exceptions, "ActorDiedError", ())  # Ray 2.10 does not tell dead from unreachable
_SILENCE_ADVICE = (
    "It may be paused, overloaded, cut off, or still reading and indexing a large store. Raise timeout, or carry on "
    "from this step with loader.load_state_dict(loader.state_dict())"
)


class Replicas(NamedTuple):
    """A *team* of actors, which take turns at writing the same part of the slots."""

    members: list[PoolActor]
    assignment: Assignment
    shards: tuple[int, ...]
    who: str
    """One of them, as an error should name it."""
    skipped: Collection[str] = ()
    """The fields that another team writes for these shards."""


class ActorChannel(Channel):
    """Each of `teams` writes its part of every slot of `ring`."""

    def __init__(self, teams: list[Replicas], rank: Rank, slot: SlotLayout, ring: Ring) -> None:
        self._teams, self._slot, self._ring = teams, slot, ring
        self._consumer = Consumer(secrets.token_hex(8), rank, slot, ring.address)
        self._greeted: list[PoolActor] = []
        self._greetings: dict[PoolActor, Greeting] = {}
        self._receiver: Receiver | None = None
        self._turn = 0
        self.transports: dict[int, str] = {}
        self.n_calls, self.n_replicas = 0, min(len(team.members) for team in teams)

    def connect(self, deadline: Deadline) -> None:
        self._greet_all(self._teams, deadline)
        for member, greeting in self._greetings.items():
            self.transports[member.number] = SHARED_MEMORY if greeting.shares_memory else OBJECT_STORE

    def _greet_all(self, teams: list[Replicas], deadline: Deadline) -> None:
        self._greeted += [member for team in teams for member in team.members]
        calls = [(self._greet(member, team), team) for team in teams for member in team.members]
        for call, team in calls:
            self._greetings[call.member] = self._await_greeting(call, team, deadline)

    def _greet(self, member: PoolActor, team: Replicas) -> Call:
        member.check_callable()
        return Call(member, team.who, member.handle.connect.remote(self._consumer, team.assignment, team.shards))

    def _await_greeting(self, call: Call, team: Replicas, deadline: Deadline) -> Greeting:
        deaths = 0
        while True:
            try:
                greeting: Greeting = call.result(deadline)
                return greeting
            except TimeoutError as error:
                raise TimeoutError(f"{error}. {call.member.placement_report()}") from None
            except ChannelLostError as error:
                deadline.check_open()
                deaths += isinstance(error.__cause__, _ActorDiedError)
                if deaths >= _DEATHS_TO_GIVE_UP or deadline.seconds_left < _RETRY_SECONDS:
                    raise RuntimeError(
                        f"{team.who} did not start or come back. Its pool may have been closed, or the process "
                        f"that started it may have ended. Ray says: {error.__cause__}"
                    ) from error.__cause__
            time.sleep(_RETRY_SECONDS)
            call = self._greet(call.member, team)

    def submit(self, runs: Mapping[int, Run], upcoming: Iterable[Run]) -> list[Call]:
        self._teams[0].members[0].check_callable()
        is_large = len(self._teams) > 1 and any(run.user_results for run in runs.values())
        order, calls = ray.put(runs) if is_large else runs, []
        for team in self._teams:
            member = team.members[self._turn % len(team.members)]
            reply, future = self._ask(team, member, order), None
            if not self._greetings[member].shares_memory:
                future = self._paste_on_arrival(reply.future(), runs, {slot: slot for slot in runs})
            calls.append(Call(member, team.who, reply, future))
        self._turn += 1
        return calls

    def _ask(self, team: Replicas, member: PoolActor, order: Any) -> Any:
        self.n_calls += 1
        return member.handle.fill.remote(self._consumer.session, order, team.skipped)

    def _paste_on_arrival(self, reply: Future[Any], runs: Mapping[int, Run], slots: Mapping[int, int]) -> Future[Any]:
        """`runs` are by slot. `slots` says which of the reply's entries are wanted, and in which slot each belongs."""
        self._receiver = self._receiver or Receiver()
        arrays = {entry: self._slot.carve(self._ring.slot(slot), runs[slot].n_steps) for entry, slot in slots.items()}
        return self._receiver.receive(reply, partial(_paste, arrays))

    def collect(self, ticket: list[Call], slot: int, deadline: Deadline) -> None:
        for call in ticket:
            try:
                if call.result(deadline) is None:
                    raise ChannelLostError(f"{call.who} was restarted")
            except RayTaskError:
                raise
            except TimeoutError as error:
                raise TimeoutError(f"{error}. {_SILENCE_ADVICE}") from None

    def abandon(self, ticket: list[Call], deadline: Deadline) -> None:
        for call in ticket:
            with contextlib.suppress(RayTaskError):  # nobody wants that step, and the call is over
                call.result(deadline)

    def count_ready(self, tickets: Iterable[list[Call]]) -> int:
        if not self._teams[0].members[0].is_callable():
            return 0
        return sum(all(call.is_done() for call in ticket) for ticket in tickets)

    def close(self, wait: bool) -> None:
        in_background(self._disconnect, wait)

    def _disconnect(self) -> None:
        if self._receiver:
            self._receiver.close()
        for member in filter(PoolActor.is_callable, self._greeted):
            member.handle.disconnect.remote(self._consumer.session)


def _paste(arrays: Mapping[int, dict[str, NDArray[Any]]], reply: Mapping[int, list[Patch]] | None) -> bool | None:
    """Copies entries of a far actor's reply into their slots' arrays. It gives None if the actor did."""
    if reply is None:
        return None
    for entry, slot in arrays.items():
        for patch in reply[entry]:
            patch.paste(slot)
    return True
