"""A consumer's calls to its actors, which answer through the ring or the object store."""

from __future__ import annotations

import concurrent.futures
import contextlib
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from numpy.typing import NDArray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayError, RayTaskError

from raykg_actors.actor import Assignment
from raykg_actors.channels import OBJECT_STORE, SHARED_MEMORY, ChannelLostError
from raykg_actors.member import Member
from raykg_actors.plans import Run
from raykg_actors.ring import RingAddress
from raykg_actors.slots import SlotLayout

_RETRY_SECONDS = 0.1
# Ray reports an actor's death once for the calls in flight. Only one that will not restart fails call after call so.
_DEATHS_TO_GIVE_UP = 10
_ActorDiedError = getattr(ray.exceptions, "ActorDiedError", ())  # Ray 2.10 does not tell dead from unreachable
_PLACEMENT_OPTIONS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector")
_SILENCE_ADVICE = (
    "It may be paused, overloaded or cut off. Raise timeout, or carry on from this step with "
    "loader.load_state_dict(loader.state_dict())"
)


class _Call:
    def __init__(self, member: Member, reply: Any, download: bool = False) -> None:
        self.member, self.reply = member, reply
        # A future fetches a large reply from the actor's node while the trainer works.
        self._download: concurrent.futures.Future[Any] | None = reply.future() if download else None
        self._result: list[Any] = []

    def result(self, deadline: float) -> Any:
        """An exception in the actor is raised as Ray gives it, with its traceback."""
        if not self._result:
            self._result.append(self._wait(max(deadline - time.monotonic(), 1e-3)))
        return self._result[0]

    def _wait(self, seconds: float) -> Any:
        self.member.check_callable()
        try:
            return self._download.result(seconds) if self._download else ray.get(self.reply, timeout=seconds)
        except RayTaskError:
            raise
        except (GetTimeoutError, concurrent.futures.TimeoutError):
            raise TimeoutError(f"{self.member} did not answer within the loader's timeout") from None
        except ActorUnschedulableError as error:
            raise RuntimeError(
                f"{self.member} is tied to a place that is gone or too small, so Ray will not start it. Make a new "
                f"loader with other actor_options. Ray says: {error}"
            ) from error
        except RayError as error:
            raise ChannelLostError(f"{self.member} was lost") from error


class ActorChannel:
    """`teams` maps a group of shards to the actors that take turns at it."""

    def __init__(
        self,
        teams: Mapping[tuple[int, ...], list[Member]],
        assignment: Assignment,
        shards: range,
        layout: SlotLayout,
        address: RingAddress | None,
    ) -> None:
        self._teams, self._assignment = teams, assignment
        self._members = [member for team in teams.values() for member in team]
        self._consumer = shards, layout, address
        self._session = secrets.token_hex(8)
        self._turn = 0
        self.transports: dict[int, str] = {}

    def connect(self, deadline: float) -> None:
        self._members[0].check_callable()
        calls = [(self._greet(member, group), group) for group, team in self._teams.items() for member in team]
        for call, group in calls:
            shared = self._await_greeting(call, group, deadline)
            self.transports[call.member.number] = SHARED_MEMORY if shared else OBJECT_STORE

    def _greet(self, member: Member, group: tuple[int, ...]) -> _Call:
        return _Call(
            member, member.handle.connect.remote(self._session, self._assignment, list(group), *self._consumer)
        )

    def _await_greeting(self, call: _Call, group: tuple[int, ...], deadline: float) -> bool:
        deaths = 0
        while True:
            try:
                return bool(call.result(deadline))
            except TimeoutError as error:
                raise TimeoutError(f"{error}. {_placement_report(call.member)}") from None
            except ChannelLostError as error:
                deaths += isinstance(error.__cause__, _ActorDiedError)
                if deaths >= _DEATHS_TO_GIVE_UP or time.monotonic() + _RETRY_SECONDS > deadline:
                    raise RuntimeError(
                        f"{call.member} did not start or come back. Its pool may have been closed, or the process "
                        f"that started it may have ended. Ray says: {error.__cause__}"
                    ) from error.__cause__
            time.sleep(_RETRY_SECONDS)
            call = self._greet(call.member, group)

    def submit(self, runs: Mapping[int, Run]) -> list[_Call]:
        self._members[0].check_callable()
        order = ray.put(runs) if len(self._teams) > 1 and any(run.given for run in runs.values()) else runs
        members = [team[self._turn % len(team)] for team in self._teams.values()]
        self._turn += 1
        return [
            _Call(
                member, member.handle.fill.remote(self._session, order), self.transports[member.number] == OBJECT_STORE
            )
            for member in members
        ]

    def collect(self, ticket: list[_Call], slot: int, arrays: dict[str, NDArray[Any]], deadline: float) -> None:
        for call in ticket:
            try:
                pieces = call.result(deadline)
            except TimeoutError as error:
                raise TimeoutError(f"{error}. {_SILENCE_ADVICE}") from None
            if pieces is None:
                raise ChannelLostError(f"{call.member} was restarted")
            for piece in pieces[slot]:
                piece.paste(arrays)

    def abandon(self, ticket: list[_Call], deadline: float) -> None:
        for call in ticket:
            with contextlib.suppress(RayTaskError):  # nobody wants that step, and the call is over
                call.result(deadline)

    def count_ready(self, tickets: Iterable[list[_Call]]) -> int:
        tickets = list(tickets)
        replies = list({call.reply for ticket in tickets for call in ticket})
        if not replies or not self._members[0].is_callable():
            return 0
        ready = set(ray.wait(replies, num_returns=len(replies), timeout=0, fetch_local=False)[0])
        return sum(all(call.reply in ready for call in ticket) for ticket in tickets)

    def close(self) -> None:
        for member in filter(Member.is_callable, self._members):
            member.handle.disconnect.remote(self._session)


def _placement_report(member: Member) -> str:
    asked = {name: member.options[name] for name in _PLACEMENT_OPTIONS if name in member.options}
    free = ray.available_resources()
    free = {name: amount for name, amount in sorted(free.items()) if not name.startswith("node:")}
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    labels = {f"{key}={node['Labels'].get(key)}" for key in asked.get("label_selector") or () for node in nodes}
    offered = f"{free} free" + (f", on nodes with {', '.join(sorted(labels))}" if labels else "")
    return (
        f"It asks for {asked}, and the cluster has {offered}. Change actor_options or add a node; "
        "or raise timeout if a node is still starting or a large index is being built"
    )
