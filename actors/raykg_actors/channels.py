"""The interface between a consumer and the hosts of its plan, its deadlines, and the form of it that needs no Ray."""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from raykg_actors.plans import Assignment, Host, Rank, Run, Worker, fill
from raykg_actors.ring import Ring
from raykg_actors.slots import SlotLayout

_CHECK_SECONDS = 0.1


class Deadline:
    """A time limit of `seconds` from now. `check_open` raises an error once the one who waits has been closed."""

    def __init__(self, seconds: float, check_open: Callable[[], None]) -> None:
        self._end, self.check_open = time.monotonic() + seconds, check_open

    @property
    def seconds_left(self) -> float:
        """It is negative once the time is up."""
        return self._end - time.monotonic()

    def wait_for(self, future: concurrent.futures.Future[Any], check: Callable[[], None]) -> bool:
        """Whether `future` was done in time. `check` is called now and then meanwhile, and may raise an error."""
        while not future.done():
            self.check_open()
            check()
            if self.seconds_left <= 0:
                return False
            concurrent.futures.wait([future], min(self.seconds_left, _CHECK_SECONDS))
        return True


SHARED_MEMORY, OBJECT_STORE = "shared memory", "object store"


class ChannelLostError(Exception):
    """A call did not succeed. It may yet write, so the slots that were in flight must never be used again."""


class Channel(Protocol):
    """One consumer's connection to the hosts, for the life of one ring."""

    transports: dict[int, str]
    """By actor, once connected."""
    n_calls: int
    """How many calls have asked actors for runs."""

    def connect(self, deadline: Deadline) -> None:
        """Returns once the hosts have opened the plan."""

    def submit(self, runs: Mapping[int, Run], upcoming: Iterable[Run]) -> Any:
        """Orders a run for each of some slots, and returns one ticket for them all.

        `upcoming` are the runs that are likely to be ordered next. It may be endless.
        """

    def collect(self, ticket: Any, slot: int, deadline: Deadline) -> None:
        """Returns once the slot holds its run."""

    def abandon(self, ticket: Any, deadline: Deadline) -> None:
        """Returns once nothing will write to the ticket's slots."""

    def count_ready(self, tickets: Iterable[Any]) -> int:
        """How many of the tickets could be collected without waiting."""

    def close(self, wait: bool) -> None:
        """Lets the hosts forget this consumer. It may be called from a finalizer, which must not `wait`."""


class Deployment(Protocol):
    """A plan together with its hosts, wherever they are. It pickles."""

    def count_actors(self, shards: Iterable[int]) -> int:
        """How many actors share the work on one run of these shards."""

    def channel(self, shards: Iterable[int], rank: Rank, slot: SlotLayout, ring: Ring) -> Channel:
        """A channel by which the workers of `shards` fill the ring of `rank`."""


class LocalDeployment(Deployment):
    """Runs a plan in the consumer's own process."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._host = assignment, Host()
        self._kept_open: dict[tuple[int, ...], list[Worker]] = {}

    def workers(self, shards: Iterable[int]) -> list[Worker]:
        """The workers of these shards, opened."""
        wanted = tuple(shards)
        self._kept_open[wanted] = workers = self._host.open(self._assignment, wanted)
        return workers

    def count_actors(self, shards: Iterable[int]) -> int:
        return 0

    def channel(self, shards: Iterable[int], rank: Rank, slot: SlotLayout, ring: Ring) -> Channel:
        return _LocalChannel(self.workers(shards), rank, slot, ring)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalDeployment, (self._assignment,)


class _LocalChannel(Channel):
    """Does the work when it is collected."""

    def __init__(self, workers: list[Worker], rank: Rank, slot: SlotLayout, ring: Ring) -> None:
        self._workers, self._rank, self._slot, self._ring = workers, rank, slot, ring
        self.transports: dict[int, str] = {}
        self.n_calls = 0

    def connect(self, deadline: Deadline) -> None:
        pass

    def submit(self, runs: Mapping[int, Run], upcoming: Iterable[Run]) -> Any:
        return runs

    def collect(self, ticket: Any, slot: int, deadline: Deadline) -> None:
        run = ticket[slot]
        fill(self._workers, self._slot.carve(self._ring.slot(slot), run.n_steps), run, self._rank)

    def abandon(self, ticket: Any, deadline: Deadline) -> None:
        pass

    def count_ready(self, tickets: Iterable[Any]) -> int:
        return 0

    def close(self, wait: bool) -> None:
        pass
