"""The host opens a plan's workers and runs them. An actor has one, and so has a loader without actors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from raykg_actors.plans import Assignment, Rank, Run, Worker
from raykg_actors.slots import Output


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
