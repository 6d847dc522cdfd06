"""What a host is asked to do, without knowing what the batches mean, and the host that does it.

A plan gives one *worker* for each shard, which writes that shard's part of any *run* of steps. Workers keep no cursor:
what they write depends on their arguments alone, so any call may be repeated anywhere.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from raykg_actors.slots import Output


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


class Assignment(NamedTuple):
    """A plan as hosts get it. For an actor, each worker and partition is a reference into Ray's object store."""

    key: str
    workers: Mapping[int, Any]
    """By shard, and not yet opened."""
    partitions: Mapping[int, Any]
    """By shard, where the workers need one."""


class Host:
    """Keeps the partitions and the open workers of some shards.

    `fetch` gives the worker or partition that an entry of an assignment stands for.
    """

    def __init__(self, fetch: Callable[[Any], Any] = lambda entry: entry) -> None:
        self._fetch = fetch
        self._entries: dict[int, Any] = {}
        self.partitions: dict[int, Any] = {}
        # Consumers of one plan share its workers and their indexes, which go with the last of them.
        self._workers: weakref.WeakValueDictionary[tuple[str, int], Worker] = weakref.WeakValueDictionary()

    def open(self, assignment: Assignment, shards: Iterable[int]) -> list[Worker]:
        """The workers of these shards. They stay open for as long as anyone holds them."""
        return [self._workers.get((assignment.key, shard)) or self._open(assignment, shard) for shard in shards]

    def _open(self, assignment: Assignment, shard: int) -> Worker:
        entry, partition = assignment.partitions.get(shard), None
        if entry is not None:
            if self._entries.get(shard) != entry:
                self.partitions[shard], self._entries[shard] = self._fetch(entry), entry
            partition = self.partitions[shard]
        worker: Worker = self._fetch(assignment.workers[shard]).open(partition)
        self._workers[assignment.key, shard] = worker
        return worker


def fill(workers: Sequence[Worker], arrays: dict[str, NDArray[Any]], run: Run, rank: Rank) -> Output:
    """Has each worker write its part of a run into `arrays`."""
    out = Output(arrays)
    for worker in workers:
        worker.fill(out, run, rank)
    return out
