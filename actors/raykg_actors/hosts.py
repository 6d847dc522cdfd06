"""Hosts make a plan's batches without knowing what they mean. This is their interface, and the form that needs no Ray.

A plan gives one *worker* for each shard, which writes that shard's part of any *run* of steps. Workers keep no cursor:
what they write depends on their arguments alone, so any call may be repeated anywhere.
"""

from __future__ import annotations

import concurrent.futures
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from raykg_actors.ring import Output, Ring, SlotLayout

SHARED_MEMORY, OBJECT_STORE = "shared memory", "object store"
_CHECK_SECONDS = 0.1


class Run(NamedTuple):
    """Steps of one epoch that a consumer gets one after another."""

    epoch: int
    step: int
    n_steps: int
    shuffle: bool
    user_results: Mapping[str, NDArray[Any]] = {}
    """What the consumer worked out for these steps by running its user's code."""
    filler_first: bool = False
    """Whether an unshuffled window is sorted with its filler in front, as older saved positions count on."""


class Rank(NamedTuple):
    """Which of several consumers this is."""

    number: int = 0
    world_size: int = 1


class Worker(Protocol):
    """Writes one shard's part of every batch. It is pickled before it is opened."""

    def open(self, partition: Any) -> Worker:
        """A copy that is ready to fill, with any indexes built. `partition` is the shard's data, or None."""

    def fill(self, out: Output, run: Run, rank: Rank) -> None:
        """Writes this shard's part of the batches that `rank` gets, in those fields that `out` has."""


def fill(workers: Sequence[Worker], arrays: dict[str, NDArray[Any]], run: Run, rank: Rank) -> Output:
    """Has each worker write its part of a run into `arrays`."""
    out = Output(arrays)
    for worker in workers:
        worker.fill(out, run, rank)
    return out


@dataclass(frozen=True, eq=False)
class Assignment:
    """A plan as its hosts get it. For actors, each worker and partition is a reference into Ray's object store."""

    key: str | None
    """What actors know it by. None if it is for the consumer's own process."""
    workers: Mapping[int, Any]
    """By shard, and not yet opened."""
    partitions: Mapping[int, Any]
    """By shard, where the workers need one."""
    holdings: Sequence[Collection[int]] | None = None
    """The shards of each actor, or None if each makes whole batches."""
    portable: Assignment | None = None
    """The part of the plan that needs no partition, and so can run in any actor."""
    portable_fields: Collection[str] = ()


class StandIn(NamedTuple):
    """How a consumer makes its own batches while its actors start."""

    assignment: Assignment
    """For `IN_PROCESS`. It maps the arrays that the actors will map."""
    is_needed: Callable[[], bool]
    """False once every actor is ready, or has failed."""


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


class ChannelLostError(Exception):
    """A call did not succeed. It may yet write, so the slots that were in flight must never be used again."""


class Channel(Protocol):
    """One consumer's connection to the hosts, for the life of one ring."""

    transports: dict[int, str]
    """By actor, once connected."""
    n_calls: int
    """How many calls have asked actors for runs."""
    n_replicas: int = 1
    """How many actors take turns at the same work."""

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


class Hosts:
    """Where plans run. This class runs them in the consumer's own process, and its subclass `ActorHosts` on actors."""

    members: Sequence[Any] = ()
    """The actors."""

    def put(self, partition: Any) -> Any:
        """A partition as an assignment has it. It must be kept alive, for restarted actors to fetch again."""
        return partition

    def assign(self, plan: Any, writers: range, shards: range, partitions: Mapping[int, Any]) -> Assignment:
        """Hands over the workers of `writers`, which are among the `shards` that these hosts hold."""
        return Assignment(None, {shard: plan.worker(shard) for shard in writers}, partitions)

    def count_actors(self, assignment: Assignment, shards: range) -> int:
        """How many actors work on these shards."""
        return 0

    def channel(self, assignment: Assignment, shards: range, rank: Rank, slot: SlotLayout, ring: Ring) -> Channel:
        """A channel by which the workers of `shards` fill the ring of `rank`."""
        opened = _OPENED.setdefault(assignment, {})
        for shard in shards:
            if shard not in opened:
                opened[shard] = assignment.workers[shard].open(assignment.partitions.get(shard))
        return _LocalChannel([opened[shard] for shard in shards], rank, slot, ring)

    def stand_in(self, assignment: Assignment, rank: Rank, slot: SlotLayout, run: Run) -> StandIn | None:
        """Has new actors get ready, by making `run` once. None if this process cannot do their work meanwhile."""
        return None

    def pack(self, value: Any) -> Any:
        """A stand-in for `value` that pickles small, if there are actors."""
        return value

    def unpack(self, packed: Any) -> Any:
        """The value that `pack` was given."""
        return packed

    def reduce_for_spawning(self, owner: Any) -> tuple[Any, ...] | None:
        """How `owner` pickles, if that is for a process that is being spawned and must join Ray to use these hosts."""
        return None


IN_PROCESS = Hosts()
# A loader and its views share their workers, and the indexes in those.
_OPENED: weakref.WeakKeyDictionary[Assignment, dict[int, Worker]] = weakref.WeakKeyDictionary()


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
